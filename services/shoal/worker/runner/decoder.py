"""The one decoder: the forward pass of every family, in terms of any back end's operations."""

from typing import Generic

from shoal.checkpoint.quantized_matrix import Weight, as_tensor
from shoal.checkpoint.tensors import Tensor, join, widen
from shoal.checkpoint.weights import TensorReader
from shoal.models.parameters import (
    LayerWeights,
    LinearParameters,
    Matrix,
    NormWeights,
    Parameter,
    Vector,
    build_weights,
    list_matrices,
)
from shoal.models.spec import ModelSpec
from shoal.worker.kernels.backend import WeightStore
from shoal.worker.kernels.operations import Operations, Rows
from shoal.worker.runner.quantizing import quantize_matrix
from shoal.worker.runner.read_ahead import read_ahead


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
        def read_matrix(linear: LinearParameters) -> tuple[list[Weight], Tensor | None]:
            parts = [tensors.read(weight.name) for weight, _ in linear.parts]
            if linear.transposed:
                parts = [as_tensor(part).T.copy() for part in parts]
            if quantize:
                parts = quantize_matrix(linear, parts, quantize)
            biases = [as_tensor(tensors.read(bias.name)) for _, bias in linear.parts if bias]
            return parts, join(biases) if biases else None

        def load_vector(parameter: Parameter, offset: float) -> Vector:
            values = as_tensor(tensors.read(parameter.name))
            return store.vector(widen(values) + offset if offset else values)

        self._spec, self._sharded = spec, sharded
        matrices = read_ahead(list_matrices(spec), read_matrix)
        self._weights = build_weights(
            spec, lambda linear: store.matrix(*next(matrices), linear.gated), load_vector
        )

    def forward(self, ops: Operations[Matrix, Vector, Rows]) -> Rows:
        """Returns the logits: [logit rows, vocabulary]."""
        weights = self._weights
        hidden = ops.embed(weights.embedding, self._spec.embedding_scale)
        if self._sharded:
            hidden = ops.all_reduce(hidden)
        if weights.positions is not None:
            hidden = ops.embed_positions(weights.positions, hidden)
        for number, layer in enumerate(weights.layers):
            hidden = self._layer(ops, hidden, number, layer)
        logits = ops.project(ops.norm(hidden, weights.final_norm), weights.head)
        return ops.all_gather(logits, self._spec.vocab_size) if self._sharded else logits

    def _layer(
        self,
        ops: Operations[Matrix, Vector, Rows],
        hidden: Rows,
        number: int,
        layer: LayerWeights[Matrix, Vector],
    ) -> Rows:
        # Where nothing comes between a product and the residual, the product adds to it and saves a pass.
        adds_directly = not (self._sharded or layer.output_norms)
        mixer_output_norm, feed_forward_output_norm = layer.output_norms or (None, None)

        qkv = ops.project(ops.norm(hidden, layer.mixer_norm), layer.qkv)
        queries = ops.rotate_and_store(qkv, number, layer.qk_norms)
        if layer is self._weights.layers[-1]:  # The other rows were needed only for their K and V.
            hidden, queries = ops.keep_logit_rows(hidden, queries)
        mixed = ops.project(
            ops.attend(queries, number), layer.attention_output, hidden if adds_directly else None
        )
        hidden = mixed if adds_directly else self._add(ops, mixed, mixer_output_norm, hidden)

        normed, output = ops.norm(hidden, layer.feed_forward_norm), hidden if adds_directly else None
        if layer.mlp:
            output = ops.project(ops.project_up(normed, layer.mlp), layer.mlp.down, output)
        if layer.mixture:
            output = ops.mix_experts(normed, layer.mixture, output)
        assert output is not None
        return output if adds_directly else self._add(ops, output, feed_forward_output_norm, hidden)

    def _add(
        self,
        ops: Operations[Matrix, Vector, Rows],
        output: Rows,
        norm: NormWeights[Vector] | None,
        hidden: Rows,
    ) -> Rows:
        if self._sharded:
            output = ops.all_reduce(output)
        return ops.add(ops.norm(output, norm) if norm else output, hidden)
