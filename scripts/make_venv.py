"""Sees that .venv belongs to the Python that runs this, or prints why that Python cannot install Shoal.

The Makefile tries it with one Python after another, so it must start on old ones too.
"""

import importlib.util
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

# Where the torch of constraints.txt has wheels. No other dependency asks for more.
TORCH = "2.13.0"
OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 14)
OLDEST_MACOS, OLDEST_GLIBC = (14,), (2, 28)

VENV = Path(".venv")
IDENTITY = "import os, sys; print(os.path.realpath(sys.base_prefix), sys.version_info[:2])"


def dotted(version):
    return ".".join(map(str, version))


def numbers(version):
    return tuple(int(part) for part in version.split(".") if part.isdigit())


def obstacle():
    """What is needed and missing, in one line. The machine comes first, since no other Python mends it."""
    docker = "Use `docker compose up` instead."
    if platform.system() == "Darwin":
        release, _, processor = platform.mac_ver()
        if processor != "arm64" or numbers(release) < OLDEST_MACOS:
            return (
                f"torch {TORCH} needs macOS {dotted(OLDEST_MACOS)} or later and a Python for Apple silicon,"
                f" not macOS {release} on {processor}. {docker}"
            )
    elif platform.system() == "Linux":
        library, release = platform.libc_ver()
        if library != "glibc" or numbers(release) < OLDEST_GLIBC:
            found = f"{library} {release}" if library else "another C library"
            return f"torch {TORCH} needs glibc {dotted(OLDEST_GLIBC)} or later, not {found}. {docker}"
    kind = "free-threaded " * bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    kind += platform.python_implementation()
    if kind != "CPython" or not OLDEST_PYTHON <= sys.version_info[:2] <= NEWEST_PYTHON:
        return (
            f"Shoal needs CPython {dotted(OLDEST_PYTHON)} to {dotted(NEWEST_PYTHON)}, and {sys.executable} is"
            f" {kind} {dotted(sys.version_info[:2])}. Install one, or name it with PYTHON=/path/to/python."
        )
    if not (VENV / "bin/pip").exists() and not importlib.util.find_spec("ensurepip"):
        return f"{sys.executable} cannot make a virtual environment. Install the package python3-venv."
    return None


def identity(python):
    try:
        return subprocess.check_output([python, "-c", IDENTITY], stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return None


def main():
    reason = obstacle()
    if reason:
        print(reason)
        sys.exit(1)
    import venv

    if (VENV / "pyvenv.cfg").exists() and identity(VENV / "bin/python") != identity(sys.executable):
        print(f"Replacing {VENV}, which another Python made, with one of {sys.executable}.")
        if VENV.is_symlink():
            VENV.unlink()  # The environment that it leads to is not make's own.
        else:
            shutil.rmtree(VENV)
    if not (VENV / "bin/pip").exists():
        venv.create(VENV, symlinks=True, with_pip=True)


if __name__ == "__main__":
    main()
