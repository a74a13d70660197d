"""Phi-3, which Phi-4 and Phi-4-mini are published as: a Llama with fused matrices, and often LongRoPE."""

from dataclasses import replace

from shoal.models import parts
from shoal.models.config import ModelConfig
from shoal.models.gguf_metadata import Fields, GgufMetadata
from shoal.models.rope import rope_fields, rope_type
from shoal.models.spec import Layer, ModelSpec
from shoal.models.tensor_names import TensorNames

_DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_NAMES = TensorNames(qkv=("self_attn.qkv_proj",), gate_up=("gate_up_proj",))


def read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    config.refuse("attention_bias", "mlp_bias", "lm_head_bias")
    if rope_type(config) in ("su", "yarn"):  # The first configs had these names for LongRoPE.
        config = config.with_values(rope_scaling=rope_fields(config) | {"rope_type": "longrope"})
    attention, mlp, norm = (
        parts.attention(config, partial_rope=True),
        parts.mlp(config),
        parts.rms_norm(config),
    )
    layers = [
        Layer(mixer=replace(attention, window=window), feed_forward=mlp, norm=norm)
        for window in parts.windows(config)
    ]
    return replace(parts.model(config, layers), names=_NAMES)


def gguf_fields(metadata: GgufMetadata) -> Fields:
    fields = metadata.llama_fields()
    original_context = metadata.count(
        "rope.scaling.original_context_length", fields["max_position_embeddings"]
    )
    return fields | {
        "original_max_position_embeddings": original_context,
        "sliding_window": metadata.count("attention.sliding_window", 0) or None,
    }
