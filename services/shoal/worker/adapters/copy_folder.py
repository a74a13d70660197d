"""The folder of one worker's copies of adapters, beside those of the user's other workers.

A worker holds a lock for as long as it lives, so the others can tell what a killed worker has left behind.
"""

import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from shoal.common.errors import SetupError

_NAME_BYTES = 8


class CopyFolder:
    """Every call may block, and any thread may make it. Nothing is written before the first copy."""

    def __init__(self) -> None:
        self._own: tuple[Path, FileLock] | None = None
        self._opening = threading.Lock()

    def add(self, files: Iterable[Path], fingerprint: str) -> Path:
        """Gives a new folder with copies of the files."""
        own = self._open()
        try:
            copy = Path(tempfile.mkdtemp(prefix=f"{fingerprint}-", dir=own))
            try:
                for file in files:
                    shutil.copyfile(file, copy / file.name)
            except OSError:
                remove(copy)
                raise
        except OSError as error:
            raise SetupError(f"cannot copy the adapter to {own}: {error}") from None
        return copy

    def copies_of(self, fingerprint: str) -> list[Path]:
        """What the user's workers on this host have, the killed ones included. Any may be incomplete."""
        return _find(f"*/{fingerprint}-*")

    def remove_abandoned(self) -> None:
        for lock_file in {each.with_suffix(".lock") for each in _find("[0-9a-f]" * 2 * _NAME_BYTES + "*")}:
            with suppress(OSError), FileLock(lock_file, blocking=False):  # Its Timeout is an OSError.
                remove(lock_file.with_suffix(""))
                lock_file.unlink()

    def close(self) -> None:
        if self._own:
            (folder, lock), self._own = self._own, None
            remove(folder)
            with suppress(OSError):
                Path(lock.lock_file).unlink()
            lock.release()

    def _open(self) -> Path:
        with self._opening:
            if self._own and not self._own[0].is_dir():
                self.close()  # Someone has emptied the cache.
            self._own = self._own or _lock_a_new_folder()
            return self._own[0]


def remove(copy: Path) -> None:
    shutil.rmtree(copy, ignore_errors=True)


def _lock_a_new_folder() -> tuple[Path, FileLock]:
    reasons = []
    for root in _roots():
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _is_own(root):
                raise OSError("it belongs to another user")
            folder = root / secrets.token_hex(_NAME_BYTES)
            lock = FileLock(folder.with_suffix(".lock"), thread_local=False)
            lock.acquire(timeout=10)  # first, so that no other worker takes the new folder for abandoned
            folder.mkdir()
        except OSError as error:
            reasons.append(f"{root} ({error.strerror or error})")
        else:
            return folder, lock
    raise SetupError(
        f"the worker keeps a copy of each adapter, and cannot write in {' or '.join(reasons)};"
        " set XDG_CACHE_HOME to a folder that it can write in"
    )


def _roots() -> list[Path]:
    """The cache comes first, since a temporary folder may be in memory, and is emptied by the system."""
    roots = [user_cache_path("shoal") / "adapters"]
    with suppress(OSError):  # A read-only file system has no temporary folder.
        roots.append(Path(tempfile.gettempdir(), f"shoal-adapters-{os.getuid()}"))
    return roots


def _find(pattern: str) -> list[Path]:
    found: list[Path] = []
    for root in _roots():
        with suppress(OSError):  # The root may not exist, and a worker may be removing its folder.
            found += root.glob(pattern) if _is_own(root) else ()
    return found


def _is_own(root: Path) -> bool:
    return root.lstat().st_uid == os.getuid()
