"""The operations in plain torch that never wait for the device, so that a CUDA graph can capture them.

The reference and triton back ends both inherit them. `triton` overrides those that its own kernels do faster.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, distributed
from torch.nn import functional

from shoal.models.spec import (
    CLAMPED_SILU_LIMIT,
    CLAMPED_SILU_SLOPE,
    Activation,
    Attention,
    QueryGrowth,
)
from shoal.models.weights import (
    MlpWeights,
    NormWeights,
)
from shoal.worker.kernels.reference.cache import TorchCache
from shoal.worker.kernels.reference.weights import Linear

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.GELU: functional.gelu,
    Activation.TANH: torch.tanh,
    Activation.SIGMOID: torch.sigmoid,
}


class TorchOperations:
    """`tick` tells the watchdog that the pass is making progress."""

    def __init__(
        self, cache: TorchCache, tokens: Tensor, positions: Tensor, tick: Callable[[], None]
    ) -> None:
        self._cache, self._tokens, self._positions, self._tick = cache, tokens, positions, tick
        self._rotations = {}
        for (rope, head_size), frequencies in cache.frequencies.items():
            angles = positions[:, None] * frequencies
            cos, sin = angles.cos(), angles.sin()
            if rope.magnitude != 1:
                cos, sin = cos * rope.magnitude, sin * rope.magnitude
            self._rotations[rope, head_size] = cos, sin

    def embed(self, table: Linear, scale: float) -> Tensor:
        rows = table.rows(self._tokens).to(self._cache.compute_dtype)
        return rows if scale == 1 else rows * scale

    def embed_positions(self, table: Linear, onto: Tensor) -> Tensor:
        return onto.add_(table.rows(self._positions))

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop]

    def norm(self, x: Tensor, weights: NormWeights[Tensor]) -> Tensor:
        size, epsilon = len(weights.scale), weights.spec.epsilon
        heads = torch.unflatten(x.float(), -1, (x.shape[-1] // size, size))
        if weights.spec.centered:
            normed = functional.layer_norm(heads, (size,), weights.scale, weights.bias, epsilon)
        else:
            normed = rms_norm(heads, epsilon) * weights.scale
        return normed.flatten(-2).to(x.dtype)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation | None) -> Tensor:
        return x * (_ACTIVATIONS[activation](gates) if activation else gates)

    def scale(self, x: Tensor, factor: Tensor) -> Tensor:
        return x.mul_(factor)

    def cap(self, x: Tensor, limit: float) -> Tensor:
        return x.div_(limit).tanh_().mul_(limit)

    def scale_queries(self, queries: Tensor, growth: QueryGrowth) -> Tensor:
        return queries.mul_(1 + growth.rate * torch.log1p(self._positions[:, None] // growth.interval))

    def add(self, x: Tensor, onto: Tensor) -> Tensor:
        return onto.add_(x)

    def project(self, x: Tensor, matrix: Linear, onto: Tensor | None = None) -> Tensor:
        self._tick()
        y = torch.cat(list(map(partial(functional.linear, x), matrix.slices(x.dtype))), dim=1)
        y = y if matrix.bias is None else y + matrix.bias
        return y if onto is None else onto + y

    def project_heads(self, x: Tensor, matrices: Linear, heads: int) -> Tensor:
        weights = torch.unflatten(matrices.floats.to(x.dtype), 0, (heads, -1))
        return torch.einsum(
            "rhi,hoi->rho", torch.unflatten(x, 1, (heads, weights.shape[2])), weights
        ).flatten(1)

    def project_up(self, x: Tensor, mlp: MlpWeights[Linear]) -> Tensor:
        projected, activation = self.project(x, mlp.up), mlp.spec.activation
        if not mlp.spec.gated:
            return _ACTIVATIONS[activation](projected)
        gate, up = projected.chunk(2, dim=1)
        if activation == Activation.CLAMPED_SILU:
            gate, up = gate.clamp(max=CLAMPED_SILU_LIMIT), up.clamp(-CLAMPED_SILU_LIMIT, CLAMPED_SILU_LIMIT)
            return gate * torch.sigmoid(CLAMPED_SILU_SLOPE * gate) * (up + 1)
        return _ACTIVATIONS[activation](gate) * up

    def all_reduce(self, x: Tensor) -> Tensor:
        if len(x):
            distributed.all_reduce(x)
        return x

    def all_gather(self, x: Tensor, width: int) -> Tensor:
        ranks = distributed.get_world_size()
        own = x[:, : -(-width // ranks)].contiguous()
        gathered = own.new_empty((ranks, *own.shape))
        if len(x):
            distributed.all_gather(list(gathered.unbind()), own)
        return gathered.transpose(0, 1).flatten(1)[:, :width].contiguous()

    def _rotation(self, attention: Attention) -> tuple[Tensor, Tensor] | None:
        """The cosines and sines of the layer's rope, each [rows, pairs]."""
        return self._rotations[attention.rope, attention.rope_size] if attention.rope else None


def rms_norm(x: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
