"""Products with quantized weights. kernels/cpu/integer/ has the arithmetic, and the micro-kernels."""

import numpy as np
from llvmlite import ir
from numba import types

from shoal.checkpoint.quantized_matrix import BLOCK
from shoal.worker.kernels.cache_types import INTEGER_ROUNDER
from shoal.worker.kernels.cpu.activations import Epilogue
from shoal.worker.kernels.cpu.integer.form import GROUP_SIZES
from shoal.worker.kernels.cpu.integer.packing import RUN_OUTPUTS, IntegerMatrix
from shoal.worker.kernels.cpu.integer.tiles import (
    BAND_ROWS,
    CORRECTION,
    GROUP_WORDS,
    SCALE,
    TOTAL,
)
from shoal.worker.kernels.cpu.native.host import LANES, round_up
from shoal.worker.kernels.cpu.native.jit import inlined, instruction, kernel
from shoal.worker.kernels.cpu.native.mapping import mapped
from shoal.worker.kernels.cpu.native.modules import address_of, call_native
from shoal.worker.kernels.cpu.native.structs import Address, Floats, Struct
from shoal.worker.kernels.cpu.native.vectors import (
    I32,
    Pointer,
    float32,
    float_pointer,
    full,
    load,
    max_lane,
    maximum,
    prefetch,
    store_low_bytes,
    sum_lanes,
)
from shoal.worker.kernels.cpu.operations.linear import finish_rows
from shoal.worker.kernels.cpu.operations.low_rank import NO_ADAPTATION, Adaptation, add_updates
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, row_of

_ROUNDING_ROWS = 4
_ROUNDING_LEAD = 512  # floats. Another core wrote half of them, so they are slow to arrive.
_BLOCK_BYTES = 512 << 10  # a block of x should stay in the second-level cache while the weights stream by
_FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 64, 256
_TILES_TO_UNPACK = 4  # So many tiles gain more from unpacked weights than the unpacking costs.


class RoundedRows(Struct):
    """Activations in int8, in bands of up to BAND_ROWS rows, which a tile reads from start to end.

    A band's levels are [groups, its rows, group size], and its words are [groups, its rows, GROUP_WORDS].
    """

    levels: Address
    words: Floats
    width: int  # the levels that there is room for in each row
    row_words: int


