"""An adapter's weights in memory. Routed experts' are kept in stacks, however they were saved."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from shoal.checkpoint.tensors import Tensor
from shoal.models.adaptable import ExpertStack


@dataclass(frozen=True)
class LoraFactors:
    """One linear layer's output gains scale * up(down(x))."""

    down: Tensor  # [rank, inputs]; PEFT's lora_A
    up: Tensor  # [outputs, rank]; lora_B
    scale: float


@dataclass(frozen=True)
class StackedFactors:
    """The output of member m of a stack of matrices gains up[m] @ (scales[m] * (down[m] @ x))."""

    down: Tensor  # [members, rank, inputs]
    up: Tensor  # [members, outputs, rank], of the same type
    scales: Tensor  # [members, rank], in float32


@dataclass(frozen=True)
class LoraAdapter:
    fingerprint: str  # of what it computes. It is stored in state.json, so no release changes it.
    factors: Mapping[str, LoraFactors]  # by the name that the model's spec gives a layer; all of one type
    experts: Mapping[str, StackedFactors] = field(default_factory=dict)  # by an ExpertStack's name


def unflatten_stack(stack: ExpertStack, saved: LoraFactors) -> StackedFactors:
    """PEFT saves lora_A as [experts * rank, inputs], but lora_B as [outputs, rank * experts]."""
    down = saved.down.reshape(stack.count, -1, stack.inputs)
    parts = len(stack.parts) if stack.interleaved else 1
    up = saved.up.reshape(-1, parts, down.shape[1], stack.count).transpose(3, 1, 0, 2).copy()
    scales = np.full(down.shape[:2], saved.scale, np.float32)
    return StackedFactors(down, up.reshape(stack.count, stack.outputs, -1), scales)


def join_experts(stack: ExpertStack, layers: Mapping[tuple[int, int], LoraFactors]) -> StackedFactors:
    """`layers` are by expert and part. Each part gets ranks of its own, and what is absent stays zero."""
    ranks = [
        max((len(each.down) for (_, own_part), each in layers.items() if own_part == part), default=0)
        for part in range(len(stack.parts))
    ]
    first_ranks, size = [0, *accumulate(ranks)], stack.outputs // len(stack.parts)
    dtype = next(iter(layers.values())).down.dtype
    down = np.zeros((stack.count, sum(ranks), stack.inputs), dtype)
    up = np.zeros((stack.count, stack.outputs, sum(ranks)), dtype)
    scales = np.zeros(down.shape[:2], np.float32)
    for (expert, part), each in layers.items():
        own = slice(first_ranks[part], first_ranks[part] + len(each.down))
        down[expert, own], scales[expert, own] = each.down, each.scale
        up[expert, part * size : (part + 1) * size, own] = each.up
    return StackedFactors(down, up, scales)
