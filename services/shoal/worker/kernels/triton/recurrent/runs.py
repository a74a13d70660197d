"""How the recurrent kernels read a step's runs, which layout.py describes."""

import triton.language as tl

from shoal.worker.kernels.triton import layout
from shoal.worker.kernels.triton.jit import kernel

RUN_WORDS = tl.constexpr(layout.RUN_WORDS)


@kernel
def load_run(runs: tl.tensor, run: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its first row, its number of rows, and the state slot that it starts from, which is negative for none.

    A row or a slot is then multiplied by a stride, so both have 64 bits.
    """
    words = runs + run * RUN_WORDS
    return tl.load(words).to(tl.int64), tl.load(words + 1), tl.load(words + 2).to(tl.int64)
