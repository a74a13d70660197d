"""The one decoder: the forward pass of every family, in terms of any back end's operations."""

from dataclasses import dataclass
from typing import Generic

from shoal.checkpoint.weights import TensorReader
from shoal.models.spec import Activation, ModelSpec
from shoal.models.weights import (
    FeedForwardWeights,
    LayerInputSources,
    LayerWeights,
    Matrix,
    ModelWeights,
    NormWeights,
    Vector,
)
from shoal.worker.kernels.backend import WeightStore
from shoal.worker.kernels.operations import Operations, Rows
from shoal.worker.runner.mixers import Mixing
from shoal.worker.runner.weight_loading import load_weights


class Decoder(Generic[Matrix, Vector]):
    """If it is `sharded`, `tensors` gives one rank's share, and all ranks must run each pass together."""

    def __init__(
        self,
        spec: ModelSpec,
        tensors: TensorReader,
        store: WeightStore[Matrix, Vector],
        sharded: bool = False,
        quantize: str | None = None,
    ) -> None:
        self._spec, self._sharded = spec, sharded
        self.weights = load_weights(spec, tensors, store, quantize)

    def forward(self, operations: Operations[Matrix, Vector, Rows]) -> Rows:
        """Returns the logits, or the vectors of a model that pools: [logit rows, the spec's output_size]."""
        return _Pass(operations, self._spec, self._sharded).run(self.weights)


