"""Turns a row of logits into a token and its score. A chunk is one draw.

Nothing is sorted. Each filter becomes a floor under the logits, found by bisection, and the Gumbel-max draw
is made in its equivalent form: the largest weight / -log(1 - uniform).
"""

import math

import numpy as np
from llvmlite import ir
from numba import types

from shoal.worker.engine.step import NO_TOKEN
from shoal.worker.kernels.cpu.host import LANES
from shoal.worker.kernels.cpu.jit import instruction, kernel
from shoal.worker.kernels.cpu.records import DRAW, Record, draw_at, rows_at
from shoal.worker.kernels.cpu.vectors import (
    FLOATS,
    WORDS,
    Pointer,
    any_above,
    emit_splat,
    exp,
    floats,
    full,
    if_at_least,
    ints,
    load,
    max_lane,
    maximum,
    store,
    sum_lanes,
    vector,
)
from shoal.worker.kernels.noise import FIRST_MULTIPLIER, LARGEST, SECOND_MULTIPLIER

_DRAW_BYTES = DRAW.itemsize
_RUN = 64 * LANES  # float32 adds up this many weights, and float64 adds up the runs


def scratch_floats(vocab_size: int) -> int:
    return 2 * (vocab_size + 2 * LANES)


@kernel
def sample(op: Record, row: int, scratch: Pointer) -> None:
    """Fills in the draw's token, and its score if it asks. The token comes in as the given one, if any."""
    draw = draw_at(rows_at(op.rows).draws + row * _DRAW_BYTES)
    logits, size = floats(op.source) + row * op.source_stride, -(-op.width // LANES) * LANES
    for at in range(op.width, size):
        logits[at] = -math.inf
    token, draw.token = draw.token, NO_TOKEN
    plain_peak = _highest(logits, size)
    if not math.isfinite(plain_peak):
        return

    edited, weights, peak = logits, scratch + size, plain_peak
    if token == NO_TOKEN or draw.as_sampled:
        if draw.bias_count or draw.history_length or draw.banned_count or draw.allowed_words >= 0:
            edited = scratch
            for at in range(0, size, LANES):
                store(edited + at, load(logits + at))
            _adjust(draw, edited, op.width, weights)
            _forbid(draw, edited, op.width)
            peak = _highest(edited, size)
            if not math.isfinite(peak):
                return
        if draw.coldness == 0:
            best = _find(edited, peak)
            token = best if token == NO_TOKEN else token
            if draw.as_sampled:
                draw.logprob = 0.0 if token == best else -math.inf
                if draw.top > 0:
                    ints(draw.top_ids)[0], floats(draw.top_logprobs)[0] = best, 0.0
        else:
            floor, total = _filter(draw, edited, size, peak, weights)
            if token == NO_TOKEN:
                token = _race(draw, weights, size)
            if draw.as_sampled:
                _score(draw, token, edited, size, peak, draw.coldness, floor, total)
    if draw.top >= 0 and not draw.as_sampled:
        floor, coldness = np.float32(-LARGEST), np.float64(1)
        total = _weigh(logits, size, plain_peak, coldness, floor, weights)
        _score(draw, token, logits, size, plain_peak, coldness, floor, total)
    draw.token = token


@kernel
def _highest(logits: Pointer, size: int) -> float:
    """Infinite if any is NaN."""
    highest = full(-math.inf)
    for at in range(0, size, LANES):
        x = load(logits + at)
        highest = maximum(if_at_least(x, -math.inf, x, math.inf), highest)
    peak: float = max_lane(highest)
    return peak


@kernel
def _find(logits: Pointer, peak: float) -> int:
    at = 0
    while max_lane(load(logits + at)) < peak:
        at += LANES
    while logits[at] < peak:
        at += 1
    return at


@kernel
def _adjust(draw: Record, logits: Pointer, vocab_size: int, counts: Pointer) -> None:
    """Bias and penalties. An id outside the vocabulary is passed over."""
    for at in range(draw.bias_count):
        token = ints(draw.bias)[2 * at]
        if 0 <= token < vocab_size:
            logits[token] = min(logits[token] + floats(draw.bias)[2 * at + 1], LARGEST)
    history = ints(draw.history)
    for at in range(draw.history_length):
        if 0 <= history[at] < vocab_size:
            counts[history[at]] = 0
    for at in range(draw.prompt_length, draw.history_length):
        if 0 <= history[at] < vocab_size:
            counts[history[at]] += 1
    for at in range(draw.history_length):
        token = history[at]
        if 0 <= token < vocab_size and counts[token] >= 0:
            logit, count = np.float64(logits[token]), counts[token]
            logit = logit / draw.repetition_penalty if logit > 0 else logit * draw.repetition_penalty
            logit -= draw.frequency_penalty * count + (draw.presence_penalty if count else 0.0)
            logits[token], counts[token] = min(logit, LARGEST), -1


@kernel
def _forbid(draw: Record, logits: Pointer, vocab_size: int) -> None:
    for at in range(draw.banned_count):
        token = ints(draw.banned)[at]
        if 0 <= token < vocab_size:
            logits[token] = -math.inf
    if draw.allowed_words >= 0:
        for at in range(0, vocab_size, LANES):
            word = ints(draw.allowed)[at // 32] if at // 32 < draw.allowed_words else 0
            store(logits + at, _keep_allowed(load(logits + at), word >> at % 32))


@kernel
def _filter(draw: Record, logits: Pointer, size: int, peak: float, weights: Pointer) -> tuple[float, float]:
    """Returns the lowest logit that may be drawn and the weights' sum, and leaves the weights."""
    floor = np.float32(-LARGEST)
    if 0 < draw.top_k < size:
        for at in range(0, size, LANES):
            store(weights + at, 1.0)
        floor = _floor_that_holds(np.float64(draw.top_k), logits, weights, size, floor, peak)
    if draw.top_p < 1:
        total = _weigh(logits, size, peak, draw.coldness, floor, weights)
        floor = _floor_that_holds(draw.top_p * total, logits, weights, size, floor, peak)
    if draw.min_p > 0:
        floor = max(floor, np.float32(peak + math.log(min(draw.min_p, 1.0)) / draw.coldness))
    return floor, _weigh(logits, size, peak, draw.coldness, floor, weights)


@kernel
def _weigh(logits: Pointer, size: int, peak: float, coldness: float, floor: float, weights: Pointer) -> float:
    total = 0.0
    for run in range(0, size, _RUN):
        part = full(0.0)
        for at in range(run, min(run + _RUN, size), LANES):
            x = load(logits + at)
            weight = if_at_least(x, floor, exp((x - peak) * coldness), 0.0)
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
        middle = np.float32(low / 2 + high / 2)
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
def _race(draw: Record, weights: Pointer, size: int) -> int:
    winner, best, uniforms = 0, 0.0, weights + size
    for at in range(0, size, LANES):
        uniform = _uniforms(at, draw.first_key, draw.second_key)
        # -log(1 - u) is at least u, so few tokens get as far as the logarithm.
        if any_above(load(weights + at), uniform * best):
            store(uniforms, uniform)
            for lane in range(LANES):
                speed = weights[at + lane] / -math.log1p(-min(np.float64(uniforms[lane]), 1 - 2.0**-32))
                if speed > best:
                    winner, best = at + lane, speed
    return winner


@kernel
def _score(
    draw: Record,
    token: int,
    logits: Pointer,
    size: int,
    peak: float,
    coldness: float,
    floor: float,
    total: float,
) -> None:
    shift, scale = math.log(total), np.float32(coldness)
    draw.logprob = (logits[token] - peak) * scale - shift if logits[token] >= floor else -math.inf
    if draw.top == 0:
        return
    ids, kept, bar = ints(draw.top_ids), 0, np.float32(-math.inf)
    for at in range(0, size, LANES):
        if any_above(load(logits + at), bar):
            for candidate in range(at, at + LANES):
                logit = logits[candidate]
                if logit > bar and logit >= floor and (logit - peak) * scale > -math.inf:
                    kept = min(kept + 1, draw.top)
                    place = kept - 1
                    while place > 0 and logits[ids[place - 1]] < logit:
                        ids[place] = ids[place - 1]
                        place -= 1
                    ids[place] = candidate
                    bar = logits[ids[kept - 1]] if kept == draw.top else bar
    for place in range(kept):
        floats(draw.top_logprobs)[place] = (logits[ids[place]] - peak) * scale - shift


@instruction(vector, vector, types.int32)
def _keep_allowed(builder: ir.IRBuilder, logits: ir.Value, bits: ir.Value) -> ir.Value:
    own = builder.and_(emit_splat(builder, bits), WORDS([1 << lane for lane in range(LANES)]))
    return builder.select(builder.icmp_unsigned("==", own, WORDS(0)), FLOATS(-math.inf), logits)


@instruction(vector, types.int32, types.int32, types.int32)
def _uniforms(builder: ir.IRBuilder, token: ir.Value, first_key: ir.Value, second_key: ir.Value) -> ir.Value:
    """noise.py's, for LANES tokens from this one on."""

    def mix(x: ir.Value) -> ir.Value:
        for shift, multiplier in ((16, FIRST_MULTIPLIER), (13, SECOND_MULTIPLIER)):
            x = builder.mul(builder.xor(x, builder.lshr(x, WORDS(shift))), WORDS(multiplier))
        return builder.xor(x, builder.lshr(x, WORDS(16)))

    tokens = builder.add(emit_splat(builder, token), WORDS(list(range(LANES))))
    bits = mix(builder.xor(tokens, emit_splat(builder, first_key)))
    bits = mix(builder.add(bits, emit_splat(builder, second_key)))
    whole = builder.sitofp(builder.lshr(bits, WORDS(1)), FLOATS)
    return builder.fmul(builder.fadd(whole, FLOATS(0.5)), FLOATS(2.0**-31))
