"""Gemma 4's text model: windowed and full layers in turn, whose heads and ropes differ.

E2B and E4B give each layer an input of its own, and their later layers read earlier layers' caches. The
larger models take V from K's matrix in their full layers, and 26B-A4B has experts beside each MLP.
"""

from dataclasses import replace

from shoal.models import gguf_architecture, parts
from shoal.models.config import ModelConfig
from shoal.models.gguf_metadata import ROPE_SLOWDOWNS, Fields, GgufMetadata
from shoal.models.spec import Attention, Layer, LayerInputs, Mixture, Mlp, ModelSpec
from shoal.models.tensor_names import MULTIMODAL_PREFIXES, TensorNames

_DEFAULTS = {
    "vocab_size": 262_144,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
}
_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_NAMES = TensorNames(
    feed_forward_norm="pre_feedforward_layernorm",
    router="router.proj",
    experts="experts",
    shared_experts="mlp",
    aliases=MULTIMODAL_PREFIXES,
)
GGUF_NAMES = replace(gguf_architecture.GGUF_NAMES, shared_experts=gguf_architecture.GGUF_NAMES.mlp)


def read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    config.require(use_bidirectional_attention="vision")  # Only the tokens of an image then see later ones.
    config.refuse("attn_logit_softcapping", "rope_scaling")
    norm, activation = (
        parts.rms_norm(config),
        config.choice("hidden_activation", parts.ACTIVATIONS, "gelu_pytorch_tanh"),
    )
    layers = []
    for attention in _attentions(config):
        is_wide = config.flag("use_double_wide_mlp") and not attention.has_cache
        mlp = Mlp(size=config.count("intermediate_size") * (2 if is_wide else 1), activation=activation)
        feed_forward = _experts_beside(mlp, config) if config.flag("enable_moe_block") else mlp
        layers.append(
            Layer(mixer=attention, feed_forward=feed_forward, norm=norm, output_norms=True, scaled=True)
        )
    model, layer_inputs = parts.model(config, layers), None
    if size := config.count("hidden_size_per_layer_input", 0):
        config.require(vocab_size_per_layer_input=model.vocab_size)
        layer_inputs = LayerInputs(size=size, activation=activation, norm=norm)
    return replace(
        model,
        embedding_scale=model.hidden_size**0.5,
        layer_inputs=layer_inputs,
        logit_cap=config.number("final_logit_softcapping") if config.has("final_logit_softcapping") else None,
        names=_NAMES,
    )


def read_unified(config: ModelConfig) -> ModelSpec:
    """12B, which takes in images and sound without encoders. Its text model is of 31B's kind."""
    config.refuse("hidden_size_per_layer_input", "enable_moe_block")
    config = config.with_defaults(max_position_embeddings=262_144, sliding_window=1024)
    return read(config.with_values(hidden_size_per_layer_input=0))


def _attentions(config: ModelConfig) -> list[Attention]:
    count = parts.layer_count(config)
    usual = ["sliding_attention" if (at + 1) % 6 else "full_attention" for at in range(count)]
    kinds = config.per_layer("layer_types", {kind: kind for kind in _ROPES}, count) or usual
    kinds[-1] = "full_attention"  # as transformers does, whatever the config says
    attentions = [_attention(config, kind, at) for at, kind in enumerate(kinds)]
    first_shared = max(count - config.count("num_kv_shared_layers", 0), 0)
    last_with_cache = {kind: at for at, kind in enumerate(kinds[:first_shared])}
    for at in range(first_shared, count):
        source = last_with_cache.get(kinds[at])
        if source is None or attentions[source] != attentions[at]:
            raise ValueError(
                f"num_kv_shared_layers leaves no earlier layer whose cache layer {at} could read"
            )
        attentions[at] = replace(attentions[at], kv_from=source)
    return attentions


