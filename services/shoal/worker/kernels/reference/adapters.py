"""The slots of LoRA adapters, as torch tensors. A slot takes only the memory of what it holds."""

from itertools import product
from typing import NamedTuple

import torch

from shoal.checkpoint import tensors
from shoal.worker.engine.step import NO_ADAPTER
from shoal.worker.kernels.adapters import AdapterRoom, AdapterUpdates, StackUpdates
from shoal.worker.kernels.reference.weights import Linear


class _Update(NamedTuple):
    first_output: int
    down: torch.Tensor
    up: torch.Tensor
    scale: float | torch.Tensor  # or one for each rank


class TorchAdapters:
    def __init__(self, room: AdapterRoom[Linear], device: torch.device) -> None:
        self._room, self._device = room, device
        # By a matrix's id(), and a head.
        self._slots: list[dict[tuple[int, int], list[_Update]]] = [{} for _ in range(room.slots)]

    def load(self, slot: int, updates: AdapterUpdates, stacked: StackUpdates) -> None:
        def copy(values: tensors.Tensor) -> torch.Tensor:
            return torch.tensor(tensors.widen(values), device=self._device)

        self._slots[slot] = held = {
            (id(self._room.matrices[place].matrix), 0): [
                _Update(each.first_output, copy(each.down), copy(each.up), each.scale) for each in of_matrix
            ]
            for place, of_matrix in updates.items()
        }
        for place, each in stacked:
            stack = self._room.stacks[place]
            keys = product(map(id, stack.matrices), range(stack.members // len(stack.matrices)))
            for key, *factors in zip(keys, copy(each.down), copy(each.up), copy(each.scales), strict=True):
                held[key] = [_Update(0, *factors)]

    def add_updates(
        self, x: torch.Tensor, matrix: Linear, row_slots: torch.Tensor, y: torch.Tensor, head: int = 0
    ) -> None:
        """Adds to y, which is the matrix's product with x, what each row's adapter changes of it."""
        for slot in set(row_slots.tolist()) - {NO_ADAPTER}:
            rows = row_slots == slot
            for first, down, up, scale in self._slots[slot].get((id(matrix), head), ()):
                y[rows, first : first + len(up)] += (x[rows] @ down.T * scale) @ up.T
