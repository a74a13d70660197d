"""Llama, and the many models that are published under its architecture."""

from shoal.models import parts
from shoal.models.config import ModelConfig
from shoal.models.gguf_metadata import Fields, GgufMetadata
from shoal.models.spec import Layer, ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=2048)
    layer = Layer(
        mixer=parts.attention(config, bias=config.flag("attention_bias")),
        feed_forward=parts.mlp(config, bias=config.flag("mlp_bias")),
        norm=parts.rms_norm(config),
    )
    return parts.model(config, [layer] * parts.layer_count(config))


def gguf_fields(metadata: GgufMetadata) -> Fields:
    """GGUF files Mistral and Mixtral here too, and its converter usually leaves their window out."""
    fields = metadata.llama_fields()
    if window := metadata.count("attention.sliding_window", 0):
        fields |= {"model_type": "mistral", "sliding_window": window}
    if metadata.get("expert_count"):
        fields |= {"model_type": "mixtral", **metadata.expert_fields(fields["intermediate_size"])}
    return fields
