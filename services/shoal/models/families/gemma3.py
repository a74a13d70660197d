"""Gemma 3's text model: windowed and full layers in turn, a rope for each kind, and four norms a layer."""

from dataclasses import replace

from shoal.models import parts
from shoal.models.config import ModelConfig
from shoal.models.gguf_metadata import Fields, GgufMetadata
from shoal.models.spec import Attention, Layer, Mlp, ModelSpec
from shoal.models.tensor_names import MULTIMODAL_PREFIXES, TensorNames

# The multimodal checkpoints leave most of these out of their text_config.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_LAYERS_OF_27B = 62
_NAMES = TensorNames(feed_forward_norm="pre_feedforward_layernorm", aliases=MULTIMODAL_PREFIXES)


def read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    config.refuse("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
    norm = replace(parts.rms_norm(config), scale_offset=1.0)
    mlp = Mlp(
        size=config.count("intermediate_size"),
        activation=config.choice("hidden_activation", parts.ACTIVATIONS, "gelu_pytorch_tanh"),
    )

    def attention(window: int | None) -> Attention:
        # transformers 4 writes the two ropes as separate fields, and transformers 5 nests them by layer type.
        nested = ModelConfig(config.nested("rope_parameters"))
        own = config.with_values(
            rope_parameters=nested.nested("sliding_attention" if window else "full_attention"),
            rope_scaling=None if window else config.get("rope_scaling"),
            rope_theta=config.get("rope_local_base_freq", 1e4) if window else config.get("rope_theta", 1e6),
        )
        return replace(
            parts.attention(own, bias=config.flag("attention_bias")),
            scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
            window=window,
            qk_norm=norm,
        )

    period = config.count("sliding_window_pattern", 6)
    windows = parts.windows(config, [(at + 1) % period != 0 for at in range(parts.layer_count(config))])
    layers = [
        Layer(mixer=attention(each), feed_forward=mlp, norm=norm, output_norms=True) for each in windows
    ]
    model = parts.model(config, layers)
    return replace(model, embedding_scale=model.hidden_size**0.5, names=_NAMES)


def gguf_fields(metadata: GgufMetadata) -> Fields:
    fields = metadata.llama_fields(usual_theta=1e6)
    # The converter leaves the attention's scale out. As llama.cpp does, know the one exception by its depth.
    is_27b = fields["num_hidden_layers"] == _LAYERS_OF_27B
    scalar = fields["hidden_size"] // fields["num_attention_heads"] if is_27b else fields["head_dim"]
    if metadata.has("attention.scale"):  # It is a float32, and the config's number is a whole one.
        scalar = round(max(metadata.number("attention.scale"), 1e-9) ** -2, 2)
    if isinstance(pattern := metadata.get("attention.sliding_window_pattern"), list):
        fields["layer_types"] = ["sliding_attention" if each else "full_attention" for each in pattern]
    else:
        fields["sliding_window_pattern"] = metadata.count("attention.sliding_window_pattern", 6)
    return fields | {
        "query_pre_attn_scalar": scalar,
        "sliding_window": metadata.count("attention.sliding_window", 0) or None,
        "rope_local_base_freq": metadata.number("rope.freq_base_swa", 1e4),
    }
