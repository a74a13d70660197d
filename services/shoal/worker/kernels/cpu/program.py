"""Records a model's forward pass as a list of operations, over buffers of a fixed capacity."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from shoal.checkpoint.tensors import Tensor
from shoal.common.pooling import PoolingMode
from shoal.models.spec import Activation, DeltaNet, ModelSpec, QueryGrowth
from shoal.models.weights import (
    ConvolutionWeights,
    DecayWeights,
    HeadNorms,
    MixtureWeights,
    MlpWeights,
    NormWeights,
)
from shoal.worker.kernels.backend import ForwardPass
from shoal.worker.kernels.cpu.activations import Epilogue
from shoal.worker.kernels.cpu.adapters import AdapterSlots
from shoal.worker.kernels.cpu.attention_layers import AttentionLayers
from shoal.worker.kernels.cpu.buffers import BufferPlan
from shoal.worker.kernels.cpu.cache import LayerCache
from shoal.worker.kernels.cpu.draws import PackedDraw
from shoal.worker.kernels.cpu.integer.packing import RUN_OUTPUTS
from shoal.worker.kernels.cpu.native.mapping import mapped
from shoal.worker.kernels.cpu.operations.convolution import Convolve, pack_convolution
from shoal.worker.kernels.cpu.operations.delta_rule import FACTORS, ComputeDeltaFactors, DeltaHeads, DeltaRule
from shoal.worker.kernels.cpu.operations.elementwise import Cap, Gate, Scale
from shoal.worker.kernels.cpu.operations.embedding import Embed, EmbedIntegers, Key
from shoal.worker.kernels.cpu.operations.norm import Normalize, pack_norm
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, RowSet
from shoal.worker.kernels.cpu.operations.pooling import PoolRows
from shoal.worker.kernels.cpu.operations.residual import Add, Copy
from shoal.worker.kernels.cpu.operations.sampling import Sample
from shoal.worker.kernels.cpu.operations.step_layout import LayOut
from shoal.worker.kernels.cpu.packing import PackedMatrix
from shoal.worker.kernels.cpu.products import Products
from shoal.worker.kernels.cpu.stacked_adapters import StackSlots
from shoal.worker.kernels.cpu.states import StateSlots
from shoal.worker.kernels.cpu.thread_pool import OperationList
from shoal.worker.kernels.cpu.weights import CpuMatrix, Piece

_INT32 = np.dtype(np.int32)


class Capacity(NamedTuple):
    rows: int
    inbox: int


class Program:
    """Implements kernels/operations.py by recording. It owns its buffers, and no weights or cache."""

    def __init__(
        self,
        spec: ModelSpec,
        model: ForwardPass[CpuMatrix, Tensor],
        caches: Mapping[int, LayerCache],
        page_counts: Sequence[int],
        states: StateSlots,
        threads: int,
        capacity: Capacity,
        adapters: AdapterSlots | None,
        stacks: StackSlots | None,
    ) -> None:
        self.capacity, self.has_adapters = capacity, adapters is not None
        self._recurrent, self._states = spec.recurrent, states
        self.inbox = mapped((capacity.inbox,), _INT32)
        self.draws = cast(Any, mapped((capacity.rows,), PackedDraw.dtype))
        self._rows, self._logit_rows = RowSet(), RowSet()
        self._buffers = BufferPlan(capacity.rows)
        self._products = Products(self._buffers, adapters, stacks, threads)
        self._recorded: list[CpuOperation] = []
        self._attention = AttentionLayers(spec, caches, self._buffers, threads, self._recorded.append)
        self._recorded.append(
            LayOut(
                rows=self._rows,
                logit_rows=self._logit_rows,
                inbox=self.inbox,
                cache_groups=len(page_counts),
                page_counts=np.array(page_counts, _INT32),
                state_count=states.count,
                adapter_slot_count=adapters.count if adapters else 0,
                token_type_count=spec.token_types or 2,
                vocab_size=spec.vocab_size,
                context_length=spec.context_length,
                block_size=spec.block_size,
                bidirectional=spec.bidirectional,
                span_rows=self._attention.span_rows,
            )
        )
        self.logits = model.forward(self)
        self._buffers.allocate(self._recorded, self.logits)
        self.forward = OperationList(self._recorded)
        self.sample = OperationList([Sample(rows=self._logit_rows, logits=self.logits, draws=self.draws)])

    def embed(self, table: CpuMatrix, scale: float) -> Buffer:
        return self._look_up(table[0], self._buffers.new(table[0].inputs), scale=scale)

    def embed_positions(self, table: CpuMatrix, onto: Buffer) -> Buffer:
        return self._look_up(table[0], self._writable(onto), key=Key.POSITION)

    def embed_token_types(self, table: CpuMatrix, onto: Buffer) -> Buffer:
        return self._look_up(table[0], self._writable(onto), key=Key.TOKEN_TYPE)

    def columns(self, x: Buffer, start: int, stop: int) -> Buffer:
        return self._buffers.view(x, start, stop)

    def norm(self, x: Buffer, weights: NormWeights[Tensor]) -> Buffer:
        target, norm, size = self._buffers.new(x.width), pack_norm(weights), len(weights.scale)
        self._recorded.append(Normalize(rows=self._rows, source=x, target=target, norm=norm, head_size=size))
        return target

    def gate(self, x: Buffer, gates: Buffer, activation: Activation | None) -> Buffer:
        target, kind = self._buffers.new(x.width), Epilogue[activation.name] if activation else Epilogue.STORE
        self._recorded.append(Gate(rows=self._rows, source=x, target=target, gates=gates, activation=kind))
        return target

    def scale(self, x: Buffer, factor: Tensor) -> Buffer:
        return self._in_place(Scale, x, factor=factor)

    def scale_queries(self, queries: Buffer, growth: QueryGrowth) -> Buffer:
        return self._in_place(Scale, queries, growth_rate=growth.rate, growth_interval=growth.interval)

    def cap(self, x: Buffer, limit: float) -> Buffer:
        return self._in_place(Cap, x, limit=limit)

    def add(self, x: Buffer, onto: Buffer) -> Buffer:
        target = self._writable(onto)
        self._recorded.append(Add(rows=self._rows, source=x, target=target))
        return target

    def project(self, x: Buffer, matrix: CpuMatrix, onto: Buffer | None = None) -> Buffer:
        outputs, spare = sum(piece.outputs for piece in matrix), RUN_OUTPUTS * (len(matrix) > 1)
        target = self._writable(onto) if onto else self._buffers.new(outputs, spare=spare)
        epilogue = Epilogue.ADD if onto else Epilogue.STORE
        self._recorded += self._products.by_matrix(self._rows, x, matrix, target, epilogue)
        return target

    def project_heads(self, x: Buffer, matrices: CpuMatrix, heads: int) -> Buffer:
        target = self._buffers.new(heads * matrices[0].outputs)
        self._recorded += self._products.by_heads(self._rows, x, matrices, target)
        return target

    def project_up(self, x: Buffer, mlp: MlpWeights[CpuMatrix]) -> Buffer:
        target = self._buffers.new(mlp.spec.size, spare=RUN_OUTPUTS * (len(mlp.up) > 1))
        epilogue = Epilogue[mlp.spec.activation.name]
        self._recorded += self._products.by_matrix(self._rows, x, mlp.up, target, epilogue)
        return target

    def mix_experts(
        self,
        x: Buffer,
        mixture: MixtureWeights[CpuMatrix, Tensor],
        onto: Buffer | None,
        routed_by: Buffer | None = None,
    ) -> Buffer:
        target, adds = self._writable(onto) if onto else self._buffers.new(x.width), onto is not None
        self._recorded += self._products.by_experts(self._rows, x, routed_by or x, mixture, target, adds)
        return target

    def rotate_and_store(self, qkv: Buffer, layer: int, norms: HeadNorms[Tensor] | None) -> Buffer:
        return self._attention.rotate_and_store(self._rows, qkv, layer, norms)

    def store_latent(
        self, queries: Buffer, query_ropes: Buffer, latent: Buffer, key_rope: Buffer, layer: int
    ) -> Buffer:
        return self._attention.store_latent(self._rows, queries, query_ropes, latent, key_rope, layer)

    def attend(
        self, queries: Buffer, layer: int, sinks: Tensor | None = None, logit_rows_only: bool = False
    ) -> Buffer:
        if self._attention.in_place:
            attended = self._attention.attend_in_place(self._rows, queries, layer)
            return self.keep_logit_rows(attended) if logit_rows_only else attended
        if logit_rows_only:
            queries = self.keep_logit_rows(queries)
        return self._attention.attend(self._rows, queries, layer, sinks)

    def convolve(self, x: Buffer, layer: int, weights: ConvolutionWeights[Tensor]) -> Buffer:
        target, history = self._buffers.new(x.width), self._states.histories[layer]
        self._recorded.append(
            Convolve(
                rows=self._rows, source=x, target=target, weights=pack_convolution(weights), history=history
            )
        )
        return target

    def delta_rule(self, qkv: Buffer, controls: Buffer, layer: int, decay: DecayWeights[Tensor]) -> Buffer:
        spec = self._recurrent[layer]
        assert isinstance(spec, DeltaNet)
        heads = DeltaHeads(
            qkv=qkv,
            key_heads=spec.key_heads,
            value_heads=spec.value_heads,
            key_size=spec.key_size,
            value_size=spec.value_size,
        )
        factors, target = (self._buffers.new(spec.value_heads * size) for size in (FACTORS, spec.value_size))
        self._recorded += [
            ComputeDeltaFactors(
                rows=self._rows,
                heads=heads,
                controls=controls,
                decay_rates=decay.rates,
                decay_bias=decay.bias,
                target=factors,
            ),
            DeltaRule(
                rows=self._rows,
                heads=heads,
                factors=factors,
                state=self._states.memories[layer],
                target=target,
            ),
        ]
        return target

    def keep_logit_rows(self, x: Buffer) -> Buffer:
        self._rows, kept = self._logit_rows, self._buffers.new(x.width)
        self._recorded.append(Copy(rows=self._rows, source=x, target=kept, narrows=True))
        return kept

    def pool_rows(self, x: Buffer, mode: PoolingMode) -> Buffer:
        self._rows, pooled = self._logit_rows, self._buffers.new(x.width)
        self._recorded.append(
            PoolRows(rows=self._rows, source=x, target=pooled, takes_maximum=mode is PoolingMode.MAX)
        )
        return pooled

    def all_reduce(self, x: Buffer) -> Buffer:
        """This back end is always the only rank: parallel/placement.py refuses more."""
        return x

    def all_gather(self, x: Buffer, width: int) -> Buffer:
        return self.columns(x, 0, width)

    def _look_up(self, table: Piece, target: Buffer, **options: Any) -> Buffer:
        if isinstance(table, PackedMatrix):
            self._recorded.append(Embed(rows=self._rows, table=table, target=target, **options))
        else:
            self._recorded.append(EmbedIntegers(rows=self._rows, table=table, target=target, **options))
        return target

    def _writable(self, x: Buffer) -> Buffer:
        """Kernels write whole vectors, which would spoil the columns beside a view. So a view is copied."""
        if not self._buffers.is_view(x):
            return x
        copy = self._buffers.new(x.width)
        self._recorded.append(Copy(rows=self._rows, source=x, target=copy))
        return copy

    def _in_place(self, operation: type[Scale | Cap], x: Buffer, **arguments: Any) -> Buffer:
        target = self._buffers.new(x.width) if self._buffers.is_view(x) else x
        self._recorded.append(operation(rows=self._rows, source=x, target=target, **arguments))
        return target
