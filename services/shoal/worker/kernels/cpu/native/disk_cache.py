"""Keeps compiled kernels on the disk. A cache that is damaged or cannot be written costs only time."""

import logging
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
import xxhash
from filelock import FileLock

from shoal.worker.host.threads import kernel_cache_folder
from shoal.worker.kernels.checksums import is_intact, record_checksum
from shoal.worker.kernels.cpu.native.host import TARGET

log = logging.getLogger(__name__)

# All of this back end, and the modules beside it, from which kernels take a few constants.
_SOURCES = [*Path(__file__).parents[1].rglob("*.py"), *Path(__file__).parents[2].glob("*.py")]

_NOT_CACHED = "the kernels are not cached, so the next start compiles them again: %s"
_COMPILE_SECONDS = 120  # After waiting so long for another process, a worker compiles for itself.


def load_or_compile(make_dispatcher: Callable[[], Any], signature: Any) -> Any:
    """Returns a Numba dispatcher that holds the code for `signature`."""
    dispatcher = make_dispatcher()
    try:
        _compile_through(_folder(), dispatcher, signature)
    except OSError as error:
        log.warning(_NOT_CACHED, error)
        if not dispatcher.signatures:  # Otherwise only the saving failed.
            dispatcher = make_dispatcher()
            dispatcher.compile(signature)
    return dispatcher


def load_or_make(key: str, make: Callable[[], bytes]) -> bytes:
    """For machine code that does not come from Numba. `key` tells it from all other such code."""
    file = _folder() / f"{xxhash.xxh3_64_hexdigest(key.encode())}.o"
    with suppress(OSError):
        if is_intact(file):
            return file.read_bytes()
    code = make()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        # Another worker may be reading the file, so it is replaced and never rewritten.
        partial = file.with_suffix(f".{uuid.uuid4().hex}")
        partial.write_bytes(code)
        record_checksum(partial.replace(file))
    except OSError as error:
        log.warning(_NOT_CACHED, error)
    return code


def _folder() -> Path:
    """Each version of the sources, on each kind of processor, gets a folder of its own.

    Numba's cache watches only the file of the function itself, and processes that write different versions
    at once can mix them up.
    """
    version = xxhash.xxh3_64(f"{TARGET} {numba.__version__} {llvmlite.__version__}".encode())
    for source in sorted(_SOURCES):
        version.update(source.read_bytes())
    return kernel_cache_folder() / version.hexdigest()


def _compile_through(folder: Path, dispatcher: Any, signature: Any) -> None:
    own_folder = _enable_caching(dispatcher, folder)

    def files() -> list[Path]:
        return list(own_folder.glob("*.nb[ic]"))  # Numba's index, and the code that it points to.

    with ExitStack() as stack:
        if not files() or not all(map(is_intact, files())):
            with suppress(OSError):  # Of workers that start together, one compiles for all.
                stack.enter_context(FileLock(folder / "lock", timeout=_COMPILE_SECONDS))
            for file in files():
                if not is_intact(file):
                    log.warning("%s is damaged, so the kernels are compiled again", file)
                    file.unlink(missing_ok=True)
        dispatcher.compile(signature)
        if dispatcher.stats.cache_misses:
            for file in files():
                record_checksum(file)


def _enable_caching(dispatcher: Any, folder: Path) -> Path:
    """Returns the subfolder that Numba chose. Its other locators would fall back to unversioned folders."""
    config: Any = numba.config
    usual = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES
    config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = str(folder), "UserProvidedCacheLocator"
    try:
        dispatcher.enable_caching()
    except RuntimeError:
        raise OSError(f"cannot write in {folder}") from None
    finally:
        config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = usual
    return Path(dispatcher.stats.cache_path)
