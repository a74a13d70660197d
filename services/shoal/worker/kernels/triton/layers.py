"""The decoder's kernels. They launch work and never wait for it, so a CUDA graph can capture them."""

from collections.abc import Callable

import torch
from torch.nn import functional

from shoal.models.spec import ModelConfig
from shoal.worker.kernels.reference.layers import Linear
from shoal.worker.kernels.triton import rowwise
from shoal.worker.kernels.triton.attention import Attention
from shoal.worker.kernels.triton.experts import Layer, Mixer
from shoal.worker.kernels.triton.layout import Shape, fields


class Equipment:
    """What the kernels keep from step to step. The cache is [layers, pages, 2, kv_heads, page, head_size]."""

    def __init__(
        self, config: ModelConfig, cache: torch.Tensor, generation: int, tick: Callable[[], None]
    ) -> None:
        self.config, self.caches, self.tick = config, cache.unbind(), tick
        self.frequencies = torch.from_numpy(config.rope.frequencies(config.head_size)).to(cache.device)
        self.attention = Attention(config, cache.dtype, generation)
        self.mixer = Mixer(config.experts) if config.experts else None


class TritonKernels:
    """For the step that `words` holds when the launched work runs."""

    def __init__(self, equipment: Equipment, words: torch.Tensor, shape: Shape) -> None:
        self._equipment, self._config, self._shape = equipment, equipment.config, shape
        self._step = fields(words, shape)
        angles = self._step.positions[:, None] * equipment.frequencies
        self._turns = angles.cos(), angles.sin()
        self._narrowed = False

    def embed(self, table: Linear) -> torch.Tensor:
        return table.weight.index_select(0, self._step.tokens)

    def norm(self, x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return rowwise.norm(x, scale, self._config.norm_epsilon)

    def project(self, x: torch.Tensor, matrix: Linear) -> torch.Tensor:
        self._equipment.tick()
        return functional.linear(x, matrix.weight, matrix.bias)

    def project_gated(self, x: torch.Tensor, matrix: Linear) -> torch.Tensor:
        return rowwise.gate(self.project(x, matrix))

    def project_onto(self, x: torch.Tensor, matrix: Linear, residual: torch.Tensor) -> torch.Tensor:
        self._equipment.tick()
        residual.addmm_(x, matrix.weight.T)  # cuBLAS adds as it writes, which saves a kernel.
        return residual if matrix.bias is None else residual.add_(matrix.bias)

    def mix_onto(self, x: torch.Tensor, mixture: Layer, residual: torch.Tensor) -> torch.Tensor:
        assert self._equipment.mixer
        self._equipment.tick()
        # In 16 bits, close logits would tie and change the choice. torch has no `out_dtype` on a CPU.
        router = mixture.router.weight.T
        logits = x.float() @ router.float() if x.is_cpu else torch.mm(x, router, out_dtype=torch.float32)
        return residual.add_(self._equipment.mixer(x, logits, mixture))

    def rotate_and_store(
        self, qkv: torch.Tensor, layer: int, norms: tuple[torch.Tensor, torch.Tensor] | None
    ) -> torch.Tensor:
        cache = self._equipment.caches[layer]
        return rowwise.rotate_and_store(self._config, qkv, norms, self._turns, self._step.slots, cache)

    def attend(self, queries: torch.Tensor, layer: int) -> torch.Tensor:
        attended = self._equipment.attention(queries, self._equipment.caches[layer], self._step, self._shape)
        return attended.index_select(0, self._step.logit_rows) if self._narrowed else attended

    def keep_logit_rows(
        self, hidden: torch.Tensor, queries: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Queries are narrowed only after they attend, so one plan of tiles serves every layer."""
        self._narrowed = True
        return hidden.index_select(0, self._step.logit_rows), queries
