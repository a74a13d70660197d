"""gpt-oss: attention sinks, a window in every other layer, and biased experts with a clamped activation."""

from dataclasses import replace

from shoal.models import parts
from shoal.models.config import ModelConfig
from shoal.models.gguf_metadata import Fields, GgufMetadata
from shoal.models.spec import CLAMPED_SILU_LIMIT, CLAMPED_SILU_SLOPE, Activation, Layer, ModelSpec
from shoal.models.tensor_names import TensorNames

_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "attention_bias": True,
}
_ROPE = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}
_NAMES = TensorNames(router="mlp.router", interleaved_experts=True)


def read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    config = config.with_values(
        rope_parameters=config.get("rope_parameters", _ROPE),
        moe_intermediate_size=config.count("intermediate_size"),
    )
    config.require(swiglu_limit=CLAMPED_SILU_LIMIT, swiglu_alpha=CLAMPED_SILU_SLOPE)
    attention = replace(parts.attention(config, bias=config.flag("attention_bias")), sinks=True)
    mixture = replace(
        parts.mixture(config), normalised=True, activation=Activation.CLAMPED_SILU, linear_biases=True
    )
    layers = [
        Layer(mixer=replace(attention, window=window), feed_forward=mixture, norm=parts.rms_norm(config))
        for window in parts.windows(config, [at % 2 == 0 for at in range(parts.layer_count(config))])
    ]
    return replace(parts.model(config, layers), names=_NAMES)


def gguf_fields(metadata: GgufMetadata) -> Fields:
    """Most files have no key for `truncate`, which OpenAI's configs turn off."""
    fields = metadata.llama_fields(usual_theta=150_000) | metadata.expert_fields()
    scaling = fields.pop("rope_scaling")
    return fields | {
        "intermediate_size": fields["moe_intermediate_size"],
        "sliding_window": metadata.count("attention.sliding_window"),
        "rope_parameters": {"truncate": False} | (scaling or {}),
    }
