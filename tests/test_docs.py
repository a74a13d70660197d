import ast
import re
import shlex
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import pytest

from scripts.generate_flag_tables import PAGE, page
from shoal.common.errors import Code
from shoal.common.settings import WorkerSettings

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text()
PAGES = (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
# A checkpoint's folder, a prefix of model names, and two of llama.cpp's folders.
NOT_SHOALS = {"additional_chat_templates/", "anthropic/", "conversion/", "src/models/"}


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


def test_a_worker_takes_the_flags_of_the_readmes_better_model():
    [line] = re.findall(r'^make run ARGS="(.*)"', README, re.MULTILINE)
    flags = {name.replace("-", "_"): value for name, value in re.findall(r"--(\S+) (\S+)", line)}
    assert WorkerSettings(**flags).model != WorkerSettings().model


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
    for path in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
            linked = path.parent / target if target else path
            assert linked.exists(), f"{path.name} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]


def source_paths(page_text):
    """The Python files and folders that a page names, and the modules of `python -m`, as paths."""
    files = re.findall(r"(?<![\w./-])[\w/-]+\.py\b", page_text)
    folders = re.findall(r"`((?:\w+/)+)`", page_text)
    modules = re.findall(r"-m\s+(benchmarks[\w.]*\w)", page_text)
    return {*files, *folders, *(module.replace(".", "/") for module in modules)}


def test_a_source_path_is_found_however_it_is_named():
    text = "`engine/loop.py` in `worker/`: run `python -m benchmarks.gpu` or python scripts/make_venv.py."
    assert source_paths(text) == {"engine/loop.py", "worker/", "benchmarks/gpu", "scripts/make_venv.py"}


def test_every_source_path_that_a_page_names_exists():
    """A page may leave out the first folders of a path, so a name need only match the end of one."""
    trees = "benchmarks", "client", "deploy", "docs", "examples", "protos", "scripts", "services", "tests"
    ends = {
        "/".join(file.relative_to(ROOT).parts[start:stop])
        for tree in trees
        for file in (ROOT / tree).rglob("*")
        for start, stop in combinations(range(len(file.relative_to(ROOT).parts) + 1), 2)
    }
    missing = [
        f"{path.name}: {name}"
        for path in PAGES
        for name in sorted(source_paths(path.read_text()) - NOT_SHOALS)
        if not ({name.rstrip("/"), f"{name}.py"} & ends or "NAME" in name)
    ]
    assert missing == []


def test_compose_passes_on_every_variable_that_its_table_lists():
    table = (ROOT / "docs/deployment.md").read_text().partition("| Variable | What it sets |")[2]
    listed = set(re.findall(r"SHOAL_\w+", table.partition("\n\n")[0]))
    assert "SHOAL_CHAT_TEMPLATE" in listed
    assert listed <= set(re.findall(r"SHOAL_\w+", (ROOT / "docker-compose.yml").read_text()))
