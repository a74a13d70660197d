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
    cache: LayerCache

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
                if page != last_page:
                    prefetch(floats(keys), cache.block_bytes // 4)
                for head in range(kv_head * group_size, (kv_head + 1) * group_size):
                    _rotate(queries + head * size, size, self.query_norm, angles, pairs, scratch)
                key = queries + (kv_heads * group_size + kv_head) * size
                _rotate(key, size, self.key_norm, angles, pairs, scratch)
                value, values = address_of(key + kv_heads * size), keys + cache.block_bytes
                call_native(cache.kernels.store_token, (keys, values, slot, address_of(key), value, size))
            last_page = page


@kernel
def _rotate(head: Pointer, size: int, norm: PackedNorm, angles: Pointer, pairs: int, normed: Pointer) -> None:
    source, whole_vectors = head, pairs - pairs % LANES
    if norm.scale:
        normalize(norm, head, normed, size)
        source = normed
        for at in range(2 * pairs, size):
            head[at] = normed[at]
    for at in range(0, whole_vectors, LANES):
        first, second = load(source + at), load(source + (pairs + at))
        cosines, sines = load(angles + at), load(angles + (pairs + at))
        store(head + at, first * cosines - second * sines)
        store(head + (pairs + at), second * cosines + first * sines)
    for at in range(whole_vectors, pairs):
        x, y, cosine, sine = source[at], source[pairs + at], angles[at], angles[pairs + at]
        head[at], head[pairs + at] = x * cosine - y * sine, y * cosine + x * sine
