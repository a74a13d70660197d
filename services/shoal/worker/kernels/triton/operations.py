"""The decoder's operations. They launch work and never wait for it, so a CUDA graph can capture them.

An operation that is not here runs as the reference back end has it, in torch.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from shoal.models.parameters import MixtureWeights, MlpWeights, NormWeights
from shoal.worker.kernels.reference.cache import TorchCache
from shoal.worker.kernels.reference.operations import TorchOperations
from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton import rowwise
from shoal.worker.kernels.triton.attention import PagedAttention
from shoal.worker.kernels.triton.experts import GroupedExperts
from shoal.worker.kernels.triton.layout import StepShape, unpack


class KernelState:
    """What the kernels keep from step to step."""

    def __init__(self, cache: TorchCache, generation: int, tick: Callable[[], None]) -> None:
        self.spec, self.cache, self.tick = cache.spec, cache, tick
        self.attention, self.experts = PagedAttention(cache, generation), GroupedExperts()


class TritonOperations(TorchOperations):
    """For the step that `words` holds when the launched work runs."""

    def __init__(self, state: KernelState, words: Tensor, shape: StepShape) -> None:
        self._state, self._shape, self._step = state, shape, unpack(words, shape)
        super().__init__(state.cache, self._step.tokens, self._step.positions, state.tick)
        self._narrowed = False

    def norm(self, x: Tensor, weights: NormWeights[Tensor]) -> Tensor:
        if weights.spec.centered:
            return super().norm(x, weights)
        return rowwise.rms_norm(x, weights.scale, weights.spec.epsilon)

    def project(self, x: Tensor, matrix: Linear, onto: Tensor | None = None) -> Tensor:
        self._tick()
        if onto is None and not matrix.is_quantized:
            return functional.linear(x, matrix.floats, matrix.bias)
        y, first = x.new_empty(len(x), matrix.outputs) if onto is None else onto, 0
        for weight in matrix.slices(x.dtype) if matrix.is_quantized else [matrix.floats]:
            # cuBLAS adds as it writes, which saves a kernel. With a beta of 0, it only writes.
            y[:, first : first + len(weight)].addmm_(x, weight.T, beta=0 if onto is None else 1)
            first += len(weight)
        return y if matrix.bias is None else y.add_(matrix.bias)

    def project_up(self, x: Tensor, mlp: MlpWeights[Linear]) -> Tensor:
        if mlp.spec.gated and mlp.spec.activation in rowwise.GATE_ACTIVATIONS:
            return rowwise.gate(self.project(x, mlp.up), mlp.spec.activation)
        return super().project_up(x, mlp)

    def mix_experts(self, x: Tensor, mixture: MixtureWeights[Linear, Tensor], onto: Tensor | None) -> Tensor:
        self._tick()
        # In 16 bits, close logits would tie and change the choice. torch has no `out_dtype` on a CPU.
        logits = [
            x.float() @ router.T.float() if x.is_cpu else torch.mm(x, router.T, out_dtype=torch.float32)
            for router in mixture.router.slices(x.dtype)
        ]
        mixed = self._state.experts(x, logits[0] if len(logits) == 1 else torch.cat(logits, 1), mixture)
        return mixed if onto is None else onto.add_(mixed)

    def rotate_and_store(
        self, qkv: Tensor, layer: int, norms: tuple[NormWeights[Tensor], NormWeights[Tensor]] | None
    ) -> Tensor:
        rotation = self._rotation(self._cache.attentions[layer])
        return rowwise.rotate_and_store(qkv, norms, rotation, self._step.slots, self._cache, layer)

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        attended = self._state.attention(queries, layer, self._step, self._shape)
        return attended.index_select(0, self._step.logit_rows) if self._narrowed else attended

    def keep_logit_rows(self, hidden: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Queries are narrowed only after they attend, so one plan of tiles serves every layer."""
        self._narrowed = True
        return hidden.index_select(0, self._step.logit_rows), queries
