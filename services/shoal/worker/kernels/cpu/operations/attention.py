"""Attention over pages, in place. A chunk is one KV head, for one span of a sequence's rows.

The span's query heads are the lines of the tiles, so they share each read of K and V. Keys are taken in
partitions that start at fixed positions. Each partition gives a line a partial result, and those are merged
in order. No sum takes in a key that its line does not see, not even times zero. So a row's result cannot
depend on its span, or on what else a page holds.

A few rows with a long context would leave threads idle. Then each partition is a chunk of its own, and a
second operation does the merging, to the same bits.
"""

import math

from shoal.common.page_hashes import PAGE_SIZE
from shoal.models.spec import ModelSpec
from shoal.worker.kernels.cpu.attention_tiles import MOST_PANELS
from shoal.worker.kernels.cpu.cache import LayerCache, head_in_cache
from shoal.worker.kernels.cpu.native.host import LANES, TILE_ROWS, round_up
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.modules import address_of, address_of_ints, call_native
from shoal.worker.kernels.cpu.native.structs import Floats
from shoal.worker.kernels.cpu.native.vectors import (
    Pointer,
    exp,
    first_lanes,
    fma,
    full,
    load,
    max_lane,
    maximum,
    prefetch,
    store,
    sum_lanes,
)
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, RowSet, row_of

_PARTITION_PAGES = 8
_PARTITION = _PARTITION_PAGES * PAGE_SIZE
_SPAN_LINES = 48
_FEW_ROWS, _FEW_SPANS = 16, 4
# A partial result is its highest score in every lane, its weights' sum by lane, and then the weighted values.
_TOTAL, _MIXED = LANES, 2 * LANES

_HeadPages = tuple[int, Pointer]  # the address of a head's keys in page 0, and a partition's pages
_KeysAhead = tuple[int, int, int]  # to prefetch: the same as two addresses, and the last page's index


