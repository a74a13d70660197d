"""Emits the code that reads and writes the records of form.py."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from shoal.checkpoint.tensors import BFLOAT16, FLOAT16, FLOAT32
from shoal.worker.kernels.cpu.integer.dots import BYTES, I8, I16, emit_look_up
from shoal.worker.kernels.cpu.integer.form import PANELS, PLANE_WIDTHS, STEP, Form
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.vectors import FLOATS, I32, I64, WORDS, emit_load, emit_load_float16

_STEP_QUADS = STEP // 4


def advance(
    builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value | int, size: ir.Value | int = 1
) -> ir.Value:
    """The pointer, `count` times `size` bytes further on."""
    factors = (I64(each) if isinstance(each, int) else each for each in (count, size))
    return builder.gep(pointer, [builder.mul(*factors)])


def store(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)


@dataclass(frozen=True)
class Record:
    builder: ir.IRBuilder
    form: Form
    start: ir.Value
    block: ir.Value

    def quad(self, panel: int, number: int, signed: bool) -> ir.Value:
        """Its levels if `signed`, and otherwise its levels less the form's lowest."""
        builder, form, codes = self.builder, self.form, WORDS(0)
        for place, width, stored_at, meant_at in self._planes(panel, number):
            bits = _move_bits(builder, emit_load(builder, place, WORDS), width, stored_at, meant_at)
            codes = builder.or_(codes, bits)
        codes, wanted_zero = builder.bitcast(codes, BYTES), 0 if signed else form.lowest
        if form.table:
            return emit_look_up(builder, [level - wanted_zero for level in form.table], codes)
        return builder.add(codes, BYTES((0 if form.signed else form.lowest) - wanted_zero))

    def numbers(self, name: str, panel: int, group: int) -> ir.Value:
        """A group's "scales" or "offsets", in float32."""
        types = self.form.numbers[name]
        values = _widen(self.builder, self.place(name, group, panel), types.values)
        if types.factors is None:
            return values
        factors = advance(self.builder, self.block, _offset(self.form.block, name, panel))
        return self.builder.fmul(values, _widen(self.builder, factors, types.factors))

    def place(self, name: str, *index: int) -> ir.Value:
        return advance(self.builder, self.start, _offset(self.form.record, name, *index))

    def write_step(self, panel: int, step: int, quads: list[ir.Value]) -> None:
        """Takes the step's quads of codes, as WORDS."""
        builder, low_bits = self.builder, 0
        if self.form.signed:
            quads = [builder.xor(quad, builder.bitcast(BYTES(-128), WORDS)) for quad in quads]
        for width in PLANE_WIDTHS[self.form.bits]:
            for vector in range(width):
                packed = WORDS(0)
                for number in range(vector, _STEP_QUADS, width):
                    moved = _move_bits(builder, quads[number], width, low_bits, number // width * width)
                    packed = builder.or_(packed, moved)
                store(builder, self.place("codes", panel, step, low_bits + vector), packed)
            low_bits += width

    def unpack_to(self, target: "Record") -> None:
        builder, form = self.builder, self.form
        for panel, number in product(range(PANELS), range(form.record_inputs // 4)):
            place = target.place("codes", panel, *divmod(number, _STEP_QUADS))
            store(builder, place, self.quad(panel, number, target.form.signed))
        for name, group, panel in product(form.numbers, range(form.record_groups), range(PANELS)):
            store(builder, target.place(name, group, panel), self.numbers(name, panel, group))

    def _planes(self, panel: int, number: int) -> Iterator[tuple[ir.Value, int, int, int]]:
        """For each plane of a quad: its vector, its width, and its lowest bit there and in the code."""
        (step, quad), low_bits = divmod(number, _STEP_QUADS), 0
        for width in PLANE_WIDTHS[self.form.bits]:
            yield (
                self.place("codes", panel, step, low_bits + quad % width),
                width,
                quad // width * width,
                low_bits,
            )
            low_bits += width


def each_record(
    builder: ir.IRBuilder, form: Form, run: ir.Value, inputs: ir.Value
) -> Iterator[tuple[ir.Value, Record]]:
    """Emits a loop over a run's records, and yields inside it, with the record's number."""
    with cgutils.for_range(builder, builder.udiv(inputs, I64(form.record_inputs))) as loop:
        yield loop.index, record_at(builder, form, run, loop.index)


def record_at(builder: ir.IRBuilder, form: Form, run: ir.Value, number: ir.Value) -> Record:
    block = advance(builder, run, builder.udiv(number, I64(form.block_records)), form.block.itemsize)
    first = advance(builder, block, _offset(form.block, "records"))
    start = advance(builder, first, builder.urem(number, I64(form.block_records)), form.record.itemsize)
    return Record(builder, form, start, block)


def emit_unpack(
    builder: ir.IRBuilder, form: Form, unpacked: Form, run: ir.Value, target: ir.Value, inputs: ir.Value
) -> None:
    for number, record in each_record(builder, form, run, inputs):
        record.unpack_to(record_at(builder, unpacked, target, number))


def emit_pack(
    builder: ir.IRBuilder, form: Form, codes: ir.Value, stride: ir.Value, run: ir.Value, inputs: ir.Value
) -> None:
    """Packs LANES rows of codes, a byte each, as a run's first panel. From a later address, as its second."""
    for number, record in each_record(builder, form, run, inputs):
        for step in range(form.record_inputs // STEP):
            first = advance(builder, advance(builder, codes, number, form.record_inputs), step * STEP)
            quads = [WORDS(0)] * _STEP_QUADS
            for lane in range(LANES):
                row = emit_load(
                    builder, advance(builder, first, lane, stride), ir.VectorType(I32, _STEP_QUADS)
                )
                for at, quad in enumerate(quads):
                    quads[at] = builder.insert_element(quad, builder.extract_element(row, I32(at)), I32(lane))
            record.write_step(0, step, quads)


def _move_bits(builder: ir.IRBuilder, words: ir.Value, width: int, source: int, target: int) -> ir.Value:
    """In each byte, moves `width` bits from one place to another, and clears the others."""
    shift = builder.shl if target > source else builder.lshr
    mask = builder.bitcast(BYTES(((1 << width) - 1) << target), WORDS)
    return builder.and_(shift(words, WORDS(abs(target - source))), mask)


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
        bits = builder.zext(emit_load(builder, place, ir.VectorType(I16, LANES)), WORDS)
        return builder.bitcast(builder.shl(bits, WORDS(16)), FLOATS)
    return builder.sitofp(emit_load(builder, place, ir.VectorType(I8, LANES)), FLOATS)
