"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in most layers, and attention with gated outputs in the others."""

from collections.abc import Sequence
from dataclasses import replace

from shoal.models import parts
from shoal.models.config import ModelConfig
from shoal.models.gguf_metadata import Fields, GgufMetadata
from shoal.models.spec import DeltaNet, Layer, Mixture, Mlp, ModelSpec
from shoal.models.tensor_names import MULTIMODAL_PREFIXES, TensorNames

_DEFAULTS = {"max_position_embeddings": 32_768, "head_dim": 256, "partial_rotary_factor": 0.25}
_IS_RECURRENT = {"linear_attention": True, "full_attention": False}
_NAMES = TensorNames(shared_experts="mlp.shared_expert", aliases=MULTIMODAL_PREFIXES)
_NEXT_NAMES = replace(
    _NAMES, delta_inputs=("linear_attn.in_proj_qkvz",), delta_controls=("linear_attn.in_proj_ba",)
)


def read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(num_key_value_heads=4)
    return _model(config, [parts.mlp(config)] * parts.layer_count(config), _NAMES)


def read_moe(config: ModelConfig) -> ModelSpec:
    config.require(norm_topk_prob=True, decoder_sparse_step=1)
    config.refuse("mlp_only_layers")
    return replace(read_next(config.with_values(norm_topk_prob=True)), names=_NAMES)


def read_next(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(num_key_value_heads=2, norm_topk_prob=True)
    shared_size = config.count("shared_expert_intermediate_size")
    mixture = replace(parts.mixture(config), shared_size=shared_size, shared_gate=True)
    return _model(config, parts.feed_forwards(config, mixture), _NEXT_NAMES)


def _model(config: ModelConfig, feed_forwards: Sequence[Mlp | Mixture], names: TensorNames) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    config.refuse("use_sliding_window")
    config.require(attn_output_gate=True)
    for key in ("hidden_act", "output_gate_type"):  # DeltaNet's convolution and its gates have only SiLU.
        config.choice(key, parts.SILU_ONLY, "silu")
    norm = replace(parts.rms_norm(config), scale_offset=1.0)
    attention = parts.attention(config, bias=config.flag("attention_bias"), partial_rope=True)
    attention = replace(attention, qk_norm=norm, output_gate=True)
    delta_net = DeltaNet(
        key_heads=config.count("linear_num_key_heads", 16),
        value_heads=config.count("linear_num_value_heads", 32),
        key_size=config.count("linear_key_head_dim", 128),
        value_size=config.count("linear_value_head_dim", 128),
        convolution_width=config.count("linear_conv_kernel_dim", 4),
        norm=parts.rms_norm(config),  # Unlike the model's other norms, it multiplies by w and not by 1 + w.
    )
    count, period = len(feed_forwards), config.count("full_attention_interval", 4)
    usual = [(at + 1) % period != 0 for at in range(count)]
    kinds = config.per_layer("layer_types", _IS_RECURRENT, count) or usual
    layers = [
        Layer(mixer=delta_net if is_recurrent else attention, feed_forward=feed_forward, norm=norm)
        for is_recurrent, feed_forward in zip(kinds, feed_forwards, strict=True)
    ]
    return replace(parts.model(config, layers), names=names)


def gguf_fields(metadata: GgufMetadata) -> Fields:
    fields, value_heads = metadata.llama_fields(), metadata.count("ssm.time_step_rank")
    if metadata.has("attention.recurrent_layers"):
        kinds = metadata.per_layer("attention.recurrent_layers")
        fields["layer_types"] = ["linear_attention" if each else "full_attention" for each in kinds]
    return fields | {
        "partial_rotary_factor": fields["rotary_dim"] / fields["head_dim"],
        "full_attention_interval": metadata.count("full_attention_interval", 4),
        "linear_num_key_heads": metadata.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": metadata.count("ssm.state_size"),
        "linear_value_head_dim": metadata.count("ssm.inner_size") / value_heads,
        "linear_conv_kernel_dim": metadata.count("ssm.conv_kernel"),
    }


def gguf_moe_fields(metadata: GgufMetadata) -> Fields:
    shared_size = metadata.count("expert_shared_feed_forward_length")
    return gguf_fields(metadata) | metadata.expert_fields() | {"shared_expert_intermediate_size": shared_size}
