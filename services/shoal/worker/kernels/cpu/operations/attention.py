"""Attention over pages, in place. A chunk is one bundle of query heads, for one span of a sequence's rows.

A bundle is all the query heads of one KV head, or a share of them if they are very many. The span's query
heads are the lines of the tiles, so they share each read of K and V. Keys are taken in partitions that start
at fixed positions. Each partition gives a line a partial result, and those are merged in order. No sum takes
in a key that its line does not see, not even times zero. So a row's result cannot depend on its span, or on
what else a page holds.

A few rows with a long context would leave threads idle. Then each partition is a chunk of its own, and a
second operation does the merging, to the same bits.
"""

import numpy as np

from shoal.common.page_hashes import PAGE_SIZE
from shoal.models.spec import ModelSpec
from shoal.worker.kernels.cpu.attention_bands import (
    MIXED,
    PARTITION,
    PARTITION_PAGES,
    TOTAL,
    KeysAhead,
    attend_band,
)
from shoal.worker.kernels.cpu.cache import LayerCache, head_in_cache
from shoal.worker.kernels.cpu.native.host import LANES, TILE_ROWS, round_up
from shoal.worker.kernels.cpu.native.jit import inlined, kernel
from shoal.worker.kernels.cpu.native.mapping import mapped
from shoal.worker.kernels.cpu.native.modules import address_of, address_of_ints, call_native
from shoal.worker.kernels.cpu.native.structs import Floats, Ints, Struct
from shoal.worker.kernels.cpu.native.vectors import (
    Pointer,
    exp,
    fma,
    load,
    max_lane,
    maximum,
    prefetch,
    store,
    sum_lanes,
)
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, row_of

_SPAN_LINES, _MOST_SPAN_LINES = 48, 96
_BUNDLE_HEADS = 32
_FEW_ROWS, _FEW_SPANS = 16, 4
_CHUNKS_PER_THREAD = 2  # With fewer, the threads that finish first would wait long for the others.
_MOST_PARTIAL_FLOATS = 64 << 20


class AttentionPlan(Struct):
    """What all of a model's attention layers share."""

    threads: int
    span_rows: int
    partials: Floats  # through which Attend hands its partial results to MergePartitions
    partial_floats: int
    pages_in_order: Ints  # 0 to PARTITION_PAGES