def _attention(config: ModelConfig, kind: str, layer: int) -> Attention:
    is_full, heads = kind == "full_attention", {}
    keys_as_values = is_full and config.flag("attention_k_eq_v")
    if config.has("per_layer_config"):  # Google's configs have the global fields below, and later saves this.
        heads = config.layer_overrides(layer, "head_dim", "num_key_value_heads")
    elif is_full:
        heads = {"head_dim": config.count("global_head_dim", 512)}
        if keys_as_values and config.has("num_global_key_value_heads"):
            heads["num_key_value_heads"] = config.count("num_global_key_value_heads")
    ropes = ModelConfig(config.nested("rope_parameters") or _ROPES)
    if not ropes.has(kind):
        raise ValueError(f"rope_parameters must have an entry for {kind}")
    own = config.with_values(**heads, rope_parameters=ropes.nested(kind))
    return replace(
        parts.attention(own, bias=config.flag("attention_bias")),
        scale=1.0,
        window=None if is_full else config.count("sliding_window"),
        qk_norm=parts.rms_norm(config),
        value_norm=parts.rms_norm(config),
        keys_as_values=keys_as_values,
    )


def _experts_beside(mlp: Mlp, config: ModelConfig) -> Mixture:
    return Mixture(
        count=config.count("num_experts"),
        chosen=config.count("top_k_experts"),
        mlp_size=config.count("moe_intermediate_size"),
        normalised=True,
        shared_size=mlp.size,
        activation=mlp.activation,
        expert_scales=True,
        own_norms=True,
    )


def gguf_fields(metadata: GgufMetadata) -> Fields:
    """The keys that end in _swa are the windowed layers', and the plain ones are the full layers'."""
    is_windowed = metadata.per_layer("attention.sliding_window_pattern")
    kv_heads = dict(zip(map(bool, is_windowed), metadata.per_layer("attention.head_count_kv"), strict=True))
    mlp_sizes = metadata.per_layer("feed_forward_length")
    head_size = metadata.count("attention.key_length_swa")
    metadata.require("attention.value_length_swa", head_size)
    metadata.require("rope.dimension_count_swa", head_size)
    moving_share = _gguf_moving_share(metadata.take_rope_tensor(ROPE_SLOWDOWNS))
    fields = metadata.llama_fields(1e6, kv_heads=kv_heads.get(True, 0), mlp_size=mlp_sizes[0])
    metadata.require("rope.dimension_count", fields["head_dim"])
    if metadata.get("expert_count"):
        fields |= metadata.expert_fields()
        fields |= {"enable_moe_block": True, "top_k_experts": fields["num_experts_per_tok"]}
    keys_as_values = any(
        f"blk.{at}.attn_k.weight" in metadata.shapes and f"blk.{at}.attn_v.weight" not in metadata.shapes
        for at in range(len(is_windowed))
    )
    full_rope = {"partial_rotary_factor": moving_share, "rope_theta": fields["rope_theta"]}
    return fields | {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in is_windowed],
        "sliding_window": metadata.count("attention.sliding_window"),
        "head_dim": head_size,
        "rotary_dim": None,
        "global_head_dim": fields["head_dim"],
        "num_global_key_value_heads": kv_heads.get(False),
        "attention_k_eq_v": keys_as_values,
        "num_kv_shared_layers": metadata.count("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": metadata.count("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": fields["vocab_size"],
        "final_logit_softcapping": metadata.get("final_logit_softcapping") or None,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": metadata.number("rope.freq_base_swa", 1e4)},
            "full_attention": _ROPES["full_attention"] | full_rope,
        },
    }


def _gguf_moving_share(slowdowns: list[float] | None) -> float:
    """The converter stops the last pairs of the full layers' rope by slowing them 1e30 times."""
    if slowdowns is None:  # as in a file without weights
        return 0.25
    moving = slowdowns.count(1)
    if not moving or not all(each > 1e29 for each in slowdowns[moving:]):
        raise ValueError(f"the tensor {ROPE_SLOWDOWNS} is not Gemma 4's proportional rope")
    return moving / len(slowdowns)
