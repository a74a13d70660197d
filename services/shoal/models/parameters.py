"""Declares each of a model's parameters, once: its name in the files, its shape, and how ranks divide it.

`build_weights` walks the declarations and hands each to its caller. The decoder loads them, and
`list_parameters` collects them for checking files, hashing, random weights, sharding and memory sums.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

from shoal.models.spec import Attention, Layer, Mixture, Mlp, ModelSpec, Norm

Shape = tuple[int, ...]
Matrix = TypeVar("Matrix")  # a linear layer's weight and bias, in the form that a back end keeps them
Vector = TypeVar("Vector")  # the same for a norm's scale, or another single row of values


class Sharding(Enum):
    """What one rank holds of a parameter under tensor parallelism."""

    WHOLE = auto()
    SPLIT = auto()  # its share of each of the parameter's sections
    VOCABULARY = auto()  # its share of the rows, which need not divide evenly
    FIRST_RANK = auto()  # The ranks' outputs are summed, so only rank 0 adds this bias. Others hold zeros.


class Section(NamedTuple):
    """A run of a parameter's split axis. Ranks share out its units, such as heads, and never cut one."""

    units: int
    unit_size: int = 1


@dataclass(frozen=True)
class Parameter:
    """One tensor of a checkpoint. The shape and the axis are those in the files."""

    name: str
    shape: Shape
    sharding: Sharding = Sharding.WHOLE
    axis: int = 0
    sections: tuple[Section, ...] = ()
    neutral: float | None = None  # for a norm's scale, the value that changes nothing


class Role(Enum):
    """What a matrix is for, which decides how coarsely it may be rounded."""

    QKV = auto()
    TABLE = auto()  # embeddings, or the head
    ROUTER = auto()
    OTHER = auto()


class LinearParameters(NamedTuple):
    """One matrix of the decoder. Each part is a weight and its bias, and their outputs are concatenated."""

    parts: Sequence[tuple[Parameter, Parameter | None]]
    transposed: bool = False  # whether the weights are stored as [inputs, outputs]
    gated: bool = False  # whether the first half of the outputs are gates for the second half
    role: Role = Role.OTHER

    @property
    def weight_count(self) -> int:
        return sum(math.prod(weight.shape) for weight, _ in self.parts)


@dataclass(frozen=True)
class NormWeights(Generic[Vector]):
    spec: Norm
    scale: Vector  # with the spec's scale_offset already added
    bias: Vector | None


@dataclass(frozen=True)
class MlpWeights(Generic[Matrix]):
    spec: Mlp
    up: Matrix  # with the gates, if the MLP has them
    down: Matrix


@dataclass(frozen=True)
class MixtureWeights(Generic[Matrix, Vector]):
    spec: Mixture
    router: Matrix
    bias: Vector | None
    experts: Sequence[MlpWeights[Matrix]]


@dataclass(frozen=True, kw_only=True)
class LayerWeights(Generic[Matrix, Vector]):
    mixer_norm: NormWeights[Vector]
    feed_forward_norm: NormWeights[Vector]
    qkv: Matrix
    attention_output: Matrix
    mixture: MixtureWeights[Matrix, Vector] | None
    mlp: MlpWeights[Matrix] | None  # beside a mixture, its shared experts
    qk_norms: tuple[NormWeights[Vector], NormWeights[Vector]] | None
    output_norms: tuple[NormWeights[Vector], NormWeights[Vector]] | None


@dataclass(frozen=True)
class ModelWeights(Generic[Matrix, Vector]):
    embedding: Matrix
    head: Matrix
    positions: Matrix | None
    layers: Sequence[LayerWeights[Matrix, Vector]]
    final_norm: NormWeights[Vector]


def list_parameters(spec: ModelSpec) -> dict[str, Parameter]:
    found: list[Parameter | None] = []
    build_weights(
        spec, lambda linear: found.extend(sum(linear.parts, ())), lambda each, _: found.append(each)
    )
    return {each.name: each for each in found if each}


def list_matrices(spec: ModelSpec) -> list[LinearParameters]:
    """In the order in which `build_weights` asks for them."""
    found: list[LinearParameters] = []
    build_weights(spec, found.append, lambda *_: None)
    return found


def build_weights(
    spec: ModelSpec,
    make_matrix: Callable[[LinearParameters], Matrix],
    make_vector: Callable[[Parameter, float], Vector],
) -> ModelWeights[Matrix, Vector]:
    """`make_vector` also gets a number to add to each of the vector's values."""
    return _Builder(spec, make_matrix, make_vector).model()


