"""The micro-kernel for Intel's matrix unit: 16 rows times one run of weights.

AMX multiplies a group at a time, and vector instructions scale its results. Data passes between the two only
through memory, and slowly. So the work is a pipeline: while one group is unpacked, an earlier one is
multiplied, the one before that is stored, and a still earlier one joins the sums.

The first tile of a block of rows unpacks the run, and the later tiles find it unpacked.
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
from shoal.worker.kernels.cpu.integer.records import Record, advance, each_record, record_at, store
from shoal.worker.kernels.cpu.integer.tiles import (
    CACHE_LINE,
    SCALE,
    TOTAL,
    Tile,
    emit_add_group,
    emit_prefetch,
    fence,
    group_word,
    prefetch_streams,
    sum_place,
)
from shoal.worker.kernels.cpu.native.host import FEATURES, LANES
from shoal.worker.kernels.cpu.native.jit import call
from shoal.worker.kernels.cpu.native.vectors import FLOATS, I64, WORDS, emit_load

AMX_ROWS = 16
_DOTS, _WEIGHTS, _X = (0, 1), (2, 3), 4  # tile registers, by panel
_DOTS_BYTES = AMX_ROWS * LANES * 4
_LEAD = 2  # records. A tile cannot be loaded until the stores that wrote it have reached the cache.
_RING = 8  # records. A lone tile reuses so many, which stay in the first-level cache.


@cache
def may_use_amx() -> bool:
    """Linux lets a process use the tile registers only after it has asked."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    if sys.platform != "linux" or not {"amx-int8", "avx512vnni"} <= FEATURES:
        return False
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


def emit_amx_tile(builder: ir.IRBuilder, form: Form, tile: Tile) -> None:
    pipeline = _Pipeline(builder, form, tile)
    unpacked_inputs = builder.select(builder.icmp_signed("==", tile.first_row, I64(0)), tile.inputs, I64(0))
    for number, record in each_record(builder, form, tile.run, unpacked_inputs):
        record.unpack_to(pipeline.unpacked(number))
        pipeline.advance(builder.sub(number, I64(_LEAD)))
    first = builder.sub(builder.udiv(unpacked_inputs, I64(form.record_inputs)), I64(_LEAD))
    with cgutils.for_range(builder, builder.add(pipeline.records, I64(2)), start=first) as loop:
        pipeline.advance(loop.index)
    pipeline.finish()


class _Pipeline:
    def __init__(self, builder: ir.IRBuilder, form: Form, tile: Tile) -> None:
        self._builder, self._form, self._tile = builder, form, tile
        self.records = builder.udiv(tile.inputs, I64(form.record_inputs))
        is_lone = builder.icmp_signed("<=", tile.block_rows, I64(AMX_ROWS))
        self._ring_mask = builder.select(is_lone, I64(_RING - 1), I64(-1))
        self._dots = cgutils.alloca_once(builder, I8, 2 * PANELS * _DOTS_BYTES)  # of two groups in turn
        self._dots.align = CACHE_LINE
        places = product(range(AMX_ROWS), range(PANELS))
        self._sums = {place: cgutils.alloca_once_value(builder, FLOATS(0.0)) for place in places}
        shapes = cgutils.global_constant(
            builder, "shapes", cgutils.make_bytearray(_tile_shapes(form.group_size))
        )
        self._amx("ldtilecfg", builder.bitcast(shapes, I8.as_pointer()))

    def unpacked(self, number: ir.Value) -> Record:
        place = self._builder.and_(number, self._ring_mask)
        return record_at(self._builder, self._form.unpacked(signed=True), self._tile.unpacked, place)

    def advance(self, record: ir.Value) -> None:
        """Starts on the record's groups, and takes the earlier ones a stage further."""
        builder, per_record = self._builder, self._form.record_groups
        emit_prefetch(builder, self._tile, prefetch_streams(self._form), record)
        for group in range(per_record):
            for stage, lag in ((self._store, 1), (self._multiply, 0), (self._add_to_sums, 2)):
                records_back, own_group = divmod(group - lag, per_record)
                number = builder.add(record, I64(records_back))
                index = builder.add(builder.mul(number, I64(per_record)), I64(own_group))
                with builder.if_then(builder.icmp_unsigned("<", number, self.records), likely=True):
                    stage(self.unpacked(number), own_group, index)

    def finish(self) -> None:
        for (row, panel), total in self._sums.items():
            store(self._builder, sum_place(self._builder, self._tile, row, panel), self._builder.load(total))
        self._amx("tilerelease")

    def _multiply(self, record: Record, group: int, index: ir.Value) -> None:
        builder, size = self._builder, self._form.group_size
        self._amx("tileloadd64", I8(_X), advance(builder, self._tile.x, index, size), self._tile.x_stride)
        for panel in range(PANELS):
            quads = record.place("codes", panel, 0, group * size // 4)
            self._amx("tileloadd64", I8(_WEIGHTS[panel]), quads, I64(QUAD_BYTES))
            self._amx("tilezero", I8(_DOTS[panel]))
            self._amx("tdpbssd", I8(_DOTS[panel]), I8(_X), I8(_WEIGHTS[panel]))

    def _store(self, record: Record, group: int, index: ir.Value) -> None:
        for panel in range(PANELS):
            self._amx("tilestored64", I8(_DOTS[panel]), self._stored_dots(index, panel), I64(LANES * 4))

    def _add_to_sums(self, record: Record, group: int, index: ir.Value) -> None:
        builder = self._builder
        words = advance(builder, self._tile.groups, index, self._tile.groups_stride)
        for panel in range(PANELS):
            numbers = [record.numbers(name, panel, group) for name in self._form.numbers]
            stored = self._stored_dots(index, panel)
            for row in range(AMX_ROWS):
                dots, total = (
                    emit_load(builder, advance(builder, stored, row * LANES * 4), WORDS),
                    self._sums[row, panel],
                )
                own = [group_word(builder, words, row, word) for word in (SCALE, TOTAL)]
                builder.store(emit_add_group(builder, builder.load(total), dots, numbers, own), total)
            fence(builder)

    def _stored_dots(self, index: ir.Value, panel: int) -> ir.Value:
        turn = advance(self._builder, self._dots, self._builder.and_(index, I64(1)), PANELS * _DOTS_BYTES)
        return advance(self._builder, turn, panel * _DOTS_BYTES)

    def _amx(self, name: str, *values: ir.Value) -> None:
        call(self._builder, f"llvm.x86.{name}", ir.VoidType(), *values)


def _tile_shapes(group_size: int) -> bytes:
    """What ldtilecfg reads: palette 1, then each register's bytes in a row, then its rows."""
    shapes = dict.fromkeys(_DOTS, (LANES * 4, AMX_ROWS)) | dict.fromkeys(
        _WEIGHTS, (QUAD_BYTES, group_size // 4)
    )
    shapes[_X] = group_size, AMX_ROWS
    widths, heights = zip(*(shapes.get(register, (0, 0)) for register in range(16)), strict=True)
    return struct.pack("<B15x16H16B", 1, *widths, *heights)
