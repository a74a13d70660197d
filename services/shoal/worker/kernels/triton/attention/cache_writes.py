"""The kernels before attention: they apply the heads' norms and the rope, and write the KV cache.

The rules of rounding to the cache's type are in kernels/cache_types.py.
"""

import torch
import triton.language as tl

from shoal.models.weights import HeadNorms
from shoal.worker.kernels import cache_types
from shoal.worker.kernels.reference.cache import TorchCache
from shoal.worker.kernels.triton.float8 import round_to_e4m3
from shoal.worker.kernels.triton.jit import PAGE_SIZE, UNFUSED, ceil_div, kernel, power_of_two, row_stride

Rotation = tuple[torch.Tensor, torch.Tensor]  # the cosines and the sines, each [rows, pairs]

_VALUES = 2048  # for each program
_FLOAT16_MAX, _INT8_STEP = tl.constexpr(cache_types.FLOAT16_MAX), tl.constexpr(cache_types.INT8_STEP)
_FP8_STEP, _LEAST_SCALE = tl.constexpr(cache_types.FP8_STEP), tl.constexpr(cache_types.LEAST_SCALE)
_INTEGER_ROUNDER = tl.constexpr(cache_types.INTEGER_ROUNDER)


def rotate_and_store(
    qkv: torch.Tensor,
    norms: HeadNorms[torch.Tensor] | None,
    rotation: Rotation | None,
    slots: torch.Tensor,
    cache: TorchCache,
    layer: int,
) -> torch.Tensor:
    attention = cache.attentions[layer]
    queries = qkv.new_empty(len(qkv), attention.heads * attention.head_size)
    count, width = qkv.numel() // attention.head_size, power_of_two(attention.head_size)
    each, pairs = max(1, _VALUES // width), rotation[0].shape[1] if rotation else 1
    # A layer that reads another's cache has no head of K, so any scale will do for those.
    scales = [(norm or norms[0]).scale for norm in norms] if norms else [None, None]
    epsilons = (
        norms[0].spec.epsilon if norms else 0.0,
        attention.value_norm.epsilon if attention.value_norm else None,
    )
    inputs = (qkv, *scales, *(rotation or (None, None)), slots)
    outputs = (queries, cache.layers[layer], cache.scales[layer])
    sizes = (attention.heads, attention.kv_heads * attention.has_cache, attention.head_size, pairs)
    strides = (row_stride(qkv), cache.groups[layer], len(slots) // len(qkv))
    _rotate_and_store[(ceil_div(count, each),)](
        *inputs, *outputs, count, *epsilons, *sizes, *strides, width, each, num_warps=8, **UNFUSED
    )
    return queries


def store_latent(
    parts: tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor],
    rotation: Rotation | None,
    slots: torch.Tensor,
    cache: TorchCache,
    layer: int,
) -> torch.Tensor:
    """`parts` are the queries, their rope parts, the latent, and the key's rope part."""
    attention, rows = cache.attentions[layer], len(parts[0])
    queries = parts[0].new_empty(rows, attention.heads * attention.head_size)
    width, pairs = power_of_two(attention.value_size), rotation[0].shape[1] if rotation else 1
    count, each = rows * (attention.heads + 1), max(1, 2 * _VALUES // width)
    inputs = (*parts, *(rotation or (None, None)), slots)
    outputs = (queries, cache.layers[layer], cache.scales[layer])
    sizes = (attention.heads, attention.value_size, attention.rope_size, pairs)
    strides = (*map(row_stride, parts), cache.groups[layer], len(slots) // rows)
    widths = (width, power_of_two(attention.rope_size))
    _store_latent[(ceil_div(count, each),)](
        *inputs, *outputs, count, *sizes, *strides, *widths, each, num_warps=8, **UNFUSED
    )
    return queries


@kernel
def _rotate_and_store(
    qkv: tl.tensor,
    query_scale: tl.tensor,
    key_scale: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    count: int,
    epsilon: float,
    VALUE_EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    CACHE_GROUP: tl.constexpr,
    CACHE_GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    EACH: tl.constexpr,
) -> None:
    """A program takes EACH heads, which may be of Q, of K and of V. KV_HEADS is 0 if there is only Q."""
    items = tl.program_id(0) * EACH + tl.arange(0, EACH)[:, None]
    row, head = (items // (HEADS + 2 * KV_HEADS)).to(tl.int64), items % (HEADS + 2 * KV_HEADS)
    dimensions = tl.arange(0, WIDTH)[None, :]
    partners = (dimensions + PAIRS) % (2 * PAIRS)
    inside, is_query, is_value = (items < count) & (dimensions < SIZE), head < HEADS, head >= HEADS + KV_HEADS
    turning = inside & ~is_value & (dimensions < 2 * PAIRS)
    source = qkv + row * ROW_STRIDE + head * SIZE
    x = tl.load(source + dimensions, inside, 0).to(tl.float32)
    partner = tl.load(source + partners, turning, 0).to(tl.float32)
    mean_square = tl.sum(x * x, 1, keep_dims=True) / SIZE
    if query_scale is not None:
        shrink, own = tl.rsqrt(mean_square + epsilon), tl.minimum(dimensions, SIZE - 1)
        x *= tl.where(
            is_value, 1, shrink * tl.where(is_query, tl.load(query_scale + own), tl.load(key_scale + own))
        )
        partner *= shrink * tl.where(is_query, tl.load(query_scale + partners), tl.load(key_scale + partners))
    if VALUE_EPSILON is not None:
        x *= tl.where(is_value, tl.rsqrt(mean_square + VALUE_EPSILON), 1)
    if cosines is not None:
        x = _rotated(x, partner, cosines + row * PAIRS, sines + row * PAIRS, dimensions, turning, PAIRS)
    tl.store(queries + (row * HEADS + head) * SIZE + dimensions, x, inside & is_query)
    if KV_HEADS:
        slot = tl.load(slots + row * CACHE_GROUPS + CACHE_GROUP, items < count, -1).to(tl.int64)
        line = (slot // PAGE_SIZE * 2 * KV_HEADS + head - HEADS) * PAGE_SIZE + slot % PAGE_SIZE
        is_cached, scale = ~is_query & (slot >= 0), None
        if cache_scales is not None:
            scale = _head_scale(_largest_magnitude(x, inside), cache)
            tl.store(cache_scales + line, scale, is_cached)
        _store_rounded(cache + line * SIZE + dimensions, x, scale, inside & is_cached, qkv.dtype.element_ty)


@kernel
def _store_latent(
    plain_queries: tl.tensor,
    query_ropes: tl.tensor,
    latent: tl.tensor,
    key_rope: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    count: int,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    QUERIES_STRIDE: tl.constexpr,
    QUERY_ROPES_STRIDE: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    KEY_ROPE_STRIDE: tl.constexpr,
    CACHE_GROUP: tl.constexpr,
    CACHE_GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE_WIDTH: tl.constexpr,
    EACH: tl.constexpr,
) -> None:
    """A program takes EACH heads. A row's key counts as one more head, after those of Q."""
    items = tl.program_id(0) * EACH + tl.arange(0, EACH)[:, None]
    row, head = (items // (HEADS + 1)).to(tl.int64), items % (HEADS + 1)
    dimensions, rotary, is_query = (
        tl.arange(0, WIDTH)[None, :],
        tl.arange(0, ROPE_WIDTH)[None, :],
        head < HEADS,
    )
    inside, inside_rope = (items < count) & (dimensions < RANK), (items < count) & (rotary < ROPE_SIZE)
    source = tl.where(
        is_query, plain_queries + row * QUERIES_STRIDE + head * RANK, latent + row * LATENT_STRIDE
    )
    plain = tl.load(source + dimensions, inside, 0).to(tl.float32)
    source = tl.where(
        is_query, query_ropes + row * QUERY_ROPES_STRIDE + head * ROPE_SIZE, key_rope + row * KEY_ROPE_STRIDE
    )
    turned = tl.load(source + rotary, inside_rope, 0).to(tl.float32)
    if cosines is not None:
        turning = inside_rope & (rotary < 2 * PAIRS)
        partner = tl.load(source + (rotary + PAIRS) % (2 * PAIRS), turning, 0).to(tl.float32)
        turned = _rotated(turned, partner, cosines + row * PAIRS, sines + row * PAIRS, rotary, turning, PAIRS)
    query = queries + (row * HEADS + head) * (RANK + ROPE_SIZE)
    tl.store(query + dimensions, plain, inside & is_query)
    tl.store(query + RANK + rotary, turned, inside_rope & is_query)

    slot = tl.load(slots + row * CACHE_GROUPS + CACHE_GROUP, items < count, -1).to(tl.int64)
    key, is_cached, scale = cache + slot * (RANK + ROPE_SIZE), ~is_query & (slot >= 0), None
    if cache_scales is not None:
        largest = tl.maximum(_largest_magnitude(plain, inside), _largest_magnitude(turned, inside_rope))
        scale = _head_scale(largest, cache)
        tl.store(cache_scales + slot, scale, is_cached)
    _store_rounded(key + dimensions, plain, scale, inside & is_cached, latent.dtype.element_ty)
    _store_rounded(key + RANK + rotary, turned, scale, inside_rope & is_cached, latent.dtype.element_ty)


@kernel
def _rotated(
    x: tl.tensor,
    partner: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    dimensions: tl.tensor,
    turning: tl.tensor,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """`partner` has the other value of each pair. `cosines` and `sines` point to each head's own row."""
    cosine, sine = (
        tl.load(cosines + dimensions % PAIRS, turning, 1),
        tl.load(sines + dimensions % PAIRS, turning, 0),
    )
    return x * cosine + partner * tl.where(dimensions < PAIRS, -sine, sine)


@kernel
def _largest_magnitude(heads: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Its bits, for each head. As an integer, a NaN is above every number and so is never lost."""
    return tl.max(tl.where(inside, heads.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0), 1, keep_dims=True)


@kernel
def _head_scale(magnitude_bits: tl.tensor, cache: tl.tensor) -> tl.tensor:
    largest = magnitude_bits.to(tl.float32, bitcast=True)
    scale = largest * (_FP8_STEP if cache.dtype.element_ty == tl.uint8 else _INT8_STEP)
    return tl.where(scale < _LEAST_SCALE, _LEAST_SCALE, scale)


@kernel
def _store_rounded(
    at: tl.tensor, x: tl.tensor, scale: tl.tensor, inside: tl.tensor, MODEL_TYPE: tl.constexpr
) -> None:
    """Only int8 and fp8 have a scale. A cache of uint8 holds fp8."""
    if at.dtype.element_ty == tl.uint8:
        x = round_to_e4m3(tl.div_rn(x, scale))
    elif at.dtype.element_ty == tl.int8:
        x = (tl.div_rn(x, scale) + _INTEGER_ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    elif at.dtype.element_ty == tl.float16:
        x = tl.where(x > _FLOAT16_MAX, _FLOAT16_MAX, tl.where(x < -_FLOAT16_MAX, -_FLOAT16_MAX, x))
    elif at.dtype.element_ty == tl.bfloat16 and tl.bfloat16 != MODEL_TYPE:
        # A card rounds as it stores, but the interpreter would truncate. It never computes in bfloat16.
        bits = x.to(tl.int32, bitcast=True)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16
        x = tl.where(x == x, nearest.to(tl.float32, bitcast=True), x)
    tl.store(at, x, inside)
