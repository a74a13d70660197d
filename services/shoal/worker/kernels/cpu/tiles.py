"""The micro-kernel behind every product, of weights and of attention alike.

A tile is out[row, column] = sum over k of x[row, k] * w[k, column], for up to TILE_ROWS rows and a few panels
of LANES columns, with every sum in a register. Each is one chain of multiply-adds in the order of k, whatever
the tile's shape. The variants differ only in where a panel's w[k] comes from.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from shoal.worker.kernels.cpu.host import LANES, TILE_PANELS, TILE_ROWS
from shoal.worker.kernels.cpu.jit import call, instruction
from shoal.worker.kernels.cpu.records import Format
from shoal.worker.kernels.cpu.vectors import (
    FLOATS,
    I32,
    I64,
    WORDS,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    float_pointer,
    int_pointer,
)
from shoal.worker.kernels.interface import PAGE_SIZE

_BYTES = ir.IntType(8).as_pointer()
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_LINE = 64

# Given the loop's counter and the number of panels, yields each k of that turn with its w[k] per panel.
Columns = Callable[[ir.Value, int], Iterator[tuple[ir.Value, list[ir.Value]]]]


class _Tile(NamedTuple):
    """Every variant's first argument. `panels` is 1 or TILE_PANELS[rows]."""

    out: ir.Value
    out_stride: ir.Value
    x: ir.Value
    x_stride: ir.Value
    rows: ir.Value
    panels: ir.Value


_tile = types.Tuple([float_pointer, types.int64, float_pointer, types.int64, types.int64, types.int64])


def _emit_tiles(
    builder: ir.IRBuilder, fields: ir.Value, first: ir.Value, end: ir.Value, columns: Columns, resumes: bool
) -> None:
    """One loop for each shape, and a switch between them. A tile that resumes starts from the sums in out."""
    tile = _Tile(*cgutils.unpack_tuple(builder, fields))
    done = builder.append_basic_block()
    switch = builder.switch(_linear(builder, tile.rows, tile.panels, I64(TILE_ROWS + 1)), done)
    for rows in range(1, TILE_ROWS + 1):
        for panels in sorted({1, TILE_PANELS[rows]}):
            switch.add_case(I64(rows + panels * (TILE_ROWS + 1)), case := builder.append_basic_block())
            builder.position_at_end(case)
            xs = [builder.gep(tile.x, [builder.mul(tile.x_stride, I64(row))]) for row in range(rows)]
            outs = {
                (row, panel): builder.gep(
                    tile.out, [_linear(builder, I64(panel * LANES), tile.out_stride, I64(row))]
                )
                for row in range(rows)
                for panel in range(panels)
            }
            sums = {
                place: cgutils.alloca_once_value(builder, emit_load(builder, out) if resumes else FLOATS(0.0))
                for place, out in outs.items()
            }
            with cgutils.for_range(builder, end, start=first) as loop:
                for k, ws in columns(loop.index, panels):
                    splats = [emit_splat(builder, builder.load(builder.gep(x, [k]))) for x in xs]
                    for (row, panel), total in sums.items():
                        builder.store(emit_fma(builder, splats[row], ws[panel], builder.load(total)), total)
            for place, out in outs.items():
                emit_store(builder, out, builder.load(sums[place]))
            builder.branch(done)
    builder.position_at_end(done)


def _linear(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, stride: ir.Value) -> ir.Value:
    return builder.add(base, builder.mul(index, stride))


def _prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(pointer, _BYTES), I32(0), I32(3), I32(1))


