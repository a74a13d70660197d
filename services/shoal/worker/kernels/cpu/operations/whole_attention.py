"""An encoder's attention, straight from the rows of Q, K and V. No later step needs them, so none is cached.

A chunk is one head, for one span of a sequence's rows. Everything is transposed, so that a lane is a query:
the softmax then needs no sums across lanes, and no query can affect another. Keys are taken in partitions
that stay in the first-level cache, and each rescales the results of those before it.
"""

import math

from llvmlite import ir

from shoal.models.spec import Attention, ModelSpec
from shoal.worker.kernels.cpu.native.host import LANES, TILE_ROWS
from shoal.worker.kernels.cpu.native.jit import instruction, kernel
from shoal.worker.kernels.cpu.native.vectors import (
    FLOATS,
    Pointer,
    emit_exp2,
    emit_maximum,
    fma,
    full,
    load,
    maximum,
    prefetch,
    store,
    transpose,
    vector,
)
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, row_of
from shoal.worker.kernels.cpu.tiles import BAND_COLUMNS, adding_band_tile, band_tile

SPAN_ROWS = 256
_PARTITION = 64  # keys. It fixes the order of the sums, so it is the same on every processor.
_LEAD = 24  # rows. They lie too far apart for a processor to foresee.
# After a band's weighted values come two more lines: each query's highest score, and the sum of its weights.
_PEAK, _TOTAL, _EXTRA_LINES = 0, 1, 2


def attends_in_place(spec: ModelSpec) -> bool:
    """Whether K and V are just the columns that the product wrote, for every layer, as in BERT."""
    return spec.bidirectional and all(
        each
        == Attention(
            heads=each.heads,
            kv_heads=each.heads,
            head_size=each.head_size,
            scale=each.scale,
            rope=None,
            qkv_bias=each.qkv_bias,
            output_bias=each.output_bias,
        )
        for each in spec.attentions.values()
    )


