"""The decoder's operations. They launch work and never wait for it, so a CUDA graph can capture them.

An operation that is not here is inherited from reference/torch_operations.py. Those are all elementwise, so
their results do not depend on the batch.
"""

from functools import cached_property

import torch
from torch import Tensor

from shoal.common.pooling import PoolingMode
from shoal.models.spec import Activation, DeltaNet
from shoal.models.weights import (
    ConvolutionWeights,
    DecayWeights,
    HeadNorms,
    MixtureWeights,
    MlpWeights,
    NormWeights,
)
from shoal.worker.kernels.reference.cache import TorchCache
from shoal.worker.kernels.reference.torch_operations import TorchOperations
from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton import rowwise
from shoal.worker.kernels.triton.adapters.low_rank import ShrunkRows, shrink
from shoal.worker.kernels.triton.adapters.matrix_slots import DeviceMatrixSlots
from shoal.worker.kernels.triton.adapters.plan import LowRankTiling, choose_tiling
from shoal.worker.kernels.triton.adapters.stack_slots import DeviceStackSlots, HeldStack
from shoal.worker.kernels.triton.adapters.stacked_low_rank import shrink_pairs
from shoal.worker.kernels.triton.attention import cache_writes
from shoal.worker.kernels.triton.attention.page_tables import DevicePageTables
from shoal.worker.kernels.triton.attention.paged import PagedAttention
from shoal.worker.kernels.triton.devices import KernelDevice
from shoal.worker.kernels.triton.layout import NO_SLOT, RowGroups, StepShape, unpack
from shoal.worker.kernels.triton.options import KernelOptions
from shoal.worker.kernels.triton.pooling import pool_rows
from shoal.worker.kernels.triton.products.dense import DenseProducts
from shoal.worker.kernels.triton.products.experts import ExpertAdapters, GroupedExperts
from shoal.worker.kernels.triton.products.tile_choices import TileChoices
from shoal.worker.kernels.triton.products.tuning import Tuner
from shoal.worker.kernels.triton.progress import Progress
from shoal.worker.kernels.triton.recurrent.convolution import convolve
from shoal.worker.kernels.triton.recurrent.delta_rule import delta_rule


class KernelState:
    """What the kernels keep from step to step."""

    def __init__(
        self,
        cache: TorchCache,
        device: KernelDevice,
        options: KernelOptions,
        progress: Progress,
        tuner: Tuner | None,
        adapters: DeviceMatrixSlots | None,
        stacks: DeviceStackSlots | None,
    ) -> None:
        self.spec, self.cache, self.options, self.tick = cache.spec, cache, options, progress.tick
        self.mark_layer = progress.mark_layer
        self.page_tables = DevicePageTables(device, len(cache.spec.windows))
        self.attention = PagedAttention(cache, self.page_tables, device.generation, device.programs, options)
        self.tiles = TileChoices(options.deterministic, device.programs, tuner)
        self.products = DenseProducts(self.tiles, options.deterministic)
        self.experts = GroupedExperts(self.tiles)
        self.adapters, self.stacks = adapters, stacks

    def low_rank_tiling(self, rows: int) -> LowRankTiling:
        return choose_tiling(rows, self.cache.compute_dtype, self.options.deterministic)


class TritonOperations(TorchOperations):
    """For the step that `words` holds when the launched work runs."""

    def __init__(self, state: KernelState, words: Tensor, shape: StepShape) -> None:
        self._state, self._shape, self._step = state, shape, unpack(words, shape)
        super().__init__(state.cache, self._step.tokens, self._step.positions, state.tick)
        self._is_narrowed = False  # whether the pass has only its logit rows left

    def embed_token_types(self, table: Linear, onto: Tensor) -> Tensor:
        return onto.add_(table.rows(self._step.token_types))

    def norm(self, x: Tensor, weights: NormWeights[Tensor]) -> Tensor:
        return rowwise.norm(x, weights)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation | None) -> Tensor:
        return rowwise.gate(gates, x, activation) if activation else x * gates

    def project(self, x: Tensor, matrix: Linear, onto: Tensor | None = None) -> Tensor:
        self._tick()
        shrunk = self._shrink(x, matrix)
        out = self._state.products.project(x, matrix, onto)
        return shrunk.expand_onto(out) if shrunk else out

    def project_heads(self, x: Tensor, matrices: Linear, heads: int) -> Tensor:
        out, stack = self._state.products.project_heads(x, matrices, heads), self._stack(matrices)
        return shrink_pairs(x, stack, self._groups.row_slots).expand_onto(out) if stack else out

    def project_up(self, x: Tensor, mlp: MlpWeights[Linear]) -> Tensor:
        if not mlp.spec.gated:
            return rowwise.gate(self.project(x, mlp.up), None, mlp.spec.activation)
        self._tick()
        return self._state.products.project_gated(x, mlp.up, mlp.spec.activation, self._shrink(x, mlp.up))

    def mix_experts(
        self,
        x: Tensor,
        mixture: MixtureWeights[Linear, Tensor],
        onto: Tensor | None,
        routed_by: Tensor | None = None,
    ) -> Tensor:
        self._tick()
        routed_by = x if routed_by is None else routed_by
        logits = self._state.products.router_logits(routed_by, mixture.router)
        if shrunk := self._shrink(routed_by, mixture.router):
            shrunk.expand_onto(logits)
        ups, downs = self._stack(mixture.experts[0].up), self._stack(mixture.experts[0].down)
        adapters = ExpertAdapters(ups, downs, self._groups.row_slots) if ups and downs else None
        real_rows = self._real_logit_rows if self._is_narrowed else self._real_rows
        return self._state.experts(x, logits, real_rows, mixture, onto, adapters)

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
        self._is_narrowed = True
        return x.index_select(0, self._step.logit_rows)

    def pool_rows(self, x: Tensor, mode: PoolingMode) -> Tensor:
        self._is_narrowed = True
        return pool_rows(x, self._step.logit_rows, self._step.pooled_ends, mode)

    def _shrink(self, x: Tensor, matrix: Linear) -> ShrunkRows | None:
        """None if the step has no adapters, or if none can change this matrix."""
        adapters = self._state.adapters if self._shape.adapter_tiles else None
        if not (adapters and (slots := adapters.of(matrix))):
            return None
        return shrink(x, slots, self._groups, self._state.low_rank_tiling(len(x)))

    def _stack(self, first_matrix: Linear) -> HeldStack | None:
        """None if the step has no adapters, or if none can change this stack."""
        stacks = self._state.stacks
        return stacks.of(first_matrix) if stacks and self._shape.adapter_tiles else None

    @property
    def _groups(self) -> RowGroups[Tensor]:
        return self._step.logit_groups if self._is_narrowed else self._step.groups

    @cached_property
    def _real_rows(self) -> Tensor:
        """Which rows are not padding."""
        return self._step.slots[:: self._shape.cache_groups] != NO_SLOT

    @cached_property
    def _real_logit_rows(self) -> Tensor:
        """Which logit rows are not padding. The real ones' row numbers rise, and padding has the number 0."""
        numbers = self._step.logit_rows
        return numbers >= torch.arange(len(numbers), dtype=numbers.dtype, device=numbers.device)
