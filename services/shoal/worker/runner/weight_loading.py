"""Reads a model's declared parameters from a checkpoint into a back end's store."""

import numpy as np

from shoal.checkpoint.quantized_matrix import QuantizedMatrix, Weight, as_tensor
from shoal.checkpoint.tensors import Tensor, join, widen
from shoal.checkpoint.weights import TensorReader
from shoal.models.declarations import build_weights, list_matrices
from shoal.models.declarations.declarer import Preparation
from shoal.models.parameters import LinearParameters, Parameter
from shoal.models.spec import ModelSpec
from shoal.models.weights import Matrix, ModelWeights, Vector
from shoal.worker.kernels.backend import WeightStore
from shoal.worker.runner.quantizing import quantize_matrix
from shoal.worker.runner.read_ahead import read_ahead


def load_weights(
    spec: ModelSpec, tensors: TensorReader, store: WeightStore[Matrix, Vector], quantize: str | None
) -> ModelWeights[Matrix, Vector]:
    def read_matrix(linear: LinearParameters) -> tuple[list[Weight], Tensor | None]:
        parts = _arranged(linear, [tensors.read(weight.name) for weight, _ in linear.parts])
        if quantize:
            parts = quantize_matrix(linear, parts, quantize)
        return parts, _read_bias(linear, tensors)

    def store_matrix(linear: LinearParameters) -> Matrix:
        parts, bias = next(matrices)
        if linear.heads:
            return store.head_matrices([as_tensor(part) for part in parts])
        return store.matrix(parts, bias, linear.gated)

    def store_vector(parameter: Parameter, prepare: Preparation | None) -> Vector:
        values = as_tensor(tensors.read(parameter.name))
        return store.vector(prepare(widen(values)) if prepare else values)

    matrices = read_ahead(list_matrices(spec), read_matrix)
    return build_weights(spec, store_matrix, store_vector)


def _arranged(linear: LinearParameters, stored: list[Weight]) -> list[Weight]:
    """The parts as the operations take them: each [outputs, inputs], with its rows in their order."""
    parts = _selected(linear, stored)
    if linear.heads:
        parts = list(np.split(as_tensor(parts[0]), linear.heads))
    return [as_tensor(part).T.copy() for part in parts] if linear.transposed else parts


def _read_bias(linear: LinearParameters, tensors: TensorReader) -> Tensor | None:
    if not any(bias for _, bias in linear.parts):
        return None
    biases = [
        tensors.read(bias.name) if bias else np.zeros(weight.shape[0], np.float32)
        for weight, bias in linear.parts
    ]
    return join([as_tensor(each) for each in _selected(linear, biases)])


def _selected(linear: LinearParameters, parts: list[Weight]) -> list[Weight]:
    def select(part: Weight, rows: Tensor | None) -> Weight:
        if rows is None:
            return part
        return part.take_rows(rows) if isinstance(part, QuantizedMatrix) else part[rows]

    return [select(parts[number], rows) for number, rows in linear.selections] or parts
