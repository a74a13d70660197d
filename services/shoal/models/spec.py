"""A model's architecture as a plain value. The decoder, the parameters and the KV cache all follow from it.

Each default is what a Llama does. A spec is part of the fingerprint of a model's weights, so the names and
the defaults of these fields never change; see identity.py.
"""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from shoal.common.diffusion_blocks import DiffusionBlocks
from shoal.common.pooling import PoolingMode
from shoal.models.rope import Rope
from shoal.models.tensor_names import TensorNames

CLAMPED_SILU_LIMIT, CLAMPED_SILU_SLOPE = 7.0, 1.702
DELTA_NET_EPSILON = 1e-6  # is added to the squared length of a head of Q or K
# Declaring a model's parameters takes time and memory for each expert and for each row of a head, before any
# file can show that the config is wrong. These limits are several times what any published model needs.
_MOST_EXPERTS, _MOST_MIXER_ROWS = 2**17, 2**25


class Activation(StrEnum):
    SILU = "silu"
    GELU_TANH = "gelu_tanh"  # GELU, approximated with tanh
    GELU = "gelu"  # the exact one, with the error function
    TANH = "tanh"  # for a reranker's head
    SIGMOID = "sigmoid"  # for gates only, and not for an MLP
    # gpt-oss's, which also changes `up`: gate * sigmoid(CLAMPED_SILU_SLOPE * gate) * (up + 1), after the gate
    # is cut off above CLAMPED_SILU_LIMIT, and `up` beyond that limit on both sides.
    CLAMPED_SILU = "clamped_silu"


@dataclass(frozen=True, kw_only=True)
class Norm:
    """RMSNorm, or LayerNorm if it is `centered`: that subtracts the mean first, and adds a bias last."""

    epsilon: float
    centered: bool = False
    scale_offset: float = 0.0  # added to the stored scale; Gemma's norms multiply by 1 + w


@dataclass(frozen=True, kw_only=True)
class QueryGrowth:
    """A query is multiplied by 1 + rate * ln(1 + position // interval), which sharpens long contexts."""

    rate: float
    interval: int


@dataclass(frozen=True, kw_only=True)
class Latent:
    """DeepSeek's latent attention, in which every head's K and V are linear in one short vector, the latent.

    The cache holds one key for each token and no V: the latent, and then a part that the rope turns. Queries
    are taken into the latent's space, and what they attend to is taken out of it.
    """

    rank: int  # the latent's size
    rope_size: int
    key_size: int  # of a head once expanded, without the rope's part
    value_size: int
    query_rank: int | None  # if the queries pass through a compressed form too
    norm: Norm  # of the latent and of the compressed queries
    interleaved_rope: bool = True  # whether the files pair the rope's rows as 2i and 2i + 1


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # multiplies each score before the softmax
    rope: Rope | None
    window: int | None = None  # a query sees only this many positions, its own included
    qk_norm: Norm | None = None  # an RMSNorm of each head of Q and K, before the rope
    qkv_bias: bool = False
    output_bias: bool = False
    output_gate: bool = False  # whether sigmoid gates, which are stored with Q, multiply the heads' outputs
    value_norm: Norm | None = None  # an RMSNorm of each head of V, without a scale
    keys_as_values: bool = False  # whether K's matrix gives V too
    kv_from: int | None = None  # an earlier layer of the same shape, whose cache this one reads
    sinks: bool = False  # whether each head has a learned score that takes a share of the softmax
    query_growth: QueryGrowth | None = None
    latent: Latent | None = None  # Then kv_heads is 1, and head_size is its rank and its rope_size together.

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(
                f"num_attention_heads ({self.heads}) is no multiple of num_key_value_heads ({self.kv_heads})"
            )
        if self.qk_norm and self.qk_norm.centered:
            raise ValueError("a LayerNorm of the heads of Q and K is not supported")

    @property
    def group_size(self) -> int:
        """How many query heads share one KV head."""
        return self.heads // self.kv_heads

    @property
    def has_cache(self) -> bool:
        return self.kv_from is None

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads * self.has_cache) * self.head_size

    @property
    def rope_size(self) -> int:
        """The head size that the rope's frequencies are for."""
        return self.latent.rope_size if self.latent else self.head_size

    @property
    def value_size(self) -> int:
        """The size of the vectors whose weighted sum is a head's output."""
        return self.latent.rank if self.latent else self.head_size


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """Gated DeltaNet. Each value head has a memory: a matrix that maps keys to values.

    Q, K and V pass through a short convolution. Each token then decays the memory, moves what the memory
    recalls for its key towards its value, and reads the memory with its query.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution_width: int
    norm: Norm  # of each head's output

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError(
                f"linear_num_value_heads ({self.value_heads}) is no multiple of linear_num_key_heads"
                f" ({self.key_heads})"
            )

    @property
    def group_size(self) -> int:
        """How many neighbouring value heads share one key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """The convolution's channels, which are those of Q, K and V."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True, kw_only=True)
class ShortConvolution:
    """LFM2's mixer: a causal convolution of each channel by itself, with a gate before it and one after."""

    channels: int
    convolution_width: int
    bias: bool = False

    def __post_init__(self) -> None:
        if self.convolution_width < 2:  # It would be a recurrent mixer without any state.
            raise ValueError("conv_L_cache must be at least 2")