def allocate_rounded_rows(rows: int, inputs: int) -> RoundedRows:
    """For a matrix of any form. An AMX tile reads a whole band, even if that runs past the last row."""
    rows, width = rows + BAND_ROWS, round_up(inputs, BLOCK)
    words = mapped((rows, width // min(GROUP_SIZES) * GROUP_WORDS))
    return RoundedRows(
        levels=mapped((rows, width), np.dtype(np.int8)), words=words, width=width, row_words=words.shape[1]
    )


@kernel
def _first_group(x: RoundedRows, band: int, row: int, group_size: int) -> tuple[int, Pointer]:
    """A row's levels and its words, if its band starts at row `band`."""
    levels = x.levels + band * x.width + (row - band) * group_size
    return levels, x.words + (band * x.row_words + (row - band) * GROUP_WORDS)


def unpacked_floats(padded_inputs: int) -> int:
    """The most that a run takes once it is unpacked: a byte for each code, and two floats for 16 of them."""
    padded_inputs += max(GROUP_SIZES)  # An AMX tile reads one group too far.
    return RUN_OUTPUTS * (padded_inputs // 4 + padded_inputs // 8)


class RoundRows(CpuOperation):
    """Rounds each row by itself, in the groups of the matrix that will multiply it."""

    source: Buffer
    target: RoundedRows
    matrix: IntegerMatrix
    by_expert: bool = False

    def scratch_floats(self) -> int:
        return self.target.width

    @kernel
    def count_chunks(self) -> int:
        return self.rows.span_count if self.by_expert else -(-self.rows.count // _ROUNDING_ROWS)

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        rows, matrix, target = self.rows, self.matrix, self.target
        start, stop = 0, rows.count  # Bands start here, and end there at the latest.
        first, end = chunk * _ROUNDING_ROWS, min((chunk + 1) * _ROUNDING_ROWS, stop)
        if self.by_expert:
            first, end, matrix = rows.spans[chunk], rows.spans[chunk + 1], matrix[rows.chosen[chunk]]
            start, stop = first, end
        size, code_of_zero = matrix.kernels.group_size, matrix.kernels.code_of_zero
        for row in range(first, end):
            x, band = row_of(self.source, row), row - (row - start) % BAND_ROWS
            (levels, words), band_rows = _first_group(target, band, row, size), min(BAND_ROWS, stop - band)
            if matrix.order or matrix.inputs < matrix.padded_inputs:
                for at in range(matrix.inputs):
                    scratch[at] = x[matrix.order[at] if matrix.order else at]
                for at in range(matrix.inputs, matrix.padded_inputs):
                    scratch[at] = 0
                x = scratch
            for at in range(0, matrix.padded_inputs, size):
                prefetch(x + (at + _ROUNDING_LEAD), size)
                _round_group(x + at, size, code_of_zero, levels + at * band_rows, words)
                words = words + band_rows * GROUP_WORDS


@inlined
def _round_group(x: Pointer, size: int, code_of_zero: int, levels: int, words: Pointer) -> None:
    sizes = totals = full(0.0)
    for at in range(0, size, LANES):
        sizes = maximum(maximum(load(x + at), 0.0 - load(x + at)), sizes)
    peak = max_lane(sizes)
    inverse = float32(127) / peak if peak > 1e-30 else float32(0)
    for at in range(0, size, LANES):
        rounded = load(x + at) * inverse + INTEGER_ROUNDER
        store_low_bytes(levels + at, rounded)
        totals = totals + (rounded - INTEGER_ROUNDER)
    total = sum_lanes(totals)
    # A NaN or an infinity among the values makes the total a NaN, and so the scale and the product.
    words[SCALE] = scale = peak * float32(1 / 127) + total * float32(0)
    words[TOTAL] = total * scale
    _store_as_int(words + CORRECTION, total * float32(-code_of_zero))


class ProjectIntegers(CpuOperation):
    """A chunk is one run of the matrix, for one block of rows. `by_expert` is as in Project."""

    source: RoundedRows
    target: Buffer
    matrix: IntegerMatrix
    epilogue: int = Epilogue.STORE
    by_expert: bool = False
    is_adapted: bool = False
    adaptation: Adaptation = NO_ADAPTATION

    def scratch_floats(self) -> int:
        return _MOST_BLOCK_ROWS * RUN_OUTPUTS + unpacked_floats(self.source.width)

    @kernel
    def count_chunks(self) -> int:
        blocks = self.rows.span_count if self.by_expert else -(-self.rows.count // _block_rows(self.matrix))
        return blocks * self.matrix.run_count

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        every, matrix = self.rows, self.matrix
        block, run, first, end = 0, chunk, 0, every.count
        if chunks > matrix.run_count:  # Divisions are slow enough to show in a small model's step.
            (block, run), blocks = divmod(chunk, matrix.run_count), chunks // matrix.run_count
            bands = -(-every.count // BAND_ROWS)  # Blocks are as even as can be, in whole bands.
            first = bands * block // blocks * BAND_ROWS
            end = min(bands * (block + 1) // blocks * BAND_ROWS, every.count)
        if self.by_expert:
            first, end, matrix = every.spans[block], every.spans[block + 1], matrix[every.chosen[block]]
            if not matrix.runs:  # This expert is not quantized.
                return
        _multiply(self, matrix, run, first, end - first, address_of(scratch))
        if self.is_adapted and every.has_adapters:
            add_updates(every, self.adaptation, (first, end, run), scratch)
        target = row_of(self.target, first), self.target.stride, end - first
        finish_rows(matrix.bias, matrix.gated, self.epilogue, scratch, target, run)


@kernel
def _block_rows(matrix: IntegerMatrix) -> int:
    fitting = _BLOCK_BYTES // matrix.inputs // BAND_ROWS * BAND_ROWS
    return min(max(fitting, _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS)


@kernel
def _multiply(op: ProjectIntegers, matrix: IntegerMatrix, run: int, first: int, rows: int, sums: int) -> None:
    """Leaves [rows, RUN_OUTPUTS] at `sums`."""
    kernels, x, inputs = matrix.kernels, op.source, matrix.padded_inputs
    packed, unpacked = matrix.runs + run * matrix.run_bytes, sums + 4 * _MOST_BLOCK_ROWS * RUN_OUTPUTS
    weights, vector_tile = packed, kernels.tile
    if kernels.unpacked_tile and rows >= _TILES_TO_UNPACK * kernels.tile_rows:
        call_native(kernels.unpack, (packed, unpacked, inputs, matrix.stream_bytes))
        weights, vector_tile = unpacked, kernels.unpacked_tile
    written = RUN_OUTPUTS // 2 if matrix.gated else RUN_OUTPUTS
    row = 0
    while row < rows:
        band = row - row % BAND_ROWS
        band_rows = min(BAND_ROWS, rows - band)
        function, count = vector_tile, band + band_rows - row
        if kernels.amx_tile and band_rows > kernels.tile_rows:
            function = kernels.amx_tile
        elif count > kernels.tile_rows:
            # Tiles are as even as can be, since a short one cannot keep the multipliers busy.
            count = -(-count // -(-count // kernels.tile_rows))
        for at in range(first + row, first + row + count):  # Otherwise each write of a result would wait.
            prefetch(row_of(op.target, at) + run * written, written)
        levels, words = _first_group(x, first + band, first + row, kernels.group_size)
        places = sums + 4 * row * RUN_OUTPUTS, weights, levels, address_of(words), unpacked
        ahead = _share_of_next_run(matrix, packed, row, count, rows)
        call_native(function, (*places, *ahead, band_rows, inputs, matrix.stream_bytes, count, row, rows))
        row += count


@kernel
def _share_of_next_run(
    matrix: IntegerMatrix, run: int, row: int, count: int, rows: int
) -> tuple[int, int, int]:
    """What a tile of `count` rows prefetches, as IntegerTile has it. The first two bands share the work."""
    parts, fetching_rows = matrix.kernels.prefetch_parts, min(rows, 2 * BAND_ROWS)
    if not parts or row >= fetching_rows:
        return 0, 0, 0
    part_bytes, records = -(-matrix.run_bytes // parts), matrix.padded_inputs // matrix.kernels.record_inputs
    start = run + matrix.run_bytes + part_bytes * row // fetching_rows
    return start, part_bytes, -(-part_bytes * count // (fetching_rows * records))


@instruction(types.void, float_pointer, types.float32)
def _store_as_int(builder: ir.IRBuilder, place: ir.Value, x: ir.Value) -> None:
    builder.store(builder.fptosi(x, I32), builder.bitcast(place, I32.as_pointer()))