@dataclass(frozen=True)
class _Pass(Generic[Matrix, Vector, Rows]):
    ops: Operations[Matrix, Vector, Rows]
    spec: ModelSpec
    sharded: bool

    def run(self, weights: ModelWeights[Matrix, Vector]) -> Rows:
        ops, spec = self.ops, self.spec
        hidden = self._summed(ops.embed(weights.embedding, spec.embedding_scale))
        if weights.positions is not None:
            hidden = ops.embed_positions(weights.positions, hidden)
        if weights.token_types is not None:
            hidden = ops.embed_token_types(weights.token_types, hidden)
        pooling = spec.pooling.mode if spec.pooling and spec.pooling.mode.reads_every_row else None
        last = len(weights.layers) - 1
        mixings = [Mixing(ops, at, narrows=at == last and not pooling) for at in range(last + 1)]
        run_layers = self._norms_after if spec.layers[0].norms_after else self._norms_before
        hidden = run_layers(hidden, weights, mixings)
        if spec.pooling is None:
            return self._logits(hidden, weights.head)
        pooled = ops.pool_rows(hidden, pooling) if pooling else hidden
        head = weights.score_head
        return ops.project(ops.project_up(pooled, head), head.down) if head else pooled

    def _norms_before(
        self, hidden: Rows, weights: ModelWeights[Matrix, Vector], mixings: list[Mixing[Matrix, Vector, Rows]]
    ) -> Rows:
        ops = self.ops
        layer_inputs = self._layer_inputs(hidden, weights.layer_inputs) if weights.layer_inputs else None
        for mixing, layer in zip(mixings, weights.layers, strict=True):
            hidden = self._mix(ops.norm(hidden, layer.mixer_norm), hidden, mixing, layer)
            hidden = self._feed_forward(ops.norm(hidden, layer.feed_forward_norm), hidden, layer)
            if layer_inputs is not None:
                hidden = self._add_own_input(hidden, layer_inputs, mixing, layer)
            if layer.scale is not None:
                hidden = ops.scale(hidden, layer.scale)
        return ops.norm(hidden, weights.final_norm)

    def _norms_after(
        self,
        embedded: Rows,
        weights: ModelWeights[Matrix, Vector],
        mixings: list[Mixing[Matrix, Vector, Rows]],
    ) -> Rows:
        ops = self.ops
        hidden = ops.norm(embedded, weights.final_norm)
        for mixing, layer in zip(mixings, weights.layers, strict=True):
            hidden = ops.norm(self._mix(hidden, hidden, mixing, layer), layer.mixer_norm)
            hidden = ops.norm(self._feed_forward(hidden, hidden, layer), layer.feed_forward_norm)
        return hidden

    def _logits(self, normed: Rows, head: Matrix) -> Rows:
        ops, spec = self.ops, self.spec
        logits = ops.project(normed, head)
        if self.sharded:
            logits = ops.all_gather(logits, spec.vocab_size)
        return ops.cap(logits, spec.logit_cap) if spec.logit_cap else logits

    def _mix(
        self,
        normed: Rows,
        hidden: Rows,
        mixing: Mixing[Matrix, Vector, Rows],
        layer: LayerWeights[Matrix, Vector],
    ) -> Rows:
        mixed = mixing.run(normed, layer.mixer)
        hidden = mixing.narrowed(hidden)
        if self._adds_directly(layer):
            return self.ops.project(mixed, layer.mixer.output, hidden)
        output = self._summed(self.ops.project(mixed, layer.mixer.output))
        return self._add(output, layer.output_norms[0] if layer.output_norms else None, hidden)

    def _feed_forward(self, normed: Rows, hidden: Rows, layer: LayerWeights[Matrix, Vector]) -> Rows:
        weights = layer.feed_forward
        if weights.branch_norms:
            output = self._normed_branches(hidden, normed, weights)
        elif self._adds_directly(layer):
            return self._mlp_and_experts(normed, weights, hidden)
        else:
            output = self._summed(self._mlp_and_experts(normed, weights, None))
        return self._add(output, layer.output_norms[1] if layer.output_norms else None, hidden)

    def _mlp_and_experts(
        self, x: Rows, weights: FeedForwardWeights[Matrix, Vector], onto: Rows | None
    ) -> Rows:
        ops = self.ops
        if weights.mlp:
            activated = ops.project_up(x, weights.mlp)
            if weights.mlp_gate is not None:  # Gating before the linear `down` lets `down` add to `onto`.
                activated = ops.gate(activated, ops.project(x, weights.mlp_gate), Activation.SIGMOID)
            onto = ops.project(activated, weights.mlp.down, onto)
        if weights.mixture:
            onto = ops.mix_experts(x, weights.mixture, onto)
        assert onto is not None
        return onto

    def _normed_branches(
        self, hidden: Rows, normed: Rows, weights: FeedForwardWeights[Matrix, Vector]
    ) -> Rows:
        """The shared MLP and the experts, each between norms of its own."""
        ops, norms = self.ops, weights.branch_norms
        assert norms
        assert weights.mlp
        assert weights.mixture
        shared = self._summed(ops.project(ops.project_up(normed, weights.mlp), weights.mlp.down))
        routed = ops.mix_experts(
            ops.norm(hidden, norms.experts_input), weights.mixture, None, ops.norm(hidden, norms.router_input)
        )
        return self._add(self._summed(routed), norms.experts_output, ops.norm(shared, norms.mlp_output))

    def _layer_inputs(self, embedded: Rows, sources: LayerInputSources[Matrix, Vector]) -> Rows:
        looked_up = self._summed(self.ops.embed(sources.table, sources.table_scale))
        return self._add(self.ops.project(embedded, sources.projection), sources.norm, looked_up)

    def _add_own_input(
        self,
        hidden: Rows,
        layer_inputs: Rows,
        mixing: Mixing[Matrix, Vector, Rows],
        layer: LayerWeights[Matrix, Vector],
    ) -> Rows:
        ops, spec, weights = self.ops, self.spec.layer_inputs, layer.own_input
        assert spec
        assert weights
        own = mixing.narrowed(
            ops.columns(layer_inputs, mixing.layer * spec.size, (mixing.layer + 1) * spec.size)
        )
        gated = ops.gate(own, ops.project(hidden, weights.gates), spec.activation)
        return self._add(ops.project(gated, weights.output), weights.norm, hidden)

    def _adds_directly(self, layer: LayerWeights[Matrix, Vector]) -> bool:
        """Where nothing comes between a product and the residual, the product adds to it and saves a pass."""
        return not (self.sharded or layer.output_norms)

    def _summed(self, x: Rows) -> Rows:
        """Over the ranks."""
        return self.ops.all_reduce(x) if self.sharded else x

    def _add(self, x: Rows, norm: NormWeights[Vector] | None, onto: Rows) -> Rows:
        return self.ops.add(self.ops.norm(x, norm) if norm else x, onto)
