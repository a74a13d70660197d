"""The decoder's operations. They launch work and never wait for it, so a CUDA graph can capture them.

An operation that is not here runs as the reference back end has it, in torch.
"""

import torch
from torch import Tensor
from torch.nn import functional

from shoal.models.spec import DeltaNet
from shoal.models.weights import (
    ConvolutionWeights,
    DecayWeights,
    HeadNorms,
    MixtureWeights,
    MlpWeights,
    NormWeights,
)
from shoal.worker.kernels.reference.cache import TorchCache
from shoal.worker.kernels.reference.operations import TorchOperations
from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton import cache_writes, rowwise
from shoal.worker.kernels.triton.attention import PagedAttention
from shoal.worker.kernels.triton.convolution import convolve
from shoal.worker.kernels.triton.delta_rule import delta_rule
from shoal.worker.kernels.triton.devices import KernelDevice
from shoal.worker.kernels.triton.experts import GroupedExperts
from shoal.worker.kernels.triton.layout import StepShape, unpack
from shoal.worker.kernels.triton.options import KernelOptions
from shoal.worker.kernels.triton.page_tables import DevicePageTables
from shoal.worker.kernels.triton.progress import Progress


class KernelState:
    """What the kernels keep from step to step."""

    def __init__(
        self, cache: TorchCache, device: KernelDevice, options: KernelOptions, progress: Progress
    ) -> None:
        self.spec, self.cache, self.options, self.tick = cache.spec, cache, options, progress.tick
        self.mark_layer = progress.mark_layer
        self.page_tables = DevicePageTables(device, len(cache.spec.windows))
        self.attention = PagedAttention(cache, self.page_tables, device.generation, device.programs, options)
        self.experts = GroupedExperts()


class TritonOperations(TorchOperations):
    """For the step that `words` holds when the launched work runs."""

    def __init__(self, state: KernelState, words: Tensor, shape: StepShape) -> None:
        self._state, self._shape, self._step = state, shape, unpack(words, shape)
        super().__init__(state.cache, self._step.tokens, self._step.positions, state.tick)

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

    def project_heads(self, x: Tensor, matrices: Linear, heads: int) -> Tensor:
        """cuBLAS reads and writes each head in place, where torch's einsum would copy the result."""
        weights, out = (
            matrices.floats.view(heads, -1, x.shape[1] // heads),
            x.new_empty(len(x), matrices.outputs),
        )
        inputs, outputs = (torch.unflatten(each, 1, (heads, -1)).transpose(0, 1) for each in (x, out))
        torch.bmm(inputs, weights.mT, out=outputs)
        return out

    def project_up(self, x: Tensor, mlp: MlpWeights[Linear]) -> Tensor:
        if mlp.spec.gated and mlp.spec.activation in rowwise.GATE_ACTIVATIONS:
            return rowwise.gate(self.project(x, mlp.up), mlp.spec.activation)
        return super().project_up(x, mlp)

    def mix_experts(
        self,
        x: Tensor,
        mixture: MixtureWeights[Linear, Tensor],
        onto: Tensor | None,
        routed_by: Tensor | None = None,
    ) -> Tensor:
        self._tick()
        rows = x if routed_by is None else routed_by
        # In 16 bits, close logits would tie and change the choice. torch has no `out_dtype` on a CPU.
        logits = [
            rows.float() @ router.T.float() if x.is_cpu else torch.mm(rows, router.T, out_dtype=torch.float32)
            for router in mixture.router.slices(x.dtype)
        ]
        mixed = self._state.experts(
            x.contiguous(), logits[0] if len(logits) == 1 else torch.cat(logits, 1), mixture
        )
        return mixed if onto is None else onto.add_(mixed)

    def rotate_and_store(self, qkv: Tensor, layer: int, norms: HeadNorms[Tensor] | None) -> Tensor:
        rotation = self._rotation(self._cache.attentions[layer])
        return cache_writes.rotate_and_store(qkv, norms, rotation, self._step.slots, self._cache, layer)

    def store_latent(
        self, queries: Tensor, query_ropes: Tensor, latent: Tensor, key_rope: Tensor, layer: int
    ) -> Tensor:
        parts, rotation = (
            (queries, query_ropes, latent, key_rope),
            self._rotation(self._cache.attentions[layer]),
        )
        return cache_writes.store_latent(parts, rotation, self._step.slots, self._cache, layer)

    def attend(
        self, queries: Tensor, layer: int, sinks: Tensor | None = None, logit_rows_only: bool = False
    ) -> Tensor:
        """Rows are narrowed only after they attend, so one plan of tiles serves every layer."""
        self._state.mark_layer(layer, len(queries))
        attended = self._state.attention(queries.contiguous(), layer, sinks, self._step)
        return self.keep_logit_rows(attended) if logit_rows_only else attended

    def convolve(self, x: Tensor, layer: int, weights: ConvolutionWeights[Tensor]) -> Tensor:
        return convolve(x, weights, self._cache.histories[layer], self._step, self._state.options)

    def delta_rule(self, qkv: Tensor, controls: Tensor, layer: int, decay: DecayWeights[Tensor]) -> Tensor:
        spec = self._cache.recurrent[layer]
        assert isinstance(spec, DeltaNet)
        return delta_rule(
            qkv, controls, spec, decay, self._cache.memories[layer], self._step, self._state.options
        )

    def keep_logit_rows(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._step.logit_rows)
