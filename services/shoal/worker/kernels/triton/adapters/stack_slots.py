"""The memory that holds adapters' updates of routed experts and of heads on the device. It never moves.

Each stack has an array of int32 for each slot, which one copy fills. The array holds:

- a header, whose first word is the rank, counted in vectors. It is 0 if the adapter leaves the stack alone;
- the scales, in float32: [members, rank];
- `down` and then `up`, in the model's type: [members, rank, inputs] and [members, outputs, rank].
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shoal.checkpoint.lora_factors import StackedFactors
from shoal.worker.engine.step import Ints
from shoal.worker.kernels.adapters import AdaptableStack, AdapterRoom, StackUpdates
from shoal.worker.kernels.reference.packed_codes import as_torch
from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton.adapters.matrix_slots import LINE_WORDS, VECTOR, WORD_BYTES, whole_lines
from shoal.worker.kernels.triton.devices import KernelDevice
from shoal.worker.kernels.triton.jit import ceil_div

HEADER_WORDS = LINE_WORDS


@dataclass(frozen=True, kw_only=True)
class StackLayout:
    """The kernels are compiled for it."""

    members: int
    inputs: int
    outputs: int
    most_rank: int
    words: int

    @classmethod
    def of(cls, stack: AdaptableStack[Any], itemsize: int) -> "StackLayout":
        rank = ceil_div(stack.most_rank, VECTOR) * VECTOR
        words = whole_lines(_count_words(stack, rank, itemsize))
        return cls(
            members=stack.members, inputs=stack.inputs, outputs=stack.outputs, most_rank=rank, words=words
        )


@dataclass(frozen=True)
class HeldStack:
    """One stack's updates, in every slot."""

    layout: StackLayout
    words: torch.Tensor  # [slots, the layout's words]


def stack_bytes(room: AdapterRoom[Any], itemsize: int) -> int:
    """Of all the slots."""
    return room.slots * sum(StackLayout.of(each, itemsize).words for each in room.stacks) * WORD_BYTES


class DeviceStackSlots:
    def __init__(self, room: AdapterRoom[Linear], device: KernelDevice, dtype: torch.dtype) -> None:
        self._stacks, self._device, self._dtype = room.stacks, device, dtype
        layouts = [StackLayout.of(each, dtype.itemsize) for each in room.stacks]
        sizes = [room.slots * each.words for each in layouts]
        memory = torch.zeros(sum(sizes), dtype=torch.int32, device=device.place)
        self._held = [
            HeldStack(layout, words.view(room.slots, layout.words))
            for layout, words in zip(layouts, memory.split_with_sizes(sizes), strict=True)
        ]
        self._places = {id(each.matrices[0]): place for place, each in enumerate(room.stacks)}

    def of(self, first_matrix: Linear) -> HeldStack | None:
        place = self._places.get(id(first_matrix))
        return None if place is None else self._held[place]

    def load(self, slot: int, stacked: StackUpdates) -> None:
        """Queues the copies behind the steps launched so far, and waits for nothing."""
        unchanged = dict(enumerate(self._held))
        for place, factors in stacked:
            self._device.upload(
                _pack(factors, self._stacks[place], self._dtype), unchanged.pop(place).words[slot]
            )
        for each in unchanged.values():
            self._device.upload(np.zeros(1, np.int32), each.words[slot])


def _count_words(stack: AdaptableStack[Any], rank: int, itemsize: int) -> int:
    ranks = stack.members * rank
    return HEADER_WORDS + ranks + ranks * (stack.inputs + stack.outputs) * itemsize // WORD_BYTES


def _pack(factors: StackedFactors, stack: AdaptableStack[Any], dtype: torch.dtype) -> Ints:
    """The start of a slot's array. No kernel reads past it."""
    stack.require_fit(factors)
    members, own_rank = factors.scales.shape
    rank = ceil_div(own_rank, VECTOR) * VECTOR
    words = np.zeros(_count_words(stack, rank, dtype.itemsize), np.int32)
    words[0], weights = rank // VECTOR, HEADER_WORDS + members * rank
    words[HEADER_WORDS:weights].view(np.float32).reshape(members, rank)[:, :own_rank] = factors.scales
    values, ups = torch.from_numpy(words[weights:]).view(dtype), members * rank * stack.inputs
    # torch takes no array that is read-only, as a factor that all heads share is.
    down, up = (as_torch(np.require(each, requirements=["C", "W"])) for each in (factors.down, factors.up))
    values[:ups].view(members, rank, -1)[:, :own_rank] = down
    values[ups:].view(members, -1, rank)[..., :own_rank] = up
    return words
