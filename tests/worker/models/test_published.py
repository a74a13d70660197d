"""Each family against transformers, on checkpoints that transformers builds and saves."""

from itertools import pairwise

import numpy as np
import pytest

from shoal.checkpoint.model_config import read_spec
from tests.published import LEFT_OUT, logits_of, publish, published_config
from tests.worker.models.driving import BACKENDS, PAGE, Feed, all_logits, forward, open_runner, random_tokens


def left_out(*keys):
    return dict.fromkeys(keys, LEFT_OUT)


DEFAULTS = left_out("rms_norm_eps", "rope_theta", "tie_word_embeddings", "max_position_embeddings")
MROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [2, 1, 1]}
QWEN3_5 = left_out("rope_theta", "partial_rotary_factor") | {
    "rope_parameters": MROPE | {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "head_dim": 32,
    "attn_output_gate": True,
}
ODD_DELTA_NET = {"linear_num_value_heads": 6, "linear_key_head_dim": 20, "linear_value_head_dim": 12}
GEMMA4_ROPES = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
GEMMA4 = {"rope_parameters": GEMMA4_ROPES, "use_bidirectional_attention": "vision"}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128, "mscale": 1.0}
GROWTH = YARN | {"original_max_position_embeddings": 32, "factor": 16.0, "llama_4_scaling_beta": 0.3}
LONGROPE = {"type": "longrope", "short_factor": [1, 1.1, 1.2, 1.3, 1.5, 2], "long_factor": [1, 2, 3, 5, 8, 9]}
PHI4_MINI = {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, "original_max_position_embeddings": 64}
LFM2 = left_out("layer_types", "intermediate_size", "block_auto_adjust_ff_dim") | {
    "full_attn_idxs": [2],
    "block_ff_dim": 100,
    "block_ffn_dim_multiplier": 1.5,
    "block_multiple_of": 16,
}
VARIANTS = {
    "qwen3_5": ("qwen3_5", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN3_5 | left_out("intermediate_size", "norm_topk_prob")),
    "qwen3_5_text, defaults, odd heads": (
        "qwen3_5_text",
        DEFAULTS | left_out("partial_rotary_factor", "full_attention_interval") | ODD_DELTA_NET,
    ),
    "qwen3_5_moe_text, biases, a short convolution": (
        "qwen3_5_moe_text",
        {"attention_bias": True, "linear_conv_kernel_dim": 2, "num_hidden_layers": 2},
    ),
    "qwen3_next, a dense layer": ("qwen3_next", ODD_DELTA_NET | {"mlp_only_layers": [1]}),
    "gemma4 26B": ("gemma4", GEMMA4 | {"final_logit_softcapping": 2.0}),
    "gemma4 31B, biases": ("gemma4", GEMMA4 | {"enable_moe_block": False, "attention_bias": True}),
    "gemma4 E2B": ("gemma4_text", GEMMA4 | {"num_global_key_value_heads": 1}),
    "gemma4, defaults": (
        "gemma4_text",
        DEFAULTS
        | left_out("layer_types", "use_double_wide_mlp", "final_logit_softcapping", "num_kv_shared_layers"),
    ),
    "gemma4 12B": ("gemma4_unified", GEMMA4 | {"hidden_size_per_layer_input": 0, "enable_moe_block": False}),
    "gpt_oss": ("gpt_oss", {}),
    "gpt_oss, defaults, square gates and ups": (
        "gpt_oss",
        DEFAULTS
        | left_out("rope_scaling", "sliding_window")
        | {"swiglu_limit": 7.0, "intermediate_size": 32},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    ),
    "deepseek_v3, plain queries and rope, biases": (
        "deepseek_v3",
        DEFAULTS
        | {"q_lora_rank": None, "rope_interleave": False, "rope_scaling": None, "attention_bias": True}
        | {"n_shared_experts": 2, "norm_topk_prob": False},
    ),
    "kimi_k2, biases": (
        "kimi_k2",
        {"rope_scaling": YARN | {"beta_fast": 1.0, "mscale_all_dim": 0.7}, "attention_bias": True},
    ),
    "kimi_k25": ("kimi_k25", {"rms_norm_eps": 1e-2}),
    "phi3, defaults, a window": ("phi3", DEFAULTS | {"sliding_window": 30}),
    "phi4-mini": ("phi3", PHI4_MINI | {"tie_word_embeddings": True}),
    "ministral3, defaults": ("ministral3", DEFAULTS | left_out("rope_parameters")),
    "mistral3 of ministral3": ("mistral3", {"model_type": "ministral3", "rope_parameters": GROWTH}),
    "mistral3 of mistral, defaults": ("mistral3", DEFAULTS),
    "mixtral, defaults, a window": ("mixtral", DEFAULTS | {"sliding_window": 30}),
    "glm4_moe": ("glm4_moe", {"n_group": 2}),
    "glm4_moe, defaults": ("glm4_moe", DEFAULTS | left_out("attention_bias", "use_qk_norm")),
    "glm4v_moe": ("glm4v_moe", {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}}),
    "lfm2_vl": ("lfm2_vl", DEFAULTS),
    "lfm2, defaults": ("lfm2", DEFAULTS | LFM2),
    "lfm2, biases": ("lfm2", {"conv_bias": True, "conv_L_cache": 4, "norm_eps": 1e-2}),
    "lfm2_moe": ("lfm2_moe", DEFAULTS),
    "lfm2_moe, no bias": ("lfm2_moe", {"use_expert_bias": False, "routed_scaling_factor": 2.0}),
    "qwen3_vl, defaults": ("qwen3_vl", DEFAULTS | {"rope_scaling": MROPE}),
    "qwen3_vl_moe": ("qwen3_vl_moe", {"rope_scaling": MROPE, "norm_topk_prob": LEFT_OUT}),
}
STACKED = {"qwen3_5_moe"}  # Qwen publishes it so, and transformers would unstack it.
TOKENS = random_tokens(150, 320)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    family, overrides = VARIANTS[variant]
    model = publish(tmp_path, published_config(family, **overrides), stacked=family in STACKED)
    expected = logits_of(model, TOKENS)
    for backend in BACKENDS:
        runner, found = open_runner(tmp_path, backend, context_length=256), []
        for start, stop in pairwise([0, 90, 91, len(TOKENS)]):  # Later steps read the cache and the state.
            forward(runner, Feed(TOKENS[start:stop], start, range(256 // PAGE)))
            found.append(runner.logits())
        np.testing.assert_allclose(np.concatenate(found), expected, rtol=0, atol=3e-4, err_msg=backend)

    if family != "kimi_k25":  # transformers saves that under another architecture's name.
        published = read_spec(tmp_path)
        model.config.save_pretrained(tmp_path)  # with every default spelt out, and in transformers 5's fields
        assert read_spec(tmp_path).layers == published.layers
        assert read_spec(tmp_path).context_length == published.context_length


@pytest.mark.parametrize("backend", BACKENDS)
def test_longrope_has_its_short_factors_only_if_the_served_context_is_short(tmp_path, backend):
    model, tokens = publish(tmp_path, published_config("phi3", **PHI4_MINI)), TOKENS[:40]
    short, long = (all_logits(open_runner(tmp_path, backend, context_length=n), tokens) for n in (64, 65))
    np.testing.assert_allclose(short, logits_of(model, tokens), rtol=0, atol=3e-4)
    np.testing.assert_allclose(long, logits_of(model, TOKENS)[:40], rtol=0, atol=3e-4)
