"""The micro-kernels of an adapter's two products. adapters.py has the layouts.

A sum has the same order in a tile of any height, so a row's result does not depend on its neighbours.
"""

from collections.abc import Callable, Iterator
from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils

from shoal.worker.kernels.cpu.native.host import LANES, VECTOR_UNIT, WIDEST_TILE
from shoal.worker.kernels.cpu.native.jit import instruction
from shoal.worker.kernels.cpu.native.vectors import (
    CACHE_LINE,
    FLOATS,
    I32,
    I64,
    WORDS,
    emit_fma,
    emit_load,
    emit_load_bfloat16,
    emit_load_float16,
    emit_prefetch,
    emit_splat,
    emit_store,
    emit_sum_lanes,
    float_pointer,
)
from shoal.worker.kernels.cpu.packing import Format
from shoal.worker.kernels.cpu.tiles import for_each_format

DOWN_RANKS = 4  # that a tile of the first product computes at once
# A tile has one row, or as many as there are registers for.
DOWN_ROWS, UP_ROWS = (4, 4) if VECTOR_UNIT == "avx512" else (1, 2)

_LOADS = {Format.BFLOAT16: emit_load_bfloat16, Format.FLOAT16: emit_load_float16, Format.FLOAT32: emit_load}
_rows = types.Tuple([float_pointer, types.int64])  # the first row, and the stride


def _for_each_variant(
    builder: ir.IRBuilder, stored: ir.Value, rows: ir.Value, most: int, emit: Callable[[Format, int], None]
) -> None:
    def emit_heights(each: Format) -> None:
        for height in sorted({1, most}):
            with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
                emit(each, height)

    for_each_format(builder, stored, emit_heights)


def _each_row(builder: ir.IRBuilder, rows: ir.Value, height: int) -> Iterator[ir.Value]:
    first, stride = cgutils.unpack_tuple(builder, rows)
    return (builder.gep(first, [builder.mul(stride, I64(row))]) for row in range(height))


def _stored_type(stored: Format) -> ir.IntType:
    return ir.IntType(32 if stored == Format.FLOAT32 else 16)


def _emit_weights(builder: ir.IRBuilder, stored: Format, start: ir.Value, index: ir.Value) -> ir.Value:
    """The vector from that weight on, in float32."""
    weights = builder.inttoptr(start, _stored_type(stored).as_pointer())
    return _LOADS[stored](builder, builder.gep(weights, [index]))


@instruction(types.void, _rows, _rows, *[types.int64] * 5, float_pointer)
def down_tile(
    builder: ir.IRBuilder,
    out: ir.Value,
    x: ir.Value,
    rows: ir.Value,
    inputs: ir.Value,
    stored: ir.Value,
    down: ir.Value,
    first_rank: ir.Value,
    scales: ir.Value,
) -> None:
    """Writes DOWN_RANKS columns of 1 or DOWN_ROWS reduced rows. Each lane sums every LANES-th input."""
    whole = builder.and_(inputs, I64(-LANES))
    padded = builder.and_(builder.add(inputs, I64(LANES - 1)), I64(-LANES))
    ranks = [builder.add(first_rank, I64(at)) for at in range(DOWN_RANKS)]

    def emit(each: Format, height: int) -> None:
        xs = list(_each_row(builder, x, height))
        sums = [[cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in ranks] for _ in xs]

        def add(at: ir.Value, values: list[ir.Value]) -> None:
            for number, rank in enumerate(ranks):
                weights = _emit_weights(builder, each, down, builder.add(builder.mul(rank, padded), at))
                for value, own in zip(values, sums, strict=True):
                    builder.store(emit_fma(builder, value, weights, builder.load(own[number])), own[number])

        with cgutils.for_range_slice(builder, I64(0), whole, I64(LANES)) as (at, _):
            if height == 1:  # A lone row waits for its weights, so it asks for the next tile's.
                weights = builder.inttoptr(down, _stored_type(each).as_pointer())
                next_tile = builder.mul(builder.add(first_rank, I64(DOWN_RANKS)), padded)
                ahead = builder.gep(weights, [builder.add(next_tile, builder.mul(at, I64(DOWN_RANKS)))])
                for line in range(0, DOWN_RANKS * LANES, 8 * CACHE_LINE // _stored_type(each).width):
                    emit_prefetch(builder, builder.gep(ahead, [I64(line)]))
            add(at, [emit_load(builder, builder.gep(row, [at])) for row in xs])
        with builder.if_then(builder.icmp_signed("<", whole, inputs)):  # Past the inputs, x may hold NaNs.
            left = emit_splat(builder, builder.trunc(builder.sub(inputs, whole), I32))
            inside = builder.icmp_signed("<", WORDS(list(range(LANES))), left)
            tails = [emit_load(builder, builder.gep(row, [whole])) for row in xs]
            add(whole, [builder.select(inside, tail, FLOATS(0.0)) for tail in tails])
        for row, own in zip(_each_row(builder, out, height), sums, strict=True):
            for rank, total in zip(ranks, own, strict=True):
                scale = builder.load(builder.gep(scales, [rank]))
                scaled = builder.fmul(emit_sum_lanes(builder, builder.load(total)), scale)
                builder.store(scaled, builder.gep(row, [rank]))

    _for_each_variant(builder, stored, rows, DOWN_ROWS, emit)


@instruction(types.void, _rows, _rows, types.UniTuple(types.int64, WIDEST_TILE), *[types.int64] * 5)
def up_tile(
    builder: ir.IRBuilder,
    sums: ir.Value,
    reduced: ir.Value,
    first_ranks: ir.Value,
    rows: ir.Value,
    rank: ir.Value,
    stored: ir.Value,
    up: ir.Value,
    ahead: ir.Value,
) -> None:
    """Adds to WIDEST_TILE panels of the sums of 1 or UP_ROWS rows. `up` is the first panel's.

    A lone row prefetches as much as it reads, from `ahead` on.
    """
    firsts = cgutils.unpack_tuple(builder, first_ranks)

    def emit(each: Format, height: int) -> None:
        outs, xs = list(_each_row(builder, sums, height)), list(_each_row(builder, reduced, height))
        places = {
            (row, panel): builder.gep(outs[row], [I64(panel * LANES)])
            for row, panel in product(range(height), range(WIDEST_TILE))
        }
        totals = {key: cgutils.alloca_once_value(builder, FLOATS(0.0)) for key in places}
        with cgutils.for_range(builder, rank) as loop:
            for panel, first in enumerate(firsts):
                vector = builder.add(builder.mul(rank, I64(panel)), loop.index)
                index = builder.mul(vector, I64(LANES))
                weights = _emit_weights(builder, each, up, index)
                if height == 1:
                    coming = builder.inttoptr(ahead, _stored_type(each).as_pointer())
                    emit_prefetch(builder, builder.gep(coming, [index]))
                for row, x in enumerate(xs):
                    value = emit_splat(
                        builder, builder.load(builder.gep(x, [builder.add(first, loop.index)]))
                    )
                    total = totals[row, panel]
                    builder.store(emit_fma(builder, value, weights, builder.load(total)), total)
        for key, place in places.items():
            emit_store(builder, place, builder.fadd(emit_load(builder, place), builder.load(totals[key])))

    _for_each_variant(builder, stored, rows, UP_ROWS, emit)
