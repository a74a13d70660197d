"""The slots' updates of routed experts and of heads. Each member of a stack is laid out as in adapters.py.

A member has one update, over all its outputs. So a whole stack is packed at once, however many it has.
"""

from typing import Any

import numpy as np

from shoal.checkpoint.lora_factors import StackedFactors
from shoal.checkpoint.tensors import FLOAT32, Tensor
from shoal.worker.kernels.adapters import AdaptableStack, AdapterRoom, StackUpdates
from shoal.worker.kernels.cpu.adapters import PackedUpdates
from shoal.worker.kernels.cpu.low_rank_tiles import DOWN_RANKS
from shoal.worker.kernels.cpu.native.host import LANES, WIDEST_TILE, round_up
from shoal.worker.kernels.cpu.native.mapping import Slabs, mapped
from shoal.worker.kernels.cpu.native.structs import address
from shoal.worker.kernels.cpu.packing import FORMATS
from shoal.worker.kernels.cpu.weights import CpuMatrix

_SLAB_BYTES = 256 << 20  # What is not used takes no memory.


class StackSlots:
    """Outlives the programs, which point into its tables."""

    def __init__(self, room: AdapterRoom[CpuMatrix] | None) -> None:
        self._stacks, self.count = (room.stacks, room.slots) if room else ((), 0)
        self.most_rank = max((each.most_rank for each in self._stacks), default=0)
        self._places = {id(each.matrices[0]): place for place, each in enumerate(self._stacks)}
        self._tables = [mapped((self.count, each.members), PackedUpdates.dtype) for each in self._stacks]
        self._held: dict[int, dict[int, list[Tensor]]] = {}  # by slot and place; keeps the weights alive

    def find(self, first_matrix: CpuMatrix) -> Any:
        """If the stack is adaptable, its entries: [slots, members]. Otherwise None."""
        place = self._places.get(id(first_matrix))
        return None if place is None else self._tables[place]

    def load(self, slot: int, stacked: StackUpdates) -> None:
        for place in self._held.pop(slot, ()):
            self._tables[place][slot] = np.zeros((), PackedUpdates.dtype)
        self._held[slot], slabs = {}, Slabs(_SLAB_BYTES)
        for place, factors in stacked:
            self._stacks[place].require_fit(factors)
            self._held[slot][place] = _pack(factors, self._stacks[place], slabs, self._tables[place][slot])


def _pack(
    factors: StackedFactors, stack: AdaptableStack[CpuMatrix], slabs: Slabs, entries: Tensor
) -> list[Tensor]:
    """Fills in each member's entry, and returns the arrays that those point to."""
    (members, rank), dtype = factors.scales.shape, factors.down.dtype
    down_rank = round_up(rank, DOWN_RANKS)
    down = slabs.take((members, down_rank, round_up(stack.inputs, LANES)), dtype)
    scales = slabs.take((members, down_rank), FLOAT32)
    down[:, :rank, : stack.inputs], scales[:, :rank] = factors.down, factors.scales

    sections = 2 if stack.matrices[0][0].gated else 1  # Panels of gates and of ups take turns.
    size = stack.outputs // sections
    panels = round_up(sections * round_up(size, LANES), WIDEST_TILE * LANES) // LANES
    by_output = np.zeros((members, sections, panels // sections * LANES, rank), dtype)
    by_output[:, :, :size] = factors.up.reshape(members, sections, size, rank)
    up = slabs.take((members, panels // sections, sections, rank, LANES), dtype)
    up[:] = by_output.reshape(members, sections, -1, LANES, rank).transpose(0, 2, 1, 4, 3)
    first_ranks = slabs.take((panels,), np.dtype(np.int32))

    entries[:] = PackedUpdates(
        format=FORMATS[dtype],
        down=None,
        down_rank=down_rank,
        rank_bytes=down[0, 0].nbytes,
        scales=None,
        reduced_width=rank,
        up=None,
        up_rank=rank,
        panel_bytes=up[0, 0, 0].nbytes,
        first_ranks=first_ranks,
    ).memory[0]
    for field, values in (("down", down), ("scales", scales), ("up", up)):
        entries[field] = address(values) + np.arange(members) * values[0].nbytes
    return [down, scales, up, first_ranks]
