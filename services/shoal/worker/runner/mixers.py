"""The part of a layer that carries data between tokens: each kind, in terms of any back end's operations."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Generic

from shoal.models.spec import Activation
from shoal.models.weights import (
    AttentionWeights,
    DeltaNetWeights,
    LatentWeights,
    Matrix,
    MixerWeights,
    ShortConvolutionWeights,
    Vector,
)
from shoal.worker.kernels.operations import Operations, Rows


@dataclass(frozen=True)
class Mixing(Generic[Matrix, Vector, Rows]):
    """One layer's mixer, up to its output matrix.

    The last layer needs all rows only for what it stores for later tokens. So unless a pooling reads every
    row, that layer `narrows`: its result is the logit rows.
    """

    ops: Operations[Matrix, Vector, Rows]
    layer: int
    narrows: bool

    def narrowed(self, x: Rows) -> Rows:
        """Of x, which has all the step's rows, those that the mixer's result has."""
        return self.ops.keep_logit_rows(x) if self.narrows else x

    def run(self, x: Rows, weights: MixerWeights[Matrix, Vector]) -> Rows:
        if isinstance(weights, AttentionWeights):
            return self._attention(x, weights)
        if isinstance(weights, LatentWeights):
            return self._latent_attention(x, weights)
        if isinstance(weights, DeltaNetWeights):
            return self._delta_net(x, weights)
        return self._short_convolution(x, weights)

    def _attention(self, x: Rows, weights: AttentionWeights[Matrix, Vector]) -> Rows:
        ops, spec, gates = self.ops, weights.spec, None
        qkv = ops.project(x, weights.qkv)
        if spec.output_gate:
            gates, qkv = self._split(qkv, spec.heads * spec.head_size, spec.qkv_size)
        queries = ops.rotate_and_store(qkv, self.layer, weights.qk_norms)
        if spec.query_growth:
            queries = ops.scale_queries(queries, spec.query_growth)
        attended = ops.attend(queries, self.layer, weights.sinks, self.narrows)
        return attended if gates is None else ops.gate(attended, self.narrowed(gates), Activation.SIGMOID)

    def _latent_attention(self, x: Rows, weights: LatentWeights[Matrix, Vector]) -> Rows:
        ops, heads, sizes = self.ops, weights.spec.heads, weights.latent
        query_parts = heads * sizes.key_size, heads * sizes.rope_size
        latent, key_rope, queries = self._split(
            ops.project(x, weights.down), sizes.rank, sizes.rope_size, sizes.query_rank or sum(query_parts)
        )
        if weights.queries_up:
            norm, up = weights.queries_up
            queries = ops.project(ops.norm(queries, norm), up)
        plain_queries, query_ropes = self._split(queries, *query_parts)
        queries = ops.store_latent(
            ops.project_heads(plain_queries, weights.queries_to_latent, heads),
            query_ropes,
            ops.norm(latent, weights.latent_norm),
            key_rope,
            self.layer,
        )
        attended = ops.attend(queries, self.layer, None, self.narrows)
        return ops.project_heads(attended, weights.latent_to_values, heads)

    def _delta_net(self, x: Rows, weights: DeltaNetWeights[Matrix, Vector]) -> Rows:
        ops, spec = self.ops, weights.spec
        qkv, gates = self._split(
            ops.project(x, weights.inputs), spec.channels, spec.value_heads * spec.value_size
        )
        controls = ops.project(x, weights.controls)
        qkv = ops.convolve(qkv, self.layer, weights.convolution)
        recalled = self.narrowed(ops.delta_rule(qkv, controls, self.layer, weights.decay))
        return ops.gate(ops.norm(recalled, weights.norm), self.narrowed(gates), Activation.SILU)

    def _short_convolution(self, x: Rows, weights: ShortConvolutionWeights[Matrix, Vector]) -> Rows:
        ops = self.ops
        input_gates, output_gates, x = self._split(
            ops.project(x, weights.inputs), *[weights.spec.channels] * 3
        )
        convolved = ops.convolve(ops.gate(x, input_gates, None), self.layer, weights.convolution)
        return ops.gate(self.narrowed(convolved), self.narrowed(output_gates), None)

    def _split(self, x: Rows, *widths: int) -> list[Rows]:
        return [self.ops.columns(x, start, stop) for start, stop in pairwise(accumulate(widths, initial=0))]
