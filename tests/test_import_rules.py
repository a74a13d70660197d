"""import-linter checks only the packages that pyproject.toml names, so a new folder could escape it."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
RULES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
SOURCES = [path for part in ("client", "services") for path in (ROOT / part / "shoal").rglob("*.py")]
PACKAGES = {f"shoal.{path.relative_to(ROOT).parts[2]}" for path in SOURCES}


def contract(name):
    return next(each for each in RULES["contracts"] if each["name"].startswith(name))


def test_every_package_is_under_the_rules_that_span_the_project():
    layered = {name for layer in contract("Services do not know")["layers"] for name in layer.split(" | ")}
    assert set(RULES["root_packages"]) == layered == PACKAGES
    assert set(contract("No folder has a cycle")["ancestors"]) == PACKAGES - {"shoal.v1"}
    without_torch = set(contract("Only the worker imports torch")["source_modules"])
    assert without_torch == PACKAGES - {"shoal.worker", "shoal.cli", "shoal.v1"}


def test_every_folder_of_modules_is_a_package():
    """import-linter does not look into a folder without an __init__.py."""
    assert [path for path in SOURCES if not (path.parent / "__init__.py").exists()] == []
