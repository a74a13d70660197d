"""Paged attention, for prefill, decoding, diffusion blocks and encoders alike.

A program takes one work item of plan.py, and one KV head. Its queries are all the heads of that
group for each of the tile's rows, so K and V are read once for them all. If those queries would not fit in
registers, each of several programs takes a piece of them.

In latent attention V is the start of the key, so one load serves both products.

In deterministic mode, a row's bits depend on nothing else in the step:

- All tiles have one tiling, so one compiled kernel computes every row.
- Keys come in blocks and segments at fixed positions. Those that a row cannot see change none of its bits.
- Each segment starts from nothing, and the segments' results are folded from first to last. A whole tile's
  program folds them itself. A split tile's programs store each one, and the merge folds them.
- The compiler may fuse no multiplication with an addition, which it could do differently in the two kernels.
"""

import math

import torch
import triton.language as tl

from shoal.worker.kernels.reference.cache import TorchCache
from shoal.worker.kernels.triton import layout
from shoal.worker.kernels.triton.attention.merge import (
    Partials,
    finish,
    fold,
    merge,
    no_result,
    partial_bytes,
)
from shoal.worker.kernels.triton.attention.page_tables import DevicePageTables
from shoal.worker.kernels.triton.attention.plan import ITEM_FIELDS, AttentionPlanner, TileKind
from shoal.worker.kernels.triton.attention.tilings import Tiling, choose_tilings, padded_width
from shoal.worker.kernels.triton.float8 import widen_e4m3
from shoal.worker.kernels.triton.jit import INFINITY, PAGE_SIZE, ceil_div, kernel
from shoal.worker.kernels.triton.layout import PackedStep
from shoal.worker.kernels.triton.options import KernelOptions

# A program's loads start afresh with each segment, and a single stream gets a program for each.
_SEGMENT_KEYS = 512
_ITEM_WORDS = tl.constexpr(layout.ITEM_WORDS)
_FIRST_ROW, _ROWS, _TABLE, _KEYS_BEGIN, _KEYS_END, _PARTIAL, _PARTIALS = map(tl.constexpr, ITEM_FIELDS)