def span_rows(spec: ModelSpec) -> int:
    return max(1, _SPAN_LINES // max(layer.mixer.group_size for layer in spec.layers))


def partials_shape(spec: ModelSpec) -> tuple[int, int]:
    """Of the memory through which Attend hands its partial results to MergePartitions."""
    widest = max(each.mixer.heads * (_MIXED + round_up(each.mixer.head_size, LANES)) for each in spec.layers)
    return -(-spec.context_length // _PARTITION), _FEW_ROWS * widest


class Attend(CpuOperation):
    queries: Buffer
    target: Buffer
    cache: LayerCache
    scale: float
    partials: Floats
    most_partitions: int

    def scratch_floats(self) -> int:
        lines = max(_SPAN_LINES, self.cache.group_size)
        return lines * (3 * self.cache.padded_head_size + 2 * _MIXED) + TILE_ROWS * _PARTITION

    @kernel
    def count_chunks(self) -> int:
        return self.rows.span_count * self.cache.kv_heads * _count_splits(self)

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        cache, rows, splits = self.cache, self.rows, _count_splits(self)
        split = chunk % splits
        kv_head = chunk // splits // rows.span_count
        span = chunk // splits % rows.span_count
        first = rows.spans[span]
        count, last_keys, window = rows.spans[span + 1] - first, rows.last_keys + first, cache.window
        begin, length = _first_partition(last_keys[0], window) * _PARTITION, last_keys[count - 1] + 1
        begin += split * _PARTITION
        if begin >= length:
            return
        pages = _pages_of(rows, cache, first)
        group, size, padded = cache.group_size, cache.head_size, cache.padded_head_size
        keys, lines, stride = head_in_cache(cache, kv_head), count * group, _MIXED + padded

        queries = scratch  # [lines, padded]
        scores = queries + lines * padded  # [TILE_ROWS, _PARTITION]
        merged = scores + TILE_ROWS * _PARTITION  # [lines, stride]
        for row in range(count):
            source = row_of(self.queries, first + row) + kv_head * group * size
            for head in range(group):
                for at in range(0, padded, LANES):
                    scaled = load(source + (head * size + at)) * self.scale
                    store(queries + ((row * group + head) * padded + at), scaled)

        live = ended = 0  # The rows from `live` to `ended` see some of the partition's keys.
        for start in range(begin, length, splits * _PARTITION):
            while last_keys[live] < start:
                live += 1
            while ended < count and last_keys[ended] - window + 1 < start + _PARTITION:
                ended += 1
            if ended <= live:
                continue
            partials = merged + lines * stride
            if splits > 1:
                partials = _partials_of(self, start // _PARTITION, kv_head, first)
            here, pages_left = pages + start // PAGE_SIZE, -((start - length) // PAGE_SIZE)
            # What this thread will likely score next: the next partition, or else the next chunk's first.
            ahead = keys, address_of_ints(here + _PARTITION_PAGES), pages_left - _PARTITION_PAGES - 1
            if pages_left <= _PARTITION_PAGES:
                ahead = _next_chunks_keys(rows, cache, kv_head, first + count)

            for top in range(live * group, ended * group, TILE_ROWS):
                bottom = min(top + TILE_ROWS, ended * group)
                if pages_left <= _PARTITION_PAGES:
                    _prefetch_rows(self, kv_head, first + top // group, first + bottom // group, count)
                band = top, bottom, last_keys
                _attend_band(cache, band, (queries, scores, partials), start, (keys, here), ahead)
            if splits == 1:
                for row in range(live, ended):
                    is_first = start == _first_partition(last_keys[row], window) * _PARTITION
                    for line in range(row * group, (row + 1) * group):
                        _merge(merged + line * stride, partials + line * stride, stride, is_first)

        if splits == 1:
            for row in range(count):
                for head in range(group):
                    _write(self, first + row, kv_head * group + head, merged + (row * group + head) * stride)


class MergePartitions(CpuOperation):
    """A chunk is one KV head of one row. It has no work unless Attend split the keys."""

    attend: Attend

    def scratch_floats(self) -> int:
        return _MIXED + self.attend.cache.padded_head_size

    @kernel
    def count_chunks(self) -> int:
        return self.rows.count * self.attend.cache.kv_heads if _count_splits(self.attend) > 1 else 0

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        attend, cache, kv_head, row = self.attend, self.attend.cache, *divmod(chunk, self.rows.count)
        last_key, stride = self.rows.last_keys[row], _MIXED + cache.padded_head_size
        first = _first_partition(last_key, cache.window)
        for head in range(cache.group_size):
            for partition in range(first, last_key // _PARTITION + 1):
                partial = _partials_of(attend, partition, kv_head, row) + head * stride
                _merge(scratch, partial, stride, partition == first)
            _write(attend, row, kv_head * cache.group_size + head, scratch)


@kernel
def _count_splits(op: Attend) -> int:
    """How many chunks share the keys of one span and KV head."""
    rows, partitions = op.rows, -(-op.rows.table_width // _PARTITION_PAGES)
    if rows.count > _FEW_ROWS or rows.span_count > _FEW_SPANS or partitions > op.most_partitions:
        return 1
    splits = min(partitions, op.cache.window // _PARTITION + 1)
    return splits if splits > 2 else 1


@kernel
def _first_partition(last_key: int, window: int) -> int:
    return max(0, last_key - window + 1) // _PARTITION


@kernel
def _seen(last_key: int, window: int, start: int) -> tuple[int, int]:
    """The keys that a row sees in the partition at `start`, as a range within that partition."""
    return max(0, last_key - window + 1 - start), min(last_key + 1 - start, _PARTITION)


@kernel
def _partials_of(op: Attend, partition: int, kv_head: int, row: int) -> Pointer:
    line = ((partition * op.cache.kv_heads + kv_head) * op.rows.count + row) * op.cache.group_size
    return op.partials + line * (_MIXED + op.cache.padded_head_size)


@kernel
def _merge(merged: Pointer, partial: Pointer, stride: int, is_first: bool) -> None:
    if is_first:
        for at in range(0, stride, LANES):
            store(merged + at, load(partial + at))
        return
    peak = maximum(load(partial), load(merged))
    old, new = exp(load(merged) - peak), exp(load(partial) - peak)
    store(merged, peak)
    for at in range(_TOTAL, stride, LANES):
        store(merged + at, fma(load(merged + at), old, load(partial + at) * new))


@kernel
def _write(op: Attend, row: int, head: int, merged: Pointer) -> None:
    size, total = op.cache.head_size, sum_lanes(load(merged + _TOTAL))
    target = row_of(op.target, row) + head * size
    whole_vectors = size - size % LANES  # A vector past the head's end would reach another thread's head.
    for at in range(0, whole_vectors, LANES):
        store(target + at, load(merged + (_MIXED + at)) / total)
    for at in range(whole_vectors, size):
        target[at] = merged[_MIXED + at] / total


@kernel
def _pages_of(rows: RowSet, cache: LayerCache, row: int) -> Pointer:
    table = cache.cache_group * rows.sequence_count + rows.sequences[row]
    return rows.page_tables + table * rows.table_width


@kernel
def _next_chunks_keys(rows: RowSet, cache: LayerCache, kv_head: int, row: int) -> _KeysAhead:
    """Those of the span that starts at `row`. After the last span comes the next head's first."""
    if row == rows.count:
        kv_head, row = min(kv_head + 1, cache.kv_heads - 1), 0
    page = _first_partition(rows.last_keys[row], cache.window) * _PARTITION_PAGES
    pages = address_of_ints(_pages_of(rows, cache, row) + page)
    return head_in_cache(cache, kv_head), pages, rows.last_keys[row] // PAGE_SIZE - page


@kernel
def _prefetch_rows(op: Attend, kv_head: int, first: int, end: int, span_length: int) -> None:
    """These rows' targets, and the next span's queries. Rows lie too far apart for a processor to foresee."""
    width = op.cache.group_size * op.cache.head_size
    for row in range(first, end):
        prefetch(row_of(op.target, row) + kv_head * width, width)
        prefetch(row_of(op.queries, row + span_length) + kv_head * width, width)


@kernel
def _attend_band(
    cache: LayerCache,
    band: tuple[int, int, Pointer],
    scratch: tuple[Pointer, Pointer, Pointer],
    start: int,
    head: _HeadPages,
    ahead: _KeysAhead,
) -> None:
    """Gives a band of a span's lines their partial results, for the partition at `start`.

    A band is as high as one tile. It skips the keys that none of its rows sees.
    """
    (top, bottom, last_keys), (queries, scores, partials) = band, scratch
    group, window, stride = cache.group_size, cache.window, _MIXED + cache.padded_head_size
    top_row, end_row = top // group, (bottom - 1) // group + 1
    lowest, shared_high = _seen(last_keys[top_row], window, start)
    shared_low, highest = _seen(last_keys[end_row - 1], window, start)
    _score(cache, (scores, queries + top * cache.padded_head_size, bottom - top), head, lowest, highest)
    for row in range(top_row, end_row):
        low, high = _seen(last_keys[row], window, start)
        for line in range(max(top, row * group), min(bottom, (row + 1) * group)):
            _softmax(scores + (line - top) * _PARTITION, low, high, partials + line * stride, stride)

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
                mixed, weights = partials + (line * stride + _MIXED), scores + (line - top) * _PARTITION
                _mix(cache, (mixed, weights, end_line - line), head, low, high, ahead)


@kernel
def _score(
    cache: LayerCache, lines: tuple[Pointer, Pointer, int], head: _HeadPages, low: int, high: int
) -> None:
    """Scores the whole pages of the keys from `low` to `high`. A line uses only the scores that it sees."""
    (scores, queries, height), (keys, pages) = lines, head
    page, end, padded = low // PAGE_SIZE, -(-high // PAGE_SIZE), cache.padded_head_size
    while page < end:
        panels = min(MOST_PANELS[height], end - page)
        tile = address_of(scores + page * PAGE_SIZE), _PARTITION, address_of(queries), padded, height, panels
        blocks = keys, address_of_ints(pages + page), cache.page_bytes, cache.block_bytes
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
    store(partial + _TOTAL, total)
    for at in range(_MIXED, stride, LANES):
        store(partial + at, 0.0)


@kernel
def _mix(
    cache: LayerCache,
    lines: tuple[Pointer, Pointer, int],
    head: _HeadPages,
    low: int,
    high: int,
    ahead: _KeysAhead,
) -> None:
    """Adds the values from `low` to `high`, times their weights, to the lines' partial results."""
    (mixed, weights, height), (keys, pages) = lines, head
    blocks = keys, address_of_ints(pages), cache.page_bytes, cache.block_bytes
    panel, end, stride = 0, cache.padded_head_size // LANES, _MIXED + cache.padded_head_size
    while panel < end:
        panels = min(MOST_PANELS[height], end - panel)
        tile = address_of(mixed + panel * LANES), stride, address_of(weights), _PARTITION, height, panels
        call_native(cache.kernels.value_tile, (*tile, *blocks, panel, low, high, *ahead))
        panel += panels
