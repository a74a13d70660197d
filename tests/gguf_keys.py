"""The keys with which llama.cpp's converter describes a model, without their prefix."""

import numpy as np

from shoal.models.rope import Rope, YarnBands
from shoal.models.spec import DeltaNet, Mixture

_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "ministral3": "mistral3", "gpt_oss": "gpt-oss"}
_ARCHITECTURES |= {"sdar": "qwen3", "sdar_moe": "qwen3moe", "llada2_moe": "bailingmoe2"}
_ARCHITECTURES |= dict.fromkeys(("deepseek_v3", "kimi_k2", "kimi_k25"), "deepseek2")
_ARCHITECTURES |= dict.fromkeys(("gemma4_unified", "gemma4_unified_text"), "gemma4")
_ARCHITECTURES |= {"glm4v_moe": "glm4moe", "lfm2_vl": "lfm2"}


def architecture_of(spec):
    return _ARCHITECTURES.get(spec.family, spec.family.removesuffix("_text").replace("_", ""))


def describe_model(spec, config, early=False):
    architecture, attention = architecture_of(spec), _widest_attention(spec)
    keys = {
        "context_length": config["max_position_embeddings"],
        "block_count": len(spec.layers),
        "embedding_length": spec.hidden_size,
        "feed_forward_length": config.get("n_inner") or config["intermediate_size"],
        "attention.head_count": attention.heads,
    }
    if architecture == "gpt2":
        return keys | {"attention.layer_norm_epsilon": spec.final_norm.epsilon}
    keys |= {
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_size,
        "attention.value_length": attention.value_size,
        "attention.layer_norm_rms_epsilon": spec.final_norm.epsilon,
        "attention.sliding_window": spec.windows[-1],
        **_rope(attention, architecture, config.get("rope_scaling") or config.get("rope_parameters") or {}),
    }
    if architecture.startswith("gemma"):
        keys |= _gemma(spec, architecture)
    if architecture == "qwen35moe":  # Its config has no other MLP's size.
        del keys["feed_forward_length"]
    if architecture.startswith(("qwen35", "qwen3vl")):
        pairs = keys["rope.dimension_count"] // 2
        keys["rope.dimension_sections"] = [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]
    if architecture.startswith("qwen3vl"):
        keys["n_deepstack_layers"] = 3
    if attention.latent:
        keys |= _latent(attention, early)
    if spec.recurrent:
        keys |= _recurrent(spec)
    if isinstance(spec.layers[-1].feed_forward, Mixture):
        keys |= _experts(spec, architecture)
    return keys


def rope_tensors(spec):
    attention = _widest_attention(spec)
    if not (rope := attention.rope):
        return {}
    if rope.short_context:
        factors = {"long": rope.pair_slowdowns, "short": rope.short_context.pair_slowdowns}
        return {f"rope_factors_{key}.weight": (np.float32(each), "F32") for key, each in factors.items()}
    if rope.moving_share == 1 and (not rope.bands or isinstance(rope.bands, YarnBands)):
        return {}
    plain, slowed = (each.frequencies(attention.head_size) for each in (Rope(rope.theta), rope))
    slowdowns = np.divide(plain, slowed, out=np.full_like(plain, 1e30), where=slowed > 0)
    return {"rope_freqs.weight": (slowdowns, "F32")}


def _widest_attention(spec):
    """The plain keys describe Gemma's full layers, and SmolLM3's layers with rope."""
    return min(spec.attentions.values(), key=lambda each: (not each.rope, each.window or 0))


def _rope(attention, architecture, written):
    rope = attention.rope
    keys = {"rope.dimension_count": int(attention.rope_size * rope.share), "rope.freq_base": rope.theta}
    scaling = {}
    if isinstance(rope.bands, YarnBands):
        scaling = {"type": "yarn", "factor": rope.slowdown, "yarn_beta_fast": written.get("beta_fast")}
        scaling["original_context_length"] = int(rope.bands.original_context)
        if weight := written.get("mscale_all_dim"):
            scaling["yarn_log_multiplier"] = weight * (0.1 if architecture == "deepseek2" else 1.0)
    elif rope.short_context:
        scaling = {"original_context_length": int(rope.short_context.length), "attn_factor": rope.magnitude}
    elif rope.slowdown != 1 and not rope.bands:
        scaling = {"type": "linear", "factor": rope.slowdown}
    if attention.query_growth:
        keys["attention.temperature_scale"] = attention.query_growth.rate
    return keys | {f"rope.scaling.{key}": value for key, value in scaling.items()}


def _gemma(spec, architecture):
    windowed = spec.layers[0].mixer
    keys = {"rope.freq_base_swa": windowed.rope.theta}
    keys["attention.sliding_window_pattern"] = [bool(each.mixer.window) for each in spec.layers]
    if architecture == "gemma3":
        return keys | {"attention.scale": windowed.scale}
    mlps = [getattr(each.feed_forward, "shared_mlp", each.feed_forward) for each in spec.layers]
    sizes = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
    return keys | {
        **dict.fromkeys(sizes, windowed.head_size),
        "feed_forward_length": [each.size for each in mlps],
        "attention.head_count_kv": [each.mixer.kv_heads for each in spec.layers],
        "attention.shared_kv_layers": sum(not each.mixer.has_cache for each in spec.layers),
        "embedding_length_per_layer_input": spec.layer_inputs.size if spec.layer_inputs else 0,
        "final_logit_softcapping": spec.logit_cap,
    }


def _latent(attention, early):
    latent = attention.latent
    keys = {"attention.q_lora_rank": latent.query_rank, "attention.kv_lora_rank": latent.rank}
    suffix = "" if early else "_mla"
    return keys | {
        "attention.head_count_kv": attention.heads if early else 1,
        f"attention.key_length{suffix}": latent.key_size + latent.rope_size,
        f"attention.value_length{suffix}": latent.value_size,
    }


def _recurrent(spec):
    [mixer] = set(spec.recurrent.values())
    if not isinstance(mixer, DeltaNet):
        kv_heads = [getattr(each.mixer, "kv_heads", 0) for each in spec.layers]
        return {"attention.head_count_kv": kv_heads, "shortconv.l_cache": mixer.convolution_width}
    return {
        "full_attention_interval": min(spec.attentions) + 1,
        "ssm.conv_kernel": mixer.convolution_width,
        "ssm.state_size": mixer.key_size,
        "ssm.group_count": mixer.key_heads,
        "ssm.time_step_rank": mixer.value_heads,
        "ssm.inner_size": mixer.value_heads * mixer.value_size,
    }


def _experts(spec, architecture):
    mixture = spec.layers[-1].feed_forward
    keys = {"expert_count": mixture.count, "expert_used_count": mixture.chosen}
    if architecture != "llama":
        keys["expert_feed_forward_length"] = mixture.mlp_size
    if mixture.shared_gate:
        keys["expert_shared_feed_forward_length"] = mixture.shared_size
    if mixture.sigmoid:
        dense = sum(not isinstance(each.feed_forward, Mixture) for each in spec.layers)
        keys |= {"expert_gating_func": 2, "leading_dense_block_count": dense}
    if mixture.sigmoid and architecture != "lfm2moe":
        keys |= {"expert_group_count": mixture.groups, "expert_group_used_count": mixture.chosen_groups}
        keys |= {"expert_weights_scale": mixture.scale, "expert_weights_norm": mixture.normalised}
        keys["expert_shared_count"] = mixture.shared
    return keys
