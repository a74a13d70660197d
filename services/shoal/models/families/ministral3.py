"""Ministral 3, a Mistral whose queries grow with their position, and the multimodal form of either."""

from dataclasses import replace

from shoal.models import parts
from shoal.models.config import ModelConfig
from shoal.models.families import mistral
from shoal.models.gguf_metadata import Fields, GgufMetadata
from shoal.models.rope import rope_fields
from shoal.models.spec import Layer, ModelSpec, QueryGrowth
from shoal.models.tensor_names import MULTIMODAL_PREFIXES, TensorNames

_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-5,
}
_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16_384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


def read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS).with_values(rope_parameters=rope_fields(config) or _ROPE)
    attention, mlp, norm = parts.attention(config), parts.mlp(config), parts.rms_norm(config)
    if (written := ModelConfig(rope_fields(config))).flag("llama_4_scaling_beta"):
        rate, interval = (
            written.number("llama_4_scaling_beta"),
            written.count("original_max_position_embeddings"),
        )
        attention = replace(attention, query_growth=QueryGrowth(rate=rate, interval=interval))
    layers = [
        Layer(mixer=replace(attention, window=window), feed_forward=mlp, norm=norm)
        for window in parts.windows(config)
    ]
    return parts.model(config, layers)


def read_multimodal(config: ModelConfig) -> ModelSpec:
    read_text = config.text_model_type({"mistral": mistral.read, "ministral3": read}, "mistral")
    model = read_text(config.with_defaults(tie_word_embeddings=True))
    return replace(model, names=TensorNames(aliases=MULTIMODAL_PREFIXES))


def gguf_fields(metadata: GgufMetadata) -> Fields:
    """Mistral Small 3 has this architecture too, with a plain rope and queries that do not grow."""
    fields = metadata.llama_fields()
    rope = fields.pop("rope_scaling") or {"rope_type": "default"}
    if metadata.get(key := "rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1, "mscale_all_dim": metadata.number(key)}
    if metadata.get(key := "attention.temperature_scale"):
        rope["llama_4_scaling_beta"] = metadata.number(key)
    return fields | {"rope_parameters": rope}
