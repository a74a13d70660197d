"""Sets the process up for torch and Numba, which read their environment once, on import."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from shoal.common.settings import WorkerSettings
from shoal.process.cores import usable_cores


def thread_count(settings: WorkerSettings) -> int:
    return settings.threads or usable_cores()


def prepare_process(settings: WorkerSettings) -> None:
    threads = str(thread_count(settings))
    os.environ.update(OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads)
    # Nothing multiplies matrices with numpy, whose pool would start a spinning thread per core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # By default an OpenMP thread spins for milliseconds, on a core that another worker needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    with suppress(OSError):  # Then the kernels are not cached, which is logged as they compile.
        os.environ["NUMBA_CACHE_DIR"] = str(kernel_cache_folder())


def kernel_cache_folder() -> Path:
    """The first writable place for compiled kernels. They are code, so never a folder of another user's.

    Raises OSError if no place is writable.
    """
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    for name in (os.environ.get("NUMBA_CACHE_DIR"), f"{cache_home}/shoal/kernels"):
        if name and not name.startswith("~") and _is_writable(Path(name)):
            return Path(name)
    temporary = Path(tempfile.gettempdir(), f"shoal-kernels-{os.getuid()}")
    if _is_writable(temporary) and temporary.lstat().st_uid == os.getuid():
        return temporary
    return Path(tempfile.mkdtemp(prefix="shoal-kernels-"))


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
