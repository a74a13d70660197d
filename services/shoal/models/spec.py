"""A model's architecture as a plain value. The decoder, the parameters and the KV cache all follow from it.

Each default is what a Llama does. A spec is part of the fingerprint of a model's weights, so the names and
the defaults of these fields never change; see identity.py.
"""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from shoal.common.diffusion_blocks import DiffusionBlocks
from shoal.models.rope import Rope
from shoal.models.tensor_names import TensorNames


class Activation(StrEnum):
    SILU = "silu"
    GELU_TANH = "gelu_tanh"  # GELU, approximated with tanh


@dataclass(frozen=True, kw_only=True)
class Norm:
    """RMSNorm, or LayerNorm if it is `centered`: that subtracts the mean first, and adds a bias last."""

    epsilon: float
    centered: bool = False
    scale_offset: float = 0.0  # added to the stored scale; Gemma's norms multiply by 1 + w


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


@dataclass(frozen=True, kw_only=True)
class Mlp:
    """down(activation(gate(x)) * up(x)), or down(activation(up(x))) if it is not `gated`."""

    size: int
    activation: Activation = Activation.SILU
    gated: bool = True
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """A mixture of experts, each of which is a gated MLP with SiLU and no bias.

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

    def __post_init__(self) -> None:
        if self.count % self.groups or self.chosen_groups > self.groups or 1 < self.groups > self.count // 2:
            raise ValueError(
                f"n_group ({self.groups}) must be at least topk_group ({self.chosen_groups}), and divide"
                f" num_experts ({self.count}) into groups of two or more"
            )
        if self.chosen > (most := self.count // self.groups * self.chosen_groups):
            raise ValueError(f"num_experts_per_tok ({self.chosen}) exceeds the {most} experts to choose from")


@dataclass(frozen=True, kw_only=True)
class Layer:
    """x += mixer(norm(x)), and then x += feed_forward(norm(x)). The mixer carries data between tokens."""

    mixer: Attention
    feed_forward: Mlp | Mixture
    norm: Norm
    output_norms: bool = False  # whether both outputs also pass through a norm before they are added to x


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str = ""  # the reader of config.json fills this in, with `dtype` and `identity`
    vocab_size: int
    context_length: int
    hidden_size: int
    layers: tuple[Layer, ...]
    final_norm: Norm
    tied_embeddings: bool
    embedding_scale: float = 1.0
    learned_positions: int = 0  # the rows of a table of position embeddings, which are added to the tokens'
    blocks: DiffusionBlocks | None = None
    # These do not tell one model from another. Real weights keep their own types, whatever `dtype` says.
    names: TensorNames = field(default_factory=TensorNames, compare=False)
    dtype: str = field(default="bfloat16", compare=False)
    identity: str = field(default="", compare=False, repr=False)

    @property
    def block_size(self) -> int:
        """A query sees a key when key // block_size <= query // block_size."""
        return self.blocks.size if self.blocks else 1

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The window of each cache group, widest first. Layers with the same window share page tables."""
        used = {layer.mixer.window for layer in self.layers}
        return tuple(sorted(used, key=lambda window: (window is not None, -(window or 0))))

    def cache_group(self, layer: int) -> int:
        return self.windows.index(self.layers[layer].mixer.window)

    def limited_to(self, context_length: int) -> "ModelSpec":
        """The same model with a shorter context. A window that covers all of that context is no window."""
        layers = tuple(
            replace(layer, mixer=replace(layer.mixer, window=None))
            if (layer.mixer.window or 0) >= context_length
            else layer
            for layer in self.layers
        )
        return replace(self, context_length=context_length, layers=layers)
