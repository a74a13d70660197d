"""The recurrent operations for one sequence, token by token, as their definitions have them."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from shoal.models.spec import DELTA_NET_EPSILON, DeltaNet
from shoal.models.weights import ConvolutionWeights, DecayWeights

# For each row: its output, and the state after it.
RowResults = Iterator[tuple[Tensor, Tensor]]


def convolve_rows(history: Tensor, x: Tensor, weights: ConvolutionWeights[Tensor]) -> RowResults:
    for row in x:
        window = torch.cat([history, row[None]])
        output, history = (window * weights.taps).sum(0), window[1:]
        if weights.bias is not None:
            output = output + weights.bias
        yield functional.silu(output) if weights.silu else output, history


def delta_rule_rows(
    memory: Tensor, qkv: Tensor, controls: Tensor, spec: DeltaNet, decay: DecayWeights[Tensor]
) -> RowResults:
    def unit_length_heads(x: Tensor) -> Tensor:
        """[rows, value heads, key_size, 1]"""
        x = torch.unflatten(x, 1, (spec.key_heads, spec.key_size, 1)).repeat_interleave(spec.group_size, 1)
        return x * torch.rsqrt(x.square().sum(2, keepdim=True) + DELTA_NET_EPSILON)

    key_width = spec.key_heads * spec.key_size
    queries, keys, values = qkv.tensor_split([key_width, 2 * key_width], 1)
    queries, keys = unit_length_heads(queries) * spec.key_size**-0.5, unit_length_heads(keys)
    values = torch.unflatten(values, 1, (spec.value_heads, 1, spec.value_size))
    strengths, decays = controls.chunk(2, 1)
    strengths = strengths.sigmoid()[..., None, None]
    decays = (decay.rates * functional.softplus(decays + decay.bias)).exp()[..., None, None]
    for row in range(len(qkv)):
        memory = memory * decays[row]
        recalled = (memory * keys[row]).sum(1, keepdim=True)
        memory = memory + keys[row] * (values[row] - recalled) * strengths[row]
        yield (memory * queries[row]).sum(1).flatten(), memory
