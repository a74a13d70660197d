"""Triton's cache of compiled kernels, made to outlast a damaged file and a full disk."""

import json
import logging
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from triton.runtime.cache import FileCacheManager

from shoal.common.errors import SetupError
from shoal.worker.kernels.checksums import is_intact, record_checksum

log = logging.getLogger(__name__)


class CheckedCache(FileCacheManager):  # type: ignore[misc]
    """One kernel's files. Triton makes it, as TRITON_CACHE_MANAGER says, and compiles what it lacks."""

    cache_dir: str

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self._overrides = override  # Files that a developer wrote by hand have no checksums.
        with suppress(OSError):  # Only making the folder can fail. `put` then finds another folder.
            super().__init__(key, override, dump)

    def has_file(self, filename: str) -> bool:
        file = Path(self.cache_dir, filename)
        return file.exists() if self._overrides else is_intact(file)

    def get_group(self, filename: str) -> dict[str, str] | None:
        """All of a kernel's files, or none. Triton itself would go on with those that are left."""
        if not (listing := self.get_file(f"__grp__{filename}")):
            return None
        group: dict[str, str] = json.loads(Path(listing).read_bytes())["child_paths"]
        return group if all(is_intact(Path(each)) for each in group.values()) else None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        """Triton loads a kernel only from files, so where the cache is full they go to a temporary folder."""
        with suppress(OSError):
            return self._put(data, filename)
        try:
            self.cache_dir = str(Path(_spare_folder().name, self.key))
            return self._put(data, filename)
        except OSError as error:
            raise SetupError(
                f"Triton has no room for its kernels, in its cache or in the temporary folder: {error};"
                " set TRITON_CACHE_DIR"
            ) from None

    def _put(self, data: object, filename: str) -> str:
        path: str = super().put(data, filename)
        record_checksum(Path(path))
        return path


@cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    log.warning("Triton's cache cannot be written, so the next start compiles the kernels again")
    return tempfile.TemporaryDirectory(prefix="shoal-triton-")
