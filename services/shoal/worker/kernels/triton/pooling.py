"""Turns the rows of each input into one: their mean, or their maximum.

The order of a mean's sum depends only on the rows' distances from the first, so not on the rest of the step.
"""

import torch
import triton.language as tl

from shoal.common.pooling import PoolingMode
from shoal.worker.kernels.triton.jit import INFINITY, UNFUSED, ceil_div, kernel, row_stride

_ROWS, _COLUMNS = 32, 64  # in one turn of a program's loop


def pool_rows(x: torch.Tensor, firsts: torch.Tensor, ends: torch.Tensor, mode: PoolingMode) -> torch.Tensor:
    """A row for each run of x's rows, from a first up to its end. An empty run is padding."""
    assert len(ends) == len(firsts), "the step has no ends, because its model does not pool every row"
    out, size = x.new_empty(len(firsts), x.shape[1]), x.shape[1]
    _pool_rows[(len(firsts), ceil_div(size, _COLUMNS))](
        x, firsts, ends, out, mode == PoolingMode.MAX, row_stride(x), size, _ROWS, _COLUMNS, **UNFUSED
    )
    return out


@kernel
def _pool_rows(
    x: tl.tensor,
    firsts: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    MAXIMUM: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    NEUTRAL: tl.constexpr = -INFINITY if MAXIMUM else 0.0
    first, end = tl.load(firsts + tl.program_id(0)), tl.load(ends + tl.program_id(0))
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    held = tl.full([ROWS, COLUMNS], NEUTRAL, tl.float32)
    for start in range(first, end, ROWS):
        rows = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (rows < end) & (columns[None, :] < SIZE)
        values = tl.load(x + rows * ROW_STRIDE + columns[None, :], inside, NEUTRAL).to(tl.float32)
        held = tl.maximum(held, values, tl.PropagateNan.ALL) if MAXIMUM else held + values
    if MAXIMUM:  # tl.max would hide a NaN, and so turn an overflow into a vector that looks right.
        pooled = tl.max(held, 0) + tl.sum(tl.where(held == held, 0, held), 0)
    else:
        pooled = tl.sum(held, 0) / tl.maximum(end - first, 1)
    tl.store(out + tl.program_id(0).to(tl.int64) * SIZE + columns, pooled, columns < SIZE)