class AttendInPlace(CpuOperation):
    queries: Buffer
    keys: Buffer
    values: Buffer
    target: Buffer
    heads: int
    head_size: int
    padded_head_size: int
    scale: float

    def scratch_floats(self) -> int:
        padded = self.padded_head_size
        return SPAN_ROWS * (2 * padded + _EXTRA_LINES) + _PARTITION * (2 * padded + BAND_COLUMNS)

    @kernel
    def count_chunks(self) -> int:
        return self.rows.span_count * self.heads

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        rows, padded = self.rows, self.padded_head_size
        span, head = divmod(chunk, self.heads)
        first, end, column = rows.spans[span], rows.spans[span + 1], head * self.head_size
        lines, sequence = padded + _EXTRA_LINES, rows.sequences[first]

        queries = scratch  # [bands, padded, BAND_COLUMNS]
        mixed = queries + SPAN_ROWS * padded  # [bands, lines, BAND_COLUMNS]
        keys = mixed + SPAN_ROWS * lines  # [_PARTITION, padded]
        values = keys + _PARTITION * padded
        scores = values + _PARTITION * padded  # [_PARTITION, BAND_COLUMNS]

        for row in range(first, end, LANES):  # Scores are in units of log 2, whose powers are quicker.
            _gather(self.queries, row, min(LANES, end - row), column, padded, self.scale / math.log(2), keys)
            band, lane = divmod(row - first, BAND_COLUMNS)
            for at in range(0, padded, LANES):
                transpose(
                    queries + ((band * padded + at) * BAND_COLUMNS + lane), BAND_COLUMNS, keys + at, padded
                )
            own = mixed + (band * lines * BAND_COLUMNS + lane)
            for line in range(lines):
                store(own + line * BAND_COLUMNS, -math.inf if line == padded + _PEAK else 0.0)

        for start in range(rows.starts[sequence], rows.starts[sequence + 1], _PARTITION):
            count = min(_PARTITION, rows.starts[sequence + 1] - start)
            _gather(self.keys, start, count, column, padded, 1.0, keys)
            _gather(self.values, start, count, column, padded, 1.0, values)
            for at in range(0, end - first, BAND_COLUMNS):
                panels = -(-min(BAND_COLUMNS, end - first - at) // LANES)
                band_memory = queries + at * padded, scores, mixed + at * lines
                _attend_band(self, band_memory, panels, keys, values, count)

        for row in range(first, end, LANES):
            band, lane = divmod(row - first, BAND_COLUMNS)
            _write(
                self, mixed + (band * lines * BAND_COLUMNS + lane), row, min(LANES, end - row), column, keys
            )


@kernel
def _gather(x: Buffer, first: int, count: int, column: int, padded: int, scale: float, out: Pointer) -> None:
    """Copies one head of some rows. If they are fewer than LANES, rows of zeros follow."""
    factor = full(scale)
    for row in range(count):
        source = row_of(x, first + row) + column
        prefetch(source + _LEAD * x.stride, padded)
        for at in range(0, padded, LANES):
            store(out + (row * padded + at), load(source + at) * factor)
    for at in range(count * padded, LANES * padded, LANES):
        store(out + at, 0.0)


@kernel
def _attend_band(
    op: AttendInPlace,
    memory: tuple[Pointer, Pointer, Pointer],
    panels: int,
    keys: Pointer,
    values: Pointer,
    count: int,
) -> None:
    """Adds one partition of `count` keys to the results of one band of queries."""
    (queries, scores, mixed), size, padded = memory, op.head_size, op.padded_head_size
    for key in range(0, count, TILE_ROWS):
        height = min(TILE_ROWS, count - key)
        band_tile(
            (scores + key * BAND_COLUMNS, BAND_COLUMNS, keys + key * padded, padded, height, panels),
            1,
            queries,
            size,
        )
    for lane in range(0, panels * LANES, LANES):
        _weigh(scores + lane, count, mixed + lane, padded)
    for line in range(0, size, TILE_ROWS):
        height = min(TILE_ROWS, size - line)
        adding_band_tile(
            (mixed + line * BAND_COLUMNS, BAND_COLUMNS, values + line, 1, height, panels),
            padded,
            scores,
            count,
        )


@kernel
def _weigh(scores: Pointer, count: int, mixed: Pointer, padded: int) -> None:
    """Turns LANES queries' scores into weights, and brings their earlier results to the same peak."""
    peaks, totals = mixed + (padded + _PEAK) * BAND_COLUMNS, mixed + (padded + _TOTAL) * BAND_COLUMNS
    peak, other = load(peaks), load(scores + (count - 1) * BAND_COLUMNS)
    for at in range(
        0, (count - 1) * BAND_COLUMNS, 2 * BAND_COLUMNS
    ):  # Two chains do not wait for each other.
        peak, other = maximum(load(scores + at), peak), maximum(load(scores + (at + BAND_COLUMNS)), other)
    peak, total = maximum(other, peak), full(0.0)
    for at in range(0, count * BAND_COLUMNS, BAND_COLUMNS):
        weights = _weight(load(scores + at) - peak)
        store(scores + at, weights)
        total = total + weights
    shrinking = _weight(load(peaks) - peak)
    store(peaks, peak)
    store(totals, fma(load(totals), shrinking, total))
    for at in range(0, padded * BAND_COLUMNS, BAND_COLUMNS):
        store(mixed + at, load(mixed + at) * shrinking)


@instruction(vector, vector)
def _weight(builder: ir.IRBuilder, below_peak: ir.Value) -> ir.Value:
    """The floor is too small to change a sum, and keeps products from the slow range of subnormal floats."""
    return emit_exp2(builder, emit_maximum(builder, FLOATS(-64.0), below_peak))


@kernel
def _write(op: AttendInPlace, mixed: Pointer, first: int, count: int, column: int, by_row: Pointer) -> None:
    """The results of up to LANES queries."""
    size, padded = op.head_size, op.padded_head_size
    inverse = 1.0 / load(mixed + (padded + _TOTAL) * BAND_COLUMNS)
    for at in range(0, padded * BAND_COLUMNS, BAND_COLUMNS):
        store(mixed + at, load(mixed + at) * inverse)
    for at in range(0, padded, LANES):
        transpose(by_row + at, padded, mixed + at * BAND_COLUMNS, BAND_COLUMNS)
    whole_vectors = size - size % LANES  # A vector past the head's end would reach another thread's head.
    for row in range(count):
        source, target = by_row + row * padded, row_of(op.target, first + row) + column
        for at in range(0, whole_vectors, LANES):
            store(target + at, load(source + at))
        for at in range(whole_vectors, size):
            target[at] = source[at]
