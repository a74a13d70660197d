"""The KV cache's memory.

A cache group is one array, in which a page holds all of the group's layers: [pages, layers, kv_heads, 2].
A head's K is [head_size, PAGE_SIZE], and its V is [padded_head_size / LANES, PAGE_SIZE, LANES].
"""

from collections.abc import Sequence

from shoal.common.page_hashes import PAGE_SIZE
from shoal.models.spec import Attention, ModelSpec
from shoal.worker.kernels.cpu.native.host import LANES, round_up
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.mapping import mapped
from shoal.worker.kernels.cpu.native.structs import Floats, Struct
from shoal.worker.kernels.cpu.native.vectors import Pointer


class LayerCache(Struct):
    values: Floats  # where the layer starts in page 0
    page_floats: int
    cache_group: int
    window: int  # the context's length, if the layer has no window
    kv_heads: int
    group_size: int  # query heads for each KV head
    head_size: int
    padded_head_size: int


def page_floats(spec: ModelSpec) -> list[int]:
    """For each cache group."""
    return [
        sum(_layer_floats(layer.mixer) for layer in spec.layers if layer.mixer.window == window)
        for window in spec.windows
    ]


def allocate_cache(spec: ModelSpec, page_counts: Sequence[int]) -> list[LayerCache]:
    sizes, layers = page_floats(spec), []
    unused = [mapped((count * size,)) for count, size in zip(page_counts, sizes, strict=True)]
    for number, layer in enumerate(spec.layers):
        group, attention = spec.cache_group(number), layer.mixer
        layers.append(
            LayerCache(
                values=unused[group],
                page_floats=sizes[group],
                cache_group=group,
                window=attention.window or spec.context_length,
                kv_heads=attention.kv_heads,
                group_size=attention.group_size,
                head_size=attention.head_size,
                padded_head_size=round_up(attention.head_size, LANES),
            )
        )
        unused[group] = unused[group][_layer_floats(attention) :]
    return layers


@kernel
def head_in_cache(cache: LayerCache, kv_head: int) -> Pointer:
    """Where the head's K starts in page 0. Its V follows."""
    return cache.values + kv_head * 2 * PAGE_SIZE * cache.padded_head_size


def _layer_floats(attention: Attention) -> int:
    return attention.kv_heads * 2 * PAGE_SIZE * round_up(attention.head_size, LANES)
