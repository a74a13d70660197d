"""Memory straight from the system."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np

from shoal.checkpoint.tensors import FLOAT32, Tensor
from shoal.common.errors import SetupError
from shoal.models.parameters import Shape
from shoal.worker.kernels.cpu.native.structs import address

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
