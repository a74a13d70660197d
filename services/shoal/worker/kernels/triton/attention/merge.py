"""Attention's partial results, and the kernel that merges those of split tiles.

A query's partial result covers some of its keys. It is the peak score, the total of the weights
2 ** (score - peak), and the sum of the values by those weights.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl

from shoal.models.spec import Attention
from shoal.worker.kernels.triton import layout
from shoal.worker.kernels.triton.attention.tilings import padded_width
from shoal.worker.kernels.triton.jit import ceil_div, kernel

NO_PEAK = tl.constexpr(-1e30)  # Finite, so that a query that sees no key gets no NaN.

# For each program that keeps the device busy. The largest tiles need two thirds of this, if all are split.
_BYTES_FOR_A_PROGRAM = 96 << 10
_VALUES = 2048  # that a program merges at once
_LOG2_E = tl.constexpr(math.log2(math.e))
_MERGE_WORDS = tl.constexpr(layout.MERGE_WORDS)


class Partials(NamedTuple):
    """Room for one layer's partial results. Every layer and every step uses the same memory."""

    sums: torch.Tensor  # [partials, heads, value size]
    weights: torch.Tensor  # [partials, heads, 2]: the peak and the total

    @classmethod
    def within(cls, memory: torch.Tensor, attention: Attention) -> "Partials":
        count = len(memory) // (attention.heads * (attention.value_size + 2))
        shape = count, attention.heads
        return cls(
            memory[: math.prod(shape) * attention.value_size].view(*shape, attention.value_size),
            memory[len(memory) - math.prod(shape) * 2 :].view(*shape, 2),
        )


def partial_bytes(programs: int) -> int:
    """The memory for partial results, on a device that is kept busy by that many programs."""
    return programs * _BYTES_FOR_A_PROGRAM


def merge(
    partials: Partials,
    merges: torch.Tensor,
    sinks: torch.Tensor | None,
    out: torch.Tensor,
    programs: int,
    in_order: bool,
) -> None:
    """Writes the listed rows of `out`. `in_order` folds their results one by one, as a whole tile does."""
    (_, heads, size), count = partials.sums.shape, len(merges) // layout.MERGE_WORDS
    width = padded_width(size)
    at_once = 1 if in_order else max(1, _VALUES // width)
    # Few rows are listed in most steps, so there is no program for each row that might be.
    grid = heads, min(count, ceil_div(programs, heads))
    # Without a limit, some versions of ptxas spill to stay within 64 registers.
    launch = {"maxnreg": 128, "enable_fp_fusion": not in_order}
    _merge[grid](*partials, merges, sinks, out, count, heads, size, width, at_once, **launch)


@kernel
def _merge(
    partial_sums: tl.tensor,
    partial_weights: tl.tensor,
    merges: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    merge_count: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    head, number, dimensions = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)[None, :]
    while tl.load(merges + number * _MERGE_WORDS + 2, number < merge_count, 0) > 0:  # Padding comes last.
        words = merges + number * _MERGE_WORDS
        row, first, count = tl.load(words).to(tl.int64), tl.load(words + 1), tl.load(words + 2)
        peak, total, mixed = no_result(1, WIDTH)
        for start in tl.range(0, count, AT_ONCE, num_stages=4):
            partials = start + tl.arange(0, AT_ONCE)
            at, real = (first + partials) * HEADS + head, partials < count
            peaks = tl.load(partial_weights + 2 * at, real, NO_PEAK)
            totals = tl.load(partial_weights + 2 * at + 1, real, 0)
            sums = tl.load(
                partial_sums + at[:, None] * SIZE + dimensions, real[:, None] & (dimensions < SIZE), 0
            )
            if AT_ONCE > 1:
                highest = tl.max(peaks, 0, keep_dims=True)
                rescale = tl.exp2(peaks - highest)
                peaks, totals = highest, tl.sum(totals * rescale, 0, keep_dims=True)
                sums = tl.sum(sums * rescale[:, None], 0, keep_dims=True)
            peak, total, mixed = fold(peak, total, mixed, peaks, totals, sums)
        attended = finish(peak, total, mixed, sinks, head + tl.arange(0, 1))
        tl.store(out + (row * HEADS + head) * SIZE + dimensions, attended, dimensions < SIZE)
        number += tl.num_programs(1)


@kernel
def no_result(QUERIES: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The result of no keys. Folding it with another, on either side, changes no bit of that one."""
    peak, total = tl.full([QUERIES], NO_PEAK, tl.float32), tl.full([QUERIES], 0, tl.float32)
    return peak, total, tl.full([QUERIES, WIDTH], 0, tl.float32)


@kernel
def fold(
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
    next_mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One result from two. It goes element by element, so its bits do not depend on a kernel's layout."""
    higher = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - higher), tl.exp2(next_peak - higher)
    return higher, total * old + next_total * new, mixed * old[:, None] + next_mixed * new[:, None]


@kernel
def finish(
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor, sinks: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    """The attended values, from the result of all keys."""
    if sinks is not None:  # A sink is one more key, whose V is zeros.
        total += tl.exp2(tl.load(sinks + heads) * _LOG2_E - peak)
    return mixed / total[:, None]
