"""The micro-kernel for Intel's matrix unit: 16 rows times one run of weights.

AMX multiplies a group at a time, and vector instructions scale its results. Data passes between the two only
through memory, and slowly. So the work is a pipeline: while one panel's group is multiplied, the other's
result is stored, and the result before that joins the sums. Taking the panels in turn also spaces the tile
instructions out, which makes them a third quicker while the core's other hyperthread is busy.

The first tile of a block of rows unpacks the run, and the later tiles find it unpacked. Signed bytes need no
unpacking.
"""

import ctypes
import struct
import sys
from functools import cache
from itertools import product

from llvmlite import ir
from numba.core import cgutils

from shoal.worker.kernels.cpu.integer.dots import I8
from shoal.worker.kernels.cpu.integer.form import PANELS, QUAD_BYTES, Form
from shoal.worker.kernels.cpu.integer.records import Record, advance, record_at
from shoal.worker.kernels.cpu.integer.tiles import (
    BAND_ROWS,
    SCALE,
    TOTAL,
    IntegerTile,
    emit_add_group,
    emit_prefetch_ahead,
    group_of_rows,
    group_word,
    prefetch_parts,
    sum_place,
)
from shoal.worker.kernels.cpu.native.host import FEATURES, LANES
from shoal.worker.kernels.cpu.native.jit import call
from shoal.worker.kernels.cpu.native.vectors import CACHE_LINE, FLOATS, I64, WORDS, emit_load, emit_store

_DOTS, _WEIGHTS, _X = (0, 1), (2, 3), 4  # tile registers, by panel
_DOTS_BYTES = BAND_ROWS * LANES * 4
_REGISTER_ROWS = 14  # whose sums stay in registers, which leaves four for the operands
_LEAD = 3  # records. A tile cannot be loaded until the stores that wrote it have reached the cache.
_RING = 8  # records. A lone tile reuses so many, which stay in the first-level cache.


