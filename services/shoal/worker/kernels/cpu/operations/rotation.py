"""Applies rope to Q and K, and stores K and V in the cache."""

import math

from shoal.common.page_hashes import PAGE_SIZE
from shoal.worker.kernels.cpu.cache import LayerCache, head_in_cache
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.modules import address_of, call_native
from shoal.worker.kernels.cpu.native.structs import Floats
from shoal.worker.kernels.cpu.native.vectors import Pointer, float32, float64, floats, load, prefetch, store
from shoal.worker.kernels.cpu.operations.norm import PackedNorm, normalize
from shoal.worker.kernels.cpu.operations.operation import CHUNK_ROWS, Buffer, CpuOperation, chunk_rows, row_of

# Long runs of heads are read at the memory's full speed. There are several, so threads can share one row.
_HEAD_RUNS = 4
_LATENT_RUN_HEADS = 8


class ComputeAngles(CpuOperation):
    """Writes each row's cosines and then its sines, for all the layers that have the same rope."""

    frequencies: Floats
    magnitude: float
    target: Buffer

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        pairs = self.target.width // 2
        for row in chunk_rows(self.rows, chunk):
            position, target = float32(self.rows.positions[row]), row_of(self.target, row)
            for at in range(pairs):
                angle = float64(position * self.frequencies[at])
                target[at] = math.cos(angle) * self.magnitude
                target[pairs + at] = math.sin(angle) * self.magnitude


class RotateAndStore(CpuOperation):
    """A chunk is a run of KV heads and their query heads, for CHUNK_ROWS rows. The queries stay in place."""

    qkv: Buffer
    angles: Buffer  # of width 0 if the layer has no rope
    query_norm: PackedNorm
    key_norm: PackedNorm
    value_norm: PackedNorm
    cache: LayerCache
    stores: bool  # If not, the layer reads another layer's cache, and `qkv` has only Q.

    def scratch_floats(self) -> int:
        return self.cache.padded_head_size

    @kernel
    def count_chunks(self) -> int:
        return -(-self.rows.count // CHUNK_ROWS) * min(_HEAD_RUNS, self.cache.kv_heads)

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        cache, rows, pairs = self.cache, self.rows, self.angles.width // 2
        size, group_size, kv_heads = cache.head_size, cache.group_size, cache.kv_heads
        runs, slots = min(_HEAD_RUNS, kv_heads), rows.slots + cache.cache_group * rows.count
        run, row_chunk = divmod(chunk, chunks // runs)
        first_head, end_head = run * kv_heads // runs, (run + 1) * kv_heads // runs
        last_page = -1
        for row in chunk_rows(rows, row_chunk):
            queries, angles = row_of(self.qkv, row), row_of(self.angles, row)
            page, slot = divmod(slots[row], PAGE_SIZE)
            for kv_head in range(first_head, end_head):
                keys = head_in_cache(cache, kv_head) + page * cache.page_bytes
                # A key touches every line of its block, and the stores would wait for each line in turn.
                if page != last_page and self.stores:
                    prefetch(floats(keys), cache.block_bytes // 4)
                for head in range(kv_head * group_size, (kv_head + 1) * group_size):
                    _rotate(queries + head * size, size, self.query_norm, angles, pairs, scratch)
                if not self.stores:
                    continue
                key = queries + (kv_heads * group_size + kv_head) * size
                _rotate(key, size, self.key_norm, angles, pairs, scratch)
                call_native(cache.kernels.store_key, (keys, slot, address_of(key), size))
                value, values = key + kv_heads * size, keys + cache.values_offset
                if self.value_norm.scale:
                    normalize(self.value_norm, value, scratch, size)
                    value = scratch
                call_native(cache.kernels.store_value, (values, slot, address_of(value), size))
            last_page = page


class StoreLatent(CpuOperation):
    """Joins each query head, and the key, with its rope part. The key goes to the cache.

    For each CHUNK_ROWS rows, one chunk stores the keys, and each other chunk takes a run of query heads.
    """

    queries: Buffer
    query_ropes: Buffer
    latent: Buffer
    key_rope: Buffer
    angles: Buffer
    target: Buffer
    cache: LayerCache

    def scratch_floats(self) -> int:
        return self.cache.padded_head_size

    @kernel
    def count_chunks(self) -> int:
        return -(-self.rows.count // CHUNK_ROWS) * (1 + -(-self.cache.group_size // _LATENT_RUN_HEADS))

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        cache, rows, rank, rope_size = self.cache, self.rows, self.latent.width, self.key_rope.width
        run, row_chunk = divmod(chunk, -(-rows.count // CHUNK_ROWS))
        for row in chunk_rows(rows, row_chunk):
            if run == 0:
                _join(self, row, row_of(self.latent, row), row_of(self.key_rope, row), scratch)
                page, slot = divmod(rows.slots[cache.cache_group * rows.count + row], PAGE_SIZE)
                keys = cache.start + page * cache.page_bytes
                call_native(cache.kernels.store_key, (keys, slot, address_of(scratch), cache.head_size))
                continue
            queries, ropes = row_of(self.queries, row), row_of(self.query_ropes, row)
            for head in range((run - 1) * _LATENT_RUN_HEADS, min(run * _LATENT_RUN_HEADS, cache.group_size)):
                target = row_of(self.target, row) + head * cache.head_size
                _join(self, row, queries + head * rank, ropes + head * rope_size, target)


@kernel
def _join(op: StoreLatent, row: int, plain: Pointer, rope_part: Pointer, target: Pointer) -> None:
    rank, pairs = op.latent.width, op.angles.width // 2
    for at in range(rank):
        target[at] = plain[at]
    for at in range(2 * pairs, op.key_rope.width):
        target[rank + at] = rope_part[at]
    _turn(rope_part, target + rank, row_of(op.angles, row), pairs)


@kernel
def _rotate(head: Pointer, size: int, norm: PackedNorm, angles: Pointer, pairs: int, normed: Pointer) -> None:
    source = head
    if norm.scale:
        normalize(norm, head, normed, size)
        source = normed
        for at in range(2 * pairs, size):
            head[at] = normed[at]
    _turn(source, head, angles, pairs)


@kernel
def _turn(source: Pointer, head: Pointer, angles: Pointer, pairs: int) -> None:
    """Writes the dimensions that the rope turns. `source` may be `head` itself."""
    whole_vectors = pairs - pairs % LANES
    for at in range(0, whole_vectors, LANES):
        first, second = load(source + at), load(source + (pairs + at))
        cosines, sines = load(angles + at), load(angles + (pairs + at))
        store(head + at, first * cosines - second * sines)
        store(head + (pairs + at), second * cosines + first * sines)
    for at in range(whole_vectors, pairs):
        x, y, cosine, sine = source[at], source[pairs + at], angles[at], angles[pairs + at]
        head[at], head[pairs + at] = x * cosine - y * sine, y * cosine + x * sine
