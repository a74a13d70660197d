"""The micro-kernel behind every product, of weights and of attention alike.

A tile is out[row, column] = sum over k of x[row, k] * w[k, column], for up to TILE_ROWS rows and a few panels
of LANES columns, with every sum in a register. Each is one chain of multiply-adds in the order of k, whatever
the tile's shape. The variants differ only in where a panel's w[k] comes from. The weights' variant is here,
and attention's are in attention_tiles.py.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from shoal.worker.kernels.cpu.native.host import (
    IS_AVX2,
    LANES,
    LATE_FETCH_ROWS,
    STREAMS,
    TILE_PANELS,
    TILE_ROWS,
)
from shoal.worker.kernels.cpu.native.jit import call, fence, instruction, opaque
from shoal.worker.kernels.cpu.native.vectors import (
    CACHE_LINE,
    FLOATS,
    I32,
    I64,
    WORDS,
    emit_distant_prefetch,
    emit_fma,
    emit_load,
    emit_load_float16,
    emit_prefetch,
    emit_splat,
    emit_store,
    float_pointer,
)
from shoal.worker.kernels.cpu.packing import Format

BAND_COLUMNS = TILE_PANELS[TILE_ROWS] * LANES  # of the tallest tile
FETCH_BYTES, FEWEST_FETCHING_ROWS = 2 * CACHE_LINE, TILE_ROWS // 2

_BYTES = ir.IntType(8).as_pointer()
_HIGH_HALF = -1 << 16  # of a word with two numbers in bfloat16
_WEIGHT_SHAPES = [
    (rows, panels)
    for rows in range(1, TILE_ROWS + 1)
    for panels in sorted({min(TILE_PANELS[1:]), TILE_PANELS[rows]})
]

# Given a tile's rows and panels, emits the loops over k. Inside them, it yields k and each panel's w[k].
# A generator of those emits each load only when the tile needs it.
Sweep = Callable[[int, int], Iterator[tuple[ir.Value, Iterable[ir.Value]]]]


class Tile(NamedTuple):
    """Every variant's first argument. Its rows and panels must be one of the variant's shapes."""

    out: ir.Value
    out_stride: ir.Value
    x: ir.Value
    x_stride: ir.Value
    rows: ir.Value
    panels: ir.Value


_tile = types.Tuple([float_pointer, types.int64, float_pointer, types.int64, types.int64, types.int64])


def emit_tiles(
    builder: ir.IRBuilder, tile: Tile, shapes: Sequence[tuple[int, int]], sweep: Sweep, resumes: bool
) -> None:
    """One loop for each shape, and a switch between them. A tile that resumes starts from the sums in out."""
    done = builder.append_basic_block()
    switch = builder.switch(_linear(builder, tile.rows, tile.panels, I64(TILE_ROWS + 1)), done)
    for rows, panels in shapes:
        switch.add_case(I64(rows + panels * (TILE_ROWS + 1)), case := builder.append_basic_block())
        builder.position_at_end(case)
        xs = [
            opaque(builder, builder.gep(tile.x, [builder.mul(tile.x_stride, I64(row))]))
            for row in range(rows)
        ]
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
        for k, ws in sweep(rows, panels):
            for some in _in_registers(ws, rows * panels):
                for row, x in enumerate(xs):
                    splat = emit_splat(builder, builder.load(builder.gep(x, [k])))
                    for panel, w in some:
                        total = sums[row, panel]
                        builder.store(emit_fma(builder, splat, w, builder.load(total)), total)
                fence(builder)
        for place, out in outs.items():
            emit_store(builder, out, builder.load(sums[place]))
        builder.branch(done)
    builder.position_at_end(done)


def _in_registers(ws: Iterable[ir.Value], sums: int) -> Iterable[list[tuple[int, ir.Value]]]:
    """The numbered panels whose weights are held at once. Beside six sums, AVX2 has room for only one."""
    if IS_AVX2 and sums == TILE_ROWS:
        return ([each] for each in enumerate(ws))
    return [list(enumerate(ws))]


def _linear(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, stride: ir.Value) -> ir.Value:
    return builder.add(base, builder.mul(index, stride))


def _emit_widened(
    builder: ir.IRBuilder, stored: Format, pair: ir.Value, half: int, mask: ir.Value
) -> ir.Value:
    """One of the two rows of a panel that start at `pair`. packing.py has the layouts."""
    if stored == Format.BFLOAT16:
        words = emit_load(builder, pair, WORDS)
        return builder.bitcast(builder.and_(words, mask) if half else builder.shl(words, WORDS(16)), FLOATS)
    row = builder.gep(pair, [I64(half * _pair_bytes(stored) // 2)])
    return emit_load_float16(builder, row) if stored == Format.FLOAT16 else emit_load(builder, row)


def _pair_bytes(stored: Format) -> int:
    return 2 * LANES * (4 if stored == Format.FLOAT32 else 2)


def for_each_format(builder: ir.IRBuilder, stored: ir.Value, emit: Callable[[Format], Any]) -> None:
    for each in Format:
        with builder.if_then(builder.icmp_signed("==", stored, I64(each.value))):
            emit(each)


def _emit_weight_tile(
    shapes: Sequence[tuple[int, int]],
    each_pair: Callable[[], None],
    builder: ir.IRBuilder,
    tile: ir.Value,
    stored: ir.Value,
    weight: ir.Value,
    plane_bytes: ir.Value,
    turns: ir.Value,
    ahead: ir.Value,
    ahead_step: ir.Value,
) -> None:
    """A turn is a pair of inputs from each stream. It prefetches, from `ahead` on, `ahead_step` further."""

    def sweep(each: Format, rows: int, panels: int) -> Iterator[tuple[ir.Value, Iterable[ir.Value]]]:
        starts = [builder.mul(plane_bytes, I64(panel * STREAMS)) for panel in range(panels)]
        streams = opaque(builder, I64(STREAMS)) if STREAMS > 1 else I64(1)
        # On AVX2, LLVM would make a known mask a blend, which is slower and takes another register.
        mask = emit_splat(builder, opaque(builder, I32(_HIGH_HALF))) if IS_AVX2 else WORDS(_HIGH_HALF)
        with cgutils.for_range(builder, turns) as turn:
            places = [
                cgutils.alloca_once_value(
                    builder, builder.inttoptr(_linear(builder, base, turn.index, step), _BYTES)
                )
                for base, step in ((weight, I64(_pair_bytes(each))), (ahead, ahead_step))
            ]
            first = builder.mul(turn.index, I64(STREAMS))
            with cgutils.for_range(builder, builder.add(first, streams), start=first) as pair:
                each_pair()
                here, coming = (opaque(builder, builder.load(place)) for place in places)
                for start, line in product(starts, range(0, _pair_bytes(each), CACHE_LINE)):
                    later = builder.gep(builder.gep(coming, [start]), [I64(line)])
                    emit_prefetch(builder, later, read_once=panels > 1 and rows <= LATE_FETCH_ROWS)
                pairs = [builder.gep(here, [start]) for start in starts]
                for half in range(2):
                    ws = (_emit_widened(builder, each, place, half, mask) for place in pairs)
                    yield _linear(builder, I64(half), pair.index, I64(2)), ws
                for place, pointer in zip(places, (here, coming), strict=True):
                    builder.store(builder.gep(pointer, [plane_bytes]), place)

    def emit(each: Format) -> None:
        fields = Tile(*cgutils.unpack_tuple(builder, tile))
        emit_tiles(builder, fields, shapes, partial(sweep, each), resumes=False)

    for_each_format(builder, stored, emit)


_weights = types.UniTuple(types.int64, 6)  # the arguments of _emit_weight_tile from `stored` on


@instruction(types.void, _tile, _weights)
def weight_tile(builder: ir.IRBuilder, tile: ir.Value, weights: ir.Value) -> None:
    _emit_weight_tile(_WEIGHT_SHAPES, lambda: None, builder, tile, *cgutils.unpack_tuple(builder, weights))


@instruction(types.void, _tile, _weights, types.int64, types.int64)
def fetching_weight_tile(
    builder: ir.IRBuilder, tile: ir.Value, weights: ir.Value, addresses: ir.Value, count: ir.Value
) -> None:
    """It also prefetches FETCH_BYTES from each of a list of addresses, at an even pace.

    A tile of FEWEST_FETCHING_ROWS or more is bound by arithmetic, so those reads take no time of their own.
    """
    arguments = cgutils.unpack_tuple(builder, weights)
    # The loop has one register to spare. It holds the place in the list, in words, with a binary fraction.
    one, pairs = I64(1 << 16), builder.mul(arguments[3], I64(STREAMS))
    cursor = cgutils.alloca_once_value(builder, builder.mul(builder.udiv(addresses, I64(8)), one))
    # One address for each pair of inputs is already more than a core's share of the bandwidth.
    pace = call(builder, "llvm.smin.i64", I64, builder.udiv(builder.mul(count, one), pairs), one)

    def fetch() -> None:
        place = builder.load(cursor)
        entry = builder.inttoptr(builder.mul(builder.udiv(place, one), I64(8)), _BYTES.as_pointer())
        start = builder.load(entry)
        for line in range(0, FETCH_BYTES, CACHE_LINE):
            emit_distant_prefetch(builder, builder.gep(start, [I64(line)]))
        builder.store(opaque(builder, builder.add(place, pace)), cursor)

    shapes = [shape for shape in _WEIGHT_SHAPES if shape[0] >= FEWEST_FETCHING_ROWS]
    _emit_weight_tile(shapes, fetch, builder, tile, *arguments)


def _band_tile(resumes: bool) -> Callable[..., None]:
    """Here w is float32 [count, BAND_COLUMNS], and x[row, k] is at row * x_stride + k * k_stride."""

    @instruction(types.void, _tile, types.int64, float_pointer, types.int64)
    def band_tile(
        builder: ir.IRBuilder, tile: ir.Value, k_stride: ir.Value, w: ir.Value, count: ir.Value
    ) -> None:
        def sweep(_rows: int, panels: int) -> Iterator[tuple[ir.Value, Iterable[ir.Value]]]:
            with cgutils.for_range(builder, count) as k:
                line = builder.gep(w, [builder.mul(k.index, I64(BAND_COLUMNS))])
                ws = [emit_load(builder, builder.gep(line, [I64(panel * LANES)])) for panel in range(panels)]
                yield builder.mul(k.index, k_stride), ws

        shapes = list(product(range(1, TILE_ROWS + 1), range(1, BAND_COLUMNS // LANES + 1)))
        emit_tiles(builder, Tile(*cgutils.unpack_tuple(builder, tile)), shapes, sweep, resumes)

    return band_tile


band_tile, adding_band_tile = _band_tile(resumes=False), _band_tile(resumes=True)


@instruction(types.void, float_pointer, *[types.int64] * 3)
def widen_pair(builder: ir.IRBuilder, out: ir.Value, stored: ir.Value, run: ir.Value, turn: ir.Value) -> None:
    """Writes one turn's two inputs, of a panel's run in one plane, as float32 [2, LANES]."""

    def emit(each: Format) -> None:
        place = builder.inttoptr(_linear(builder, run, turn, I64(_pair_bytes(each))), _BYTES)
        for half in range(2):
            row = _emit_widened(builder, each, place, half, WORDS(_HIGH_HALF))
            emit_store(builder, builder.gep(out, [I64(half * LANES)]), row)

    for_each_format(builder, stored, emit)
