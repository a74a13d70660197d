"""Reads the parts of a spec from the fields that most families spell alike. Families change what differs."""

from collections.abc import Iterable
from dataclasses import replace

from shoal.common.diffusion_blocks import DiffusionBlocks
from shoal.models.config import ModelConfig
from shoal.models.rope import Rope, YarnBands, read_rope, rope_type
from shoal.models.spec import Activation, Attention, Layer, Mixture, Mlp, ModelSpec, Norm

ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}
SILU_ONLY = {name: each for name, each in ACTIVATIONS.items() if each == Activation.SILU}
_IS_WINDOWED = {"full_attention": False, "sliding_attention": True}
_MOST_LAYERS = 4096
_LARGEST_BLOCK = 128


def layer_count(config: ModelConfig) -> int:
    return config.count("num_hidden_layers", most=_MOST_LAYERS)


def rms_norm(config: ModelConfig) -> Norm:
    return Norm(epsilon=config.number("rms_norm_eps", 1e-6))


def attention(config: ModelConfig, bias: bool = False, partial_rope: bool = False) -> Attention:
    """Attention with rope, and without a window. `bias` gives a bias to Q, K, V and the output."""
    heads = config.count("num_attention_heads")
    head_size = config.count("head_dim", config.count("hidden_size") // heads or None)
    if head_size % 2:
        raise ValueError(f"head_dim ({head_size}) must be even")
    return Attention(
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=head_size,
        scale=head_size**-0.5,
        rope=_rope(config, head_size, partial_rope),
        qkv_bias=bias,
        output_bias=bias,
    )


def _rope(config: ModelConfig, head_size: int, may_be_partial: bool) -> Rope:
    if rope_type(config) == "proportional":  # It has a meaning of its own for partial_rotary_factor.
        return read_rope(config)
    nested = ModelConfig(config.nested("rope_scaling") | config.nested("rope_parameters"))
    usual_share = config.get("partial_rotary_factor", config.count("rotary_dim", head_size) / head_size)
    if (share := nested.number("partial_rotary_factor", usual_share)) != 1 and not may_be_partial:
        raise ValueError("a partial_rotary_factor other than 1 is not supported for this architecture")
    if (turning := int(head_size * share)) not in range(2, head_size + 1, 2):
        raise ValueError(
            f"partial_rotary_factor ({share:g}) must turn an even part of head_dim ({head_size})"
        )
    rope = replace(read_rope(config), share=share)
    if len(rope.pair_slowdowns) not in (0, turning // 2):
        raise ValueError(f"short_factor and long_factor must each have {turning // 2} numbers")
    return rope


def windows(config: ModelConfig, usual: Iterable[bool] | None = None) -> list[int | None]:
    """Each layer's window. layer_types says which layers have one, or else `usual` does.

    Without either, the layers from max_window_layers on have one.
    """
    count = layer_count(config)
    if not config.has("sliding_window"):
        return [None] * count
    if usual is None:
        usual = (at >= config.count("max_window_layers", 0) for at in range(count))
    is_windowed = config.per_layer("layer_types", _IS_WINDOWED, count) or usual
    return [config.count("sliding_window") if each else None for each in is_windowed]


def mlp(config: ModelConfig, bias: bool = False) -> Mlp:
    """A gated MLP."""
    activation = config.choice("hidden_act", ACTIVATIONS, "silu")
    return Mlp(size=config.count("intermediate_size"), activation=activation, bias=bias)


def mixture(config: ModelConfig) -> Mixture:
    """A mixture of experts with a softmax router, and no shared expert."""
    config.choice("hidden_act", SILU_ONLY, "silu")
    return Mixture(
        count=config.count("num_experts", config.get("num_local_experts")),
        chosen=config.count("num_experts_per_tok"),
        mlp_size=config.count("moe_intermediate_size"),
        normalised=config.flag("norm_topk_prob"),
    )


def feed_forwards(config: ModelConfig, experts: Mixture) -> list[Mlp | Mixture]:
    """Each layer's feed-forward part: the experts, except in the layers that the config keeps dense."""
    dense_layers = config.layer_numbers("mlp_only_layers")
    first, step = config.count("first_k_dense_replace", 0), config.count("decoder_sparse_step", 1)
    return [
        experts if at >= first and (at + 1) % step == 0 and at not in dense_layers else mlp(config)
        for at in range(layer_count(config))
    ]


def feed_forwards_with_experts(config: ModelConfig, score_function: str) -> list[Mlp | Mixture]:
    """`feed_forwards`, with every option of routing read from the config."""
    sigmoid = config.choice("score_function", {score_function: score_function == "sigmoid"}, score_function)
    experts = replace(
        mixture(config),
        sigmoid=sigmoid,
        biased=config.flag("moe_router_enable_expert_bias"),
        scale=config.number("routed_scaling_factor", 1),
        groups=config.count("n_group", 1),
        chosen_groups=config.count("topk_group", 1),
        shared=config.count("num_shared_experts", 0),
    )
    return feed_forwards(config, experts)


def diffusion_blocks(config: ModelConfig, usual_size: int, usual_mask_id: int) -> DiffusionBlocks:
    def read(key: str, usual: int, least: int, most: int) -> int:
        if type(value := config.get(key, usual)) is not int or not least <= value <= most:
            raise ValueError(f"{key} ({value!r}) must be a whole number between {least} and {most:,}")
        return value

    size = read("block_size", usual_size, 2, _LARGEST_BLOCK)
    return DiffusionBlocks(size, read("mask_token_id", usual_mask_id, 0, config.count("vocab_size") - 1))


def model(config: ModelConfig, layers: Iterable[Layer]) -> ModelSpec:
    """The model around these layers. Its final norm is of the same kind as theirs."""
    layers = tuple(layers)
    context_length = config.count("max_position_embeddings")
    for rope in {layer.mixer.rope for layer in layers if isinstance(layer.mixer, Attention)}:
        # Publishers tell users to add YaRN to a config, and leave max_position_embeddings as it was.
        if rope and isinstance(rope.bands, YarnBands):
            stretched = min(rope.bands.original_context * rope.slowdown, 2**31 - 1)
            context_length = max(context_length, int(stretched))
    return ModelSpec(
        vocab_size=config.count("vocab_size"),
        context_length=context_length,
        hidden_size=config.count("hidden_size"),
        layers=layers,
        final_norm=layers[-1].norm,
        tied_embeddings=config.flag("tie_word_embeddings"),
    )
