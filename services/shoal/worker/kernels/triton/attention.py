"""Paged attention, for prefill, decoding and diffusion blocks alike.

A program takes one tile and one KV head. Its queries are all the heads of that group for each of the tile's
rows, so K and V are read once for them all. If those queries would not fit in registers, each of several
programs takes a piece of them. When a step has too few tiles to fill the device, several programs split each
tile's keys, and a second kernel merges what they found.

In latent attention V is the start of the key, so one load serves both products.
"""

import math

import torch
import triton.language as tl

from shoal.worker.kernels.reference.cache import TorchCache
from shoal.worker.kernels.triton import layout
from shoal.worker.kernels.triton.attention_tilings import LEAST_SIDE, Tiling, choose_tilings
from shoal.worker.kernels.triton.jit import INFINITY, PAGE_SIZE, kernel, pieces, power_of_two
from shoal.worker.kernels.triton.layout import PackedStep, StepShape
from shoal.worker.kernels.triton.page_tables import DevicePageTables

_MOST_SPLITS = 32
_LOG2_E = tl.constexpr(math.log2(math.e))
_TILE_WORDS = tl.constexpr(layout.TILE_WORDS)


class PagedAttention:
    def __init__(
        self, cache: TorchCache, page_tables: DevicePageTables, generation: int, programs: int
    ) -> None:
        """`programs` is how many small programs keep the device busy."""
        self._cache, self._page_tables, self._programs = cache, page_tables, programs
        self._narrow, self._wide = dict[int, Tiling](), dict[int, Tiling]()
        for layer, attention in cache.attentions.items():
            self._narrow[layer], self._wide[layer] = choose_tilings(attention, cache, generation)
        # A step is cut into tiles once. A layer with room for fewer rows takes each tile in pieces.
        self.narrow_rows, self.wide_rows = (
            max(1, *(tilings[at].queries // each.group_size for at, each in cache.attentions.items()))
            for tilings in (self._narrow, self._wide)
        )

    def __call__(
        self,
        queries: torch.Tensor,
        layer: int,
        sinks: torch.Tensor | None,
        step: PackedStep[torch.Tensor],
        shape: StepShape,
    ) -> torch.Tensor:
        """Queries are [rows, heads * head_size], contiguous. A padding row's output is left unwritten."""
        cache, attention = self._cache, self._cache.attentions[layer]
        count, size = len(queries) * attention.heads, attention.value_size
        width, scale = max(LEAST_SIDE, power_of_two(size)), math.log2(math.e) * attention.scale
        rope_width = max(LEAST_SIDE, power_of_two(attention.rope_size)) if attention.latent else 0
        sizes = (attention.kv_heads, attention.group_size, attention.head_size, size, width, rope_width)
        masks = (cache.spec.block_size, attention.window or 0, cache.groups[layer], shape.cache_groups)
        parts = out = queries.new_empty(len(queries), attention.heads * size)
        sums, splits = None, self._splits(layer, shape.rows) if shape.splits_keys else 1
        if splits > 1:
            parts = queries.new_empty((count, splits, size), dtype=torch.float32)
            sums = parts.new_empty(count, splits)
        for tiling, tiles, rows in (
            (self._wide[layer], step.wide, self.wide_rows),
            (self._narrow[layer], step.narrow, self.narrow_rows),
        ):
            piece_count = pieces(rows * attention.group_size, tiling.queries)
            if programs := tiles.numel() // layout.TILE_WORDS * attention.kv_heads * piece_count:
                inputs = (queries, cache.layers[layer], cache.scales[layer], step.positions, tiles)
                tensors = (*inputs, self._page_tables.address, sinks, parts, sums)
                launch = {"num_warps": tiling.warps, "num_stages": tiling.stages, "maxnreg": tiling.registers}
                _attend[(programs, splits)](
                    *tensors, scale, *sizes, *masks, piece_count, tiling.queries, tiling.keys, **launch
                )
        if splits > 1:
            each, warps = max(1, 2048 // (splits * width)), max(4, splits * width // 2048)
            _merge[(pieces(count, each),)](
                parts, sums, out, count, size, width, splits, each, num_warps=warps
            )
        return out

    def _splits(self, layer: int, rows: int) -> int:
        """How many programs share a narrow tile's keys, if each row is a sequence."""
        attention, tiling = self._cache.attentions[layer], self._narrow[layer]
        programs = rows * attention.kv_heads * pieces(attention.group_size, tiling.queries)
        # A program of 8 warps fills a processor by itself, and its partial sums are large.
        wanted = self._programs // (programs * (4 if tiling.warps == 8 else 1))
        return min(power_of_two(wanted + 1) // 2 or 1, _MOST_SPLITS)


@kernel
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    page_tables_address: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    CACHE_GROUP: tl.constexpr,
    CACHE_GROUPS: tl.constexpr,
    PIECES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Scores are in powers of 2. `out` is [rows, heads, splits, VALUE_SIZE]. A WINDOW of 0 is none.

    The products take their operands in the queries' type, whatever the cache's. Only int8 has `cache_scales`.
    Only latent attention has a ROPE_WIDTH, for the values of a key that come after those of V.
    """
    piece, kv_head = tl.program_id(0) % PIECES, tl.program_id(0) // PIECES % KV_HEADS
    tile = tiles + tl.program_id(0) // (PIECES * KV_HEADS) * _TILE_WORDS
    first, count, pages, length = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    if piece * QUERIES >= count * GROUP:
        return
    page_tables = tl.load(page_tables_address).to(tl.pointer_type(tl.int32))
    items, dimensions = piece * QUERIES + tl.arange(0, QUERIES), tl.arange(0, WIDTH)[None, :]
    rows, real = first + items // GROUP, items < count * GROUP
    heads = (rows.to(tl.int64) * KV_HEADS + kv_head) * GROUP + items % GROUP
    inside = real[:, None] & (dimensions < VALUE_SIZE)
    q = tl.load(queries + heads[:, None] * SIZE + dimensions, inside, 0)
    if ROPE_WIDTH:
        rotary = VALUE_SIZE + tl.arange(0, ROPE_WIDTH)[None, :]
        q_rotary = tl.load(queries + heads[:, None] * SIZE + rotary, real[:, None] & (rotary < SIZE), 0)
    position = tl.load(positions + rows, real, 0)
    ends, begin = tl.minimum((position // BLOCK + 1) * BLOCK, length), 0
    if WINDOW:  # Pages before the first row's window may have been freed.
        begin = tl.maximum(tl.load(positions + first) - WINDOW + 1, 0)

    split, splits = tl.program_id(1), tl.num_programs(1)
    share = (length - begin + splits * KEYS - 1) // (splits * KEYS) * KEYS
    peak = tl.full([QUERIES], -1e30, tl.float32)  # Finite, so that a query that sees no key gets no NaN.
    total, mixed = tl.full([QUERIES], 0, tl.float32), tl.full([QUERIES, WIDTH], 0, tl.float32)
    if sinks is not None:  # A sink is one more key, whose V is zeros. Only the first split counts it.
        peak = tl.where(split == 0, tl.load(sinks + kv_head * GROUP + items % GROUP) * _LOG2_E, peak)
        total = tl.where(split == 0, 1, total)
    for start in range(begin + split * share, tl.minimum(length, begin + (split + 1) * share), KEYS):
        keys = start + tl.arange(0, KEYS)
        entries = page_tables + (pages + keys // PAGE_SIZE) * CACHE_GROUPS + CACHE_GROUP
        page = tl.load(entries, keys < length, 0).to(tl.int64)
        lines = (page * (1 if ROPE_WIDTH else 2) * KV_HEADS + kv_head) * PAGE_SIZE + keys % PAGE_SIZE
        to_values = 0 if ROPE_WIDTH else KV_HEADS * PAGE_SIZE  # in lines
        # The rest of a page may hold anything, NaN included, so it is not even read.
        at = cache + lines[:, None] * SIZE
        stored = (keys[:, None] < length) & (dimensions < VALUE_SIZE)
        k = tl.load(at + dimensions, stored, 0)
        v = k if ROPE_WIDTH else tl.load(at + dimensions + to_values * SIZE, stored, 0)
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
        if ROPE_WIDTH:
            k_rotary = tl.load(at + rotary, (keys[:, None] < length) & (rotary < SIZE), 0)
            scores = tl.dot(q_rotary, tl.trans(k_rotary.to(q.dtype)), scores, input_precision="ieee")
        scores *= scale
        if cache_scales is not None:
            scores *= tl.load(cache_scales + lines, keys < length, 0)[None, :]
            # V is scaled itself, since a weight times a scale would often be too small for float16.
            v *= tl.load(cache_scales + lines + to_values, keys < length, 0)[:, None]
        scores = tl.where(keys[None, :] < ends[:, None], scores, -INFINITY)
        if WINDOW:
            scores = tl.where(keys[None, :] > position[:, None] - WINDOW, scores, -INFINITY)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        mixed = tl.dot(weights.to(q.dtype), v.to(q.dtype), mixed * rescale[:, None], input_precision="ieee")
        peak, total = higher, total * rescale + tl.sum(weights, 1)

    total = tl.where(total == 0, 1, total)
    heads = heads * splits + split
    tl.store(out + heads[:, None] * VALUE_SIZE + dimensions, mixed / total[:, None], inside)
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
