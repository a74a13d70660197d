"""Passes over one row of logits, from which the sampler's kernels are made.

A row is a tuple: its plain logits, its edited ones, and whether to read the edited ones. A rule is a tuple
too: the row's peak, 1 / temperature, the least logit that top_k and top_p keep, and log(min_p).
"""

import triton.language as tl

from shoal.worker.kernels import noise
from shoal.worker.kernels.triton.jit import INFINITY, kernel

_FIRST, _SECOND = tl.constexpr(noise.FIRST_MULTIPLIER), tl.constexpr(noise.SECOND_MULTIPLIER)


@kernel
def read(row: tl.tuple, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """NaN reads as infinity, so that it shows in the row's peak."""
    plain, edited, is_edited = row
    if is_edited:
        x = tl.load(edited + ids, ids < VOCAB, -INFINITY)
    else:
        x = tl.load(plain + ids, ids < VOCAB, -INFINITY).to(tl.float32)
    return tl.where(x == x, x, INFINITY)


@kernel
def shaped(x: tl.tensor, rule: tl.tuple) -> tl.tensor:
    """The log of a token's weight."""
    peak, inverse_temperature, floor, log_min_p = rule
    scaled = (x - peak) * inverse_temperature
    return tl.where((x >= floor) & (scaled >= log_min_p), scaled, -INFINITY)


@kernel
def likeliest_after(
    row: tl.tuple, logit: tl.tensor, token: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The next logit and its id, in the order of falling logits and then of rising ids."""
    best, found = tl.full([LANES], -INFINITY, tl.float32), tl.full([LANES], 0, tl.int32)
    for start in tl.range(0, VOCAB, LANES, loop_unroll_factor=4):  # A greedy draw spends its time here.
        ids = start + tl.arange(0, LANES)
        x = read(row, ids, VOCAB)
        better = (x > best) & ((x < logit) | ((x == logit) & (ids > token)))
        best, found = tl.where(better, x, best), tl.where(better, ids, found)
    logit, token = _winner(best, found, VOCAB)
    return logit, token


@kernel
def draw(
    row: tl.tuple, rule: tl.tuple, key: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Gumbel-max, with the noise that noise.py defines. `key` points to its two words."""
    first, second = tl.load(key).to(tl.uint32, bitcast=True), tl.load(key + 1).to(tl.uint32, bitcast=True)
    best, found = tl.full([LANES], -INFINITY, tl.float32), tl.full([LANES], 0, tl.int32)
    for start in range(0, VOCAB, LANES):
        ids = start + tl.arange(0, LANES)
        bits = (_mix(_mix(ids.to(tl.uint32) ^ first) + second) >> 1).to(tl.int32)
        u = (bits.to(tl.float32) + 0.5) * 2.0**-31
        rest = ((0x7FFFFFFF - bits).to(tl.float32) + 0.5) * 2.0**-31
        # -log1p(-u), which the interpreter lacks: a series where 1 - u would round too coarsely.
        series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
        x = shaped(read(row, ids, VOCAB), rule) - tl.log(tl.where(u < 1 / 16, series, -tl.log(rest)))
        best, found = tl.maximum(x, best), tl.where(x > best, ids, found)
    return _winner(best, found, VOCAB)[1]


@kernel
def total_weight(row: tl.tuple, rule: tl.tuple, VOCAB: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    total = tl.full([LANES], 0, tl.float32)
    for start in range(0, VOCAB, LANES):
        total += tl.exp(shaped(read(row, start + tl.arange(0, LANES), VOCAB), rule))
    return tl.sum(total, 0)


@kernel
def floor_for(
    row: tl.tuple, rule: tl.tuple, wanted: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """The highest logit at and above which the tokens weigh `wanted`.

    At an inverse temperature of 0, each token weighs 1. This is a bisection, in place of a sort. Each bound
    moves on to a logit that occurs, so it takes few passes.
    """
    high, inverse_temperature, low, _ = rule
    peak = high
    while low < high:
        # With no lower bound yet, it looks ever further below the peak.
        middle = tl.where(low == -INFINITY, high - (peak - high) - 8, low * 0.5 + high * 0.5)
        middle = tl.where((middle > low) & (middle <= high), middle, high)
        weight = tl.full([LANES], 0, tl.float32)
        above, below = tl.full([LANES], INFINITY, tl.float32), tl.full([LANES], -INFINITY, tl.float32)
        for start in range(0, VOCAB, LANES):
            x = read(row, start + tl.arange(0, LANES), VOCAB)
            own_weight = tl.where(inverse_temperature == 0, 1, tl.exp((x - peak) * inverse_temperature))
            weight += tl.where(x >= middle, own_weight, 0)
            above = tl.minimum(above, tl.where(x >= middle, x, INFINITY))
            below = tl.maximum(below, tl.where(x < middle, x, -INFINITY))
        if tl.sum(weight, 0) >= wanted:
            low = tl.min(above, 0)
        else:
            high = tl.max(below, 0)
    return low


@kernel
def _winner(best: tl.tensor, found: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    peak = tl.max(best, 0)
    return peak, tl.min(tl.where(best == peak, found, VOCAB), 0)


@kernel
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * _FIRST
    x = (x ^ x >> 13) * _SECOND
    return x ^ x >> 16
