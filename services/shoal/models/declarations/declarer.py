"""The kinds of parameter that every part of a model is declared with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Self

import numpy as np
from numpy.typing import NDArray

from shoal.models.parameters import LinearParameters, Parameter, Role, Section, Shape, Sharding
from shoal.models.spec import ModelSpec, Norm
from shoal.models.tensor_names import TensorNames
from shoal.models.weights import Matrix, NormWeights, Vector

# Turns a vector's stored values into those that the operations take.
Preparation = Callable[[NDArray[np.float32]], NDArray[Any]]
Part = tuple[Parameter, Parameter | None]  # a weight and its bias


@dataclass(frozen=True)
class Declarer(Generic[Matrix, Vector]):
    spec: ModelSpec
    make_matrix: Callable[[LinearParameters], Matrix]
    make_vector: Callable[[Parameter, Preparation | None], Vector]
    prefix: str = ""  # of every name that is declared here

    @property
    def names(self) -> TensorNames:
        return self.spec.names

    def within(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.") if name else self

    def matrix(self, parts: Sequence[Part], **options: Any) -> Matrix:
        """`options` are fields of LinearParameters."""
        options.setdefault("transposed", self.names.transposed)
        return self.make_matrix(LinearParameters(parts, **options))

    def from_hidden(
        self, names: Sequence[str], outputs: Sequence[Section], biased: bool = False
    ) -> list[Part]:
        """The parts of a matrix that reads the hidden state. It has one name, or one for each section."""
        by_name = [outputs] if len(names) == 1 else [[section] for section in outputs]
        return [
            self.split_by_outputs(name, sections, self.spec.hidden_size, biased)
            for name, sections in zip(names, by_name, strict=True)
        ]

    def to_hidden(self, name: str, inputs: Section, biased: bool = False) -> Matrix:
        """A matrix that writes the hidden state. Ranks divide its inputs, and sum their outputs."""
        hidden = self.spec.hidden_size
        weight = self._split_weight(name, (hidden, inputs.size), 1, (inputs,))
        bias = Parameter(f"{self.prefix}{name}.bias", (hidden,), Sharding.FIRST_RANK)
        return self.matrix([(weight, bias if biased else None)])

    def split_by_outputs(
        self, name: str, outputs: Sequence[Section], inputs: int, biased: bool = False
    ) -> Part:
        size = sum(section.size for section in outputs)
        bias = Parameter(f"{self.prefix}{name}.bias", (size,), Sharding.SPLIT, 0, tuple(outputs))
        return self._split_weight(name, (size, inputs), 0, tuple(outputs)), bias if biased else None

    def whole(self, name: str, outputs: int, inputs: int, biased: bool = False) -> Part:
        """A part of which every rank holds all."""
        bias = Parameter(f"{self.prefix}{name}.bias", (outputs,))
        return Parameter(f"{self.prefix}{name}.weight", (outputs, inputs)), bias if biased else None

    def table(self, name: str, rows: int, width: int, sharding: Sharding, **options: Any) -> Matrix:
        weight = Parameter(f"{self.prefix}{name}.weight", (rows, width), sharding)
        return self.matrix([(weight, None)], **{"transposed": False, "role": Role.TABLE, **options})

    def vector(
        self, name: str, size: int, neutral: float | None = None, prepare: Preparation | None = None
    ) -> Vector:
        """`name` is the tensor's whole name, with any ".weight"."""
        return self.make_vector(Parameter(self.prefix + name, (size,), neutral=neutral), prepare)

    def split_vector(
        self,
        name: str,
        sections: Sequence[Section],
        more_axes: Shape = (),
        prepare: Preparation | None = None,
    ) -> Vector:
        shape = (sum(section.size for section in sections), *more_axes)
        return self.make_vector(
            Parameter(self.prefix + name, shape, Sharding.SPLIT, 0, tuple(sections)), prepare
        )

    def norm(self, name: str, norm: Norm, size: int | None = None) -> NormWeights[Vector]:
        """A norm of the hidden state, or of `size` values."""
        size, offset = size or self.spec.hidden_size, norm.scale_offset
        scale = self.vector(f"{name}.weight", size, 1 - offset, (lambda w: w + offset) if offset else None)
        return NormWeights(norm, scale, self.vector(f"{name}.bias", size) if norm.centered else None)

    def _split_weight(self, name: str, shape: Shape, axis: int, sections: tuple[Section, ...]) -> Parameter:
        """`shape` and `axis` are given as [outputs, inputs], whichever way the files store them."""
        if self.names.transposed:
            shape, axis = shape[::-1], 1 - axis
        return Parameter(f"{self.prefix}{name}.weight", shape, Sharding.SPLIT, axis, sections)
