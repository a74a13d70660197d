"""Turns a row of logits into a token and its score. A chunk is one draw.

A token's weight is exp((logit - peak) / temperature). The Gumbel-max draw is made in an equivalent form that
needs few logarithms: the token drawn has the largest weight / -log(1 - uniform).
"""

import math

from llvmlite import ir
from numba import types

from shoal.worker.engine.step import NO_TOKEN
from shoal.worker.kernels.cpu.draws import PackedDraw
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.jit import instruction, kernel
from shoal.worker.kernels.cpu.native.vectors import (
    FLOATS,
    WORDS,
    Pointer,
    any_above,
    emit_splat,
    float32,
    float64,
    full,
    if_at_least,
    load,
    max_lane,
    maximum,
    store,
    vector,
)
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, row_of
from shoal.worker.kernels.cpu.operations.sampling_filters import find_floor, weigh
from shoal.worker.kernels.noise import FIRST_MULTIPLIER, LARGEST, SECOND_MULTIPLIER


class Sample(CpuOperation):
    logits: Buffer
    draws: PackedDraw  # one for each row

    def scratch_floats(self) -> int:
        return 3 * (self.logits.width + 2 * LANES)

    @kernel
    def count_chunks(self) -> int:
        return self.rows.count

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        _sample(self.draws[chunk], row_of(self.logits, chunk), self.logits.width, scratch)


@kernel
def _sample(draw: PackedDraw, logits: Pointer, vocab_size: int, scratch: Pointer) -> None:
    """Fills in the draw's token, and its score if it asks for one."""
    size = -(-vocab_size // LANES) * LANES
    for at in range(vocab_size, size):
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
            _adjust(draw, edited, vocab_size, weights)
            _forbid(draw, edited, vocab_size)
            peak = _highest(edited, size)
            if not math.isfinite(peak):
                return
        if draw.inverse_temperature == 0:
            best = _find(edited, peak)
            token = best if token == NO_TOKEN else token
            if draw.as_sampled:
                draw.logprob = 0.0 if token == best else -math.inf
                if draw.top > 0:
                    draw.top_ids[0], draw.top_logprobs[0] = best, 0.0
        else:
            floor = find_floor(draw, edited, size, peak, weights)
            total = weigh(edited, size, peak, draw.inverse_temperature, floor, weights)
            if token == NO_TOKEN:
                token = _gumbel_max(draw, weights, size)
            if draw.as_sampled:
                _score(draw, token, edited, size, peak, draw.inverse_temperature, floor, total)
    floor = float32(-LARGEST)
    if draw.wants_confidence:
        inverse_temperature = draw.inverse_temperature if draw.inverse_temperature else float64(1)
        total = weigh(logits, size, plain_peak, inverse_temperature, floor, weights)
        draw.confidence = min(weights[token] / total, 1.0)
    if draw.top >= 0 and not draw.as_sampled:
        inverse_temperature = float64(1)
        total = weigh(logits, size, plain_peak, inverse_temperature, floor, weights)
        _score(draw, token, logits, size, plain_peak, inverse_temperature, floor, total)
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
def _adjust(draw: PackedDraw, logits: Pointer, vocab_size: int, counts: Pointer) -> None:
    """Bias and penalties. An id outside the vocabulary is passed over."""
    for at in range(draw.bias_count):
        token = draw.biased[at]
        if 0 <= token < vocab_size:
            logits[token] = min(logits[token] + draw.biases[at], LARGEST)
    history = draw.history
    for at in range(draw.history_length):
        if 0 <= history[at] < vocab_size:
            counts[history[at]] = 0
    for at in range(draw.prompt_length, draw.history_length):
        if 0 <= history[at] < vocab_size:
            counts[history[at]] += 1
    for at in range(draw.history_length):
        token = history[at]
        if 0 <= token < vocab_size and counts[token] >= 0:
            logit, count = float64(logits[token]), counts[token]
            logit = logit / draw.repetition_penalty if logit > 0 else logit * draw.repetition_penalty
            logit -= draw.frequency_penalty * count + (draw.presence_penalty if count else 0.0)
            logits[token], counts[token] = min(logit, LARGEST), -1


@kernel
def _forbid(draw: PackedDraw, logits: Pointer, vocab_size: int) -> None:
    for at in range(draw.banned_count):
        token = draw.banned[at]
        if 0 <= token < vocab_size:
            logits[token] = -math.inf
    if draw.allowed_words >= 0:
        for at in range(0, vocab_size, LANES):
            word = draw.allowed[at // 32] if at // 32 < draw.allowed_words else 0
            store(logits + at, _keep_allowed(load(logits + at), word >> at % 32))


@kernel
def _gumbel_max(draw: PackedDraw, weights: Pointer, size: int) -> int:
    winner, best, uniforms = 0, 0.0, weights + size
    for at in range(0, size, LANES):
        if not any_above(load(weights + at), 0.0):
            continue
        uniform = _uniforms(at, draw.first_key, draw.second_key)
        # -log(1 - u) is at least u, so few tokens get as far as the logarithm.
        if any_above(load(weights + at), uniform * best):
            store(uniforms, uniform)
            for lane in range(LANES):
                speed = weights[at + lane] / -math.log1p(-min(float64(uniforms[lane]), 1 - 2.0**-32))
                if speed > best:
                    winner, best = at + lane, speed
    return winner


@kernel
def _score(
    draw: PackedDraw,
    token: int,
    logits: Pointer,
    size: int,
    peak: float,
    inverse_temperature: float,
    floor: float,
    total: float,
) -> None:
    shift, scale = math.log(total), float32(inverse_temperature)
    draw.logprob = (logits[token] - peak) * scale - shift if logits[token] >= floor else -math.inf
    if draw.top == 0:
        return
    ids, kept, bar = draw.top_ids, 0, float32(-math.inf)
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
        draw.top_logprobs[place] = (logits[ids[place]] - peak) * scale - shift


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
