"""What every kernel's file needs from Triton."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from shoal.common import page_hashes

PAGE_SIZE = tl.constexpr(page_hashes.PAGE_SIZE)
INFINITY = tl.constexpr(float("inf"))
# The compiler may fuse a multiplication with an addition for only some of a tile's rows, and a row's bits
# would then depend on its place in the batch. Kernels that wait for memory lose nothing by forbidding that.
UNFUSED = {"enable_fp_fusion": False}


def kernel(function: Callable[..., object]) -> Any:
    """triton.jit, except that no value of an `int` argument can make it compile again in mid-step."""
    varying = [name for name, kind in function.__annotations__.items() if kind is int]
    return triton.jit(function, do_not_specialize=varying)


def row_stride(rows: torch.Tensor) -> int:
    """Rows may be some columns of wider ones. The kernels take each row's own values to be adjacent."""
    assert rows.shape[1] == 1 or rows.stride(1) == 1, rows.stride()
    return rows.stride(0)


def power_of_two(least: int) -> int:
    """The smallest one that is no less than `least`. Triton's tiles must have such sizes."""
    return 1 << (least - 1).bit_length()


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)
