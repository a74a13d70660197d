"""LFM2: a gated short convolution in most layers and attention in the others, with or without experts."""

import math
from collections.abc import Sequence
from dataclasses import replace

from shoal.models import gguf_architecture, parts
from shoal.models.config import ModelConfig
from shoal.models.gguf_metadata import Fields, GgufMetadata
from shoal.models.spec import Layer, Mixture, Mlp, ModelSpec, Norm, ShortConvolution
from shoal.models.tensor_names import MULTIMODAL_PREFIXES, TensorNames

_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
_IS_ATTENTION = {"conv": False, "full_attention": True}
_NAMES = TensorNames(
    final_norm="model.embedding_norm",
    mixer_norm="operator_norm",
    qk_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
    attention_output="self_attn.out_proj",
    convolution="conv.conv",
    recurrent_output="conv.out_proj",
    feed_forward_norm="ffn_norm",
    mlp="feed_forward",
    router="feed_forward.gate",
    ranking_bias="feed_forward.expert_bias",
    experts="feed_forward.experts",
    gate_up=("w1", "w3"),
    down="w2",
    aliases=MULTIMODAL_PREFIXES,
)
GGUF_NAMES = replace(
    gguf_architecture.GGUF_NAMES,
    final_norm="token_embd_norm",
    convolution="shortconv.conv",
    recurrent_output="shortconv.out_proj",
)


def read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(block_auto_adjust_ff_dim=True, block_ffn_dim_multiplier=1)
    size = config.count("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
    if config.flag("block_auto_adjust_ff_dim"):  # The config then gives the size of an MLP without gates.
        size = 2 * size // 3
        if config.has("block_ffn_dim_multiplier"):
            multiple = config.count("block_multiple_of", 256)
            size = math.ceil(int(config.number("block_ffn_dim_multiplier") * size) / multiple) * multiple
    mlp = parts.mlp(config.with_values(intermediate_size=size))
    return _model(config, [mlp] * parts.layer_count(config))


def read_moe(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(norm_topk_prob=True, use_expert_bias=True, num_dense_layers=2)
    config = config.with_values(
        first_k_dense_replace=config.count("num_dense_layers", 0),
        moe_router_enable_expert_bias=config.flag("use_expert_bias"),
    )
    return _model(config, parts.feed_forwards_with_experts(config, "sigmoid"))


def read_multimodal(config: ModelConfig) -> ModelSpec:
    return config.text_model_type({"lfm2": read, "lfm2_moe": read_moe}, "lfm2")(config)


def _model(config: ModelConfig, feed_forwards: Sequence[Mlp | Mixture]) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    config.require(block_use_swiglu=True, hidden_act="silu")
    if config.has("tie_embedding"):
        config = config.with_values(tie_word_embeddings=config.flag("tie_embedding"))
    norm, count = Norm(epsilon=config.number("norm_eps", 1e-5)), len(feed_forwards)
    attention = replace(parts.attention(config), qk_norm=norm)
    convolution = ShortConvolution(
        channels=config.count("hidden_size"),
        convolution_width=config.count("conv_L_cache", 3),
        bias=config.flag("conv_bias"),
    )
    listed = config.layer_numbers("full_attn_idxs") if config.has("full_attn_idxs") else range(count)
    kinds = config.per_layer("layer_types", _IS_ATTENTION, count) or [at in listed for at in range(count)]
    layers = [
        Layer(mixer=attention if is_attention else convolution, feed_forward=feed_forward, norm=norm)
        for is_attention, feed_forward in zip(kinds, feed_forwards, strict=True)
    ]
    return replace(parts.model(config, layers), names=_NAMES)


def gguf_fields(metadata: GgufMetadata) -> Fields:
    """A layer without KV heads is a convolution."""
    kv_heads = metadata.per_layer("attention.head_count_kv")
    fields = metadata.llama_fields(usual_theta=1e6, kv_heads=max(*kv_heads, 1))
    return fields | {
        "layer_types": ["full_attention" if each else "conv" for each in kv_heads],
        "conv_L_cache": metadata.count("shortconv.l_cache"),
        "conv_bias": metadata.has_tensor("shortconv.conv.bias"),
        "norm_eps": fields["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,  # The converter has done that.
    }


def gguf_moe_fields(metadata: GgufMetadata) -> Fields:
    """GGUF has no key for norm_topk_prob in this family. llama.cpp takes it to be true."""
    fields = gguf_fields(metadata) | metadata.sigmoid_expert_fields()
    return fields | {
        "num_dense_layers": fields["first_k_dense_replace"],
        "use_expert_bias": fields["moe_router_enable_expert_bias"],
        "norm_topk_prob": True,
    }
