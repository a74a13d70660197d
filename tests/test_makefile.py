"""How `make` finds a Python, and which tests it runs.

It works in a copy of the few files that it needs, and `echo` stands in for pip.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from scripts import make_venv
from tests.conftest import QUICK_CASES

ROOT = Path(__file__).parent.parent
TOO_NEW = "sys.version_info = (3, 15, 0)"
MAC = "platform.system = lambda: 'Darwin'; platform.mac_ver = lambda: ({!r}, (), {!r})"
LINUX = "platform.system = lambda: 'Linux'; platform.libc_ver = lambda: ({!r}, {!r})"

SAMPLE_TESTS = """
import pytest

def test_plain(): ...
def test_on_the_shared_cluster(cluster): ...
def test_on_its_own_cluster(start_cluster): ...

@pytest.mark.slow
def test_slow(): ...

@pytest.mark.parametrize("seed", range(100))
def test_many(seed): ...

@pytest.mark.parametrize("_", [pytest.param(0, marks=getattr(pytest.mark, name)) for name in {markers}])
def test_of_another_target(_): ...
"""


@pytest.fixture
def clone(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt", "scripts/make_venv.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(ROOT / name, tmp_path / name)
    (tmp_path / "path").mkdir()
    for tool in ("touch", "echo"):
        (tmp_path / "path" / tool).symlink_to(shutil.which(tool))
    return tmp_path


def disguise(path, change):
    """Writes a Python that says of itself and its machine what `change` makes it say."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f"#!{sys.executable}\nimport platform, runpy, shutil, subprocess, sys\n{change}\n"
        "exec(sys.argv[2]) if sys.argv[1] == '-c' else runpy.run_path(sys.argv[1], run_name='__main__')\n"
    )
    path.chmod(0o755)


def install(clone, *arguments):
    command = [shutil.which("make"), "--silent", ".venv/installed-server", "INSTALL=echo pip", *arguments]
    return subprocess.run(command, cwd=clone, env={"PATH": clone / "path"}, capture_output=True, text=True)


def commands_of(clone, target):
    """What make would run for the target, once Shoal is installed."""
    made = ["--assume-old=.venv/installed-dev", "--assume-old=.venv/pyvenv.cfg"]
    make = ["make", "--dry-run", "--no-print-directory"]
    plan = subprocess.check_output(
        [*make, *made, target], cwd=clone, env={"PATH": os.environ["PATH"]}, text=True
    )
    return plan.replace("\\\n", "").splitlines()


@pytest.mark.parametrize(
    ("change", "need"),
    [
        (TOO_NEW, "needs CPython 3.11 to 3.14"),
        ("sys.version_info = (3, 10, 0)", "is CPython 3.10"),
        (MAC.format("13.6", "arm64"), "needs macOS 14 or later"),
        (MAC.format("15.1", "x86_64"), "Apple silicon, not macOS 15.1 on x86_64"),
        (LINUX.format("glibc", "2.17"), "needs glibc 2.28 or later, not glibc 2.17"),
        ("sys.exit(127)", "Name one that runs"),
    ],
)
def test_without_a_python_that_fits_one_line_says_what_is_needed(clone, change, need):
    disguise(clone / "path/python3", change)
    result = install(clone)
    ours, makes = result.stderr.splitlines()
    assert (result.returncode, result.stdout, (clone / ".venv").exists()) == (2, "", False)
    assert need in ours
    assert "***" in makes


def test_a_mac_that_fits_is_let_through(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.mac_ver", lambda: ("14.0", (), "arm64"))
    assert make_venv.obstacle() is None


@pytest.mark.slow
@pytest.mark.parametrize("named", [False, True])
def test_a_stale_environment_makes_way_for_a_python_that_fits(clone, named):
    disguise(clone / "path/python3", TOO_NEW)
    # One that would do is replaced too, if another Python is named.
    disguise(clone / ".venv/bin/python", "sys.base_prefix = '/elsewhere'" if named else TOO_NEW)
    for name in ("pyvenv.cfg", "bin/pip", "installed-server", "left-over"):
        (clone / ".venv" / name).touch()
    if not named:
        disguise(clone / "path/python3.12", "")
    arguments = [f"PYTHON={sys.executable}"] * named

    result = install(clone, *arguments)
    assert result.returncode == 0, result.stderr
    assert "pip --no-build-isolation --editable .[server]" in result.stdout
    assert not (clone / ".venv/left-over").exists()
    subprocess.run([clone / ".venv/bin/python", "-c", "import pip"], check=True)

    assert [install(clone, *each).stdout for each in (arguments, [])] == ["", ""]
    assert install(clone, "PYTHON=python3").returncode == 2
    assert (clone / ".venv/installed-server").exists()


def test_the_limits_are_those_of_the_pinned_torch():
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    assert f"torch=={make_venv.TORCH}" in pins, "look up the new torch's wheels, for scripts/make_venv.py"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["requires-python"] == f">={make_venv.dotted(make_venv.OLDEST_PYTHON)}"


def test_the_client_tests_run_with_only_loopback_and_install_nothing_beside_shoal(clone):
    shutil.copytree(ROOT / "tests/clients", clone / "tests/clients")
    commands = commands_of(clone, "test-clients")
    pip, npm = [each for each in commands if " install " in each]
    assert pip.startswith(".venv-clients/frameworks/bin/pip ")
    assert "--prefix .venv-clients/" in npm
    [pytest_command] = [each for each in commands if "pytest" in each]
    assert pytest_command.startswith("unshare --map-root-user --net ")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "wanted"),
    [("test", {"on_its_own_cluster": 1, "slow": 1, "many": 100}), ("test-quick", {"many": QUICK_CASES})],
)
def test_only_the_quick_target_leaves_out_slow_tests_and_most_of_many_cases(clone, target, wanted):
    options = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["pytest"]["ini_options"]
    markers = {line.partition(":")[0] for line in options["markers"]} - {"slow"}
    (clone / "tests/new_folder").mkdir(parents=True)
    for helper in (ROOT / "tests").glob("*.py"):
        if not helper.name.startswith("test_"):
            shutil.copy(helper, clone / "tests")
    (clone / "tests/new_folder/test_new.py").write_text(SAMPLE_TESTS.format(markers=sorted(markers)))

    [arguments] = [shlex.split(each)[1:] for each in commands_of(clone, target) if "/pytest " in each]
    command = [sys.executable, "-m", "pytest", *arguments, "--collect-only", "--quiet"]
    listing = subprocess.check_output(command, cwd=clone, text=True)
    assert Counter(re.findall(r"::test_(\w+)", listing)) == {"plain": 1, "on_the_shared_cluster": 1} | wanted
