"""The kernels between the products. Each reads and writes the model's type, and computes in float32."""

import torch
import triton.language as tl

from shoal.models.parameters import NormWeights
from shoal.models.spec import Activation
from shoal.worker.kernels import cache_types
from shoal.worker.kernels.reference.cache import TorchCache
from shoal.worker.kernels.triton.jit import PAGE_SIZE, kernel, pieces, power_of_two

GATE_ACTIVATIONS = (Activation.SILU, Activation.GELU_TANH)

_VALUES = 2048  # for each program
_FLOAT16_MAX, _INT8_STEP = tl.constexpr(cache_types.FLOAT16_MAX), tl.constexpr(cache_types.INT8_STEP)
_LEAST_SCALE, _INTEGER_ROUNDER = (
    tl.constexpr(cache_types.LEAST_SCALE),
    tl.constexpr(cache_types.INTEGER_ROUNDER),
)


def fill_drawn(tokens: torch.Tensor, drawn: torch.Tensor) -> None:
    """Replaces each negative t by drawn[-1 - t]. A failed draw feeds token 0: nobody reads that row."""
    _fill_drawn[(pieces(len(tokens), 256),)](tokens, drawn, len(tokens), drawn.stride(0), 256)


@kernel
def _fill_drawn(tokens: tl.tensor, drawn: tl.tensor, count: int, stride: int, ROWS: tl.constexpr) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = tl.load(tokens + rows, rows < count, 0)
    tl.store(tokens + rows, tl.maximum(tl.load(drawn + (-1 - token) * stride, token < 0, 0), 0), token < 0)


