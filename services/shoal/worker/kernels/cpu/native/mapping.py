"""Memory straight from the system."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np

from shoal.checkpoint.tensors import FLOAT32, Tensor
from shoal.common.errors import SetupError
from shoal.models.parameters import Shape
from shoal.worker.kernels.cpu.native.host import round_up
from shoal.worker.kernels.cpu.native.structs import address
from shoal.worker.kernels.cpu.native.vectors import CACHE_LINE

_HUGE_PAGE = 2 << 20


def mapped(shape: Shape, dtype: np.dtype[Any] = FLOAT32) -> Tensor:
    """Zeros that take memory only once touched, in huge pages where there are any, and give it all back."""
    size = math.prod(shape) * dtype.itemsize
    try:
        memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise SetupError(f"cannot reserve {size / 1e6:,.0f} MB of memory: {error.strerror}") from None
    if size >= _HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(memory, np.uint8)
    start = -address(raw) % _HUGE_PAGE
    return raw[start : start + size].view(dtype).reshape(shape)


class Slabs:
    """Puts arrays of zeros end to end in large mappings, so that small ones fill huge pages too."""

    def __init__(self, slab_bytes: int) -> None:
        self.slab_bytes, self._slab, self._used = slab_bytes, np.empty(0, np.uint8), 0

    def take(self, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self._used + size > len(self._slab):
            self._slab, self._used = mapped((max(size, self.slab_bytes),), np.dtype(np.uint8)), 0
        taken = self._slab[self._used : self._used + size]
        self._used += round_up(size, CACHE_LINE)
        return taken.view(dtype).reshape(shape)

    def clear(self) -> None:
        """Starts the last mapping afresh. No array that was taken may be used again."""
        self._slab[: self._used], self._used = 0, 0
