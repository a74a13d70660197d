"""The decoder's operations in plain torch. A new operation is written here first."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn import functional

from shoal.common.page_hashes import PAGE_SIZE
from shoal.models.parameters import MixtureWeights, MlpWeights, NormWeights
from shoal.models.spec import Activation, Attention, Mixture
from shoal.worker.engine.step import Ints, Step
from shoal.worker.kernels.reference.cache import TorchCache
from shoal.worker.kernels.reference.weights import Linear

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
}


class TorchOperations:
    """The operations that never wait for the device, so that a CUDA graph can capture them.

    The triton back end inherits them, and overrides those that a kernel of its own does faster. `tick` tells
    the watchdog that the pass is making progress.
    """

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

    def norm(self, x: Tensor, weights: NormWeights[Tensor]) -> Tensor:
        wide, epsilon = x.float(), weights.spec.epsilon
        if weights.spec.centered:
            return functional.layer_norm(wide, x.shape[-1:], weights.scale, weights.bias, epsilon).to(x.dtype)
        shrink = torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
        return (wide * shrink * weights.scale).to(x.dtype)

    def add(self, x: Tensor, onto: Tensor) -> Tensor:
        return onto.add_(x)

    def project(self, x: Tensor, matrix: Linear, onto: Tensor | None = None) -> Tensor:
        self._tick()
        y = torch.cat(list(map(partial(functional.linear, x), matrix.slices(x.dtype))), dim=1)
        y = y if matrix.bias is None else y + matrix.bias
        return y if onto is None else onto + y

    def project_up(self, x: Tensor, mlp: MlpWeights[Linear]) -> Tensor:
        projected, activation = self.project(x, mlp.up), _ACTIVATIONS[mlp.spec.activation]
        if not mlp.spec.gated:
            return activation(projected)
        gate, up = projected.chunk(2, dim=1)
        return activation(gate) * up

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
        return self._rotations[attention.rope, attention.head_size] if attention.rope else None


class ReferenceOperations(TorchOperations):
    """Adds the operations that loop over a step's sequences or experts on the host."""

    def __init__(self, cache: TorchCache, step: Step, tick: Callable[[], None]) -> None:
        def on_device(values: Ints) -> Tensor:
            return torch.tensor(values, dtype=torch.int64, device=cache.device)

        super().__init__(cache, on_device(step.tokens), on_device(step.positions), tick)
        self._step, self._starts = step, step.starts
        self._slots, self._page_tables = on_device(step.slots), on_device(step.page_tables)
        self._logit_rows = on_device(step.logit_rows)

    def mix_experts(self, x: Tensor, mixture: MixtureWeights[Linear, Tensor], onto: Tensor | None) -> Tensor:
        total = torch.zeros_like(x) if onto is None else onto
        choices, weights = _route(mixture.spec, self.project(x, mixture.router), mixture.bias)
        for number in set(choices.flatten().tolist()):
            rows, ranks = torch.where(choices == number)
            expert = mixture.experts[number]
            outputs = self.project(self.project_up(x[rows], expert), expert.down)
            total = total.index_add(0, rows, outputs * weights[rows, ranks, None])
        return total

    def rotate_and_store(
        self, qkv: Tensor, layer: int, norms: tuple[NormWeights[Tensor], NormWeights[Tensor]] | None
    ) -> Tensor:
        attention, slots = self._cache.attentions[layer], self._slots[self._cache.groups[layer]]
        heads = torch.unflatten(qkv, 1, (-1, attention.head_size))
        queries, keys, values = torch.split(heads, [attention.heads, *[attention.kv_heads] * 2], dim=1)
        if norms:
            queries, keys = self.norm(queries, norms[0]), self.norm(keys, norms[1])
        if rotation := self._rotation(attention):
            queries, keys = _rotate(queries, *rotation), _rotate(keys, *rotation)
        self._cache.write(layer, slots // PAGE_SIZE, slots % PAGE_SIZE, torch.stack([keys, values], 1))
        return queries.flatten(1)

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        attention, block_size = self._cache.attentions[layer], self._cache.spec.block_size
        queries = torch.unflatten(queries, 1, (-1, attention.head_size))
        attended, step = torch.empty_like(queries), self._step
        for sequence in np.flatnonzero(np.diff(self._starts)).tolist():
            self._tick()
            rows = slice(*self._starts[sequence : sequence + 2].tolist())
            first, last = step.positions[[step.starts[sequence], step.starts[sequence + 1] - 1]].tolist()
            window = attention.window or last + 1
            # Keys before the first row's window are not even read, since their pages may have been freed.
            keys = torch.arange(max(0, first - window + 1), last + 1, device=queries.device)
            pages = self._page_tables[self._cache.groups[layer], sequence, keys // PAGE_SIZE]
            k, v = self._cache.read(layer, pages, keys % PAGE_SIZE).permute(1, 2, 0, 3).unbind()
            positions = self._positions[rows, None]
            visible = (keys // block_size <= positions // block_size) & (keys > positions - window)
            q = queries[rows].transpose(0, 1)
            attended[rows] = functional.scaled_dot_product_attention(
                q[None], k[None], v[None], attn_mask=visible, scale=attention.scale, enable_gqa=True
            )[0].transpose(0, 1)
        return attended.flatten(1)

    def keep_logit_rows(self, hidden: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        self._starts = np.searchsorted(self._step.logit_rows, self._step.starts).astype(np.int32)
        self._positions = self._positions[self._logit_rows]
        return hidden[self._logit_rows], queries[self._logit_rows]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is [rows, heads, head_size]."""
    cos, sin, pairs = cos[:, None], sin[:, None], cos.shape[-1]
    first, second, rest = x.tensor_split([pairs, 2 * pairs], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _route(mixture: Mixture, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights: both [rows, chosen]."""
    scores = logits.sigmoid() if mixture.sigmoid else logits.softmax(1)
    ranking = scores if bias is None else scores + bias
    if mixture.chosen_groups < mixture.groups:
        grouped = torch.unflatten(ranking, 1, (mixture.groups, -1))
        worst = grouped.topk(2).values.sum(2).argsort(1, descending=True)[:, mixture.chosen_groups :]
        ranking = grouped.scatter(1, worst[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    choices = ranking.topk(mixture.chosen).indices
    weights = scores.gather(1, choices)
    if mixture.normalised:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return choices, weights * mixture.scale
