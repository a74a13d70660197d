"""Reads and writes one head's block of K or V, in each of the cache's types.

cache.py has the layout, and kernels/cache_types.py has the rules of rounding.
"""

from collections.abc import Iterator

from llvmlite import ir
from numba.core import cgutils

from shoal.common.page_hashes import PAGE_SIZE
from shoal.worker.kernels.cache_types import FLOAT16_MAX, INTEGER_ROUNDER, LEAST_SCALE, CacheType
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.jit import call
from shoal.worker.kernels.cpu.native.vectors import (
    F32,
    FLOATS,
    I32,
    I64,
    WORDS,
    emit_load,
    emit_load_bfloat16,
    emit_load_e4m3,
    emit_load_float16,
    emit_round_to_bfloat16,
    emit_round_to_e4m3,
    emit_round_to_float16,
    emit_splat,
    emit_store,
    emit_transpose,
)


def emit_vector_address(
    builder: ir.IRBuilder, cache_type: CacheType, block: ir.Value, index: ir.Value
) -> ir.Value:
    """A vector is one dimension of all the keys in a page, or LANES dimensions of one value."""
    first = builder.gep(block, [I64(PAGE_SIZE * cache_type.scale_bytes)])
    return builder.gep(first, [builder.mul(index, I64(LANES * cache_type.itemsize))])


def emit_scale_address(builder: ir.IRBuilder, block: ir.Value, slot: ir.Value) -> ir.Value:
    return builder.gep(builder.bitcast(block, F32.as_pointer()), [slot])


def emit_widened(
    builder: ir.IRBuilder, cache_type: CacheType, vector: ir.Value, scales: ir.Value | None
) -> ir.Value:
    """The vector at that address, as float32. Only int8 and fp8 have `scales`."""
    if cache_type == CacheType.FLOAT32:
        return emit_load(builder, vector)
    if cache_type == CacheType.FLOAT16:
        return emit_load_float16(builder, vector)
    if cache_type == CacheType.BFLOAT16:
        return emit_load_bfloat16(builder, vector)
    if cache_type == CacheType.FP8:  # A head that has the code of a NaN has no finite scale either.
        return builder.fmul(emit_load_e4m3(builder, vector), scales)
    stored = emit_load(builder, vector, _stored_vector(cache_type))
    return builder.fmul(builder.sitofp(stored, FLOATS), scales)


def emit_store_key(
    builder: ir.IRBuilder,
    cache_type: CacheType,
    keys: ir.Value,
    slot: ir.Value,
    key: ir.Value,
    size: ir.Value,
) -> None:
    """Rounds a head's `key` into one slot of the block `keys`."""
    stored = _stored_vector(cache_type)
    for first, rounded in _rounded_vectors(builder, cache_type, key, size, keys, slot):
        vector = emit_vector_address(builder, cache_type, keys, first)
        column = builder.gep(builder.bitcast(vector, stored.element.as_pointer()), [slot])
        for lane in range(LANES):
            place = builder.gep(column, [I64(lane * PAGE_SIZE)])
            builder.store(builder.extract_element(rounded, I32(lane)), place)


def emit_store_value(
    builder: ir.IRBuilder,
    cache_type: CacheType,
    values: ir.Value,
    slot: ir.Value,
    value: ir.Value,
    size: ir.Value,
) -> None:
    """Rounds a head's `value` into one slot of the block `values`."""
    for first, rounded in _rounded_vectors(builder, cache_type, value, size, values, slot):
        index = builder.add(builder.mul(builder.udiv(first, I64(LANES)), I64(PAGE_SIZE)), slot)
        emit_store(builder, emit_vector_address(builder, cache_type, values, index), rounded)