def rms_norm(x: torch.Tensor, scale: torch.Tensor, epsilon: float) -> torch.Tensor:
    (count, size), out = x.shape, torch.empty_like(x)
    width = power_of_two(size)
    rows, warps = max(1, _VALUES // width), min(max(4, width // 512), 16)
    _rms_norm[(pieces(count, rows),)](x, scale, out, count, epsilon, size, width, rows, num_warps=warps)
    return out


@kernel
def _rms_norm(
    x: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    count: int,
    epsilon: float,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    at, inside = rows * SIZE + columns, (rows < count) & (columns < SIZE)
    values = tl.load(x + at, inside, 0).to(tl.float32)
    scales = tl.load(scale + columns, columns < SIZE, 0)
    shrink = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + epsilon)
    tl.store(out + at, values * shrink * scales, inside)


def gate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    count, size = len(gate_up), gate_up.shape[1] // 2
    out, width = gate_up.new_empty(count, size), min(power_of_two(size), _VALUES)
    rows, is_gelu = _VALUES // width, activation == Activation.GELU_TANH
    _gate[(pieces(count, rows) * pieces(size, width),)](gate_up, out, count, is_gelu, size, width, rows)
    return out


@kernel
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    count: int,
    GELU: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (SIZE + WIDTH - 1) // WIDTH
    rows = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % ACROSS * WIDTH + tl.arange(0, WIDTH)[None, :]
    at, inside = gate_up + rows * 2 * SIZE + columns, (rows < count) & (columns < SIZE)
    gates, ups = tl.load(at, inside, 0).to(tl.float32), tl.load(at + SIZE, inside, 0).to(tl.float32)
    # Both activations are x * sigmoid(y), since (1 + tanh(z)) / 2 is sigmoid(2z). 1.5958 is 2 * sqrt(2 / pi).
    y = 1.5957691216057308 * (gates + 0.044715 * gates * gates * gates) if GELU else gates
    tl.store(out + rows * SIZE + columns, gates / (1 + tl.exp(-y)) * ups, inside)


def rotate_and_store(
    qkv: torch.Tensor,
    norms: tuple[NormWeights[torch.Tensor], NormWeights[torch.Tensor]] | None,
    rotation: tuple[torch.Tensor, torch.Tensor] | None,
    slots: torch.Tensor,
    cache: TorchCache,
    layer: int,
) -> torch.Tensor:
    """`rotation` is the cosines and the sines, each [rows, pairs]."""
    attention = cache.attentions[layer]
    queries = qkv.new_empty(len(qkv), attention.heads * attention.head_size)
    count, width = qkv.numel() // attention.head_size, power_of_two(attention.head_size)
    each, pairs = max(1, _VALUES // width), rotation[0].shape[1] if rotation else 1
    scales = [norm.scale for norm in norms] if norms else [None, None]
    epsilon = norms[0].spec.epsilon if norms else 0.0
    tensors = (
        qkv,
        *scales,
        *(rotation or (None, None)),
        slots,
        queries,
        cache.layers[layer],
        cache.scales[layer],
    )
    sizes = (attention.heads, attention.kv_heads, attention.head_size, pairs)
    sizes_of_cache = (cache.groups[layer], len(slots) // len(qkv))
    _rotate_and_store[(pieces(count, each),)](
        *tensors, count, epsilon, *sizes, *sizes_of_cache, width, each, num_warps=8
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
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    CACHE_GROUP: tl.constexpr,
    CACHE_GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    EACH: tl.constexpr,
) -> None:
    """A program takes EACH heads, which may be of Q, of K and of V."""
    items = tl.program_id(0) * EACH + tl.arange(0, EACH)[:, None]
    row, head = (items // (HEADS + 2 * KV_HEADS)).to(tl.int64), items % (HEADS + 2 * KV_HEADS)
    dimensions = tl.arange(0, WIDTH)[None, :]
    partners = (dimensions + PAIRS) % (2 * PAIRS)
    inside, is_query, is_value = (items < count) & (dimensions < SIZE), head < HEADS, head >= HEADS + KV_HEADS
    turning = inside & ~is_value & (dimensions < 2 * PAIRS)
    source = qkv + items.to(tl.int64) * SIZE
    x = tl.load(source + dimensions, inside, 0).to(tl.float32)
    partner = tl.load(source + partners, turning, 0).to(tl.float32)
    if query_scale is not None:
        shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + epsilon)
        own = tl.minimum(dimensions, SIZE - 1)
        x *= tl.where(
            is_value, 1, shrink * tl.where(is_query, tl.load(query_scale + own), tl.load(key_scale + own))
        )
        partner *= shrink * tl.where(is_query, tl.load(query_scale + partners), tl.load(key_scale + partners))
    if cosines is not None:
        angle = row * PAIRS + dimensions % PAIRS
        cosine, sine = tl.load(cosines + angle, turning, 1), tl.load(sines + angle, turning, 0)
        x = x * cosine + partner * tl.where(dimensions < PAIRS, -sine, sine)
    tl.store(queries + (row * HEADS + head) * SIZE + dimensions, x, inside & is_query)
    slot = tl.load(slots + row * CACHE_GROUPS + CACHE_GROUP, items < count, -1).to(tl.int64)
    line = (slot // PAGE_SIZE * 2 * KV_HEADS + head - HEADS) * PAGE_SIZE + slot % PAGE_SIZE
    is_cached = ~is_query & (slot >= 0)
    # The rules of rounding are in kernels/cache_types.py.
    if cache_scales is not None:
        # Magnitudes are compared as integers, where a NaN is above every number and so is never lost.
        magnitudes = tl.where(inside, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)
        scale = tl.max(magnitudes, 1, keep_dims=True).to(tl.float32, bitcast=True) * _INT8_STEP
        scale = tl.where(scale < _LEAST_SCALE, _LEAST_SCALE, scale)
        tl.store(cache_scales + line, scale, is_cached)
        x = (tl.div_rn(x, scale) + _INTEGER_ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    elif cache.dtype.element_ty == tl.float16:
        x = tl.where(x > _FLOAT16_MAX, _FLOAT16_MAX, tl.where(x < -_FLOAT16_MAX, -_FLOAT16_MAX, x))
    elif cache.dtype.element_ty == tl.bfloat16 and qkv.dtype.element_ty != tl.bfloat16:
        # A card rounds as it stores, but the interpreter would truncate. It never computes in bfloat16.
        bits = x.to(tl.int32, bitcast=True)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16
        x = tl.where(x == x, nearest.to(tl.float32, bitcast=True), x)
    tl.store(cache + line * SIZE + dimensions, x, inside & is_cached)
