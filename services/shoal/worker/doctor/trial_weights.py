"""Random weights for the trials, in floats or in any quantized form."""

from typing import Any, NamedTuple

import numpy as np
import xxhash

from shoal.checkpoint.lora_factors import LoraAdapter, LoraFactors, StackedFactors
from shoal.checkpoint.quantized_matrix import BLOCK, Coding, GroupValues, QuantizedMatrix, Weight
from shoal.checkpoint.tensors import BFLOAT16, Tensor, widen
from shoal.checkpoint.weights import RandomWeights
from shoal.models.adaptable import AdaptableLayers
from shoal.models.declarations import list_matrices
from shoal.models.parameters import Role
from shoal.models.spec import ModelSpec


class QuantizedForm(NamedTuple):
    """How a random quantized matrix is made. Each stands for the file formats that decode to it."""

    coding: Coding
    group_size: int | None  # None is the whole row
    scales: np.dtype[Any] | range  # a float type, or the integers that each block's factor multiplies
    offsets: np.dtype[Any] | range | None = None
    scattered: bool = False


def random_quantized(form: QuantizedForm, outputs: int, inputs: int, seed: int = 0) -> QuantizedMatrix:
    """Of any shape. Its weights are near inputs ** -0.5 in size, so a product keeps the size of its rows."""
    coding, group_size, scales, offsets, scattered = form
    rng, group_size = np.random.default_rng(seed), group_size or inputs
    usable = np.flatnonzero(np.isfinite(coding.levels)).astype(np.uint8)
    levels = coding.levels[usable].astype(np.float64)
    scale = (np.mean(levels**2) * inputs) ** -0.5

    def group_values(kind: np.dtype[Any] | range, size: float) -> GroupValues:
        shape = outputs, -(-inputs // group_size)
        if isinstance(kind, range):
            factors = rng.uniform(1, 3, (outputs, -(-inputs // BLOCK))) * size / kind.stop
            integers = rng.integers(kind.start, kind.stop, shape, np.int8)
            return GroupValues(integers, factors.astype(np.float16).astype(np.float32))
        values = (rng.uniform(0.5, 1.5, shape) * size).astype(np.float32)
        if coding.zero:  # Symmetric formats may keep a sign in the scale.
            values *= rng.choice(np.array([-1, 1], np.float32), shape)
        return GroupValues((values.view(np.uint32) >> 16 if kind == BFLOAT16 else values).astype(kind))

    return QuantizedMatrix(
        codes=rng.choice(usable, (outputs, inputs)),
        coding=coding,
        group_size=group_size,
        scales=group_values(scales, scale),
        offsets=None if offsets is None else group_values(offsets, -scale * max(levels.mean(), 1)),
        input_groups=(rng.permutation(inputs) // group_size).astype(np.int32) if scattered else None,
    )


class TrialWeights(RandomWeights):
    """Every value is exact in bfloat16, so a back end that converts them starts from the reference's numbers.

    Embeddings, biases and norms' scales are large and uneven enough that a kernel cannot drop one unseen.
    """

    def read(self, name: str) -> Tensor:
        values = super().read(name)
        if values.ndim == 1:
            uneven = np.random.default_rng(_seed(name)).integers(-32, 32, len(values)) / 64
            return (uneven + (self._parameters[name].neutral or 0)).astype(np.float32)
        names = self.spec.names
        if name.removesuffix(".weight") in (names.embedding, names.positions, names.token_types):
            return ((widen(values) * 16).view(np.uint32) >> 16).astype(BFLOAT16)
        return values


class QuantizedTrialWeights:
    """Routers and the embeddings stay as floats, so that rounding cannot change a row's experts."""

    def __init__(self, spec: ModelSpec, form: QuantizedForm) -> None:
        self._floats, self._form = TrialWeights(spec), form
        self._shapes = {
            weight.name: weight.shape
            for matrix in list_matrices(spec)
            for weight, _ in matrix.parts
            if matrix.role is not Role.UNROUNDED and weight.name != f"{spec.names.embedding}.weight"
        }

    def read(self, name: str) -> Weight:
        if name not in self._shapes:
            return self._floats.read(name)
        outputs, inputs = self._shapes[name]
        return random_quantized(self._form, outputs, inputs, _seed(name))


def random_adapter(spec: ModelSpec, rank: int) -> LoraAdapter:
    """On every layer. An update is about half as large as the layer's own output."""
    layers, rng = AdaptableLayers(spec), np.random.default_rng(rank)

    def values(*shape: int) -> Tensor:
        drawn = rng.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
        return (drawn.view(np.uint32) >> 16).astype(BFLOAT16)

    factors = {
        name: LoraFactors(values(rank, inputs), values(outputs, rank), 0.5)
        for name, (outputs, inputs) in layers.shapes.items()
    }
    experts = {
        name: StackedFactors(
            values(each.count, rank, each.inputs),
            values(each.count, each.outputs, rank),
            np.full((each.count, rank), 0.5, np.float32),
        )
        for name, each in layers.expert_stacks.items()
    }
    return LoraAdapter(f"rank {rank}", factors, experts)


def _seed(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode())
