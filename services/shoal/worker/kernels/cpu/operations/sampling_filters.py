"""top_k, top_p and min_p, without sorting. Each is a floor under the logits, so ties stay together.

A cheap bound first narrows the vocabulary to a few candidates, and bisection finds the floor among those.
Sizes are multiples of LANES, padded with -inf.
"""

import math

from shoal.worker.kernels.cpu.draws import PackedDraw
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.vectors import (
    Pointer,
    any_above,
    exp,
    float32,
    float64,
    full,
    if_at_least,
    load,
    max_lane,
    maximum,
    store,
    sum_lanes,
)
from shoal.worker.kernels.noise import LARGEST

_RUN = 64 * LANES  # float32 adds up this many weights, and float64 adds up the runs


@kernel
def find_floor(draw: PackedDraw, logits: Pointer, size: int, peak: float, scratch: Pointer) -> float:
    """The lowest logit that may be drawn. scratch: [2, size + LANES]"""
    floor: float = float32(-LARGEST)
    weights, candidates = scratch, scratch + (size + LANES)
    if 0 < draw.top_k < size:
        # Each lane of each run has a best token. The k-th best of those is no higher than the k-th of all.
        for run in range(0, size, _RUN):
            best = full(-math.inf)
            for at in range(run, min(run + _RUN, size), LANES):
                best = maximum(load(logits + at), best)
            store(candidates + run // _RUN * LANES, best)
        bound = _kth_highest(draw.top_k, candidates, -(-size // _RUN) * LANES, floor, peak, weights)
        logits, size = candidates, _gather(logits, size, bound, candidates)
        floor = _kth_highest(draw.top_k, logits, size, bound, peak, weights)
    if draw.top_p < 1:
        total = weigh(logits, size, peak, draw.inverse_temperature, floor, weights)
        # Even all together, tokens that are each lighter than this weigh less than top_p leaves out.
        light = min((1 - draw.top_p) * total / size, 1.0) / 2
        floor = max(floor, float32(peak + math.log(light) / draw.inverse_temperature))
        size = _gather(logits, size, floor, candidates)
        weigh(candidates, size, peak, draw.inverse_temperature, floor, weights)
        floor = _floor_that_holds(draw.top_p * total, candidates, weights, size, floor, peak)
    if draw.min_p > 0:
        floor = max(floor, float32(peak + math.log(min(draw.min_p, 1.0)) / draw.inverse_temperature))
    return floor


@kernel
def weigh(
    logits: Pointer, size: int, peak: float, inverse_temperature: float, floor: float, weights: Pointer
) -> float:
    """Writes each token's weight, which is 0 below the floor. Returns their sum."""
    total = 0.0
    for run in range(0, size, _RUN):
        part = full(0.0)
        for at in range(run, min(run + _RUN, size), LANES):
            x = load(logits + at)
            weight = if_at_least(x, floor, exp((x - peak) * inverse_temperature), 0.0)
            store(weights + at, weight)
            part = part + weight
        total += sum_lanes(part)
    return total


@kernel
def _floor_that_holds(
    wanted: float, logits: Pointer, weights: Pointer, size: int, low: float, high: float
) -> float:
    """The highest logit, from low to high, such that the tokens at or above it weigh `wanted`."""
    while low < high:
        middle = float32(low / 2 + high / 2)
        middle = middle if middle > low else high
        # Bounds jump to the nearest logits, so the search ends when one is left, not after 32 halvings.
        held, below, above_negated = 0.0, full(low), full(-high)
        for run in range(0, size, _RUN):
            part = full(0.0)
            for at in range(run, min(run + _RUN, size), LANES):
                x = load(logits + at)
                part = part + if_at_least(x, middle, load(weights + at), 0.0)
                below = maximum(if_at_least(x, middle, low, x), below)
                above_negated = maximum(if_at_least(x, middle, 0.0 - x, -high), above_negated)
            held += sum_lanes(part)
        if held >= wanted:
            low = -max_lane(above_negated)
        else:
            high = max_lane(below)
    return low


@kernel
def _kth_highest(k: int, logits: Pointer, size: int, low: float, high: float, ones: Pointer) -> float:
    for at in range(0, size, LANES):
        store(ones + at, 1.0)
    return _floor_that_holds(float64(k), logits, ones, size, low, high)


@kernel
def _gather(logits: Pointer, size: int, floor: float, kept: Pointer) -> int:
    """Copies the logits at or above the floor, in place if need be. Returns their padded number."""
    count = 0
    for at in range(0, size, LANES):
        if any_above(if_at_least(load(logits + at), floor, 1.0, 0.0), 0.0):
            for token in range(at, at + LANES):
                kept[count] = logits[token]
                count += kept[count] >= floor
    store(kept + count, -math.inf)
    return -(-count // LANES) * LANES
