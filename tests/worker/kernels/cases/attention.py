"""Cases of attention, and of the operations whose effects only it shows. bench.py says what a case is."""

from dataclasses import replace
from functools import partial

import numpy as np

from shoal.models.rope import Rope, YarnBands
from shoal.models.spec import Attention, Latent, Norm
from tests.worker.kernels.cases.bench import LOGIT_ROWS, PLAIN, WIDTH, softmax

NARROW_TYPES = ["float16", "bfloat16", "int8", "fp8"]  # of the KV cache
NORM = Norm(epsilon=0.1)


def attend(bench, x, attention=PLAIN, block_size=1, narrows=False, cache_type=None):
    attention_layer, expected, _ = _layer(bench, x, 0, attention, block_size, cache_type)
    output, apply = bench.linear(WIDTH, attention.heads * attention.head_size)

    def run(ops, rows):
        attended = attention_layer(ops, rows, narrows)
        return ops.project(attended, output, ops.keep_logit_rows(rows) if narrows else rows)

    return run, (x + apply(expected))[LOGIT_ROWS if narrows else slice(None)]


def attend_in_layers(bench, x, layers):
    """Each layer takes the same rows, and the result is the sum of their outputs."""
    steps, caches, expected = [], [], 0
    for number, attention in enumerate(layers):
        shared = None if attention.has_cache else caches[attention.kv_from]
        attention_layer, attended, cache = _layer(bench, x, number, attention, shared=shared)
        output, apply = bench.linear(WIDTH, attention.heads * attention.head_size)
        steps.append((attention_layer, output))
        caches.append(cache)
        expected += apply(attended)

    def run(ops, rows):
        total = None
        for attention_layer, output in steps:
            total = ops.project(attention_layer(ops, rows, False), output, total)
        return total

    return run, expected


def attend_to_latents(bench, x, attention, narrows=False, cache_type=None):
    heads, rank, rope_size = attention.heads, attention.latent.rank, attention.latent.rope_size
    edges = np.cumsum([0, heads * rank, heads * rope_size, rank, rope_size]).tolist()
    parts, apply_parts = bench.selection(edges[-1]) if cache_type else bench.linear(edges[-1], WIDTH)
    output, apply = bench.linear(WIDTH, heads * rank)
    q, q_rope, latent, k_rope = (
        each.reshape(len(x), -1, size)
        for each, size in zip(np.split(apply_parts(x), edges[1:-1], 1), [rank, rope_size] * 2, strict=True)
    )
    q = np.concatenate([q, _rotated(q_rope, attention.rope)], 2)
    k = rounded(np.concatenate([latent, _rotated(k_rope, attention.rope)], 2), cache_type)
    expected = apply(_attended(q, k, k[..., :rank], attention))

    def run(ops, rows):
        projected = ops.project(rows, parts)
        queries = ops.store_latent(*(ops.columns(projected, *edges[at : at + 2]) for at in range(4)), 0)
        return ops.project(ops.attend(queries, 0, None, narrows), output)

    return run, expected[LOGIT_ROWS] if narrows else expected


def _layer(bench, x, number, attention, block_size=1, cache_type=None, shared=None):
    """Returns what runs the layer, what it should attend to, and the K and V that it should read."""
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_size
    start = 5 * attention.output_gate  # Behind gates, Q, K and V are a view.
    width = start + attention.qkv_size
    # A narrow cache would turn a difference in K's last bit into a whole step, so there K must be exact.
    qkv, apply_qkv = bench.selection(width) if cache_type else bench.linear(width, WIDTH)
    q, k, v = np.split(apply_qkv(x)[:, start:].reshape(len(x), -1, size), [heads, heads + kv_heads], 1)
    sinks, sink_scores = bench.vector(heads) if attention.sinks else (None, None)
    norms = None
    if attention.qk_norm:
        (query_norm, apply_q), (key_norm, apply_k) = bench.norm(size), bench.norm(size)
        norms, q, k = (query_norm, None if shared else key_norm), apply_q(q), apply_k(k)
    if norm := attention.value_norm:
        v = v / np.sqrt((v * v).mean(-1, keepdims=True) + norm.epsilon)
    k, v = shared or (rounded(_rotated(k, attention.rope), cache_type), rounded(v, cache_type))

    def run(ops, rows, narrows):
        projected = ops.project(rows, qkv)
        queries = ops.rotate_and_store(
            ops.columns(projected, start, width) if start else projected, number, norms
        )
        return ops.attend(queries, number, sinks, narrows)

    return run, _attended(_rotated(q, attention.rope), k, v, attention, block_size, sink_scores), (k, v)


