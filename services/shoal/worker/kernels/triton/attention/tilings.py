"""How much of attention one program takes, so that it fits a card's registers and shared memory.

tests/worker/kernels/triton/test_compiled.py checks these choices with the compiler, at real models' sizes.
"""

from typing import NamedTuple

import torch

from shoal.models.spec import Attention
from shoal.worker.kernels.reference.cache import TorchCache
from shoal.worker.kernels.triton.jit import power_of_two
from shoal.worker.kernels.triton.options import KernelOptions

_LEAST_SIDE = 16  # of a tl.dot
_HOPPER, _DATACENTER_BLACKWELL = 9, 10  # as generations of compute capability
_QUERY_BYTES_FOR_4_WARPS = 16 << 10


class Tiling(NamedTuple):
    queries: int  # pairs of a row and a head
    keys: int  # in one turn of the loop
    warps: int
    stages: int
    registers: int | None  # the most for each thread, unless the choice is left to ptxas


def padded_width(size: int) -> int:
    return max(_LEAST_SIDE, power_of_two(size))


def choose_tilings(
    attention: Attention, cache: TorchCache, generation: int, options: KernelOptions
) -> tuple[Tiling, Tiling]:
    """For narrow tiles, and for wide ones. The two are the same unless tiles are tuned and bits may vary."""
    itemsize = max(cache.cache_type.itemsize, cache.compute_dtype.itemsize)
    width, is_scaled = power_of_two(attention.value_size), cache.cache_type.has_scales
    # To fit in registers, tiles shrink for heads wider than 128, and for float32.
    shrink = max(1, width // 128) * itemsize // 2
    most_queries = max(_LEAST_SIDE, 128 // shrink)
    # The larger tiles below have no registers to spare for converting keys from another type of float.
    is_native = itemsize == 2 and getattr(torch, cache.cache_type.torch_name) == cache.compute_dtype
    if generation == _HOPPER and width <= 512 and (is_native or (is_scaled and itemsize == 2)):
        # Hopper's quickest product takes 64 queries, and reads them from shared memory.
        most_queries = max(most_queries, 64)
    least_keys = 32 if attention.latent and is_native else _LEAST_SIDE  # Without a V, more keys fit.

    def tiling(unshrunk_queries: int, queries: int, warps: int) -> Tiling:
        # Except on Hopper and the B200's kind, a product's operands take registers too.
        keys = 64 if unshrunk_queries < 64 or generation in (_HOPPER, _DATACENTER_BLACKWELL) else 32
        if width == 32:  # With fewer keys of MiniLM's heads, a thread would load under 16 bytes at once.
            keys = 64
        # Page numbers take half of the stages, so with 3 a program waits for K and V right after asking.
        # Other programs fill that time, but few large tiles fit in one processor.
        # Widening int8 or fp8 takes as many registers as a large tile does.
        is_large = unshrunk_queries >= 64 or width > 128 or is_scaled
        stages = 5 if is_large and generation == _HOPPER else 3
        return Tiling(queries, max(least_keys, keys // shrink), warps, stages, _registers(attention, cache))

    if not options.tuned:
        # Too few queries for the products of Hopper and later cards, and no loads ahead of their use.
        plain = Tiling(_LEAST_SIDE, max(_LEAST_SIDE, 64 // shrink), 4 if shrink <= 2 else 8, 1, 255)
        return plain, plain
    if options.deterministic:
        # Decoding waits for memory even with 64 queries, and fewer slow prompts. But a program holds two sets
        # of sums, and only Hopper's products leave it enough registers for those of 64.
        most = 64 if generation == _HOPPER and is_native else 32
        queries = max(_LEAST_SIDE, min(most, 2 * most // shrink))
        only = tiling(most, queries, 4 if shrink == 1 else 8)._replace(registers=255)
        if most == 64 and width == 128 and attention.group_size != power_of_two(attention.group_size):
            only = only._replace(keys=32)  # Dividing by such a group's size takes the last few registers.
        return only, only
    in_block = min(64, power_of_two(attention.group_size * cache.spec.block_size))
    queries = min(most_queries, max(_LEAST_SIDE, in_block // shrink, power_of_two(attention.group_size)))
    warps = 4 if queries * width * itemsize <= _QUERY_BYTES_FOR_4_WARPS else 8
    return tiling(in_block, queries, warps), tiling(128, most_queries, 8)


def _registers(attention: Attention, cache: TorchCache) -> int | None:
    """Without a limit, ptxas spills a few registers in these cases, to fit more programs in a processor."""
    if attention.value_size <= 64 and (attention.group_size == 1 or attention.sinks):
        return 128
    is_large = attention.value_size > 128 or cache.cache_type.has_scales
    return 255 if is_large and cache.compute_dtype.itemsize == 2 else None