@cache
def may_use_amx() -> bool:
    """Linux lets a process use the tile registers only after it has asked."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    if sys.platform != "linux" or not {"amx-int8", "avx512vnni"} <= FEATURES:
        return False
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


def emit_amx_tile(builder: ir.IRBuilder, form: Form, tile: IntegerTile) -> None:
    stages = _Stages(builder, form, tile)
    with cgutils.for_range(builder, I64(_LEAD)) as loop:
        stages.unpack(loop.index)
    for panel in range(PANELS):
        stages.multiply(I64(0), 0, panel)
    stages.store(0)
    with cgutils.for_range(builder, stages.records) as loop:
        emit_prefetch_ahead(builder, tile, prefetch_parts(form), loop.index)
        stages.unpack(builder.add(loop.index, I64(_LEAD)))
        for group, panel in product(range(form.record_groups), range(PANELS)):
            # After the last group, this multiplies whatever follows in memory, and nothing reads the result.
            records_on, next_group = divmod(group + 1, form.record_groups)
            stages.multiply(builder.add(loop.index, I64(records_on)), next_group, panel)
            stages.store(1 - panel)
            stages.add_to_sums(loop.index, group, panel)
    stages.finish()


class _Stages:
    def __init__(self, builder: ir.IRBuilder, form: Form, tile: IntegerTile) -> None:
        self._builder, self._form, self._tile = builder, form, tile
        self.records = builder.udiv(tile.inputs, I64(form.record_inputs))
        self._records_to_unpack = builder.select(
            builder.icmp_signed("==", tile.first_row, I64(0)), self.records, I64(0)
        )
        is_lone = builder.icmp_signed("<=", tile.block_rows, I64(BAND_ROWS))
        self._ring_mask = builder.select(is_lone, I64(_RING - 1), I64(-1))
        self._dots = cgutils.alloca_once(builder, I8, PANELS * _DOTS_BYTES)
        self._dots.align = CACHE_LINE
        self._sums = {}
        for row, panel in product(range(BAND_ROWS), range(PANELS)):
            in_memory = builder.bitcast(sum_place(builder, tile, row, panel), FLOATS.as_pointer())
            self._sums[row, panel] = (
                cgutils.alloca_once(builder, FLOATS) if row < _REGISTER_ROWS else in_memory
            )
            builder.store(FLOATS(0.0), self._sums[row, panel])
        shapes = cgutils.global_constant(
            builder, "shapes", cgutils.make_bytearray(_tile_shapes(form.group_size))
        )
        self._amx("ldtilecfg", builder.bitcast(shapes, I8.as_pointer()))

    def unpack(self, record: ir.Value) -> None:
        if self._form.signed:
            return
        with self._builder.if_then(self._builder.icmp_signed("<", record, self._records_to_unpack)):
            record_at(self._builder, self._form, self._tile.run, record).unpack_to(self._unpacked(record))

    def multiply(self, record: ir.Value, group: int, panel: int) -> None:
        size = self._form.group_size
        if panel == 0:
            x, _ = group_of_rows(self._builder, self._form, self._tile, record, group)
            self._amx("tileloadd64", I8(_X), x, I64(size))
        quads = self._unpacked(record).place("codes", panel, 0, group * size // 4)
        self._amx("tileloadd64", I8(_WEIGHTS[panel]), quads, I64(QUAD_BYTES))
        self._amx("tilezero", I8(_DOTS[panel]))
        self._amx("tdpbssd", I8(_DOTS[panel]), I8(_X), I8(_WEIGHTS[panel]))

    def store(self, panel: int) -> None:
        self._amx("tilestored64", I8(_DOTS[panel]), self._stored_dots(panel, 0), I64(LANES * 4))

    def add_to_sums(self, record: ir.Value, group: int, panel: int) -> None:
        builder = self._builder
        _, words = group_of_rows(builder, self._form, self._tile, record, group)
        numbers = [self._unpacked(record).numbers(name, panel, group) for name in self._form.numbers]
        for row in range(BAND_ROWS):
            dots, total = emit_load(builder, self._stored_dots(panel, row), WORDS), self._sums[row, panel]
            own = [group_word(builder, words, row, word) for word in (SCALE, TOTAL)]
            builder.store(
                _now(builder, emit_add_group(builder, builder.load(total), dots, numbers, own)), total
            )

    def finish(self) -> None:
        for (row, panel), total in self._sums.items():
            emit_store(
                self._builder, sum_place(self._builder, self._tile, row, panel), self._builder.load(total)
            )
        self._amx("tilerelease")

    def _unpacked(self, record: ir.Value) -> Record:
        if self._form.signed:
            return record_at(self._builder, self._form, self._tile.run, record)
        place = self._builder.and_(record, self._ring_mask)
        return record_at(self._builder, self._form.unpacked(signed=True), self._tile.unpacked, place)

    def _stored_dots(self, panel: int, row: int) -> ir.Value:
        return advance(self._builder, self._dots, panel * BAND_ROWS + row, LANES * 4)

    def _amx(self, name: str, *values: ir.Value) -> None:
        call(self._builder, f"llvm.x86.{name}", ir.VoidType(), *values)


def _now(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Has a vector computed at this point. LLVM would put that off, and run out of registers meanwhile."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], True)


def _tile_shapes(group_size: int) -> bytes:
    """What ldtilecfg reads: palette 1, then each register's bytes in a row, then its rows."""
    shapes = dict.fromkeys(_DOTS, (LANES * 4, BAND_ROWS)) | dict.fromkeys(
        _WEIGHTS, (QUAD_BYTES, group_size // 4)
    )
    shapes[_X] = group_size, BAND_ROWS
    widths, heights = zip(*(shapes.get(register, (0, 0)) for register in range(16)), strict=True)
    return struct.pack("<B15x16H16B", 1, *widths, *heights)
