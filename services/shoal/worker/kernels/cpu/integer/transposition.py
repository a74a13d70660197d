"""The kernel that packs a matrix. It turns rows of codes and numbers into the panels of form.py."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from shoal.worker.kernels.cpu.integer.form import STEP, STEP_QUADS, Form
from shoal.worker.kernels.cpu.integer.records import Record, advance, each_record
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.vectors import I32, I64, WORDS, emit_store


class PackArguments(NamedTuple):
    """The sources are contiguous, with a row for each output, and padded to whole panels and blocks."""

    runs: Any
    codes: Any  # a byte each
    scales: Any
    scales_factors: Any
    offsets: Any
    offsets_factors: Any
    inputs: Any
    panel_count: Any
    first_place: Any  # Of each run, the sources fill so many panels from this one on:
    places: Any
    stream_bytes: Any


PACK_POINTERS = 6


def emit_pack(builder: ir.IRBuilder, form: Form, given: PackArguments) -> None:
    run_bytes = builder.mul(builder.udiv(given.inputs, I64(form.block_inputs)), I64(form.block.itemsize))
    with cgutils.for_range(builder, given.panel_count) as loop:
        run = advance(builder, given.runs, builder.udiv(loop.index, given.places), run_bytes)
        panel = builder.add(given.first_place, builder.urem(loop.index, given.places))
        if form.streams > 1:
            run, panel = advance(builder, run, panel, given.stream_bytes), I64(0)
        first_row = builder.mul(loop.index, I64(LANES))
        for number, record in each_record(builder, form, run, given.inputs):
            rows = _Rows(builder, first_row, builder.mul(number, I64(form.record_inputs)), given.inputs)
            _pack_codes(record, panel, rows, given.codes)
            for name, types in form.numbers.items():
                for group in range(form.record_groups):
                    values = rows.column(getattr(given, name), form.group_size, group, types.values)
                    emit_store(
                        builder,
                        advance(builder, record.place(name, group), panel, LANES * types.values.itemsize),
                        values,
                    )
                if types.factors is not None:
                    factors = rows.column(
                        getattr(given, f"{name}_factors"), form.block_inputs, 0, types.factors
                    )
                    place = advance(
                        builder, record.factors_place(name, 0), panel, LANES * types.factors.itemsize
                    )
                    emit_store(builder, place, factors)


class _Rows(NamedTuple):
    """A panel's rows of the sources, from one record's first input on."""

    builder: ir.IRBuilder
    first_row: ir.Value
    first_input: ir.Value
    inputs: ir.Value

    def read(
        self, source: ir.Value, inputs_each: int, number: int, kind: ir.Type, size: int
    ) -> list[ir.Value]:
        """Each row's value of that number. A value has `size` bytes, and covers `inputs_each` inputs."""
        builder = self.builder
        width, column = (builder.udiv(each, I64(inputs_each)) for each in (self.inputs, self.first_input))
        index = builder.add(builder.mul(self.first_row, width), builder.add(column, I64(number)))
        first, stride = advance(builder, source, index, size), builder.mul(width, I64(size))
        places = (advance(builder, first, lane, stride) for lane in range(LANES))
        return [builder.load(builder.bitcast(place, kind.as_pointer()), align=1) for place in places]

    def column(self, source: ir.Value, inputs_each: int, number: int, dtype: np.dtype[Any]) -> ir.Value:
        kind = ir.IntType(8 * dtype.itemsize)
        vector = ir.VectorType(kind, LANES)(0)
        for lane, value in enumerate(self.read(source, inputs_each, number, kind, dtype.itemsize)):
            vector = self.builder.insert_element(vector, value, I32(lane))
        return vector


def _pack_codes(record: Record, panel: ir.Value, rows: _Rows, codes: ir.Value) -> None:
    builder, form = record.builder, record.form
    own = replace(
        record,
        start=advance(builder, record.start, panel, form.record["codes"].itemsize // form.block_panels),
    )
    for step in range(form.record_inputs // STEP):
        quads = [WORDS(0)] * STEP_QUADS
        for lane, row in enumerate(rows.read(codes, STEP, step, ir.VectorType(I32, STEP_QUADS), STEP)):
            for at, quad in enumerate(quads):
                quads[at] = builder.insert_element(quad, builder.extract_element(row, I32(at)), I32(lane))
        own.write_step(step, quads)
