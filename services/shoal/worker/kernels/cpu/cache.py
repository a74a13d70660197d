"""The KV cache's memory.

A cache group is one array, in which a page holds all of the group's layers: [pages, layers, kv_heads, 2]
blocks. A head's block of K is [padded_head_size, PAGE_SIZE], and its block of V is
[padded_head_size / LANES, PAGE_SIZE, LANES]. In int8 and fp8, each block starts with its PAGE_SIZE scales.

Latent attention has only its one block of K. A layer that reads another layer's cache has no blocks at all.
"""

from collections.abc import Sequence

import numpy as np

from shoal.common.page_hashes import PAGE_SIZE
from shoal.models.spec import Attention, ModelSpec
from shoal.worker.kernels.cache_types import CacheType
from shoal.worker.kernels.cpu.cache_kernels import CacheKernels, cache_kernels
from shoal.worker.kernels.cpu.native.host import LANES, round_up
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.mapping import mapped
from shoal.worker.kernels.cpu.native.structs import Address, Struct

# Addresses that lie a multiple of _CACHE_WAY apart compete for a few places in a processor's L2 cache. With
# pages of such a size, a head's blocks would evict each other from a context of 256 tokens on.
_CACHE_WAY, _PADDING = 64 << 10, 4 << 10


class LayerCache(Struct):
    start: Address  # of the layer in page 0
    kernels: CacheKernels
    page_bytes: int
    block_bytes: int
    values_offset: int  # from a head's block of K to its block of V, or 0 if it has none
    is_latent: bool
    cache_group: int
    window: int  # the context's length, if the layer has no window
    kv_heads: int
    group_size: int  # query heads for each KV head
    head_size: int
    padded_head_size: int
    value_size: int
    padded_value_size: int


def page_bytes(spec: ModelSpec, cache_type: CacheType) -> list[int]:
    """For each cache group."""
    sizes = [
        sum(_layer_bytes(each, cache_type) for each in spec.attentions.values() if each.window == window)
        for window in spec.windows
    ]
    return [size + _PADDING if size % _CACHE_WAY == 0 else size for size in sizes]


def allocate_cache(
    spec: ModelSpec, page_counts: Sequence[int], cache_type: CacheType
) -> dict[int, LayerCache]:
    """By the layer's number."""
    sizes = page_bytes(spec, cache_type)
    layers: dict[int, LayerCache] = {}
    unused = [
        mapped((count * size,), np.dtype(np.uint8)) for count, size in zip(page_counts, sizes, strict=True)
    ]
    for number, attention in spec.attentions.items():
        group, block_bytes = spec.cache_group(number), _block_bytes(attention, cache_type)
        layers[number] = LayerCache(
            start=unused[group] if attention.kv_from is None else layers[attention.kv_from].start,
            kernels=cache_kernels(cache_type),
            page_bytes=sizes[group],
            block_bytes=block_bytes,
            values_offset=0 if attention.latent else block_bytes,
            is_latent=attention.latent is not None,
            cache_group=group,
            window=attention.window or spec.context_length,
            kv_heads=attention.kv_heads,
            group_size=attention.group_size,
            head_size=attention.head_size,
            padded_head_size=round_up(attention.head_size, LANES),
            value_size=attention.value_size,
            padded_value_size=round_up(attention.value_size, LANES),
        )
        unused[group] = unused[group][_layer_bytes(attention, cache_type) :]
    return layers


@kernel
def head_in_cache(cache: LayerCache, kv_head: int) -> Address:
    """Of the head's block of K in page 0. Its block of V follows."""
    return cache.start + kv_head * 2 * cache.block_bytes


def _block_bytes(attention: Attention, cache_type: CacheType) -> int:
    return PAGE_SIZE * cache_type.head_bytes(round_up(attention.head_size, LANES))


def _layer_bytes(attention: Attention, cache_type: CacheType) -> int:
    blocks = attention.kv_heads * (1 if attention.latent else 2) * attention.has_cache
    return blocks * _block_bytes(attention, cache_type)
