"""A model of torch's caching allocator, with the default rules of c10/cuda/CUDACachingAllocator.cpp.

The allocator takes segments from the card, and cuts them into blocks. A request gets the smallest free block
that holds it, from its own pool. Only a segment that is wholly free can go back to the card.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

import torch

MIB = 1 << 20
BLOCK_ROUNDING, SEGMENT_ROUNDING = 512, 2 * MIB
LARGEST_SMALL, SMALL_SEGMENT = MIB, 2 * MIB
LEAST_OWN_SEGMENT, SHARED_SEGMENT = 10 * MIB, 20 * MIB


@dataclass(eq=False)
class Block:
    pool: tuple
    address: int
    size: int
    before: "Block | None" = None
    after: "Block | None" = None
    is_free: bool = True


def _order(block):
    return block.size, block.address


class CachingAllocator:
    """`room()` is the most that it may have reserved. `stream` and `capturing` say who allocates now."""

    def __init__(self, room):
        self._room, self._free, self._next_address = room, defaultdict(list), 0
        self.stream, self.capturing = None, None  # `capturing` is the private pool of the graph
        self.graphs = defaultdict(int)  # by private pool, how many live graphs use it
        self.reserved = self.allocated = self.most_reserved = self.most_allocated = 0
        self.large_segments = 0  # how many it has taken from the card for the default stream

    def allocate(self, size):
        size = _rounded(size, BLOCK_ROUNDING)
        is_small = size <= LARGEST_SMALL
        free = self._free[pool := (self.capturing, self.stream, is_small)]
        at = bisect_left(free, (size, 0), key=_order)
        block = free.pop(at) if at < len(free) else self._new_segment(pool, size)
        if block.size - size > (0 if is_small else LARGEST_SMALL):
            rest = Block(pool, block.address + size, block.size - size, block, block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            insort(free, rest, key=_order)
        block.is_free = False
        self.allocated += block.size
        self.most_allocated = max(self.most_allocated, self.allocated)
        return block

    def free(self, block):
        free, block.is_free = self._free[block.pool], True
        self.allocated -= block.size
        for neighbour in (block.before, block.after):
            if neighbour and neighbour.is_free:
                del free[bisect_left(free, _order(neighbour), key=_order)]
                block = _merged(*sorted((block, neighbour), key=lambda each: each.address))
        insort(free, block, key=_order)

    def empty_cache(self):
        for (private_pool, *_), free in self._free.items():
            if not self.graphs[private_pool]:
                self.reserved -= sum(each.size for each in free if not (each.before or each.after))
                free[:] = [each for each in free if each.before or each.after]

    def _new_segment(self, pool, request):
        if request <= LARGEST_SMALL:
            size = SMALL_SEGMENT
        else:
            size = SHARED_SEGMENT if request < LEAST_OWN_SEGMENT else _rounded(request, SEGMENT_ROUNDING)
        if self.reserved + size > self._room() and not self.capturing:  # A capture forbids cudaFree.
            self.empty_cache()
        if self.reserved + size > self._room():
            raise torch.OutOfMemoryError(
                f"no room for {request:,} bytes: {self.allocated:,} are allocated,"
                f" {self.reserved:,} reserved, and {self._room():,} allowed"
            )
        self.reserved += size
        self.large_segments += size > SMALL_SEGMENT and pool[1] is None
        self.most_reserved = max(self.most_reserved, self.reserved)
        self._next_address += size
        return Block(pool, self._next_address - size, size)


def _merged(first, second):
    first.size, first.after = first.size + second.size, second.after
    if second.after:
        second.after.before = first
    return first


def _rounded(size, unit):
    return -(-size // unit) * unit
