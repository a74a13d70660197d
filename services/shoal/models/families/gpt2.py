"""GPT-2: learned positions, LayerNorm, an MLP without a gate, biases everywhere, and transposed matrices."""

from dataclasses import replace

from shoal.models import parts
from shoal.models.config import ModelConfig
from shoal.models.gguf_metadata import Fields, GgufMetadata
from shoal.models.spec import Attention, Layer, Mlp, ModelSpec, Norm
from shoal.models.tensor_names import TensorNames

_NAMES = TensorNames(
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layers="h",
    mixer_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_output="attn.c_proj",
    feed_forward_norm="ln_2",
    gate_up=("c_fc",),
    down="c_proj",
    transposed=True,
    aliases=(("transformer.", ""),),  # as transformers saves it; the published files have no prefix
)


def read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(
        vocab_size=50_257,
        hidden_size=config.count("n_embd", 768),
        max_position_embeddings=config.count("n_positions", 1024),
        num_attention_heads=config.count("n_head", 12),
        num_hidden_layers=config.count("n_layer", 12),
        scale_attn_weights=True,
        tie_word_embeddings=True,
    )
    config.refuse("add_cross_attention")
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if hidden_size % heads:
        raise ValueError(f"n_embd ({hidden_size}) is no multiple of n_head ({heads})")
    head_size = hidden_size // heads
    scale = head_size**-0.5 if config.flag("scale_attn_weights") else 1.0
    mlp = Mlp(
        size=config.count("n_inner", 4 * hidden_size),
        activation=config.choice("activation_function", parts.ACTIVATIONS, "gelu_new"),
        gated=False,
        bias=True,
    )
    norm = Norm(epsilon=config.number("layer_norm_epsilon", 1e-5), centered=True)

    def layer(number: int) -> Layer:
        attention = Attention(
            heads=heads,
            kv_heads=heads,
            head_size=head_size,
            scale=scale / (number + 1) if config.flag("scale_attn_by_inverse_layer_idx") else scale,
            rope=None,
            qkv_bias=True,
            output_bias=True,
        )
        return Layer(mixer=attention, feed_forward=mlp, norm=norm)

    model = parts.model(config, map(layer, range(parts.layer_count(config))))
    return replace(model, learned_positions=model.context_length, names=_NAMES)


def gguf_fields(metadata: GgufMetadata) -> Fields:
    fields = metadata.sizes()
    metadata.require("attention.head_count_kv", fields["num_attention_heads"])
    return fields | {
        "n_inner": metadata.count("feed_forward_length"),
        "layer_norm_epsilon": metadata.number("attention.layer_norm_epsilon"),
    }
