"""Nothing else imports most benchmarks, so a rename in the source could break one unseen."""

import runpy
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent.parent / "benchmarks"
SCRIPTS = [path.stem for path in FOLDER.glob("*.py") if 'if __name__ == "__main__":' in path.read_text()]
PACKAGES = [path.parent.name for path in FOLDER.glob("*/__main__.py")]


@pytest.mark.parametrize("name", sorted(SCRIPTS + PACKAGES))
def test_a_benchmark_starts_and_says_how_it_is_run(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_module(f"benchmarks.{name}", run_name="__main__")
    assert ended.value.code == 0
    assert f"python -m benchmarks.{name}" in capsys.readouterr().out
