import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.generate_flag_tables import PAGE, page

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


def test_links_between_pages_lead_somewhere():
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
            linked = path.parent / target if target else path
            assert linked.exists(), f"{path.name} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]
