"""The decoder's kernels in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from shoal.checkpoint.tensors import BFLOAT16, Tensor, widen
from shoal.models.experts import Experts
from shoal.models.spec import ModelConfig
from shoal.worker.engine.step import Step
from shoal.worker.kernels.interface import PAGE_SIZE, Mixture

# A matrix is widened to float32 this many weights at a time, which bounds the temporary copy.
_SLICE = 1 << 26


@dataclass(frozen=True)
class Linear:
    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None


@dataclass(frozen=True)
class TorchStore:
    device: torch.device

    def matrix(self, weight: Tensor, bias: Tensor | None) -> Linear:
        stored = torch.from_numpy(weight)
        if weight.dtype == BFLOAT16:
            stored = stored.view(torch.bfloat16)
        return Linear(stored.to(self.device), None if bias is None else self.vector(bias))

    gated_matrix = matrix

    def vector(self, values: Tensor) -> torch.Tensor:
        return torch.from_numpy(widen(values)).to(self.device)


class TorchKernels:
    """For one step. The cache is [pages, layers, 2, PAGE_SIZE, kv_heads, head_size]."""

    def __init__(
        self, config: ModelConfig, cache: torch.Tensor, step: Step, tick: Callable[[], None]
    ) -> None:
        self._config, self._cache, self._step, self._tick = config, cache, step, tick
        self._starts = step.starts
        self._positions = self._indices(step.positions)
        self._slots = self._indices(step.slots)
        self._page_table = self._indices(step.page_table)
        frequencies = torch.from_numpy(config.rope.frequencies(config.head_size)).to(cache.device)
        angles = self._positions[:, None, None] * frequencies  # [rows, 1, pairs]
        self._cos, self._sin = angles.cos(), angles.sin()

    def embed(self, table: Linear) -> torch.Tensor:
        return table.weight[self._indices(self._step.tokens)].float()

    def norm(self, x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self._config.norm_epsilon) * scale

    def project(self, x: torch.Tensor, matrix: Linear) -> torch.Tensor:
        self._tick()
        slices = torch.split(matrix.weight, max(1, _SLICE // x.shape[1]))
        y = torch.cat([functional.linear(x, weight.float()) for weight in slices], dim=1)
        return y if matrix.bias is None else y + matrix.bias

    def project_gated(self, x: torch.Tensor, matrix: Linear) -> torch.Tensor:
        gate, up = self.project(x, matrix).chunk(2, dim=1)
        return functional.silu(gate) * up

    def project_onto(self, x: torch.Tensor, matrix: Linear, residual: torch.Tensor) -> torch.Tensor:
        return residual + self.project(x, matrix)

    def mix_onto(
        self, x: torch.Tensor, mixture: Mixture[Linear, torch.Tensor], residual: torch.Tensor
    ) -> torch.Tensor:
        assert self._config.experts
        choices, weights = _route(self._config.experts, self.project(x, mixture.router), mixture.bias)
        for number in set(choices.flatten().tolist()):
            rows, ranks = torch.where(choices == number)
            expert = mixture.experts[number]
            outputs = self.project(self.project_gated(x[rows], expert.gate_up), expert.down)
            residual = residual.index_add(0, rows, outputs * weights[rows, ranks, None])
        return residual

    def rotate_and_store(
        self, qkv: torch.Tensor, layer: int, norms: tuple[torch.Tensor, torch.Tensor] | None
    ) -> torch.Tensor:
        config = self._config
        heads = torch.unflatten(qkv, 1, (-1, config.head_size))
        queries, keys, values = torch.split(heads, [config.heads, config.kv_heads, config.kv_heads], dim=1)
        if norms:
            queries, keys = self.norm(queries, norms[0]), self.norm(keys, norms[1])
        pages, offsets = self._slots // PAGE_SIZE, self._slots % PAGE_SIZE
        self._cache[:, layer, 0][pages, offsets] = self._rotate(keys)
        self._cache[:, layer, 1][pages, offsets] = values
        return self._rotate(queries)  # [rows, heads, head_size]

    def attend(self, queries: torch.Tensor, layer: int) -> torch.Tensor:
        attended = torch.empty_like(queries)
        for sequence in np.flatnonzero(np.diff(self._starts)).tolist():
            self._tick()
            rows = slice(*self._starts[sequence : sequence + 2].tolist())
            length = int(self._step.positions[self._step.starts[sequence + 1] - 1]) + 1
            pages = self._page_table[sequence, : -(-length // PAGE_SIZE)]
            # [2, 1, kv_heads, length, head_size]
            kv = self._cache[:, layer][pages].permute(1, 3, 0, 2, 4).flatten(2, 3)[:, None, :, :length]
            size = self._config.block_size
            visible = (
                torch.arange(length, device=queries.device) // size <= self._positions[rows, None] // size
            )
            attended[rows] = functional.scaled_dot_product_attention(
                queries[rows].transpose(0, 1)[None], kv[0], kv[1], attn_mask=visible, enable_gqa=True
            )[0].transpose(0, 1)
        return attended.flatten(1)

    def keep_logit_rows(
        self, hidden: torch.Tensor, queries: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self._indices(self._step.logit_rows)
        self._starts = np.searchsorted(self._step.logit_rows, self._step.starts).astype(np.int32)
        self._positions = self._positions[rows]
        return hidden[rows], queries[rows]

    def _rotate(self, x: torch.Tensor) -> torch.Tensor:
        cos, sin, pairs = self._cos, self._sin, self._cos.shape[-1]
        first, second, rest = x.tensor_split([pairs, 2 * pairs], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def _indices(self, values: Tensor) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._cache.device)


def _route(
    experts: Experts, logits: torch.Tensor, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's experts and their weights: both [rows, chosen]."""
    scores = logits.sigmoid() if experts.sigmoid else logits.softmax(1)
    merits = scores if bias is None else scores + bias
    if experts.chosen_groups < experts.groups:
        grouped = torch.unflatten(merits, 1, (experts.groups, -1))
        worst = grouped.topk(2).values.sum(2).argsort(1, descending=True)[:, experts.chosen_groups :]
        merits = grouped.scatter(1, worst[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    choices = merits.topk(experts.chosen).indices
    weights = scores.gather(1, choices)
    if experts.normalised:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return choices, weights * experts.scale