class PagedAttention:
    def __init__(
        self,
        cache: TorchCache,
        page_tables: DevicePageTables,
        generation: int,
        programs: int,
        options: KernelOptions,
    ) -> None:
        """`programs` is how many small programs keep the device busy."""
        self._cache, self._page_tables, self._programs = cache, page_tables, programs
        self._segment = _SEGMENT_KEYS if options.deterministic else 0
        self._tilings = {
            layer: choose_tilings(attention, cache, generation, options)
            for layer, attention in cache.attentions.items()
        }
        memory = torch.empty(partial_bytes(programs) // torch.float32.itemsize, device=cache.device)
        self._partials = {layer: Partials.within(memory, each) for layer, each in cache.attentions.items()}
        self.planners = [self._planner(group) for group in range(len(cache.spec.windows))]

    def __call__(
        self, queries: torch.Tensor, layer: int, sinks: torch.Tensor | None, step: PackedStep[torch.Tensor]
    ) -> torch.Tensor:
        """Queries are [rows, heads * head_size], contiguous. A padding row's output is left unwritten."""
        cache, attention, group = self._cache, self._cache.attentions[layer], self._cache.groups[layer]
        plan, planner, partials = step.plans[group], self.planners[group], self._partials[layer]
        size, scale = attention.value_size, math.log2(math.e) * attention.scale
        widths = padded_width(size), padded_width(attention.rope_size) if attention.latent else 0
        sizes = (attention.kv_heads, attention.group_size, attention.head_size, size, *widths)
        block = 0 if cache.spec.bidirectional else cache.spec.block_size
        masks = (block, attention.window or 0, group, len(self.planners))
        out = queries.new_empty(len(queries), attention.heads * size)
        narrow, wide = self._tilings[layer]
        for tiling, kind, items in ((wide, planner.wide, plan.wide), (narrow, planner.narrow, plan.narrow)):
            if kind and len(items):
                piece_count = ceil_div(kind.rows * attention.group_size, tiling.queries)
                inputs = (queries, cache.layers[layer], cache.scales[layer], step.positions, items)
                tensors = (*inputs, self._page_tables.address, sinks, out, *partials)
                work = (piece_count, tiling.queries, tiling.keys, self._segment)
                launch = {"num_warps": tiling.warps, "num_stages": tiling.stages, "maxnreg": tiling.registers}
                _attend[(len(items) // layout.ITEM_WORDS * attention.kv_heads * piece_count,)](
                    *tensors, scale, *sizes, *masks, *work, **launch, enable_fp_fusion=not self._segment
                )
        merge(partials, plan.merges, sinks, out, self._programs, in_order=bool(self._segment))
        return out

    def _planner(self, group: int) -> AttentionPlanner:
        layers = [layer for layer, its_group in self._cache.groups.items() if its_group == group]
        narrow, wide = ({layer: self._tilings[layer][at] for layer in layers} for at in range(2))
        return AttentionPlanner(
            self._tile_kind(narrow),
            None if wide == narrow else self._tile_kind(wide),
            window=self._cache.spec.windows[group],
            block_size=self._cache.spec.block_size,
            bidirectional=self._cache.spec.bidirectional,
            most_partials=min(len(self._partials[layer].sums) for layer in layers),
            partial_for_each_unit=bool(self._segment),
        )

    def _tile_kind(self, tilings: dict[int, Tiling]) -> TileKind:
        """Tiles suit the layer with room for most rows. Any other layer takes each tile in pieces."""
        attentions = self._cache.attentions
        layer = max(tilings, key=lambda at: tilings[at].queries / attentions[at].group_size)
        attention, tiling = attentions[layer], tilings[layer]
        rows, unit = max(1, tiling.queries // attention.group_size), self._segment or tiling.keys
        programs = attention.kv_heads * ceil_div(rows * attention.group_size, tiling.queries)
        # A program with large sums takes the room of up to four small ones.
        room = min(4, max(1, tiling.queries * padded_width(attention.value_size) // 4096))
        # With four keys for each query, a partial result is at most a quarter of the bytes of K and V.
        least_share = ceil_div(4 * tiling.queries, unit)
        return TileKind(rows, unit, least_share, max(2, self._programs // (programs * room)))


@kernel
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    positions: tl.tensor,
    items: tl.tensor,
    page_tables_address: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    partial_weights: tl.tensor,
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
    SEGMENT: tl.constexpr,
) -> None:
    """Scores are in powers of 2. A WINDOW of 0 is none. With a SEGMENT of 0, an item's keys are one segment.

    A BLOCK of 0 is the whole sequence, so every row sees all the item's keys.

    The products take their operands in the queries' type, whatever the cache's. Only int8 and fp8 have
    `cache_scales`. Only latent attention has a ROPE_WIDTH, for a key's values that come after those of V.
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP
    piece, kv_head = tl.program_id(0) % PIECES, tl.program_id(0) // PIECES % KV_HEADS
    item = items + tl.program_id(0) // (PIECES * KV_HEADS) * _ITEM_WORDS
    first, table, partials = tl.load(item + _FIRST_ROW), tl.load(item + _TABLE), tl.load(item + _PARTIALS)
    begin, end = tl.load(item + _KEYS_BEGIN), tl.load(item + _KEYS_END)
    if piece * QUERIES >= tl.load(item + _ROWS) * GROUP:
        return
    page_tables = tl.load(page_tables_address).to(tl.pointer_type(tl.int32))
    rows, heads, real = _list_queries(item, piece, kv_head, QUERIES, GROUP)
    row_heads, dimensions = (first + rows).to(tl.int64) * HEADS + heads, tl.arange(0, WIDTH)[None, :]
    is_value = dimensions < VALUE_SIZE
    q = tl.load(queries + row_heads[:, None] * SIZE + dimensions, real[:, None] & is_value, 0)
    if ROPE_WIDTH:
        rotary = VALUE_SIZE + tl.arange(0, ROPE_WIDTH)[None, :]
        q_rotary = tl.load(queries + row_heads[:, None] * SIZE + rotary, real[:, None] & (rotary < SIZE), 0)
    position = tl.load(positions + first + rows, real, 0)
    visible_ends = tl.minimum((position // BLOCK + 1) * BLOCK, end) if BLOCK else tl.full([1], end, tl.int32)

    # V's scales multiply either V or its weights. Scaling the weights takes fewer registers, except in latent
    # attention. But in float16, a weight times a scale would often be too small.
    SCALES_VALUES: tl.constexpr = ROPE_WIDTH > 0 or queries.dtype.element_ty == tl.float16

    all_peak, all_total, all_mixed = no_result(QUERIES, WIDTH)
    for segment in range((end - 1) // SEGMENT + 1 - begin // SEGMENT if SEGMENT else 1):
        low, high = begin // KEYS * KEYS, end
        if SEGMENT:
            edge = (begin // SEGMENT + segment) * SEGMENT
            low, high = tl.maximum(low, edge), tl.minimum(high, edge + SEGMENT)
        peak, total, mixed = no_result(QUERIES, WIDTH)
        for start in range(low, high, KEYS):
            # Pages before a window may have been freed. The rest of the last page may hold anything, NaN too.
            keys = start + tl.arange(0, KEYS)
            stored = (keys >= begin) & (keys < end) if WINDOW else keys < end
            entries = page_tables + (table + keys // PAGE_SIZE) * CACHE_GROUPS + CACHE_GROUP
            page = tl.load(entries, stored, 0).to(tl.int64)
            lines = (page * (1 if ROPE_WIDTH else 2) * KV_HEADS + kv_head) * PAGE_SIZE + keys % PAGE_SIZE
            to_values = 0 if ROPE_WIDTH else KV_HEADS * PAGE_SIZE  # in lines
            k = _load_lines(cache, lines, stored, dimensions, VALUE_SIZE, SIZE)
            v = (
                k
                if ROPE_WIDTH
                else _load_lines(cache, lines + to_values, stored, dimensions, VALUE_SIZE, SIZE)
            )
            scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
            if ROPE_WIDTH:
                k_rotary = _load_lines(cache, lines, stored, rotary, SIZE, SIZE)
                scores = tl.dot(q_rotary, tl.trans(k_rotary.to(q.dtype)), scores, input_precision="ieee")
            scores *= scale
            if cache_scales is not None:
                scores *= tl.load(cache_scales + lines, stored, 0)[None, :]
                value_scales = tl.load(cache_scales + lines + to_values, stored, 0)
                if SCALES_VALUES:
                    v *= value_scales[:, None]
            scores = tl.where(keys[None, :] < visible_ends[:, None], scores, -INFINITY)
            if WINDOW:
                scores = tl.where(keys[None, :] > position[:, None] - WINDOW, scores, -INFINITY)
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, rescale = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * rescale + tl.sum(weights, 1)
            if cache_scales is not None and not SCALES_VALUES:
                weights *= value_scales[None, :]
            mixed = tl.dot(
                weights.to(q.dtype), v.to(q.dtype), mixed * rescale[:, None], input_precision="ieee"
            )
        if partials > 0:
            rows, heads, real = _list_queries(item, piece, kv_head, QUERIES, GROUP)
            at = (tl.load(item + _PARTIAL) + segment + rows * partials) * HEADS + heads
            tl.store(partial_sums + at[:, None] * VALUE_SIZE + dimensions, mixed, real[:, None] & is_value)
            tl.store(partial_weights + 2 * at, peak, real)
            tl.store(partial_weights + 2 * at + 1, total, real)
        elif SEGMENT:
            peak, total, mixed = fold(all_peak, all_total, all_mixed, peak, total, mixed)
        all_peak, all_total, all_mixed = peak, total, mixed
    if partials == 0:
        rows, heads, real = _list_queries(item, piece, kv_head, QUERIES, GROUP)
        at = (tl.load(item + _FIRST_ROW) + rows).to(tl.int64) * HEADS + heads
        attended = finish(all_peak, all_total, all_mixed, sinks, heads)
        tl.store(out + at[:, None] * VALUE_SIZE + dimensions, attended, real[:, None] & is_value)


@kernel
def _list_queries(
    item: tl.tensor, piece: tl.tensor, kv_head: tl.tensor, QUERIES: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each query's row in the tile, its head, and whether it exists.

    The stores read the item again through this, so that their masks take no registers during the loop.
    """
    pairs = piece * QUERIES + tl.arange(0, QUERIES)
    return pairs // GROUP, kv_head * GROUP + pairs % GROUP, pairs < tl.load(item + _ROWS) * GROUP


@kernel
def _load_lines(
    cache: tl.tensor,
    lines: tl.tensor,
    stored: tl.tensor,
    dimensions: tl.tensor,
    END: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Some values of K or V, not yet scaled. A line holds SIZE values: one head of one token."""
    values = tl.load(cache + lines[:, None] * SIZE + dimensions, stored[:, None] & (dimensions < END), 0)
    if cache.dtype.element_ty == tl.uint8:  # the codes of an fp8 cache
        values = widen_e4m3(values)
    return values