@dataclass(frozen=True)
class _Builder(Generic[Matrix, Vector]):
    spec: ModelSpec
    make_matrix: Callable[[LinearParameters], Matrix]
    make_vector: Callable[[Parameter, float], Vector]

    def model(self) -> ModelWeights[Matrix, Vector]:
        spec, names = self.spec, self.spec.names
        # The largest tensors come first, while a loader has most room for the copy that it is reading.
        embedding = self._table(names.embedding, spec.vocab_size, Sharding.VOCABULARY)
        head = embedding
        if not spec.tied_embeddings:
            head = self._table(names.head, spec.vocab_size, Sharding.VOCABULARY)
        positions = self._table(names.positions, spec.learned_positions) if spec.learned_positions else None
        layers = [self._layer(f"{names.layers}.{at}.", layer) for at, layer in enumerate(spec.layers)]
        final_norm = self._norm(names.final_norm, spec.final_norm, spec.hidden_size)
        return ModelWeights(embedding, head, positions, layers, final_norm)

    def _layer(self, prefix: str, layer: Layer) -> LayerWeights[Matrix, Vector]:
        names, hidden, attention = self.spec.names, self.spec.hidden_size, layer.mixer
        feed_forward, qk_norm = layer.feed_forward, attention.qk_norm

        def norms(
            pair: tuple[str, str], norm: Norm, size: int
        ) -> tuple[NormWeights[Vector], NormWeights[Vector]]:
            return self._norm(prefix + pair[0], norm, size), self._norm(prefix + pair[1], norm, size)

        queries, keys, values = _head_sections(attention)
        return LayerWeights(
            mixer_norm=self._norm(prefix + names.mixer_norm, layer.norm, hidden),
            feed_forward_norm=self._norm(prefix + names.feed_forward_norm, layer.norm, hidden),
            qkv=self._from_hidden(
                prefix, names.qkv, (queries, keys, values), attention.qkv_bias, role=Role.QKV
            ),
            attention_output=self._to_hidden(prefix + names.attention_output, queries, attention.output_bias),
            mixture=self._mixture(prefix, feed_forward) if isinstance(feed_forward, Mixture) else None,
            mlp=self._dense_mlp(prefix, feed_forward),
            qk_norms=norms(names.qk_norms, qk_norm, attention.head_size) if qk_norm else None,
            output_norms=norms(names.output_norms, layer.norm, hidden) if layer.output_norms else None,
        )

    def _mixture(self, prefix: str, mixture: Mixture) -> MixtureWeights[Matrix, Vector]:
        names, expert = self.spec.names, Mlp(size=mixture.mlp_size)
        bias = Parameter(f"{prefix}{names.router}.expert_bias", (mixture.count,))
        return MixtureWeights(
            mixture,
            self._table(prefix + names.router, mixture.count, role=Role.ROUTER),
            self.make_vector(bias, 0) if mixture.biased else None,
            [self._mlp(f"{prefix}{names.experts}.{number}.", expert) for number in range(mixture.count)],
        )

    def _dense_mlp(self, prefix: str, feed_forward: Mlp | Mixture) -> MlpWeights[Matrix] | None:
        """The MLP that every row of the layer goes through, if there is one."""
        if isinstance(feed_forward, Mlp):
            return self._mlp(f"{prefix}{self.spec.names.mlp}.", feed_forward)
        shared = Mlp(size=feed_forward.shared * feed_forward.mlp_size)
        return self._mlp(f"{prefix}{self.spec.names.shared_experts}.", shared) if shared.size else None

    def _mlp(self, prefix: str, mlp: Mlp) -> MlpWeights[Matrix]:
        names, inner = self.spec.names, Section(mlp.size)
        up = self._from_hidden(prefix, names.gate_up, (inner,) * (1 + mlp.gated), mlp.bias, mlp.gated)
        return MlpWeights(mlp, up, self._to_hidden(prefix + names.down, inner, mlp.bias))

    def _from_hidden(
        self,
        prefix: str,
        names: Sequence[str],
        outputs: tuple[Section, ...],
        biased: bool,
        gated: bool = False,
        role: Role = Role.OTHER,
    ) -> Matrix:
        """A matrix that reads the hidden state. Ranks divide its outputs."""
        by_name = [outputs] if len(names) == 1 else [(section,) for section in outputs]
        parts = []
        for name, sections in zip(names, by_name, strict=True):
            size = sum(units * unit_size for units, unit_size in sections)
            weight = self._split_weight(prefix + name, (size, self.spec.hidden_size), 0, sections)
            bias = Parameter(f"{prefix}{name}.bias", (size,), Sharding.SPLIT, 0, sections)
            parts.append((weight, bias if biased else None))
        return self.make_matrix(LinearParameters(parts, self.spec.names.transposed, gated, role))

    def _to_hidden(self, name: str, inputs: Section, biased: bool) -> Matrix:
        """A matrix that writes the hidden state. Ranks divide its inputs, and sum their outputs."""
        hidden = self.spec.hidden_size
        weight = self._split_weight(name, (hidden, inputs.units * inputs.unit_size), 1, (inputs,))
        bias = Parameter(f"{name}.bias", (hidden,), Sharding.FIRST_RANK) if biased else None
        return self.make_matrix(LinearParameters([(weight, bias)], self.spec.names.transposed))

    def _split_weight(self, name: str, shape: Shape, axis: int, sections: tuple[Section, ...]) -> Parameter:
        """`shape` and `axis` are given as [outputs, inputs], whichever way the files store them."""
        if self.spec.names.transposed:
            shape, axis = shape[::-1], 1 - axis
        return Parameter(f"{name}.weight", shape, Sharding.SPLIT, axis, sections)

    def _table(
        self, name: str, rows: int, sharding: Sharding = Sharding.WHOLE, role: Role = Role.TABLE
    ) -> Matrix:
        weight = Parameter(f"{name}.weight", (rows, self.spec.hidden_size), sharding)
        return self.make_matrix(LinearParameters([(weight, None)], role=role))

    def _norm(self, name: str, norm: Norm, size: int) -> NormWeights[Vector]:
        scale = Parameter(f"{name}.weight", (size,), neutral=1 - norm.scale_offset)
        return NormWeights(
            norm,
            self.make_vector(scale, norm.scale_offset),
            self.make_vector(Parameter(f"{name}.bias", (size,)), 0) if norm.centered else None,
        )


def _head_sections(attention: Attention) -> tuple[Section, Section, Section]:
    keys = Section(attention.kv_heads, attention.head_size)
    return Section(attention.heads, attention.head_size), keys, keys