# A recurrent mixer's state is its convolution's last inputs, and for DeltaNet also the memory.
Recurrent = DeltaNet | ShortConvolution
Mixer = Attention | Recurrent


@dataclass(frozen=True, kw_only=True)
class Mlp:
    """down(activation(gate(x)) * up(x)), or down(activation(up(x))) if it is not `gated`."""

    size: int
    activation: Activation = Activation.SILU
    gated: bool = True
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """A mixture of experts, each of which is a gated MLP.

    An expert's score is a softmax or a sigmoid of its router logit. Experts are ranked by that score plus any
    bias. A row keeps the groups of neighbouring experts whose two best rank highest together, and chooses the
    best experts in those groups. Their scores, without the bias, weigh their outputs.
    """

    count: int
    chosen: int
    mlp_size: int
    normalised: bool  # whether a row's weights sum to 1, before `scale`
    sigmoid: bool = False
    biased: bool = False
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    shared: int = 0  # further experts, which every row uses unweighted
    shared_size: int = 0  # of one MLP that every row uses, where the config gives that instead of `shared`
    shared_gate: bool = False  # whether a sigmoid of one more logit weighs that MLP
    activation: Activation = Activation.SILU
    linear_biases: bool = False  # whether the router and the experts' matrices have biases
    expert_scales: bool = False  # whether each expert has a learned factor on its weight
    # Whether the router and the experts each norm the layer's input for themselves, and the experts' sum and
    # the shared MLP's output are normed before they are added.
    own_norms: bool = False

    def __post_init__(self) -> None:
        if self.count % self.groups or self.chosen_groups > self.groups or 1 < self.groups > self.count // 2:
            raise ValueError(
                f"n_group ({self.groups}) must be at least topk_group ({self.chosen_groups}), and divide"
                f" num_experts ({self.count}) into groups of two or more"
            )
        if self.chosen > (most := self.count // self.groups * self.chosen_groups):
            raise ValueError(f"num_experts_per_tok ({self.chosen}) exceeds the {most} experts to choose from")

    @property
    def expert(self) -> Mlp:
        return Mlp(size=self.mlp_size, activation=self.activation, bias=self.linear_biases)

    @property
    def shared_mlp(self) -> Mlp | None:
        size = self.shared_size or self.shared * self.mlp_size
        return replace(self.expert, size=size) if size else None


@dataclass(frozen=True, kw_only=True)
class Layer:
    """x += mixer(norm(x)), and then x += feed_forward(norm(x)). The mixer carries data between tokens."""

    mixer: Mixer
    feed_forward: Mlp | Mixture
    norm: Norm
    output_norms: bool = False  # whether both outputs also pass through a norm before they are added to x
    scaled: bool = False  # whether a learned number multiplies x last
    norms_after: bool = False  # BERT's order: x = norm(x + mixer(x)), and then x = norm(x + feed_forward(x))


@dataclass(frozen=True, kw_only=True)
class LayerInputs:
    """Each token has a further small embedding for each layer, which the layer gates and adds to x last."""

    size: int
    activation: Activation
    norm: Norm


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """The model gives one vector for each input, in place of logits."""

    mode: PoolingMode
    head: Mlp | None = None  # A reranker's, which turns the pooled row into one score.


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str = ""  # the reader of config.json fills this in, with `dtype` and `identity`
    vocab_size: int
    context_length: int
    hidden_size: int
    layers: tuple[Layer, ...]
    final_norm: Norm  # Where the layers have `norms_after`, this one comes first, on the embeddings.
    tied_embeddings: bool  # True for a model that pools, which has no table for a head
    embedding_scale: float = 1.0
    learned_positions: int = 0  # the rows of a table of position embeddings, which are added to the tokens'
    skipped_positions: int = 0  # the first rows of that table, which no token uses
    blocks: DiffusionBlocks | None = None
    layer_inputs: LayerInputs | None = None
    logit_cap: float | None = None  # The logits become cap * tanh(logit / cap).
    token_types: int = 0  # the rows of a table of embeddings that tell the two texts of a pair apart
    # Whether a query sees its whole sequence. A step then feeds only whole sequences.
    bidirectional: bool = False
    pooling: Pooling | None = None
    # These do not tell one model from another. Real weights keep their own types, whatever `dtype` says.
    names: TensorNames = field(default_factory=TensorNames, compare=False)
    dtype: str = field(default="bfloat16", compare=False)
    identity: str = field(default="", compare=False, repr=False)

    def __post_init__(self) -> None:
        if not self.attentions:
            raise ValueError("a model without any attention layer is not supported")
        parts = (layer.feed_forward for layer in self.layers)
        if (experts := sum(each.count for each in parts if isinstance(each, Mixture))) > _MOST_EXPERTS:
            raise ValueError(
                f"the layers have {experts:,} experts in all, and the limit is {_MOST_EXPERTS:,}"
            )
        if (rows := sum(_mixer_rows(layer.mixer) for layer in self.layers)) > _MOST_MIXER_ROWS:
            raise ValueError(
                f"the layers' heads have {rows:,} dimensions in all, and the limit is {_MOST_MIXER_ROWS:,}"
            )

    @property
    def attentions(self) -> dict[int, Attention]:
        """The mixers of this kind, by their layer's number."""
        return {at: each.mixer for at, each in enumerate(self.layers) if isinstance(each.mixer, Attention)}

    @property
    def recurrent(self) -> dict[int, Recurrent]:
        """The mixers of this kind, by their layer's number."""
        return {
            at: each.mixer for at, each in enumerate(self.layers) if not isinstance(each.mixer, Attention)
        }

    @property
    def output_size(self) -> int:
        """The width of a forward pass's result: the logits, an embedding, or a reranker's score."""
        if self.pooling is None:
            return self.vocab_size
        return 1 if self.pooling.head else self.hidden_size

    @property
    def feeds_whole_sequences(self) -> bool:
        """Whether a sequence must run in one step. Only a causal model's last row can come later."""
        return self.bidirectional or (self.pooling is not None and self.pooling.mode != PoolingMode.LAST)

    @property
    def block_size(self) -> int:
        """A query sees a key when key // block_size <= query // block_size."""
        return self.blocks.size if self.blocks else 1

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The window of each cache group, widest first. Layers with the same window share page tables."""
        used = {attention.window for attention in self.attentions.values()}
        return tuple(sorted(used, key=lambda window: (window is not None, -(window or 0))))

    def cache_group(self, layer: int) -> int:
        return self.windows.index(self.attentions[layer].window)

    def limited_to(self, context_length: int) -> "ModelSpec":
        """The same model with a shorter context. A window that covers all of that context is no window."""
        layers = list(self.layers)
        for at, attention in self.attentions.items():
            window = attention.window if (attention.window or 0) < context_length else None
            rope = attention.rope and attention.rope.limited_to(context_length)
            layers[at] = replace(layers[at], mixer=replace(attention, window=window, rope=rope))
        return replace(self, context_length=context_length, layers=tuple(layers))


def _mixer_rows(mixer: Mixer) -> int:
    if not isinstance(mixer, Attention):
        return mixer.channels
    expanded = mixer.latent.key_size + mixer.latent.value_size if mixer.latent else 0
    return mixer.heads * (mixer.head_size + expanded)