def _emit_widened(builder: ir.IRBuilder, stored: Format, pair: ir.Value, half: int) -> ir.Value:
    """One of the two rows of a panel that start at the address `pair`. packing.py has the layouts."""
    if stored == Format.BFLOAT16:
        words = emit_load(builder, builder.inttoptr(pair, _BYTES), WORDS)
        bits = builder.and_(words, WORDS(-1 << 16)) if half else builder.shl(words, WORDS(16))
        return builder.bitcast(bits, FLOATS)
    row = builder.inttoptr(builder.add(pair, I64(half * _pair_bytes(stored) // 2)), _BYTES)
    if stored == Format.FLOAT16:
        return builder.fpext(emit_load(builder, row, _HALVES), FLOATS)
    return emit_load(builder, row)


def _pair_bytes(stored: Format) -> int:
    return 2 * LANES * (4 if stored == Format.FLOAT32 else 2)


def _for_each_format(builder: ir.IRBuilder, stored: ir.Value, emit: Callable[[Format], Any]) -> None:
    for each in Format:
        with builder.if_then(builder.icmp_signed("==", stored, I64(each.value))):
            emit(each)


@instruction(types.void, _tile, *[types.int64] * 6)
def weight_tile(
    builder: ir.IRBuilder,
    tile: ir.Value,
    stored: ir.Value,
    weight: ir.Value,
    panel_bytes: ir.Value,
    pairs: ir.Value,
    ahead: ir.Value,
    ahead_step: ir.Value,
) -> None:
    """Over 2 * pairs inputs. Each turn also prefetches, from `ahead` on, `ahead_step` bytes further."""

    def columns(each: Format, pair: ir.Value, panels: int) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
        places = []
        for panel in range(panels):
            start = builder.mul(panel_bytes, I64(panel))
            places.append(_linear(builder, builder.add(weight, start), pair, I64(_pair_bytes(each))))
            coming = _linear(builder, builder.add(ahead, start), pair, ahead_step)
            for line in range(0, _pair_bytes(each), _LINE):
                _prefetch(builder, builder.inttoptr(builder.add(coming, I64(line)), _BYTES))
        for half in range(2):
            k = _linear(builder, I64(half), pair, I64(2))
            yield k, [_emit_widened(builder, each, place, half) for place in places]

    def emit(each: Format) -> None:
        _emit_tiles(builder, tile, I64(0), pairs, partial(columns, each), resumes=False)

    _for_each_format(builder, stored, emit)


@instruction(types.void, float_pointer, *[types.int64] * 3)
def widen_pair(
    builder: ir.IRBuilder, out: ir.Value, stored: ir.Value, panel: ir.Value, pair: ir.Value
) -> None:
    """Writes rows 2 * pair and 2 * pair + 1 of a panel as float32 [2, LANES]."""

    def emit(each: Format) -> None:
        place = _linear(builder, panel, pair, I64(_pair_bytes(each)))
        for half in range(2):
            row = _emit_widened(builder, each, place, half)
            emit_store(builder, builder.gep(out, [I64(half * LANES)]), row)

    _for_each_format(builder, stored, emit)


def _page(
    builder: ir.IRBuilder, head: ir.Value, pages: ir.Value, index: ir.Value, size: ir.Value
) -> ir.Value:
    number = builder.sext(builder.load(builder.gep(pages, [index])), I64)
    return builder.gep(head, [builder.mul(number, size)])


@instruction(types.void, _tile, float_pointer, int_pointer, *[types.int64] * 3, int_pointer)
def key_tile(
    builder: ir.IRBuilder,
    tile: ir.Value,
    keys: ir.Value,
    pages: ir.Value,
    page_floats: ir.Value,
    head_size: ir.Value,
    to_values: ir.Value,
    coming_pages: ir.Value,
) -> None:
    """Queries times keys, where a panel is a page. Prefetches those pages' values, and the coming keys."""

    def columns(k: ir.Value, panels: int) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
        line = builder.gep(keys, [builder.mul(k, I64(PAGE_SIZE))])
        places = [_page(builder, line, pages, I64(panel), page_floats) for panel in range(panels)]
        for panel, place in enumerate(places):
            _prefetch(builder, builder.gep(place, [to_values]))
            _prefetch(builder, _page(builder, line, coming_pages, I64(panel), page_floats))
        yield k, [emit_load(builder, place) for place in places]

    _emit_tiles(builder, tile, I64(0), head_size, columns, resumes=False)


@instruction(types.void, _tile, float_pointer, int_pointer, *[types.int64] * 4)
def value_tile(
    builder: ir.IRBuilder,
    tile: ir.Value,
    values: ir.Value,
    pages: ir.Value,
    page_floats: ir.Value,
    slot_floats: ir.Value,
    first: ir.Value,
    end: ir.Value,
) -> None:
    """Adds weights times the values from `first` to `end`, where a panel is LANES of a head's dimensions."""

    def columns(k: ir.Value, panels: int) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
        page = _page(builder, values, pages, builder.udiv(k, I64(PAGE_SIZE)), page_floats)
        slot = builder.gep(page, [builder.mul(builder.urem(k, I64(PAGE_SIZE)), slot_floats)])
        yield k, [emit_load(builder, builder.gep(slot, [I64(panel * LANES)])) for panel in range(panels)]

    _emit_tiles(builder, tile, first, end, columns, resumes=True)
