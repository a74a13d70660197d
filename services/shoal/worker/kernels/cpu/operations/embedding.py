"""Looks rows up in a table of embeddings."""

from enum import IntEnum

from llvmlite import ir
from numba import types

from shoal.worker.kernels.cpu.integer.form import QUAD_BYTES
from shoal.worker.kernels.cpu.integer.kernels import FormKernels
from shoal.worker.kernels.cpu.integer.packing import RUN_OUTPUTS, IntegerMatrix
from shoal.worker.kernels.cpu.native.host import LANES, STREAMS, WIDEST_TILE
from shoal.worker.kernels.cpu.native.jit import instruction, kernel
from shoal.worker.kernels.cpu.native.modules import address_of, call_native
from shoal.worker.kernels.cpu.native.vectors import (
    FLOATS,
    I32,
    I64,
    Pointer,
    emit_splat,
    float32,
    floats,
    store,
    vector,
)
from shoal.worker.kernels.cpu.operations.integer_linear import unpacked_floats
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, RowSet, chunk_rows, row_of
from shoal.worker.kernels.cpu.packing import PackedMatrix
from shoal.worker.kernels.cpu.tiles import widen_pair


class Key(IntEnum):
    """What a row is looked up by. A token's embedding is stored, and the others are added to it."""

    TOKEN = 0
    POSITION = 1
    TOKEN_TYPE = 2


@kernel
def _index(rows: RowSet, key: int, row: int) -> int:
    if key == Key.TOKEN_TYPE and not rows.has_token_types:
        return 0
    indices = rows.tokens if key == Key.TOKEN else rows.positions if key == Key.POSITION else rows.token_types
    index: int = indices[row]
    return index


class Embed(CpuOperation):
    """An embedding is one lane of a panel of a packed matrix, which lets a tied model keep a single copy."""

    table: PackedMatrix
    target: Buffer
    key: int = Key.TOKEN
    scale: float = 1.0

    def scratch_floats(self) -> int:
        return 2 * LANES

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        table, scale = self.table, float32(self.scale)
        for row in chunk_rows(self.rows, chunk):
            index = _index(self.rows, self.key, row)
            panel, lane, target = index // LANES, index % LANES, row_of(self.target, row)
            for pair in range((table.inputs + 1) // 2):
                plane = panel % WIDEST_TILE * STREAMS + pair % STREAMS
                run = table.planes + (plane * table.groups + panel // WIDEST_TILE) * table.run_bytes
                widen_pair(scratch, table.format, run, pair // STREAMS)
                for half in range(2):
                    value, at = scratch[half * LANES + lane] * scale, 2 * pair + half
                    target[at] = value if self.key == Key.TOKEN else target[at] + value


class EmbedIntegers(CpuOperation):
    """The same for a quantized table. It unpacks the run that holds an embedding, and picks that out."""

    table: IntegerMatrix
    target: Buffer
    key: int = Key.TOKEN
    scale: float = 1.0

    def scratch_floats(self) -> int:
        return self.table.padded_inputs + unpacked_floats(self.table.padded_inputs)

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        table, scale, adds, unpacked_run = self.table, float32(self.scale), self.key != Key.TOKEN, -1
        embedding, unpacked = scratch, address_of(scratch + table.padded_inputs)
        for row in chunk_rows(self.rows, chunk):
            run, output = divmod(_index(self.rows, self.key, row), RUN_OUTPUTS)
            if run != unpacked_run:  # Neighbouring positions share a run.
                places = table.runs + run * table.run_bytes, unpacked
                call_native(table.kernels.unpack, (*places, table.padded_inputs, table.stream_bytes))
                unpacked_run = run
            _pick_out(table.kernels, unpacked, output, table.inputs, embedding)
            target = row_of(self.target, row)
            for column in range(table.inputs):
                at, value = table.order[column] if table.order else column, embedding[column] * scale
                target[at] = target[at] + value if adds else value


@kernel
def _pick_out(kernels: FormKernels, run: int, output: int, count: int, embedding: Pointer) -> None:
    """The weights of one output of an unpacked run, in whole records. integer/form.py has the layout."""
    inputs, group_size, code_of_zero = kernels.record_inputs, kernels.group_size, kernels.code_of_zero
    groups = inputs // group_size
    for number in range(-(-count // inputs)):
        record = run + number * kernels.unpacked_record_bytes
        codes = record + output // LANES * inputs // 4 * QUAD_BYTES + output % LANES * 4
        for group in range(groups):
            numbers = floats(record + RUN_OUTPUTS * inputs) + (group * RUN_OUTPUTS + output)
            scale, offset = numbers[0], numbers[groups * RUN_OUTPUTS] if kernels.has_offsets else float32(0)
            for at in range(group * group_size, (group + 1) * group_size, LANES):
                levels = _load_levels(codes + at // 4 * QUAD_BYTES, code_of_zero)
                store(embedding + (number * inputs + at), levels * scale + offset)


@instruction(vector, types.int64, types.int8)
def _load_levels(builder: ir.IRBuilder, first_quad: ir.Value, code_of_zero: ir.Value) -> ir.Value:
    """One output's levels for LANES inputs, which are a word in each of several quads."""
    words = ir.VectorType(I32, LANES // 4)(ir.Undefined)
    for quad in range(LANES // 4):
        place = builder.inttoptr(builder.add(first_quad, I64(quad * QUAD_BYTES)), I32.as_pointer())
        words = builder.insert_element(words, builder.load(place), I32(quad))
    zeros = emit_splat(builder, code_of_zero)
    return builder.sitofp(builder.sub(builder.bitcast(words, zeros.type), zeros), FLOATS)
