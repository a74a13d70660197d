"""The micro-kernel for vector registers: a few rows times one run of weights, which it decodes as it goes."""

from itertools import product
from typing import NamedTuple

from llvmlite import ir

from shoal.worker.kernels.cpu.integer.dots import BYTES, DotUnit
from shoal.worker.kernels.cpu.integer.form import PANELS, Form
from shoal.worker.kernels.cpu.integer.records import Record, advance, each_record, store
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.jit import call
from shoal.worker.kernels.cpu.native.vectors import F32, FLOATS, I32, I64, emit_fma, emit_load, emit_splat

# Each group of each row of activations has three 32-bit words: its scale, the sum of its rounded values,
# and the first value for its dot products, which makes up for multiplying codes in the place of levels.
SCALE, TOTAL, CORRECTION = range(3)
GROUP_WORDS = 3
CACHE_LINE = 64


class Tile(NamedTuple):
    """The arguments of a micro-kernel. Strides are in bytes."""

    sums: ir.Value  # [rows, PANELS, LANES]
    run: ir.Value
    x: ir.Value  # the rows' levels
    groups: ir.Value  # [groups, rows, GROUP_WORDS]
    unpacked: ir.Value  # room for the run in its unpacked form
    ahead: ir.Value  # what to prefetch; see `emit_prefetch`
    ahead_stride: ir.Value
    ahead_step: ir.Value
    x_stride: ir.Value
    groups_stride: ir.Value
    inputs: ir.Value
    rows: ir.Value
    first_row: ir.Value  # within the block of rows that shares this run
    block_rows: ir.Value


TILE_POINTERS = 6


def prefetch_streams(form: Form) -> int:
    return -(-form.block.itemsize // (form.block_records * CACHE_LINE))


def emit_prefetch(builder: ir.IRBuilder, tile: Tile, streams: int, record: ir.Value) -> None:
    """Fetches a line from each of several parts of the next run, into the second-level cache.

    A core reads one stream of addresses at two thirds of the speed at which it reads eight or more.
    """
    place = advance(builder, tile.ahead, record, tile.ahead_step)
    for _ in range(streams):
        call(builder, "llvm.prefetch.p0", ir.VoidType(), place, I32(0), I32(2), I32(1))
        place = opaque(builder, advance(builder, place, tile.ahead_stride))


def opaque(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Hides how a value was made. LLVM would rewrite the loop around it, and run out of registers."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], False)


def fence(builder: ir.IRBuilder) -> None:
    """Stops LLVM from loading the next input's operands so early that it runs out of registers."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)


def group_word(builder: ir.IRBuilder, group: ir.Value, row: int, word: int) -> ir.Value:
    place = advance(builder, group, (row * GROUP_WORDS + word) * 4)
    return emit_splat(builder, emit_load(builder, place, I32 if word == CORRECTION else F32))


def emit_add_group(
    builder: ir.IRBuilder, total: ir.Value, dots: ir.Value, numbers: list[ir.Value], words: list[ir.Value]
) -> ir.Value:
    """The one place where a group joins a sum. `numbers` are the weights' scales and any offsets."""
    total = emit_fma(builder, builder.sitofp(dots, FLOATS), builder.fmul(numbers[0], words[SCALE]), total)
    return emit_fma(builder, numbers[1], words[TOTAL], total) if len(numbers) > 1 else total


def sum_place(builder: ir.IRBuilder, tile: Tile, row: int, panel: int) -> ir.Value:
    return advance(builder, tile.sums, (row * PANELS + panel) * LANES * 4)


def emit_tile(builder: ir.IRBuilder, unit: DotUnit, form: Form, streams: int, tile: Tile, rows: int) -> None:
    """The registers hold only a group's integer sums. The float sums change once a group, in memory."""
    for row, panel in product(range(rows), range(PANELS)):
        store(builder, sum_place(builder, tile, row, panel), FLOATS(0.0))
    for number, record in each_record(builder, form, tile.run, tile.inputs):
        emit_prefetch(builder, tile, streams, number)
        xs = [opaque(builder, advance(builder, tile.x, number, form.record_inputs))]
        while len(xs) < rows:
            xs.append(opaque(builder, advance(builder, xs[-1], tile.x_stride)))
        for group, panel in product(range(form.record_groups), range(0, PANELS, unit.tile_panels)):
            index = builder.add(builder.mul(number, I64(form.record_groups)), I64(group))
            words = advance(builder, tile.groups, index, tile.groups_stride)
            _emit_group(unit, record, tile, group, range(panel, panel + unit.tile_panels), xs, words)


def _emit_group(
    unit: DotUnit, record: Record, tile: Tile, group: int, panels: range, xs: list[ir.Value], words: ir.Value
) -> None:
    builder, form, quads = record.builder, record.form, record.form.group_size // 4
    sums = {
        (row, panel): unit.start_sum(builder, form, group_word(builder, words, row, CORRECTION))
        for row, panel in product(range(len(xs)), panels)
    }
    for number in range(group * quads, (group + 1) * quads):
        weights = {panel: record.quad(panel, number, unit.takes_signed(form)) for panel in panels}
        for row, x in enumerate(xs):
            four = emit_splat(builder, emit_load(builder, advance(builder, x, 4 * number), I32))
            for panel in panels:
                sums[row, panel].add(weights[panel], builder.bitcast(four, BYTES))
        fence(builder)
    numbers = {panel: [record.numbers(name, panel, group) for name in form.numbers] for panel in panels}
    for row in range(len(xs)):
        own = [group_word(builder, words, row, word) for word in (SCALE, TOTAL)]
        for panel in panels:
            place, dots = sum_place(builder, tile, row, panel), sums[row, panel].total()
            store(
                builder, place, emit_add_group(builder, emit_load(builder, place), dots, numbers[panel], own)
            )
