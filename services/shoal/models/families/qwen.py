"""Qwen2, which has biases on Q, K and V, and Qwen3, which norms each head of Q and K and may have experts."""

from collections.abc import Sequence
from dataclasses import replace

from shoal.models import parts
from shoal.models.config import ModelConfig
from shoal.models.gguf_metadata import Fields, GgufMetadata
from shoal.models.spec import Attention, Layer, Mixture, Mlp, ModelSpec

_DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096}


def read_qwen2(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS, max_window_layers=28)
    attention = replace(parts.attention(config), qkv_bias=True)
    return model(config, attention, [parts.mlp(config)] * parts.layer_count(config))


def read_qwen3(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS, max_window_layers=28, head_dim=128)
    return model(config, _qwen3_attention(config), [parts.mlp(config)] * parts.layer_count(config))


def read_qwen3_moe(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    if any(_windows(config)):  # transformers then gives this family's window to every layer.
        config = config.with_values(layer_types=None, max_window_layers=0)
    return model(config, _qwen3_attention(config), parts.feed_forwards_with_experts(config, "softmax"))


def gguf_moe_fields(metadata: GgufMetadata) -> Fields:
    """GGUF has no key for norm_topk_prob in this family. llama.cpp takes it to be true."""
    return metadata.llama_fields() | metadata.expert_fields() | {"norm_topk_prob": True}


def model(config: ModelConfig, attention: Attention, feed_forwards: Sequence[Mlp | Mixture]) -> ModelSpec:
    layers = [
        Layer(mixer=replace(attention, window=window), feed_forward=feed_forward, norm=parts.rms_norm(config))
        for window, feed_forward in zip(_windows(config), feed_forwards, strict=True)
    ]
    return parts.model(config, layers)


def _qwen3_attention(config: ModelConfig) -> Attention:
    attention = parts.attention(config, bias=config.flag("attention_bias"))
    return replace(attention, qk_norm=parts.rms_norm(config))


def _windows(config: ModelConfig) -> list[int | None]:
    return parts.windows(config) if config.flag("use_sliding_window") else [None] * parts.layer_count(config)
