"""The memory that holds LoRA adapters on the device. It never moves, so a recorded step finds any adapter.

Each matrix has an array of int32 for each slot, which one copy fills. The array holds:

- a header: the total rank, the number of updates, and a record for each update, in the order of the outputs;
- the `down` of every update, one after another: [total rank, inputs];
- the `up` of each update: [its outputs, its rank].

The weights are in the model's type. A rank is padded with zeros to whole vectors. Ranks and offsets are
counted in vectors, which tells the compiler that it may load 16 bytes at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shoal.worker.engine.step import Ints
from shoal.worker.kernels.adapters import AdaptableMatrix, AdapterRoom, AdapterUpdates, LowRank
from shoal.worker.kernels.reference.packed_codes import as_torch
from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton.devices import KernelDevice
from shoal.worker.kernels.triton.jit import ceil_div

VECTOR = 8  # values
TOTAL_RANK, UPDATE_COUNT, RECORDS = HEADER_FIELDS = range(3)
RECORD_WORDS = 6
FIRST_OUTPUT, END_OUTPUT, FIRST_RANK, RANK, UP_OFFSET, SCALE = RECORD_FIELDS = range(RECORD_WORDS)

WORD_BYTES = 4
LINE_WORDS = 32  # A slot's header and its weights each start on a line of the card's cache.


@dataclass(frozen=True, kw_only=True)
class SlotLayout:
    """Of one matrix. The kernels are compiled for it."""

    inputs: int
    outputs: int
    most_updates: int
    most_total_rank: int
    header_words: int
    words: int

    @classmethod
    def of(cls, matrix: AdaptableMatrix[Any], most_rank: int, itemsize: int) -> "SlotLayout":
        rank = ceil_div(most_rank, VECTOR) * VECTOR
        header = whole_lines(RECORDS + matrix.most_updates * RECORD_WORDS)
        values = rank * (matrix.most_updates * matrix.inputs + matrix.outputs)
        return cls(
            inputs=matrix.inputs,
            outputs=matrix.outputs,
            most_updates=matrix.most_updates,
            most_total_rank=rank * matrix.most_updates,
            header_words=header,
            words=header + whole_lines(values * itemsize // WORD_BYTES),
        )


@dataclass(frozen=True)
class HeldMatrix:
    """One matrix's updates, in every slot."""

    layout: SlotLayout
    words: torch.Tensor  # [slots, the layout's words]


def list_layouts(room: AdapterRoom[Any], itemsize: int) -> list[SlotLayout]:
    return [SlotLayout.of(each, room.most_rank, itemsize) for each in room.matrices]


def slot_bytes(room: AdapterRoom[Any], itemsize: int) -> int:
    """Of all the slots."""
    return room.slots * sum(each.words for each in list_layouts(room, itemsize)) * WORD_BYTES


class DeviceMatrixSlots:
    """A slot starts as zeros, which is an adapter that changes nothing."""

    def __init__(self, room: AdapterRoom[Linear], device: KernelDevice, dtype: torch.dtype) -> None:
        self.count, self._device, self._dtype = room.slots, device, dtype
        layouts = list_layouts(room, dtype.itemsize)
        sizes = [room.slots * each.words for each in layouts]
        # In one piece, since torch's allocator would round up each of many.
        memory = torch.zeros(sum(sizes), dtype=torch.int32, device=device.place)
        self._matrices = [
            HeldMatrix(layout, words.view(room.slots, layout.words))
            for layout, words in zip(layouts, torch.split(memory, sizes), strict=True)
        ]
        # By the id of a matrix, which the executor keeps alive for as long as this object.
        self._places = {id(each.matrix): place for place, each in enumerate(room.matrices)}

    def of(self, matrix: Linear) -> HeldMatrix | None:
        place = self._places.get(id(matrix))
        return None if place is None else self._matrices[place]

    def load(self, slot: int, updates: AdapterUpdates) -> None:
        """Queues the copies behind the steps launched so far, and waits for nothing."""
        for place, each in enumerate(self._matrices):
            self._device.upload(_pack(updates.get(place, ()), each.layout, self._dtype), each.words[slot])


def _pack(updates: Sequence[LowRank], layout: SlotLayout, dtype: torch.dtype) -> Ints:
    """The start of a slot's array. No kernel reads past it, so the rest may keep an earlier adapter."""
    updates = sorted(updates, key=lambda each: each.first_output)
    ranks = [ceil_div(len(each.down), VECTOR) * VECTOR for each in updates]
    up_sizes = [len(each.up) * rank for each, rank in zip(updates, ranks, strict=True)]
    if len(updates) > layout.most_updates or sum(ranks) > layout.most_total_rank:
        raise ValueError(f"updates of ranks {ranks} do not fit a slot of {layout}")
    first_rank, up_offset = 0, sum(ranks) * layout.inputs
    words = np.zeros(
        layout.header_words + (up_offset + sum(up_sizes)) * dtype.itemsize // WORD_BYTES, np.int32
    )
    words[TOTAL_RANK], words[UPDATE_COUNT] = sum(ranks) // VECTOR, len(updates)
    values = torch.from_numpy(words).view(dtype)[layout.header_words * WORD_BYTES // dtype.itemsize :]
    downs = values[:up_offset].view(sum(ranks), layout.inputs)
    for number, (update, rank, up_size) in enumerate(zip(updates, ranks, up_sizes, strict=True)):
        record, own_rank = words[RECORDS + number * RECORD_WORDS :], len(update.down)
        record[FIRST_OUTPUT], record[END_OUTPUT] = update.first_output, update.first_output + len(update.up)
        record[[FIRST_RANK, RANK, UP_OFFSET]] = first_rank // VECTOR, rank // VECTOR, up_offset // VECTOR
        record[SCALE] = np.float32(update.scale).view(np.int32)
        downs[first_rank : first_rank + own_rank] = as_torch(update.down)
        values[up_offset : up_offset + up_size].view(-1, rank)[:, :own_rank] = as_torch(update.up)
        first_rank, up_offset = first_rank + rank, up_offset + up_size
    return words


def whole_lines(words: int) -> int:
    return ceil_div(words, LINE_WORDS) * LINE_WORDS
