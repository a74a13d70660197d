"""Paged attention, for prefill, decoding and diffusion blocks alike.

A program takes one tile and one KV head. Its queries are all the heads of that group for each of the tile's
rows, so K and V are read once for them all. When a step has too few tiles to fill the device, several
programs split each tile's keys, and a second kernel merges what they found.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl

from shoal.models.spec import Attention
from shoal.worker.kernels.reference.cache import TorchCache
from shoal.worker.kernels.triton import layout
from shoal.worker.kernels.triton.jit import INFINITY, PAGE_SIZE, kernel, pieces, power_of_two
from shoal.worker.kernels.triton.layout import PackedStep, StepShape

_MOST_SPLITS = 32
_LEAST = 16  # of each side of a tl.dot
_TILE_WORDS = tl.constexpr(layout.TILE_WORDS)


class Tiling(NamedTuple):
    rows: int
    queries: int  # at least rows * heads in a group
    keys: int  # in one turn of the loop
    warps: int
    stages: int


class PagedAttention:
    def __init__(self, cache: TorchCache, generation: int) -> None:
        self._cache, itemsize = cache, max(cache.cache_type.itemsize, cache.compute_dtype.itemsize)

        def tiling(attention: Attention, queries: int, warps: int) -> Tiling:
            # To fit in registers, tiles shrink for heads wider than 128, and for float32.
            shrink = max(1, power_of_two(attention.head_size) // 128) * itemsize // 2
            # Except on Hopper and the B200's kind, a product's operands take registers too.
            keys = 64 if queries < 64 or generation in (9, 10) else 32
            # Page numbers take half of the stages, so with 3 a program waits for K and V right after asking.
            # Other programs fill that time, but few large tiles fit in one processor.
            is_large = queries >= 64 or attention.head_size > 128
            stages = 5 if is_large and generation == 9 else 3
            queries = max(_LEAST, queries // shrink, power_of_two(attention.group_size))
            return Tiling(
                queries // attention.group_size, queries, max(_LEAST, keys // shrink), warps, stages
            )

        self._narrow = [
            tiling(each, min(64, power_of_two(each.group_size * cache.spec.block_size)), 4)
            for each in cache.attentions
        ]
        self._wide = [tiling(each, 128, 8) for each in cache.attentions]
        # A step is cut into tiles once, so they must suit every layer.
        self.narrow_rows = min(each.rows for each in self._narrow)
        self.wide_rows = min(each.rows for each in self._wide)

    def splits(self, rows: int, programs: int) -> int:
        wanted = programs // (rows * self._cache.attentions[0].kv_heads)
        return min(power_of_two(wanted + 1) // 2 or 1, _MOST_SPLITS)

    def __call__(
        self, queries: torch.Tensor, layer: int, step: PackedStep[torch.Tensor], shape: StepShape
    ) -> torch.Tensor:
        """Queries are [rows, heads * head_size]. A padding row's output is left unwritten."""
        cache, out, splits = self._cache, torch.empty_like(queries), shape.splits
        attention = cache.attentions[layer]
        count, size = len(queries) * attention.heads, attention.head_size
        width, scale = max(_LEAST, power_of_two(size)), math.log2(math.e) * attention.scale
        sizes = (attention.kv_heads, attention.group_size, size, width, cache.spec.block_size)
        sizes_of_cache = (attention.window or 0, cache.groups[layer], shape.cache_groups)
        parts, sums = out, None
        if splits > 1:
            parts = queries.new_empty((count, splits, size), dtype=torch.float32)
            sums = parts.new_empty(count, splits)
        for tiling, tiles in ((self._wide[layer], step.wide), (self._narrow[layer], step.narrow)):
            if programs := tiles.numel() // layout.TILE_WORDS * attention.kv_heads:
                tensors = (
                    queries,
                    cache.layers[layer],
                    cache.scales[layer],
                    step.positions,
                    tiles,
                    step.page_tables,
                    parts,
                    sums,
                )
                # Without a limit on registers, ptxas spills some for small heads that share no K and V.
                limit = 128 if attention.group_size == 1 and size <= 64 else None
                launch = {"num_warps": tiling.warps, "num_stages": tiling.stages, "maxnreg": limit}
                _attend[(programs, splits)](
                    *tensors, scale, *sizes, *sizes_of_cache, tiling.queries, tiling.keys, **launch
                )
        if splits > 1:
            each = max(1, 2048 // (splits * width))
            _merge[(pieces(count, each),)](parts, sums, out, count, size, width, splits, each)
        return out


@kernel
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    page_tables: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    CACHE_GROUP: tl.constexpr,
    CACHE_GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Scores are in powers of 2. `out` is [rows, heads, splits, SIZE]. A WINDOW of 0 is none.

    The products take their operands in the queries' type, whatever the cache's. Only int8 has `cache_scales`.
    """
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * _TILE_WORDS, tl.program_id(0) % KV_HEADS
    first, count, pages, length = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    if count == 0:
        return
    items, dimensions = tl.arange(0, QUERIES), tl.arange(0, WIDTH)[None, :]
    rows, real = first + items // GROUP, items < count * GROUP
    heads = (rows.to(tl.int64) * KV_HEADS + kv_head) * GROUP + items % GROUP
    inside = real[:, None] & (dimensions < SIZE)
    q = tl.load(queries + heads[:, None] * SIZE + dimensions, inside, 0)
    position = tl.load(positions + rows, real, 0)
    ends, begin = tl.minimum((position // BLOCK + 1) * BLOCK, length), 0
    if WINDOW:  # Pages before the first row's window may have been freed.
        begin = tl.maximum(tl.load(positions + first) - WINDOW + 1, 0)

    split, splits = tl.program_id(1), tl.num_programs(1)
    share = (length - begin + splits * KEYS - 1) // (splits * KEYS) * KEYS
    peak = tl.full([QUERIES], -1e30, tl.float32)  # Finite, so that a query that sees no key gets no NaN.
    total, mixed = tl.full([QUERIES], 0, tl.float32), tl.full([QUERIES, WIDTH], 0, tl.float32)
    for start in range(begin + split * share, tl.minimum(length, begin + (split + 1) * share), KEYS):
        keys = start + tl.arange(0, KEYS)
        entries = page_tables + (pages + keys // PAGE_SIZE) * CACHE_GROUPS + CACHE_GROUP
        page = tl.load(entries, keys < length, 0).to(tl.int64)
        lines = (page * 2 * KV_HEADS + kv_head) * PAGE_SIZE + keys % PAGE_SIZE
        # The rest of a page may hold anything, NaN included, so it is not even read.
        at = cache + lines[:, None] * SIZE + dimensions
        stored = (keys[:, None] < length) & (dimensions < SIZE)
        k, v = tl.load(at, stored, 0), tl.load(at + KV_HEADS * PAGE_SIZE * SIZE, stored, 0)
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * scale
        if cache_scales is not None:
            scores *= tl.load(cache_scales + lines, keys < length, 0)[None, :]
            # V is scaled itself, since a weight times a scale would often be too small for float16.
            v *= tl.load(cache_scales + lines + KV_HEADS * PAGE_SIZE, keys < length, 0)[:, None]
        scores = tl.where(keys[None, :] < ends[:, None], scores, -INFINITY)
        if WINDOW:
            scores = tl.where(keys[None, :] > position[:, None] - WINDOW, scores, -INFINITY)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        mixed = tl.dot(weights.to(q.dtype), v.to(q.dtype), mixed * rescale[:, None], input_precision="ieee")
        peak, total = higher, total * rescale + tl.sum(weights, 1)

    total = tl.where(total == 0, 1, total)
    heads = heads * splits + split
    tl.store(out + heads[:, None] * SIZE + dimensions, mixed / total[:, None], inside)
    if log_sums is not None:
        tl.store(log_sums + heads, peak + tl.log2(total), real)


@kernel
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    count: int,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    EACH: tl.constexpr,
) -> None:
    heads = tl.program_id(0) * EACH + tl.arange(0, EACH)[:, None]
    at, dimensions = heads * SPLITS + tl.arange(0, SPLITS)[None, :], tl.arange(0, WIDTH)[None, :]
    inside = (heads < count) & (dimensions < SIZE)
    sums = tl.load(log_sums + at, heads < count, 0)
    values = tl.load(parts + at[:, :, None] * SIZE + dimensions[:, None, :], inside[:, None, :], 0)
    weights = tl.exp2(sums - tl.max(sums, 1, keep_dims=True))
    mixed = tl.sum(values * weights[:, :, None], 1) / tl.sum(weights, 1, keep_dims=True)
    tl.store(out + heads * SIZE + dimensions, mixed, inside)
