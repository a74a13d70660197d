"""The slots of LoRA adapters, as torch tensors. A slot takes only the memory of what it holds."""

from typing import NamedTuple

import torch

from shoal.checkpoint import tensors
from shoal.worker.engine.step import NO_ADAPTER
from shoal.worker.kernels.adapters import AdapterRoom, AdapterUpdates
from shoal.worker.kernels.reference.weights import Linear


class _Update(NamedTuple):
    first_output: int
    down: torch.Tensor
    up: torch.Tensor
    scale: float


class TorchAdapters:
    def __init__(self, room: AdapterRoom[Linear], device: torch.device) -> None:
        self._room, self._device = room, device
        self._slots: list[dict[int, list[_Update]]] = [{} for _ in range(room.slots)]  # by a matrix's id()

    def load(self, slot: int, updates: AdapterUpdates) -> None:
        def copy(values: tensors.Tensor) -> torch.Tensor:
            return torch.tensor(tensors.widen(values), device=self._device)

        self._slots[slot] = {
            id(self._room.matrices[place].matrix): [
                _Update(each.first_output, copy(each.down), copy(each.up), each.scale) for each in of_matrix
            ]
            for place, of_matrix in updates.items()
        }

    def add_updates(self, x: torch.Tensor, matrix: Linear, row_slots: torch.Tensor, y: torch.Tensor) -> None:
        """Adds to y, which is the matrix's product with x, what each row's adapter changes of it."""
        for slot in set(row_slots.tolist()) - {NO_ADAPTER}:
            rows = row_slots == slot
            for first, down, up, scale in self._slots[slot].get(id(matrix), ()):
                y[rows, first : first + len(up)] += x[rows] @ down.T @ up.T * scale
