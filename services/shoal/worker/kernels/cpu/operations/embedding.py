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
from shoal.worker.kernels.cpu.native.vectors import Pointer, float32, floats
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
    if key == Key.TOKEN_TYPE:
        return rows.token_types[row] if rows.has_token_types else 0  # type: ignore[no-any-return]
    return rows.positions[row] if key == Key.POSITION else rows.tokens[row]  # type: ignore[no-any-return]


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
        return unpacked_floats(self.table.padded_inputs)

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        table, kernels, scale = self.table, self.table.kernels, float32(self.scale)
        for row in chunk_rows(self.rows, chunk):
            index = _index(self.rows, self.key, row)
            run, target = table.runs + index // RUN_OUTPUTS * table.run_bytes, row_of(self.target, row)
            call_native(kernels.unpack, (run, address_of(scratch), table.padded_inputs))
            for column in range(table.inputs):
                value = _unpacked_weight(kernels, scratch, index % RUN_OUTPUTS, column) * scale
                at = table.order[column] if table.order else column
                target[at] = value if self.key == Key.TOKEN else target[at] + value


@kernel
def _unpacked_weight(kernels: FormKernels, run: Pointer, output: int, column: int) -> float:
    """integer/form.py has the layout."""
    inputs, group_size = kernels.record_inputs, kernels.group_size
    record, at = address_of(run) + column // inputs * kernels.unpacked_record_bytes, column % inputs
    quad = record + (output // LANES * inputs + at) // 4 * QUAD_BYTES
    level = types.int8(_load_byte(quad + output % LANES * 4 + at % 4) - kernels.code_of_zero)
    scales = floats(record + RUN_OUTPUTS * inputs) + (at // group_size * RUN_OUTPUTS + output)
    offset = scales[inputs // group_size * RUN_OUTPUTS] if kernels.has_offsets else float32(0)
    weight: float = float32(level) * scales[0] + offset
    return weight


@instruction(types.int8, types.int64)
def _load_byte(builder: ir.IRBuilder, place: ir.Value) -> ir.Value:
    return builder.load(builder.inttoptr(place, ir.IntType(8).as_pointer()))