def emit_keys_to_values(
    builder: ir.IRBuilder, cache_type: CacheType, keys: ir.Value, values: ir.Value, size: ir.Value
) -> None:
    """Copies the first `size` dimensions of a block of K into a block of V, without rounding them again.

    Each LANES dimensions are a square of the same bytes in both layouts, and only need to be transposed.
    """
    assert LANES == PAGE_SIZE
    if cache_type.has_scales:
        emit_store(builder, values, emit_load(builder, keys))  # the scales
    stored = _stored_vector(cache_type)
    with cgutils.for_range_slice(builder, I64(0), size, I64(LANES)) as (first, _):
        indices = [builder.add(first, I64(at)) for at in range(LANES)]
        square = [
            emit_load(builder, emit_vector_address(builder, cache_type, keys, at), stored) for at in indices
        ]
        for at, vector in zip(indices, emit_transpose(builder, square), strict=True):
            emit_store(builder, emit_vector_address(builder, cache_type, values, at), vector)


def _stored_vector(cache_type: CacheType) -> ir.VectorType:
    return ir.VectorType(ir.IntType(8 * cache_type.itemsize), LANES)


def _head_vectors(
    builder: ir.IRBuilder, head: ir.Value, size: ir.Value
) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Emits a loop, and in it yields a vector's first dimension and its numbers. Zeros pad the last one."""
    with cgutils.for_range_slice(builder, I64(0), size, I64(LANES)) as (first, _):
        left = emit_splat(builder, builder.trunc(builder.sub(size, first), I32))
        inside = builder.icmp_signed("<", WORDS(list(range(LANES))), left)
        yield first, builder.select(inside, emit_load(builder, builder.gep(head, [first])), FLOATS(0.0))


def _rounded_vectors(
    builder: ir.IRBuilder,
    cache_type: CacheType,
    head: ir.Value,
    size: ir.Value,
    block: ir.Value,
    slot: ir.Value,
) -> Iterator[tuple[ir.Value, ir.Value]]:
    """As `_head_vectors`, but it yields the bits to store. It first stores the slot's scale, if any."""
    if cache_type.has_scales:
        scale = _emit_scale(builder, head, size, cache_type.step)
        builder.store(scale, emit_scale_address(builder, block, slot))
    for first, x in _head_vectors(builder, head, size):
        if cache_type == CacheType.FLOAT32:
            yield first, builder.bitcast(x, WORDS)
        elif cache_type == CacheType.FLOAT16:
            for beyond, limit in ((">", FLOATS(FLOAT16_MAX)), ("<", FLOATS(-FLOAT16_MAX))):
                x = builder.select(builder.fcmp_ordered(beyond, x, limit), limit, x)
            yield first, emit_round_to_float16(builder, x)
        elif cache_type == CacheType.BFLOAT16:
            yield first, emit_round_to_bfloat16(builder, x)
        elif cache_type == CacheType.FP8:
            yield first, emit_round_to_e4m3(builder, builder.fdiv(x, emit_splat(builder, scale)))
        else:
            whole = builder.fadd(builder.fdiv(x, emit_splat(builder, scale)), FLOATS(INTEGER_ROUNDER))
            yield first, builder.trunc(builder.bitcast(whole, WORDS), _stored_vector(cache_type))


def _emit_scale(builder: ir.IRBuilder, head: ir.Value, size: ir.Value, step: float) -> ir.Value:
    # Magnitudes are compared as integers, where a NaN is above every number and so is never lost.
    largest = cgutils.alloca_once_value(builder, WORDS(0))
    for _, x in _head_vectors(builder, head, size):
        magnitudes = builder.and_(builder.bitcast(x, WORDS), WORDS(0x7FFF_FFFF))
        builder.store(
            call(builder, f"llvm.smax.v{LANES}i32", WORDS, magnitudes, builder.load(largest)), largest
        )
    peak = call(builder, f"llvm.vector.reduce.smax.v{LANES}i32", I32, builder.load(largest))
    scale = builder.fmul(builder.bitcast(peak, F32), F32(step))
    return builder.select(builder.fcmp_ordered("<", scale, F32(LEAST_SCALE)), F32(LEAST_SCALE), scale)
