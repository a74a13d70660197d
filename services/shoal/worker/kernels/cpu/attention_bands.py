"""Attention for one band of lines, over one partition of the keys.

A line is one query head of one row, and a band is as many lines as a tile is high. operations/attention.py
divides a step into bands and partitions, and merges their partial results.
"""

import math

from shoal.common.page_hashes import PAGE_SIZE
from shoal.worker.kernels.cpu.attention_tiles import MOST_PANELS
from shoal.worker.kernels.cpu.cache import LayerCache
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.modules import address_of, address_of_ints, call_native
from shoal.worker.kernels.cpu.native.vectors import (
    Pointer,
    exp,
    first_lanes,
    full,
    load,
    max_lane,
    maximum,
    store,
)

PARTITION_PAGES = 8
PARTITION = PARTITION_PAGES * PAGE_SIZE
# A partial result is its highest score in every lane, its weights' sum by lane, and then the weighted values.
TOTAL, MIXED = LANES, 2 * LANES

# The address of a head's block of K in page 0, a partition's pages, and the bytes from one page to the next.
_HeadPages = tuple[int, Pointer, int]
# The keys to prefetch: the first two of those as addresses, and the last page's index.
KeysAhead = tuple[int, int, int]


@kernel
def attend_band(
    cache: LayerCache,
    band: tuple[int, int, int, Pointer],
    scratch: tuple[Pointer, Pointer, Pointer],
    start: int,
    keys: _HeadPages,
    values: _HeadPages,
    ahead: KeysAhead,
) -> None:
    """Gives a band of a span's lines their partial results, for the partition at `start`.

    `band` is its first line, its end, the lines that each row has, and the rows' last keys. It skips the keys
    that none of its rows sees.
    """
    (top, bottom, group, last_keys), (queries, scores, partials) = band, scratch
    window, stride = cache.window, MIXED + cache.padded_value_size
    top_row, end_row = top // group, (bottom - 1) // group + 1
    lowest, shared_high = _seen(last_keys[top_row], window, start)
    shared_low, highest = _seen(last_keys[end_row - 1], window, start)
    _score(cache, (scores, queries + top * cache.padded_head_size, bottom - top), keys, lowest, highest)
    for row in range(top_row, end_row):
        low, high = _seen(last_keys[row], window, start)
        for line in range(max(top, row * group), min(bottom, (row + 1) * group)):
            _softmax(scores + (line - top) * PARTITION, low, high, partials + line * stride, stride)

    # Keys that every row sees go through whole tiles. Each row takes its own before and after.
    shared_high = max(shared_low, shared_high)
    for stage in range(3):
        for row in range(top_row, top_row + 1 if stage == 1 else end_row):
            low, high = _seen(last_keys[row], window, start)
            line, end_line = max(top, row * group), min(bottom, (row + 1) * group)
            if stage == 0:
                high = min(high, shared_low)
            elif stage == 1:
                low, high, end_line = shared_low, shared_high, bottom
            else:
                low = shared_high
            if low < high:
                mixed, weights = partials + (line * stride + MIXED), scores + (line - top) * PARTITION
                _mix(cache, (mixed, weights, end_line - line), values, low, high, ahead)


@kernel
def _score(
    cache: LayerCache, lines: tuple[Pointer, Pointer, int], head: _HeadPages, low: int, high: int
) -> None:
    """Scores the whole pages of the keys from `low` to `high`. A line uses only the scores that it sees."""
    (scores, queries, height), (keys, pages, page_bytes) = lines, head
    page, end, padded = low // PAGE_SIZE, -(-high // PAGE_SIZE), cache.padded_head_size
    while page < end:
        panels = min(MOST_PANELS[height], end - page)
        tile = address_of(scores + page * PAGE_SIZE), PARTITION, address_of(queries), padded, height, panels
        blocks = keys, address_of_ints(pages + page), page_bytes, cache.values_offset
        call_native(cache.kernels.key_tile, (*tile, *blocks, cache.head_size))
        page += panels


@kernel
def _softmax(scores: Pointer, low: int, high: int, partial: Pointer, stride: int) -> None:
    """Turns a line's scores from `low` to `high` into weights, and starts its partial result."""
    first, last = low // LANES * LANES, (high - 1) // LANES * LANES
    for at in range(first, low):
        scores[at] = -math.inf
    store(scores + last, first_lanes(load(scores + last), high - last, -math.inf))
    highest = full(-math.inf)
    for at in range(first, high, LANES):
        highest = maximum(load(scores + at), highest)
    peak, total = max_lane(highest), full(0.0)
    for at in range(first, high, LANES):
        weights = exp(load(scores + at) - peak)
        store(scores + at, weights)
        total = total + weights
    store(partial, peak)
    store(partial + TOTAL, total)
    for at in range(MIXED, stride, LANES):
        store(partial + at, 0.0)


@kernel
def _mix(
    cache: LayerCache,
    lines: tuple[Pointer, Pointer, int],
    head: _HeadPages,
    low: int,
    high: int,
    ahead: KeysAhead,
) -> None:
    """Adds the values from `low` to `high`, times their weights, to the lines' partial results."""
    (mixed, weights, height), (keys, pages, page_bytes) = lines, head
    blocks = keys, address_of_ints(pages), page_bytes, cache.values_offset
    panel, end, stride = 0, cache.padded_value_size // LANES, MIXED + cache.padded_value_size
    while panel < end:
        panels = min(MOST_PANELS[height], end - panel)
        tile = address_of(mixed + panel * LANES), stride, address_of(weights), PARTITION, height, panels
        call_native(cache.kernels.value_tile, (*tile, *blocks, panel, low, high, *ahead, cache.page_bytes))
        panel += panels


@kernel
def _seen(last_key: int, window: int, start: int) -> tuple[int, int]:
    """The keys that a row sees in the partition at `start`, as a range within that partition."""
    return max(0, last_key - window + 1 - start), min(last_key + 1 - start, PARTITION)
