"""Emits the code that reads and writes the records of form.py."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from shoal.checkpoint.tensors import BFLOAT16, FLOAT16, FLOAT32
from shoal.worker.kernels.cpu.integer.dots import BYTES, I8, emit_look_up
from shoal.worker.kernels.cpu.integer.form import PANELS, PLANE_WIDTHS, STEP_QUADS, Form
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.vectors import (
    CACHE_LINE,
    FLOATS,
    I64,
    WORDS,
    emit_load,
    emit_load_bfloat16,
    emit_load_float16,
    emit_prefetch,
    emit_store,
)

# In bytes, for one row and for several. On Zen 2, half or twice as far is up to a fifth slower.
_PREFETCH_LEAD, _BUSY_PREFETCH_LEAD = 1024, 1408


def advance(
    builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value | int, size: ir.Value | int = 1
) -> ir.Value:
    """The pointer, `count` times `size` bytes further on."""
    if isinstance(count, int) and isinstance(size, int):
        return builder.gep(pointer, [I64(count * size)])
    factors = (I64(each) if isinstance(each, int) else each for each in (count, size))
    return builder.gep(pointer, [builder.mul(*factors)])


@dataclass(frozen=True)
class Record:
    builder: ir.IRBuilder
    form: Form
    start: ir.Value
    block: ir.Value
    stream_bytes: ir.Value | int = 0  # from the first stream to the second, if the form has two

    def quad(self, panel: int, number: int, signed: bool) -> ir.Value:
        """Its levels if `signed`, and otherwise its levels less the form's lowest."""
        builder, form = self.builder, self.form
        planes = [
            _move_bits(builder, emit_load(builder, place, WORDS), *bits)
            for place, *bits in self._planes(panel, number)
        ]
        codes, wanted_zero = builder.bitcast(reduce(builder.or_, planes), BYTES), 0 if signed else form.lowest
        if form.table:
            return emit_look_up(builder, [level - wanted_zero for level in form.table], codes)
        difference = (0 if form.signed else form.lowest) - wanted_zero
        return builder.add(codes, BYTES(difference)) if difference else codes

    def numbers(self, name: str, panel: int, group: int) -> ir.Value:
        """A group's "scales" or "offsets", in float32."""
        types, (record, panel) = self.form.numbers[name], self._holding(panel)
        values = _widen(self.builder, record.place(name, group, panel), types.values)
        if types.factors is None:
            return values
        factors = _widen(self.builder, record.factors_place(name, panel), types.factors)
        return self.builder.fmul(values, factors)

    def prefetch(self, turn: int, turns: int, rows: int = 1) -> None:
        """Over so many turns, asks for a record's worth of each stream, a little ahead of this record."""
        streams = self.form.streams
        lines = streams * -(-self.form.block.itemsize // (self.form.block_records * CACHE_LINE))
        for line in range(lines * turn // turns, lines * (turn + 1) // turns):
            start = advance(self.builder, self.start, line % streams, self.stream_bytes)
            lead = (_PREFETCH_LEAD if rows == 1 else _BUSY_PREFETCH_LEAD) + line // streams * CACHE_LINE
            emit_prefetch(self.builder, advance(self.builder, start, lead), read_once=True)

    def place(self, name: str, *index: int) -> ir.Value:
        return advance(self.builder, self.start, _offset(self.form.record, name, *index))

    def factors_place(self, name: str, panel: int) -> ir.Value:
        return advance(self.builder, self.block, _offset(self.form.block, name, panel))

    def write_step(self, step: int, quads: list[ir.Value]) -> None:
        """Takes the first panel's quads of codes for a step, as WORDS."""
        builder, low_bits = self.builder, 0
        if self.form.signed:
            quads = [builder.xor(quad, builder.bitcast(BYTES(-128), WORDS)) for quad in quads]
        for width in PLANE_WIDTHS[self.form.bits]:
            for vector in range(width):
                packed = WORDS(0)
                for number in range(vector, STEP_QUADS, width):
                    moved = _move_bits(builder, quads[number], width, low_bits, number // width * width)
                    packed = builder.or_(packed, moved)
                emit_store(builder, self.place("codes", 0, step, low_bits + vector), packed)
            low_bits += width

    def unpack_to(self, target: "Record") -> None:
        builder, form, quads = self.builder, self.form, self.form.record_inputs // 4
        for panel, number in product(range(PANELS), range(quads)):
            if form.streams > 1:
                self.prefetch(panel * quads + number, PANELS * quads)
            place = target.place("codes", panel, *divmod(number, STEP_QUADS))
            emit_store(builder, place, self.quad(panel, number, target.form.signed))
        for name, group, panel in product(form.numbers, range(form.record_groups), range(PANELS)):
            emit_store(builder, target.place(name, group, panel), self.numbers(name, panel, group))

    def _holding(self, panel: int) -> tuple["Record", int]:
        """This record in the stream that has the panel, and the panel's number there."""
        if panel < self.form.block_panels:
            return self, panel
        start, block = (advance(self.builder, each, self.stream_bytes) for each in (self.start, self.block))
        return replace(self, start=start, block=block), 0

    def _planes(self, panel: int, number: int) -> Iterator[tuple[ir.Value, int, int, int]]:
        """For each plane of a quad: its vector, its width, and its lowest bit there and in the code."""
        (step, quad), (record, panel), low_bits = divmod(number, STEP_QUADS), self._holding(panel), 0
        for width in PLANE_WIDTHS[self.form.bits]:
            yield (
                record.place("codes", panel, step, low_bits + quad % width),
                width,
                quad // width * width,
                low_bits,
            )
            low_bits += width


def each_record(
    builder: ir.IRBuilder, form: Form, run: ir.Value, inputs: ir.Value, stream_bytes: ir.Value | int = 0
) -> Iterator[tuple[ir.Value, Record]]:
    """Emits a loop over a run's records, and yields inside it, with the record's number."""
    with cgutils.for_range(builder, builder.udiv(inputs, I64(form.record_inputs))) as loop:
        yield loop.index, replace(record_at(builder, form, run, loop.index), stream_bytes=stream_bytes)


def record_at(builder: ir.IRBuilder, form: Form, run: ir.Value, number: ir.Value) -> Record:
    block = advance(builder, run, builder.udiv(number, I64(form.block_records)), form.block.itemsize)
    first = advance(builder, block, _offset(form.block, "records"))
    start = advance(builder, first, builder.urem(number, I64(form.block_records)), form.record.itemsize)
    return Record(builder, form, start, block)


def emit_unpack(builder: ir.IRBuilder, form: Form, unpacked: Form) -> None:
    run, target, inputs, stream_bytes = builder.function.args
    for number, record in each_record(builder, form, run, inputs, stream_bytes):
        record.unpack_to(record_at(builder, unpacked, target, number))


def _move_bits(builder: ir.IRBuilder, words: ir.Value, width: int, source: int, target: int) -> ir.Value:
    """In each byte, moves `width` bits from one place to another, and clears the others."""
    if target != source:
        words = (builder.shl if target > source else builder.lshr)(words, WORDS(abs(target - source)))
    return words if width == 8 else builder.and_(words, WORDS((((1 << width) - 1) << target) * 0x01010101))


def _offset(layout: np.dtype[np.void], name: str, *index: int) -> int:
    """Of an element of one of a structured type's arrays. Missing indices are 0."""
    assert layout.fields is not None
    strides = np.empty((), layout[name]).strides
    return int(layout.fields[name][1]) + sum(at * stride for at, stride in zip(index, strides, strict=False))


def _widen(builder: ir.IRBuilder, place: ir.Value, stored: np.dtype[Any]) -> ir.Value:
    if stored == FLOAT32:
        return emit_load(builder, place)
    if stored == FLOAT16:
        return emit_load_float16(builder, place)
    if stored == BFLOAT16:
        return emit_load_bfloat16(builder, place)
    return builder.sitofp(emit_load(builder, place, ir.VectorType(I8, LANES)), FLOATS)
