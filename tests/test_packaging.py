"""The wheel, installed away from the checkout with only the libraries that it declares.

Those are linked in from this environment, which takes a moment where installing them takes minutes.
"""

import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.cli.processes import up

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def libraries(requirement: str) -> set[str]:
    """Everything that installing it would bring."""
    seen, waiting = set(), [Requirement(requirement)]
    while waiting:
        wanted = waiting.pop()
        name, extras = canonicalize_name(wanted.name), ("", *wanted.extras)
        if (name, extras) in seen:
            continue
        seen.add((name, extras))
        if name == "shoal":
            optional = [line for extra in wanted.extras for line in PROJECT["optional-dependencies"][extra]]
            lines = PROJECT["dependencies"] + optional
        else:
            lines = metadata.requires(name) or []
        for each in map(Requirement, lines):
            if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras):
                waiting.append(each)
    return {name for name, _ in seen} - {"shoal"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True
    )
    return next(folder.glob("*.whl"))


def install(wheel: Path, requirement: str, folder: Path) -> Path:
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "--quiet"]
    subprocess.run([*pip, "install", "--no-index", "--no-deps", "--no-compile", wheel], check=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for library in map(metadata.distribution, libraries(requirement)):
        for top in {Path(line).parts[0].split(",")[0] for line in library.read_text("RECORD").splitlines()}:
            if not (site / top).exists():
                (site / top).symlink_to(library.locate_file(top))
    return folder / "bin/shoal"


def test_the_wheel_holds_every_source_file(wheel):
    sources = {
        path.relative_to(ROOT / root).as_posix()
        for root in ("client", "services")
        for path in (ROOT / root).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("shoal/")} == sources


def test_everything_that_make_installs_is_pinned():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned = {canonicalize_name(line.partition("==")[0]) for line in lines if "==" in line}
    # What torch brings depends on its build.
    assert libraries("shoal[dev]") - libraries("torch") | {"torch"} <= pinned


def test_only_the_server_extra_brings_torch():
    assert not {"torch", "numba"} & libraries("shoal[front]")
    assert not {"torch", "numba", "transformers"} & libraries("shoal")


@pytest.mark.slow
def test_the_server_install_serves_the_plain_one(wheel, tiny_model, tmp_path):
    server, plain = (
        install(wheel, "shoal[server]", tmp_path / "server"),
        install(wheel, "shoal", tmp_path / "plain"),
    )

    def run(*arguments):
        return subprocess.run([plain, *arguments], cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "in.jsonl").write_text('"Hello"\n')
    with up("--model", tiny_model, command=[server], cwd=tmp_path) as cluster:
        assert str(server) in cluster.banner
        for arguments in (
            ["generate", "Hello", "--max-tokens", "2", "--address", cluster.address],
            ["bench", "--requests", "1", "--output-tokens", "2", "--address", cluster.address],
            ["batch", "in.jsonl", "-o", "-", "--max-tokens", "2", "--address", cluster.address],
            ["top", "--interval", "0.05", "--admin-address", cluster.admin_address],
            ["health", "--address", cluster.address],
            ["admin", "flush-cache", "--admin-address", cluster.admin_address],
        ):
            result = run(*arguments)
            assert result.returncode == 0, result.stderr
    for refused in (run("worker", "--model", tiny_model), run("inspect", tiny_model), run("doctor")):
        assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
        assert "`server` extra" in refused.stderr