def plan_attention(spec: ModelSpec, threads: int) -> AttentionPlan:
    attentions = spec.attentions.values()
    bundles = [bundle_size(each.group_size) for each in attentions]
    widest = max(each.heads * (MIXED + round_up(each.head_size, LANES)) for each in attentions)
    one_row = -(-spec.context_length // PARTITION) * widest
    partial_floats = max(one_row, min(_FEW_ROWS * one_row, _MOST_PARTIAL_FLOATS))
    return AttentionPlan(
        threads=threads,
        span_rows=max(1, min(_SPAN_LINES // min(bundles), _MOST_SPAN_LINES // max(bundles))),
        partials=mapped((partial_floats,)),
        partial_floats=partial_floats,
        pages_in_order=np.arange(PARTITION_PAGES, dtype=np.int32),
    )


def bundle_size(group_size: int) -> int:
    """Latent attention has up to 128 heads on one KV head, which is too much for one thread and its cache."""
    return group_size if group_size % _BUNDLE_HEADS else _BUNDLE_HEADS


class Attend(CpuOperation):
    queries: Buffer
    target: Buffer
    cache: LayerCache
    plan: AttentionPlan
    bundles: int
    bundle_size: int
    scale: float
    sinks: Floats  # For each head, a score that joins the softmax and has no value.

    def scratch_floats(self) -> int:
        cache, lines = self.cache, self.plan.span_rows * self.bundle_size
        floats = lines * (cache.padded_head_size + 2 * (MIXED + cache.padded_value_size))
        return floats + TILE_ROWS * PARTITION + cache.is_latent * PARTITION_PAGES * cache.block_bytes // 4

    @kernel
    def count_chunks(self) -> int:
        return self.rows.span_count * self.bundles * _count_splits(self)

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        cache, rows, splits = self.cache, self.rows, _count_splits(self)
        split = chunk % splits
        bundle = chunk // splits // rows.span_count
        span = chunk // splits % rows.span_count
        first = rows.spans[span]
        count, last_keys, window = rows.spans[span + 1] - first, rows.last_keys + first, cache.window
        begin, length = _first_partition(last_keys[0], window) * PARTITION, last_keys[count - 1] + 1
        begin += split * PARTITION
        if begin >= length:
            return
        pages = _pages_of(self, first)
        group, size, padded = self.bundle_size, cache.head_size, cache.padded_head_size
        head_keys, lines, stride = _keys_of(self, bundle), count * group, MIXED + cache.padded_value_size

        queries = scratch  # [lines, padded]
        scores = queries + lines * padded  # [TILE_ROWS, PARTITION]
        merged = scores + TILE_ROWS * PARTITION  # [lines, stride]
        own_partials = merged + lines * stride  # [lines, stride]
        latent_values = address_of(own_partials + lines * stride)  # PARTITION_PAGES blocks of V
        for row in range(count):
            source = row_of(self.queries, first + row) + bundle * group * size
            for head in range(group):
                for at in range(0, padded, LANES):
                    scaled = load(source + (head * size + at)) * self.scale
                    store(queries + ((row * group + head) * padded + at), scaled)

        live = ended = 0  # The rows from `live` to `ended` see some of the partition's keys.
        for start in range(begin, length, splits * PARTITION):
            while last_keys[live] < start:
                live += 1
            while ended < count and last_keys[ended] - window + 1 < start + PARTITION:
                ended += 1
            if ended <= live:
                continue
            partials = _partials_of(self, start // PARTITION, bundle, first) if splits > 1 else own_partials
            here, pages_left = pages + start // PAGE_SIZE, -((start - length) // PAGE_SIZE)
            # What this thread will likely score next: the next partition, or else the next chunk's first.
            ahead = head_keys, address_of_ints(here + PARTITION_PAGES), pages_left - PARTITION_PAGES - 1
            if pages_left <= PARTITION_PAGES:
                ahead = _next_chunks_keys(self, bundle, first + count)
            keys = values = head_keys, here, cache.page_bytes
            if cache.is_latent:  # The values are within the keys, whose layout only the scoring can read.
                values = latent_values, self.plan.pages_in_order, cache.block_bytes
                for page in range(min(pages_left, PARTITION_PAGES)):
                    blocks = (
                        head_keys + here[page] * cache.page_bytes,
                        latent_values + page * cache.block_bytes,
                    )
                    call_native(cache.kernels.keys_to_values, (*blocks, cache.padded_value_size))

            for top in range(live * group, ended * group, TILE_ROWS):
                bottom = min(top + TILE_ROWS, ended * group)
                if pages_left <= PARTITION_PAGES:
                    _prefetch_rows(self, bundle, first + top // group, first + bottom // group, count)
                band = top, bottom, group, last_keys
                attend_band(cache, band, (queries, scores, partials), start, keys, values, ahead)
            if splits == 1:
                for row in range(live, ended):
                    is_first = start == _first_partition(last_keys[row], window) * PARTITION
                    for line in range(row * group, (row + 1) * group):
                        _merge(merged + line * stride, partials + line * stride, stride, is_first)

        if splits == 1:
            for row in range(count):
                for head in range(group):
                    _write(self, first + row, bundle * group + head, merged + (row * group + head) * stride)


class MergePartitions(CpuOperation):
    """A chunk is one bundle of one row. It has no work unless Attend split the keys."""

    attend: Attend

    def scratch_floats(self) -> int:
        return MIXED + self.attend.cache.padded_value_size

    @kernel
    def count_chunks(self) -> int:
        return self.rows.count * self.attend.bundles if _count_splits(self.attend) > 1 else 0

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        attend, cache, bundle, row = self.attend, self.attend.cache, *divmod(chunk, self.rows.count)
        last_key, stride = self.rows.last_keys[row], MIXED + cache.padded_value_size
        first = _first_partition(last_key, cache.window)
        for head in range(attend.bundle_size):
            for partition in range(first, last_key // PARTITION + 1):
                partial = _partials_of(attend, partition, bundle, row) + head * stride
                _merge(scratch, partial, stride, partition == first)
            _write(attend, row, bundle * attend.bundle_size + head, scratch)


@kernel
def _count_splits(op: Attend) -> int:
    """How many chunks share the keys of one span and bundle."""
    rows, plan, partitions = op.rows, op.plan, -(-op.rows.table_width // PARTITION_PAGES)
    is_small = rows.count <= _FEW_ROWS and rows.span_count <= _FEW_SPANS
    if not is_small and rows.span_count * op.bundles >= _CHUNKS_PER_THREAD * plan.threads:
        return 1
    lines = rows.count * op.bundles * op.bundle_size
    if partitions * lines * (MIXED + op.cache.padded_value_size) > plan.partial_floats:
        return 1
    splits = min(partitions, op.cache.window // PARTITION + 1)
    return splits if splits > 2 else 1


@kernel
def _first_partition(last_key: int, window: int) -> int:
    return max(0, last_key - window + 1) // PARTITION


@kernel
def _partials_of(op: Attend, partition: int, bundle: int, row: int) -> Pointer:
    line = ((partition * op.bundles + bundle) * op.rows.count + row) * op.bundle_size
    return op.plan.partials + line * (MIXED + op.cache.padded_value_size)


@kernel
def _merge(merged: Pointer, partial: Pointer, stride: int, is_first: bool) -> None:
    if is_first:
        for at in range(0, stride, LANES):
            store(merged + at, load(partial + at))
        return
    peak = maximum(load(partial), load(merged))
    old, new = exp(load(merged) - peak), exp(load(partial) - peak)
    store(merged, peak)
    for at in range(TOTAL, stride, LANES):
        store(merged + at, fma(load(merged + at), old, load(partial + at) * new))


@kernel
def _write(op: Attend, row: int, head: int, merged: Pointer) -> None:
    size, total = op.cache.value_size, sum_lanes(load(merged + TOTAL))
    if op.sinks:
        total += max_lane(exp(op.sinks[head] - load(merged)))
    target = row_of(op.target, row) + head * size
    whole_vectors = size - size % LANES  # A vector past the head's end would reach another thread's head.
    for at in range(0, whole_vectors, LANES):
        store(target + at, load(merged + (MIXED + at)) / total)
    for at in range(whole_vectors, size):
        target[at] = merged[MIXED + at] / total


@inlined
def _keys_of(op: Attend, bundle: int) -> int:
    address: int = head_in_cache(op.cache, bundle * op.bundle_size // op.cache.group_size)
    return address


@kernel
def _pages_of(op: Attend, row: int) -> Pointer:
    table = op.cache.cache_group * op.rows.sequence_count + op.rows.sequences[row]
    return op.rows.page_tables + table * op.rows.table_width


@kernel
def _next_chunks_keys(op: Attend, bundle: int, row: int) -> KeysAhead:
    """Those of the span that starts at `row`. After the last span comes the next bundle's first."""
    if row == op.rows.count:
        bundle, row = min(bundle + 1, op.bundles - 1), 0
    last_key = op.rows.last_keys[row]
    page = _first_partition(last_key, op.cache.window) * PARTITION_PAGES
    return _keys_of(op, bundle), address_of_ints(_pages_of(op, row) + page), last_key // PAGE_SIZE - page


@kernel
def _prefetch_rows(op: Attend, bundle: int, first: int, end: int, span_length: int) -> None:
    """These rows' targets, and the next span's queries. Rows lie too far apart for a processor to foresee."""
    written, read = op.bundle_size * op.cache.value_size, op.bundle_size * op.cache.head_size
    for row in range(first, end):
        prefetch(row_of(op.target, row) + bundle * written, written)
        prefetch(row_of(op.queries, row + span_length) + bundle * read, read)
