import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.generate_flag_tables import PAGE, page
from shoal.common.errors import Code

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text()


@pytest.mark.parametrize(
    "code", re.findall(r"```python\n(.*?)```", README, re.DOTALL), ids=["client", "openai"]
)
def test_the_readmes_programs_run(real_cluster, code, capsys):
    http = real_cluster.tokenizer.settings["http_listen"]
    for port, address in {50051: real_cluster.address, 50052: real_cluster.admin_address, 8000: http}.items():
        code = code.replace(f"localhost:{port}", address)
    assert "localhost" not in code
    exec(code, {})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("line", re.findall(r"^\.venv/bin/shoal (.*)", README, re.MULTILINE))
def test_the_readmes_commands_run(real_cluster, line, monkeypatch):
    monkeypatch.setenv("SHOAL_ADDRESS", real_cluster.address)
    monkeypatch.setenv("SHOAL_ADMIN_ADDRESS", real_cluster.admin_address)
    assert subprocess.check_output([sys.executable, "-m", "shoal.cli", *shlex.split(line)]).strip()


def test_the_flag_tables_are_current():
    assert PAGE.read_text() == page(), "run scripts/generate_flag_tables.py"


def error_reasons(sources):
    """The names in capitals that are passed as `reason=`, or as a RequestError's third argument."""
    constants, arguments = {}, []
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        match node:
            case ast.Assign(targets=[ast.Name(name)], value=ast.Constant(str(text))) if name.isupper():
                constants[name] = text
            case ast.keyword("reason", argument) | ast.Call(ast.Name("RequestError"), [_, _, argument, *_]):
                arguments.append(argument)
    texts = set()
    for node in (node for argument in arguments for node in ast.walk(argument)):
        match node:
            case ast.Constant(str(text)):
                texts.add(text)
            case ast.Name(name) | ast.Attribute(attr=name) if name in constants:
                texts.add(constants[name])
    return {text for text in texts if text.isupper()}  # The reasons for moves are in lower case.


def test_an_error_reason_is_found_however_it_is_passed():
    constants = 'NAMED = "BY_CONSTANT"'
    calls = """
RequestError(code, "MESSAGE", reason="BY_KEYWORD")
RequestError(code, message, "BY_POSITION", 1.0)
RequestError(code, message, reason=messages.NAMED)
Returned(reason="worker_lost")
"""
    assert error_reasons([calls, constants]) == {"BY_KEYWORD", "BY_POSITION", "BY_CONSTANT"}


def test_the_table_of_errors_has_exactly_the_reasons_that_the_services_give():
    given = error_reasons(path.read_text() for path in ROOT.glob("services/**/*.py"))
    given |= {code.name for code in Code}  # An error without a reason of its own has its status's name.
    section = (ROOT / "docs" / "api.md").read_text().partition("\n## Errors\n")[2]
    assert set(re.findall(r"^\| `([A-Z_]+)` \|", section, re.MULTILINE)) == given


def test_the_readme_lists_every_page():
    assert [path.name for path in ROOT.glob("docs/*.md") if f"](docs/{path.name})" not in README] == []


def test_links_between_pages_lead_somewhere():
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
            linked = path.parent / target if target else path
            assert linked.exists(), f"{path.name} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]


def test_compose_passes_on_every_variable_that_its_table_lists():
    table = (ROOT / "docs/deployment.md").read_text().partition("| Variable | What it sets |")[2]
    listed = set(re.findall(r"SHOAL_\w+", table.partition("\n\n")[0]))
    assert "SHOAL_CHAT_TEMPLATE" in listed
    assert listed <= set(re.findall(r"SHOAL_\w+", (ROOT / "docker-compose.yml").read_text()))
