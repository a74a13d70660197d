"""Mistral: a Llama without biases, whose attention may have a sliding window."""

from dataclasses import replace

from shoal.models import parts
from shoal.models.config import ModelConfig
from shoal.models.spec import Layer, ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=131_072, sliding_window=4096, num_key_value_heads=8)
    attention, mlp, norm = parts.attention(config), parts.mlp(config), parts.rms_norm(config)
    layers = [
        Layer(mixer=replace(attention, window=window), feed_forward=mlp, norm=norm)
        for window in parts.windows(config)
    ]
    return parts.model(config, layers)
