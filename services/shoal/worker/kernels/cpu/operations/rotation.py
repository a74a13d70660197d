"""Applies rope to Q and K, and stores K and V in the cache."""

import math

from shoal.common.page_hashes import PAGE_SIZE
from shoal.worker.kernels.cpu.cache import LayerCache, head_in_cache
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.structs import Floats
from shoal.worker.kernels.cpu.native.vectors import Pointer, float32, float64, load, store
from shoal.worker.kernels.cpu.operations.norm import PackedNorm, normalize
from shoal.worker.kernels.cpu.operations.operation import CHUNK_ROWS, Buffer, CpuOperation, chunk_rows, row_of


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
    """A chunk is one KV head and its query heads, for CHUNK_ROWS rows. The queries stay where they are."""

    qkv: Buffer
    angles: Buffer  # of width 0 if the layer has no rope
    query_norm: PackedNorm
    key_norm: PackedNorm
    cache: LayerCache

    def scratch_floats(self) -> int:
        return self.cache.padded_head_size

    @kernel
    def count_chunks(self) -> int:
        return -(-self.rows.count // CHUNK_ROWS) * self.cache.kv_heads

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        cache, rows, pairs = self.cache, self.rows, self.angles.width // 2
        size, group_size, row_chunks = cache.head_size, cache.group_size, chunks // cache.kv_heads
        kv_head, heads = chunk // row_chunks, cache.kv_heads * group_size
        for row in chunk_rows(rows, chunk % row_chunks):
            qkv, angles = row_of(self.qkv, row), row_of(self.angles, row)
            key, value = qkv + (heads + kv_head) * size, qkv + (heads + cache.kv_heads + kv_head) * size
            for head in range(kv_head * group_size, (kv_head + 1) * group_size):
                _rotate(qkv + head * size, size, self.query_norm, angles, pairs, scratch)
            _rotate(key, size, self.key_norm, angles, pairs, scratch)

            slot = rows.slots[cache.cache_group * rows.count + row]
            keys = head_in_cache(cache, kv_head) + slot // PAGE_SIZE * cache.page_floats
            values = keys + (PAGE_SIZE * cache.padded_head_size + slot % PAGE_SIZE * LANES)
            for at in range(size):
                keys[at * PAGE_SIZE + slot % PAGE_SIZE] = key[at]
            for at in range(0, size, LANES):
                store(values + at * PAGE_SIZE, load(value + at))


@kernel
def _rotate(head: Pointer, size: int, norm: PackedNorm, angles: Pointer, pairs: int, before: Pointer) -> None:
    if norm.scale:
        normalize(norm, head, before, size)
    else:
        for at in range(size):
            before[at] = head[at]
    for at in range(pairs):
        head[at] = before[at] * angles[at] - before[pairs + at] * angles[pairs + at]
    for at in range(pairs):
        head[pairs + at] = before[pairs + at] * angles[at] + before[at] * angles[pairs + at]
    for at in range(2 * pairs, size):
        head[at] = before[at]
