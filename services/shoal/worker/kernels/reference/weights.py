"""Weights as torch tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shoal.checkpoint.quantized_matrix import Weight, as_tensor
from shoal.checkpoint.tensors import BFLOAT16, Tensor, join, widen


@dataclass(frozen=True)
class Linear:
    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None


@dataclass(frozen=True)
class TorchStore:
    device: torch.device

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None, gated: bool = False) -> Linear:
        weight = join([as_tensor(part) for part in parts])
        stored = torch.from_numpy(weight)
        if weight.dtype == BFLOAT16:
            stored = stored.view(torch.bfloat16)
        return Linear(stored.to(self.device), None if bias is None else self.vector(bias))

    def vector(self, values: Tensor) -> torch.Tensor:
        return torch.from_numpy(widen(values)).to(self.device)
