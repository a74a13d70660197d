"""SmolLM3: Llama, except that some layers have no rope, and those layers may have a window."""

from dataclasses import replace

from shoal.models import parts
from shoal.models.config import ModelConfig
from shoal.models.gguf_metadata import Fields, GgufMetadata
from shoal.models.spec import Layer, ModelSpec


def read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=32_768,
        num_key_value_heads=4,
        rms_norm_eps=1e-6,
        rope_theta=2_000_000.0,
        tie_word_embeddings=True,
    )
    attention, norm = parts.attention(config, bias=config.flag("attention_bias")), parts.rms_norm(config)
    mlp = parts.mlp(config, bias=config.flag("mlp_bias"))
    ropes = _layers_with_rope(config)
    # As in transformers' masks, layer_types overrides use_sliding_window.
    usual = [config.flag("use_sliding_window") and not has_rope for has_rope in ropes]
    layers = [
        Layer(
            mixer=replace(attention, rope=attention.rope if has_rope else None, window=window),
            feed_forward=mlp,
            norm=norm,
        )
        for has_rope, window in zip(ropes, parts.windows(config, usual), strict=True)
    ]
    return parts.model(config, layers)


def _layers_with_rope(config: ModelConfig) -> list[bool]:
    count = parts.layer_count(config)
    # Despite the field's name, 1 means that the layer has rope.
    listed = config.per_layer("no_rope_layers", {0: False, 1: True}, count)
    if listed is not None:
        return listed
    interval = config.count("no_rope_layer_interval", 4)
    return [(index + 1) % interval != 0 for index in range(count)]


def gguf_fields(metadata: GgufMetadata) -> Fields:
    """Early files do not say which layers have rope, and mean the usual ones."""
    fields = metadata.llama_fields()
    if metadata.has("attention.rope_pattern"):
        fields["no_rope_layers"] = metadata.per_layer("attention.rope_pattern")
    return fields