def _rotated(heads, rope):
    if not rope:
        return heads
    angles = np.arange(len(heads), dtype=np.float32)[:, None, None] * rope.frequencies(heads.shape[-1])
    first, second, rest = np.split(heads, [angles.shape[-1], 2 * angles.shape[-1]], -1)
    turned = (first + 1j * second) * rope.magnitude * np.exp(1j * angles.astype(np.float64))
    return np.concatenate([turned.real, turned.imag, rest], -1)


def _attended(q, k, v, attention, block_size=1, sinks=None):
    """q, k and v are [rows, heads, size]."""
    at = np.arange(len(q))
    k, v = (each.repeat(attention.group_size, 1).swapaxes(0, 1) for each in (k, v))
    visible = (at // block_size <= at[:, None] // block_size) & (
        at > at[:, None] - (attention.window or len(q))
    )
    scores = np.where(visible, q.swapaxes(0, 1) @ k.swapaxes(1, 2) * attention.scale, -np.inf)
    if sinks is not None:
        scores = np.concatenate([scores, np.tile(sinks[:, None, None], (1, len(q), 1))], 2)
    return (softmax(scores)[..., : len(q)] @ v).swapaxes(0, 1).reshape(len(q), -1)


def rounded(heads, cache_type):
    """What a cache of that type gives back for float32 heads."""
    if cache_type is None:
        return heads
    if largest := {"int8": 127, "fp8": 448}.get(cache_type):
        peaks = np.abs(heads).max(-1, keepdims=True)
        scales = np.maximum(peaks * np.float32(1 / largest), np.float32(2**-126))
        stored = np.rint(heads / scales) if cache_type == "int8" else _to_bits(heads / scales, 4, 2**-6)
        return (stored.astype(heads.dtype) * scales).astype(np.float64)
    if cache_type == "float16":
        return heads.clip(-65504, 65504).astype(np.float16).astype(np.float64)
    return _to_bits(heads, 8, 2**-126)


def _to_bits(values, bits, least_normal):
    """Rounds to so many significant bits, and to fewer below `least_normal`."""
    fractions, exponents = np.frexp(values.astype(np.float64))
    kept = np.maximum(exponents, np.frexp(least_normal)[1])
    return np.ldexp(np.rint(np.ldexp(fractions, exponents - kept + bits)), kept - bits)


def latent_attention(heads, rank, rope_size, rope):
    latent = Latent(rank=rank, rope_size=rope_size, key_size=1, value_size=1, query_rank=None, norm=NORM)
    size = rank + rope_size
    return Attention(heads=heads, kv_heads=1, head_size=size, scale=size**-0.5, rope=rope, latent=latent)


LATENT = latent_attention(5, 37, 6, Rope(1000, magnitude=1.2))
NORMED = replace(PLAIN, qk_norm=NORM, value_norm=Norm(epsilon=0.2))
LARGE_HEADS = replace(PLAIN, heads=2, kv_heads=1, head_size=512, scale=0.05)
ATTENTION_CASES = {
    "attend": partial(attend),
    "attend, no rope": partial(attend, attention=replace(PLAIN, rope=None)),
    "attend, norms, no rope": partial(attend, attention=replace(PLAIN, rope=None, qk_norm=NORM)),
    "attend, partial YaRN": partial(
        attend, attention=replace(PLAIN, rope=Rope(1000, 4, YarnBands(16, 1, 32), 0.55, 1.2))
    ),
    "attend, window of 1": partial(attend, attention=replace(PLAIN, window=1)),
    "attend, window, logit rows": partial(attend, attention=replace(PLAIN, window=19), narrows=True),
    "attend, blocks": partial(attend, block_size=4),
    **{
        f"attend, {each} cache, {name}": partial(attend, cache_type=each, **options)
        for each in NARROW_TYPES
        for name, options in {
            "window": {"attention": replace(PLAIN, rope=None, window=19)},
            "blocks": {"attention": replace(PLAIN, rope=None), "block_size": 4},
        }.items()
    },
    "attend, sinks, window": partial(attend, attention=replace(PLAIN, sinks=True, window=19)),
    "attend, value norm, from a view": partial(attend, attention=replace(NORMED, output_gate=True)),
    "attend, two head sizes and a shared cache": partial(
        attend_in_layers, layers=[NORMED, LARGE_HEADS, replace(NORMED, kv_from=0)]
    ),
    "latent": partial(attend_to_latents, attention=LATENT),
    "latent, 64 heads, logit rows": partial(
        attend_to_latents, attention=latent_attention(64, 32, 4, Rope(1000)), narrows=True
    ),
    **{
        f"latent, {each} cache": partial(
            attend_to_latents, attention=replace(LATENT, rope=None), cache_type=each
        )
        for each in NARROW_TYPES
    },
}
