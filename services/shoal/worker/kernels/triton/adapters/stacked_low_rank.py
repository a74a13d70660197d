"""What the rows' adapters add to a product by experts or by heads.

A pair is a row and one of its experts or heads. Few pairs share both their slot and their member of the
stack, so each has programs of its own, which use no tensor cores. A pair's bits depend on no other.
"""

from dataclasses import dataclass

import torch
import triton.language as tl

from shoal.worker.kernels.triton.adapters import matrix_slots, stack_slots
from shoal.worker.kernels.triton.adapters.stack_slots import HeldStack
from shoal.worker.kernels.triton.jit import UNFUSED, ceil_div, kernel, row_stride

_VECTOR, _HEADER_WORDS = tl.constexpr(matrix_slots.VECTOR), tl.constexpr(stack_slots.HEADER_WORDS)
_RANKS, _RUN = 16, 256  # A program takes so many ranks at once, by so many inputs or outputs.


@dataclass(frozen=True)
class ShrunkPairs:
    """A stack's update for one step, between the shrink and the expand."""

    sums: torch.Tensor  # [rows, pairs of a row, the most rank], in float32
    stack: HeldStack
    row_slots: torch.Tensor
    choices: torch.Tensor | None

    def expand_onto(self, out: torch.Tensor, shares: torch.Tensor | None = None) -> torch.Tensor:
        """`out` has all pairs' outputs, packed. If there are `shares`, they weigh the pairs' updates."""
        self._launch(out, shares, None)
        return out

    def expand_apart(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """For a product that applies its activation itself: the updates, and which pairs have one."""
        pairs = self.sums.shape[0] * self.sums.shape[1]
        updates = self.sums.new_empty(pairs, self.stack.layout.outputs, dtype=dtype)
        is_updated = self.sums.new_zeros(pairs, dtype=torch.bool)
        self._launch(updates, None, is_updated)
        return updates, is_updated

    def _launch(
        self, out: torch.Tensor, shares: torch.Tensor | None, is_updated: torch.Tensor | None
    ) -> None:
        sizes, (rows, pairs, _) = self.stack.layout, self.sums.shape
        assert out.is_contiguous()
        assert out.numel() == rows * pairs * sizes.outputs, (out.shape, sizes)
        tensors = (self.sums, self.stack.words, self.row_slots, self.choices, shares, out, is_updated)
        _expand_pairs[(rows * pairs, ceil_div(sizes.outputs, _RUN))](
            *tensors, sizes, pairs, _RANKS, _RUN, **UNFUSED
        )


def shrink_pairs(
    x: torch.Tensor, stack: HeldStack, row_slots: torch.Tensor, choices: torch.Tensor | None = None
) -> ShrunkPairs:
    """A row of x has the inputs of each of its pairs side by side, or those that they all share.

    `row_slots` is as in RowGroups. `choices` has each row's experts. Without it, a row has every member.
    """
    sizes = stack.layout
    pairs = sizes.members if choices is None else choices.shape[1]
    assert x.shape[1] in (sizes.inputs, pairs * sizes.inputs), (x.shape, sizes)
    sums = x.new_empty(len(x), pairs, sizes.most_rank, dtype=torch.float32)
    strides = row_stride(x), sizes.inputs if x.shape[1] > sizes.inputs else 0
    _shrink_pairs[(len(x) * pairs, ceil_div(sizes.most_rank, _RANKS))](
        x, stack.words, row_slots, choices, sums, sizes, pairs, *strides, _RANKS, _RUN, **UNFUSED
    )
    return ShrunkPairs(sums, stack, row_slots, choices)


@kernel
def _shrink_pairs(
    x: tl.tensor,
    slots: tl.tensor,
    row_slots: tl.tensor,
    choices: tl.tensor,
    shrunk: tl.tensor,
    LAYOUT: tl.constexpr,
    PAIRS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    PAIR_STRIDE: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The grid is pairs and runs of RANKS. It writes scales * down(x)."""
    pair, scales, rank, member = _load_pair(slots, row_slots, choices, LAYOUT, PAIRS)
    if tl.program_id(1) * RANKS >= rank:
        return
    ranks = tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    own_x = x + pair // PAIRS * ROW_STRIDE + pair % PAIRS * PAIR_STRIDE
    downs = (scales + LAYOUT.members * rank).to(x.dtype) + (member * rank + ranks[:, None]) * LAYOUT.inputs
    sums = tl.full([RANKS, DEPTH], 0, tl.float32)
    for first in range(0, LAYOUT.inputs, DEPTH):
        inputs = first + tl.arange(0, DEPTH)[None, :]
        weights = tl.load(downs + inputs, (ranks[:, None] < rank) & (inputs < LAYOUT.inputs), 0.0)
        sums += weights.to(tl.float32) * tl.load(own_x + inputs, inputs < LAYOUT.inputs, 0.0).to(tl.float32)
    scale = tl.load(scales + member * rank + ranks, ranks < rank, 0).to(tl.float32, bitcast=True)
    tl.store(shrunk + pair * LAYOUT.most_rank + ranks, tl.sum(sums, 1) * scale, ranks < rank)


@kernel
def _expand_pairs(
    shrunk: tl.tensor,
    slots: tl.tensor,
    row_slots: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    is_updated: tl.tensor,
    LAYOUT: tl.constexpr,
    PAIRS: tl.constexpr,
    RANKS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """The grid is pairs and runs of OUTPUTS. It adds to `out`, or with `is_updated`, writes and marks."""
    pair, scales, rank, member = _load_pair(slots, row_slots, choices, LAYOUT, PAIRS)
    if rank == 0:
        return
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    real, downs = columns < LAYOUT.outputs, (scales + LAYOUT.members * rank).to(out.dtype)
    ups = downs + (member * LAYOUT.outputs + LAYOUT.members * LAYOUT.inputs + columns[:, None]) * rank
    sums = tl.full([OUTPUTS, RANKS], 0, tl.float32)
    for turn in range((rank + RANKS - 1) // RANKS):
        ranks = turn * RANKS + tl.arange(0, RANKS)[None, :]
        weights = tl.load(ups + ranks, real[:, None] & (ranks < rank), 0.0)
        sums += weights.to(tl.float32) * tl.load(shrunk + pair * LAYOUT.most_rank + ranks, ranks < rank, 0.0)
    update, at = tl.sum(sums, 1), out + pair * LAYOUT.outputs + columns
    if shares is not None:
        update *= tl.load(shares + pair).to(tl.float32)
    if is_updated is None:
        update += tl.load(at, real, 0.0).to(tl.float32)
    else:
        tl.store(is_updated + pair, True, tl.program_id(1) == 0)
    tl.store(at, update, real)


@kernel
def _load_pair(
    slots: tl.tensor, row_slots: tl.tensor, choices: tl.tensor, LAYOUT: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's pair, its slot's scales, its rank, which is 0 without an update, and its member."""
    pair = tl.program_id(0).to(tl.int64)
    slot = tl.load(row_slots + pair // PAIRS).to(tl.int64) - 1
    header = slots + slot * LAYOUT.words
    rank = tl.load(header, slot >= 0, 0) * _VECTOR
    member = pair % PAIRS if choices is None else tl.load(choices + pair, rank > 0, 0).to(tl.int64)
    return pair, header + _HEADER_WORDS, rank, member
