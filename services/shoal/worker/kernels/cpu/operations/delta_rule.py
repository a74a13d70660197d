"""Gated DeltaNet's memory.

Tokens pass through the memory one at a time, in the same arithmetic wherever a step begins or ends. The usual
form for prompts multiplies blocks of tokens at once, and its bits would depend on where the blocks fall. On a
CPU that form would save little, since a strip of the memory stays in the L1 cache for a whole prompt.
"""

import math

from shoal.models.spec import DELTA_NET_EPSILON
from shoal.worker.engine.step import NO_STATE
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.jit import inlined, kernel
from shoal.worker.kernels.cpu.native.structs import Floats, Struct
from shoal.worker.kernels.cpu.native.vectors import (
    Pointer,
    Vector,
    first_lanes,
    float64,
    fma,
    full,
    load,
    prefetch,
    store,
    sum_lanes,
)
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, chunk_rows, row_of
from shoal.worker.kernels.cpu.states import STRIP, StatePart, part_in_slot

assert STRIP == 2 * LANES, "the kernels hold a strip's row in two vectors"

# The numbers that each row has for each value head. Q and K stay as they are, and these factors norm them.
FACTORS = 4
_QUERY_FACTOR, _KEY_FACTOR, _DECAY, _STRENGTH = range(FACTORS)
# A stronger decay erases the memory anyway, and would leave subnormal numbers, which are slow to use.
_LEAST_LOG_DECAY = -40.0
_ROWS_AHEAD = 3  # for prefetching, since a head's rows lie too far apart for the processor to foresee them


class DeltaHeads(Struct):
    """The rows of `qkv` have every head of Q, then of K, and then of V."""

    qkv: Buffer
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int


class ComputeDeltaFactors(CpuOperation):
    heads: DeltaHeads
    controls: Buffer
    decay_rates: Floats
    decay_bias: Floats
    target: Buffer  # [rows, value_heads * FACTORS]

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        heads, size = self.heads, self.heads.key_size
        group_size = heads.value_heads // heads.key_heads
        for row in chunk_rows(self.rows, chunk):
            qkv, controls = row_of(heads.qkv, row), row_of(self.controls, row)
            for key_head in range(heads.key_heads):
                query_factor = _inverse_length(qkv + key_head * size, size) / math.sqrt(size)
                key_factor = _inverse_length(qkv + (heads.key_heads + key_head) * size, size)
                for head in range(key_head * group_size, (key_head + 1) * group_size):
                    x = float64(controls[heads.value_heads + head] + self.decay_bias[head])
                    log_decay = self.decay_rates[head] * (max(x, 0.0) + math.log1p(math.exp(-abs(x))))
                    factors = row_of(self.target, row) + head * FACTORS
                    factors[_QUERY_FACTOR], factors[_KEY_FACTOR] = query_factor, key_factor
                    factors[_DECAY] = 0.0 if log_decay < _LEAST_LOG_DECAY else math.exp(log_decay)
                    factors[_STRENGTH] = 1 / (1 + math.exp(-float64(controls[head])))


class DeltaRule(CpuOperation):
    """A chunk is one value head, for all the rows of one sequence."""

    heads: DeltaHeads
    factors: Buffer
    state: StatePart
    target: Buffer

    def scratch_floats(self) -> int:
        return (self.heads.key_size + 1) * STRIP

    @kernel
    def count_chunks(self) -> int:
        return self.rows.sequence_count * self.heads.value_heads

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        sequence, head = divmod(chunk, self.heads.value_heads)
        for column in range(0, self.heads.value_size, STRIP):
            _run_strip(self, sequence, head, column, scratch)


@inlined
def _run_strip(op: DeltaRule, sequence: int, head: int, column: int, scratch: Pointer) -> None:
    """One pass over the strip for each row updates it, reads it with the query, and recalls the next key."""
    rows, heads, size, stride = op.rows, op.heads, op.heads.key_size, op.heads.qkv.stride
    first_row, end_row = rows.starts[sequence], rows.starts[sequence + 1]
    strip_floats, strips = size * STRIP, -(-heads.value_size // STRIP)
    in_memory = (head * strips + column // STRIP) * strip_floats
    query = row_of(heads.qkv, first_row) + head * heads.key_heads // heads.value_heads * size
    key = query + heads.key_heads * size
    in_values = head * heads.value_size + column
    value = row_of(heads.qkv, first_row) + (2 * heads.key_heads * size + in_values)

    strip = part_in_slot(op.state, rows.state_sources[sequence]) + in_memory
    if rows.state_sources[sequence] == NO_STATE:
        strip = scratch
        for at in range(0, strip_floats, LANES):
            store(strip + at, full(0.0))
    # The next strip follows this one in memory. Each of the first two passes fetches half of it.
    next_strip, low, high = strip + strip_floats, full(0.0), full(0.0)
    for at in range(size):
        prefetch(next_strip + at * LANES, LANES)
        low = fma(key[at], load(strip + at * STRIP), low)
        high = fma(key[at], load(strip + (at * STRIP + LANES)), high)
    ahead = next_strip + size * LANES

    for row in range(first_row, end_row):
        factors, slot = row_of(op.factors, row) + head * FACTORS, rows.state_targets[row]
        updated = scratch if slot == NO_STATE else part_in_slot(op.state, slot) + in_memory
        next_key = key + stride if row + 1 < end_row else key
        decay = full(factors[_DECAY])
        change_low, change_high = (
            _change(load(value), low, factors),
            _change(load(value + LANES), high, factors),
        )
        low = high = read_low = read_high = full(0.0)
        for at in range(size):
            prefetch(ahead + at * LANES, LANES)
            k, q, next_k = full(key[at]), full(query[at]), full(next_key[at])
            new_low = fma(k, change_low, load(strip + at * STRIP) * decay)
            new_high = fma(k, change_high, load(strip + (at * STRIP + LANES)) * decay)
            store(updated + at * STRIP, new_low)
            store(updated + (at * STRIP + LANES), new_high)
            read_low, read_high = fma(q, new_low, read_low), fma(q, new_high, read_high)
            low, high = fma(next_k, new_low, low), fma(next_k, new_high, high)

        # A head's last strip may be narrower, and the columns after it are another thread's.
        target, columns = row_of(op.target, row) + in_values, heads.value_size - column
        written = target if columns >= STRIP else scratch + strip_floats
        store(written, read_low * factors[_QUERY_FACTOR])
        store(written + LANES, read_high * factors[_QUERY_FACTOR])
        if columns < STRIP:
            for at in range(columns):
                target[at] = written[at]
        if row + _ROWS_AHEAD < end_row:
            prefetch(query + _ROWS_AHEAD * stride, size)
            prefetch(key + _ROWS_AHEAD * stride, size)
            prefetch(value + _ROWS_AHEAD * stride, STRIP)
        strip, query, key, value = updated, query + stride, next_key, value + stride


@kernel
def _change(value: Vector, recalled: Vector, factors: Pointer) -> Vector:
    """What the key, before its norm, adds to the memory. `recalled` is from before the norm and the decay."""
    error = value - recalled * (factors[_KEY_FACTOR] * factors[_DECAY])
    return error * (factors[_STRENGTH] * factors[_KEY_FACTOR])


@kernel
def _inverse_length(x: Pointer, size: int) -> float:
    squares = full(0.0)
    for at in range(0, size, LANES):
        part = first_lanes(load(x + at), size - at, 0.0)
        squares = fma(part, part, squares)
    return 1 / math.sqrt(sum_lanes(squares) + DELTA_NET_EPSILON)
