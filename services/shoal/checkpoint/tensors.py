"""Tensors on the host, in the checkpoint's own type. numpy has no bfloat16, so those are held as uint16."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Tensor = NDArray[Any]

BFLOAT16: np.dtype[Any] = np.dtype(np.uint16)
FLOAT16: np.dtype[Any] = np.dtype(np.float16)
FLOAT32: np.dtype[Any] = np.dtype(np.float32)
_INFINITY_BITS = {BFLOAT16: 0x7F80, FLOAT16: 0x7C00, FLOAT32: 0x7F80_0000}


class Cut(NamedTuple):
    """A run of a tensor's rows (axis 0) or of a matrix's columns (axis 1)."""

    axis: int
    start: int
    stop: int

    def of(self, tensor: Tensor) -> Tensor:
        return (tensor[:, self.start : self.stop] if self.axis else tensor[self.start : self.stop]).copy()


def widen(tensor: Tensor) -> NDArray[np.float32]:
    if tensor.dtype == BFLOAT16:
        return (tensor.astype(np.uint32) << 16).view(np.float32)
    return tensor.astype(np.float32, copy=False)


def powers_of_two(exponents: Tensor, bias: int) -> Tensor:
    """2 ** (exponent - bias), in bfloat16, which holds each exactly. The exponent 255 stands for a NaN."""
    if exponents.max() == 255:
        raise ValueError("holds a NaN")
    powers = (2.0 ** (np.arange(255) - bias)).astype(np.float32)
    return (powers.view(np.uint32) >> 16).astype(BFLOAT16).take(exponents)


def is_finite(tensor: Tensor) -> bool:
    """Whether no value is a NaN or an infinity. Unlike np.isfinite, it takes bfloat16 and makes no copy.

    As an integer, a positive NaN is above infinity, which is above every number. A negative one is the same
    with the sign bit set, so it is the largest when the integers are unsigned.
    """
    size, infinity = tensor.itemsize, _INFINITY_BITS[tensor.dtype]
    largest_positive, largest_negative = (
        int(tensor.view(f"i{size}").max()),
        int(tensor.view(f"u{size}").max()),
    )
    return largest_positive < infinity and largest_negative < infinity + (1 << 8 * size - 1)


def join(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Concatenates the parts. Parts of different types meet in float32, which holds them all exactly."""
    if len({part.dtype for part in parts}) > 1:
        parts = [widen(part) for part in parts]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)
