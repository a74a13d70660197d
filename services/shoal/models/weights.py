"""A model's weights, arranged as the decoder uses them. Each back end has its own Matrix and Vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from shoal.models.spec import Attention, DeltaNet, Latent, Mixture, Mlp, Norm, ShortConvolution

Matrix = TypeVar("Matrix")  # a linear layer's weight and bias, in the form that a back end keeps them
Vector = TypeVar("Vector")  # the same for a norm's scale, or another small array of float32


@dataclass(frozen=True)
class NormWeights(Generic[Vector]):
    spec: Norm
    scale: Vector  # with the spec's scale_offset already added
    bias: Vector | None


NormPair: TypeAlias = tuple[NormWeights[Vector], NormWeights[Vector]]
# Of each head of Q and of K. A layer that reads another layer's cache has no K.
HeadNorms: TypeAlias = tuple[NormWeights[Vector], NormWeights[Vector] | None]


@dataclass(frozen=True, kw_only=True)
class AttentionWeights(Generic[Matrix, Vector]):
    spec: Attention
    qkv: Matrix  # gives the output's gates, if there are any, and then Q, K and V
    output: Matrix
    qk_norms: HeadNorms[Vector] | None
    sinks: Vector | None  # [heads]


@dataclass(frozen=True, kw_only=True)
class LatentWeights(Generic[Matrix, Vector]):
    """A head's query has a plain part and a rope part. The matrices give all the plain parts first."""

    spec: Attention
    latent: Latent
    down: Matrix  # gives the latent, the key's rope part, and then the queries or their compressed form
    latent_norm: NormWeights[Vector]
    queries_up: tuple[NormWeights[Vector], Matrix] | None  # if the queries are compressed
    queries_to_latent: Matrix  # for each head: [rank, key_size]
    latent_to_values: Matrix  # for each head: [value_size, rank]
    output: Matrix


@dataclass(frozen=True)
class ConvolutionWeights(Generic[Vector]):
    taps: Vector  # [width, channels]. The last tap multiplies the row's own input.
    bias: Vector | None
    silu: bool  # whether SiLU follows


@dataclass(frozen=True)
class DecayWeights(Generic[Vector]):
    """A value head's memory decays by exp(rate * softplus(x + bias)), where x comes from the row."""

    rates: Vector  # [value heads], negative
    bias: Vector


@dataclass(frozen=True, kw_only=True)
class DeltaNetWeights(Generic[Matrix, Vector]):
    spec: DeltaNet
    inputs: Matrix  # gives Q, K, V and then the output's gates
    controls: Matrix  # gives each value head's writing strength, and then each one's decay
    convolution: ConvolutionWeights[Vector]
    decay: DecayWeights[Vector]
    norm: NormWeights[Vector]
    output: Matrix


@dataclass(frozen=True, kw_only=True)
class ShortConvolutionWeights(Generic[Matrix, Vector]):
    spec: ShortConvolution
    inputs: Matrix  # gives the input's gates, the output's gates, and then the input
    convolution: ConvolutionWeights[Vector]
    output: Matrix


MixerWeights: TypeAlias = (
    AttentionWeights[Matrix, Vector]
    | LatentWeights[Matrix, Vector]
    | DeltaNetWeights[Matrix, Vector]
    | ShortConvolutionWeights[Matrix, Vector]
)


@dataclass(frozen=True)
class MlpWeights(Generic[Matrix]):
    spec: Mlp
    up: Matrix  # with the gates, if the MLP has them
    down: Matrix


@dataclass(frozen=True)
class MixtureWeights(Generic[Matrix, Vector]):
    spec: Mixture
    router: Matrix
    bias: Vector | None  # [experts]: for ranking them only
    experts: Sequence[MlpWeights[Matrix]]
    expert_scales: Vector | None = None  # [experts]: multiplies each one's weight, last of all


@dataclass(frozen=True, kw_only=True)
class BranchNorms(Generic[Vector]):
    """The further norms of a mixture that has `own_norms`."""

    router_input: NormWeights[Vector]
    experts_input: NormWeights[Vector]
    experts_output: NormWeights[Vector]
    mlp_output: NormWeights[Vector]


@dataclass(frozen=True, kw_only=True)
class FeedForwardWeights(Generic[Matrix, Vector]):
    mixture: MixtureWeights[Matrix, Vector] | None = None
    mlp: MlpWeights[Matrix] | None = None  # beside a mixture, its shared experts
    mlp_gate: Matrix | None = None  # has one output
    branch_norms: BranchNorms[Vector] | None = None


@dataclass(frozen=True, kw_only=True)
class LayerInputWeights(Generic[Matrix, Vector]):
    """Adds a layer's own input to the hidden state."""

    gates: Matrix
    output: Matrix
    norm: NormWeights[Vector]


@dataclass(frozen=True, kw_only=True)
class LayerWeights(Generic[Matrix, Vector]):
    mixer_norm: NormWeights[Vector]
    feed_forward_norm: NormWeights[Vector]
    mixer: MixerWeights[Matrix, Vector]
    feed_forward: FeedForwardWeights[Matrix, Vector]
    output_norms: NormPair[Vector] | None
    own_input: LayerInputWeights[Matrix, Vector] | None
    scale: Vector | None  # one number


@dataclass(frozen=True, kw_only=True)
class LayerInputSources(Generic[Matrix, Vector]):
    """All layers' inputs, side by side: table(token) * table_scale + norm(projection(embedding))."""

    table: Matrix
    table_scale: float
    projection: Matrix
    norm: NormWeights[Vector]


@dataclass(frozen=True)
class ModelWeights(Generic[Matrix, Vector]):
    embedding: Matrix
    head: Matrix
    positions: Matrix | None
    layer_inputs: LayerInputSources[Matrix, Vector] | None
    layers: Sequence[LayerWeights[Matrix, Vector]]
    final_norm: NormWeights[Vector]
    token_types: Matrix | None
    score_head: MlpWeights[Matrix] | None  # a reranker's
