"""GLM-4 MoE, the architecture of GLM-4.5: DeepSeek's experts, and a rope on half of each head."""

from dataclasses import replace

from shoal.models import parts
from shoal.models.config import ModelConfig
from shoal.models.families import deepseek
from shoal.models.gguf_metadata import Fields, GgufMetadata
from shoal.models.spec import Layer, ModelSpec

_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
}


def read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    norm = parts.rms_norm(config)
    attention = replace(
        parts.attention(config, partial_rope=True),
        qkv_bias=config.flag("attention_bias"),
        qk_norm=norm if config.flag("use_qk_norm") else None,
    )
    layers = [Layer(mixer=attention, feed_forward=each, norm=norm) for each in deepseek.feed_forwards(config)]
    return replace(parts.model(config, layers), names=deepseek.NAMES)


def read_multimodal(config: ModelConfig) -> ModelSpec:
    """GLM-4.5V. For text its rope is the usual one, as Qwen3-VL's is."""
    config.refuse("use_qk_norm")
    return read(config.with_defaults(attention_bias=True, max_position_embeddings=65_536))


def gguf_fields(metadata: GgufMetadata) -> Fields:
    fields = metadata.llama_fields() | deepseek.gguf_expert_fields(metadata)
    return fields | {
        "partial_rotary_factor": fields["rotary_dim"] / fields["head_dim"],
        "attention_bias": metadata.has_tensor("attn_q.bias", "attn_qkv.bias"),
        "use_qk_norm": metadata.has_tensor("attn_q_norm.weight"),
    }
