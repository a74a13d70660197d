"""Sets the process up for torch and Numba, which read their environment once, on import."""

import gc
import os
from pathlib import Path

from platformdirs import user_cache_path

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
    # A step of hundreds of streams makes more objects than Python's usual 700, and frees them a step later.
    # Collections in between would find nothing, and would promote those objects to older generations.
    gc.set_threshold(20_000)


def kernel_cache_folder() -> Path:
    """Where compiled kernels are kept. If it cannot be written, a worker warns and compiles at each start."""
    return Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_path("shoal") / "kernels").expanduser()
