"""DeepSeek V3, and Kimi K2, which has its architecture: latent attention, and experts chosen by groups."""

from dataclasses import replace

from shoal.models import parts
from shoal.models.config import ModelConfig
from shoal.models.gguf_metadata import Fields, GgufMetadata
from shoal.models.rope import rope_fields, yarn_growth
from shoal.models.spec import Attention, Latent, Layer, Mixture, Mlp, ModelSpec, Norm
from shoal.models.tensor_names import MULTIMODAL_PREFIXES, TensorNames

_DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
NAMES = TensorNames(ranking_bias="mlp.gate.e_score_correction_bias", aliases=MULTIMODAL_PREFIXES)
_EXPERTS_OF_V3 = 256


def read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    attention, norm = _attention(config), parts.rms_norm(config)
    layers = [Layer(mixer=attention, feed_forward=each, norm=norm) for each in feed_forwards(config)]
    return replace(parts.model(config, layers), names=NAMES)


def read_kimi_k25(config: ModelConfig) -> ModelSpec:
    read_text = config.text_model_type({"deepseek_v3": read, "kimi_k2": read}, "deepseek_v3")
    return read_text(config.with_defaults(tie_word_embeddings=True))


def feed_forwards(config: ModelConfig) -> list[Mlp | Mixture]:
    config.require(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    config = config.with_defaults(norm_topk_prob=True, n_shared_experts=1)
    config = config.with_values(
        num_experts=config.count("n_routed_experts"),
        num_shared_experts=config.count("n_shared_experts", 0),
        moe_router_enable_expert_bias=True,
    )
    return parts.feed_forwards_with_experts(config, "sigmoid")


def _attention(config: ModelConfig) -> Attention:
    latent = Latent(
        rank=config.count("kv_lora_rank"),
        rope_size=config.count("qk_rope_head_dim"),
        key_size=config.count("qk_nope_head_dim"),
        value_size=config.count("v_head_dim"),
        query_rank=config.count("q_lora_rank") if config.has("q_lora_rank") else None,
        norm=Norm(epsilon=1e-6),  # whatever rms_norm_eps is, in DeepSeek's code as in transformers
        interleaved_rope=config.flag("rope_interleave"),
    )
    if latent.rope_size % 2:
        raise ValueError(f"qk_rope_head_dim ({latent.rope_size}) must be even")
    config.require(num_key_value_heads=config.count("num_attention_heads"))
    plain = parts.attention(config.with_values(head_dim=latent.rope_size), config.flag("attention_bias"))
    scale, written = (latent.key_size + latent.rope_size) ** -0.5, ModelConfig(rope_fields(config))
    if plain.rope and written.flag("mscale_all_dim"):  # YaRN then also grows the part that it does not turn.
        scale *= yarn_growth(plain.rope.slowdown, written.number("mscale_all_dim")) ** 2
    return replace(plain, kv_heads=1, head_size=latent.rank + latent.rope_size, scale=scale, latent=latent)


def gguf_fields(metadata: GgufMetadata) -> Fields:
    """Early files give the heads' sizes once expanded. Later ones have those in the _mla keys."""
    if metadata.shapes and not metadata.has_tensor("exp_probs_b.bias"):
        raise ValueError("DeepSeek V2 is not supported: its routers, unlike V3's, have no exp_probs_b")
    fields = metadata.llama_fields(value_size=metadata.count("attention.value_length"))
    fields |= gguf_expert_fields(metadata)
    if fields["num_experts"] == _EXPERTS_OF_V3 and not metadata.has("expert_group_count"):
        fields |= {key: _DEFAULTS[key] for key in ("n_group", "topk_group")}  # Early files leave them out.
    if (scaling := fields["rope_scaling"]) and metadata.get(key := "rope.scaling.yarn_log_multiplier"):
        # The key holds a tenth of mscale_all_dim, which mscale equals in every published config.
        scaling |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * metadata.number(key), 5))
    rope_size = fields.pop("rotary_dim")
    return fields | {
        "num_key_value_heads": fields["num_attention_heads"],
        "q_lora_rank": metadata.count("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": metadata.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_size,
        "qk_nope_head_dim": metadata.count("attention.key_length_mla", fields["head_dim"]) - rope_size,
        "v_head_dim": metadata.count("attention.value_length_mla", metadata.count("attention.value_length")),
    }


def gguf_expert_fields(metadata: GgufMetadata) -> Fields:
    fields = metadata.sigmoid_expert_fields()
    return fields | {
        "n_routed_experts": fields["num_experts"],
        "n_shared_experts": fields["num_shared_experts"],
    }
