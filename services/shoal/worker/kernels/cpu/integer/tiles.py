"""The micro-kernel for vector registers: a few rows times one run of weights, which it decodes as it goes."""

from functools import partial
from itertools import product
from typing import NamedTuple

from llvmlite import ir

from shoal.worker.kernels.cpu.integer.dots import BYTES, DotUnit
from shoal.worker.kernels.cpu.integer.form import PANELS, Form
from shoal.worker.kernels.cpu.integer.records import Record, advance, each_record
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.jit import fence, opaque
from shoal.worker.kernels.cpu.native.vectors import (
    CACHE_LINE,
    F32,
    FLOATS,
    I32,
    I64,
    emit_distant_prefetch,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
)

# Each group of each row of activations has three 32-bit words: its scale, the sum of its rounded values,
# and the first value for its dot products, which makes up for multiplying codes in the place of levels.
SCALE, TOTAL, CORRECTION = range(3)
GROUP_WORDS = 3
BAND_ROWS = 16  # that lie together in memory. It is the height of an AMX tile.


class IntegerTile(NamedTuple):
    """The arguments of a micro-kernel. Strides are in bytes."""

    sums: ir.Value  # [rows, PANELS, LANES]
    run: ir.Value
    x: ir.Value  # the rows' levels: [groups, band_rows, group_size]
    words: ir.Value  # [groups, band_rows, GROUP_WORDS]
    unpacked: ir.Value  # room for the run in its unpacked form
    ahead: ir.Value  # what to prefetch; see `emit_prefetch_ahead`
    ahead_stride: ir.Value
    ahead_step: ir.Value
    band_rows: ir.Value
    inputs: ir.Value
    stream_bytes: ir.Value  # see form.py
    rows: ir.Value
    first_row: ir.Value  # within the block of rows that shares this run
    block_rows: ir.Value


TILE_POINTERS = 6


def prefetch_parts(form: Form) -> int:
    """How many parts of the next run a tile fetches at once. Two streams are fetched just in time instead."""
    if form.streams > 1:
        return 0
    return -(-form.block.itemsize // (form.block_records * CACHE_LINE))


def emit_prefetch_ahead(builder: ir.IRBuilder, tile: IntegerTile, parts: int, record: ir.Value) -> None:
    """Fetches a line from each of several parts of the next run, into the second-level cache.

    A core reads one stream of addresses at two thirds of the speed at which it reads eight or more.
    """
    place = advance(builder, tile.ahead, record, tile.ahead_step)
    with builder.if_then(builder.icmp_signed("!=", tile.ahead_step, I64(0))):
        for _ in range(parts):
            emit_distant_prefetch(builder, place)
            place = opaque(builder, advance(builder, place, tile.ahead_stride))


def group_of_rows(
    builder: ir.IRBuilder, form: Form, tile: IntegerTile, record: ir.Value, group: int
) -> tuple[ir.Value, ir.Value]:
    """Where one group of the tile's first row has its levels, and its words."""
    index = builder.add(builder.mul(record, I64(form.record_groups)), I64(group))
    earlier = builder.mul(index, tile.band_rows)
    x, words = (
        advance(builder, tile.x, earlier, form.group_size),
        advance(builder, tile.words, earlier, 4 * GROUP_WORDS),
    )
    return opaque(builder, x), opaque(builder, words)


def group_word(builder: ir.IRBuilder, group: ir.Value, row: int, word: int) -> ir.Value:
    place = advance(builder, group, (row * GROUP_WORDS + word) * 4)
    return emit_splat(builder, emit_load(builder, place, I32 if word == CORRECTION else F32))


def emit_add_group(
    builder: ir.IRBuilder, total: ir.Value, dots: ir.Value, numbers: list[ir.Value], words: list[ir.Value]
) -> ir.Value:
    """The one place where a group joins a sum. `numbers` are the weights' scales and any offsets."""
    total = emit_fma(builder, builder.sitofp(dots, FLOATS), builder.fmul(numbers[0], words[SCALE]), total)
    return emit_fma(builder, numbers[1], words[TOTAL], total) if len(numbers) > 1 else total


def sum_place(builder: ir.IRBuilder, tile: IntegerTile, row: int, panel: int) -> ir.Value:
    return advance(builder, tile.sums, (row * PANELS + panel) * LANES * 4)


def emit_tile(
    builder: ir.IRBuilder, unit: DotUnit, form: Form, parts: int, tile: IntegerTile, rows: int
) -> None:
    """The registers hold only a group's integer sums. The float sums change once a group, in memory."""
    for row, panel in product(range(rows), range(PANELS)):
        emit_store(builder, sum_place(builder, tile, row, panel), FLOATS(0.0))
    for number, record in each_record(builder, form, tile.run, tile.inputs, tile.stream_bytes):
        if parts:
            emit_prefetch_ahead(builder, tile, parts, number)
        for group, panel in product(range(form.record_groups), range(0, PANELS, unit.tile_panels)):
            _emit_group(unit, record, number, group, tile, rows, range(panel, panel + unit.tile_panels))


def _emit_group(
    unit: DotUnit, record: Record, number: ir.Value, group: int, tile: IntegerTile, rows: int, panels: range
) -> None:
    builder, form, quads = record.builder, record.form, record.form.group_size // 4
    x, words = group_of_rows(builder, form, tile, number, group)
    sums = {
        (row, panel): unit.start_sum(builder, form, partial(group_word, builder, words, row, CORRECTION))
        for row, panel in product(range(rows), panels)
    }
    for quad in range(quads):
        if form.streams > 1:
            turn = (group * PANELS + panels.start) * quads + quad
            record.prefetch(turn, form.record_groups * PANELS * quads, rows)
        weights = {
            panel: record.quad(panel, group * quads + quad, unit.takes_signed(form)) for panel in panels
        }
        for row in range(rows):
            four = emit_splat(builder, emit_load(builder, advance(builder, x, row * quads + quad, 4), I32))
            for panel in panels:
                sums[row, panel].add(weights[panel], builder.bitcast(four, BYTES))
        fence(builder)
    numbers = {panel: [record.numbers(name, panel, group) for name in form.numbers] for panel in panels}
    for row in range(rows):
        own = [group_word(builder, words, row, word) for word in (SCALE, TOTAL)]
        for panel in panels:
            place, dots = sum_place(builder, tile, row, panel), sums[row, panel].total()
            emit_store(
                builder, place, emit_add_group(builder, emit_load(builder, place), dots, numbers[panel], own)
            )
        if unit.is_avx2:  # It has no registers for the next row's numbers yet.
            fence(builder)
