"""The readers of the newer families' configs, without any weights."""

import json
from dataclasses import replace

import pytest

from shoal.checkpoint.model_card import read_card
from shoal.checkpoint.model_config import read_spec
from shoal.common.errors import SetupError
from tests.published import LEFT_OUT, published_config, transformers_config

NEWER = (
    "deepseek_v3 gemma4 gemma4_text glm4_moe gpt_oss lfm2 lfm2_moe ministral3 mistral3 mixtral phi3 qwen3_5"
    " qwen3_5_moe qwen3_next qwen3_vl qwen3_vl_moe gemma4_unified glm4v_moe lfm2_vl"
)
LONGROPE = {"type": "longrope", "short_factor": [1] * 8, "long_factor": [2] * 8}


@pytest.fixture
def read(tmp_path):
    def write_and_read(fields):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return read_spec(tmp_path)

    return write_and_read


@pytest.mark.parametrize("family", NEWER.split())
def test_a_field_that_is_left_out_has_the_default_of_transformers(read, family):
    """transformers writes a config with every default spelt out, and in its own newest fields."""
    sizes = {"num_attention_heads": 32, "hidden_size": 256}  # Every default number of KV heads divides these.
    if family == "deepseek_v3":
        sizes |= {"num_attention_heads": 128, "num_key_value_heads": 128, "n_routed_experts": 32}
    whole, compared = published_config(family, **sizes), 0
    for key in {*whole.get("text_config", whole), "tie_word_embeddings"} - {"model_type", "architectures"}:
        fields = published_config(family, **sizes | {key: LEFT_OUT})
        try:
            spec = read(fields)
        except SetupError:  # A size has no default, and some defaults do not fit the other tiny fields.
            continue
        spelt_out = json.loads(transformers_config(fields).to_json_string(use_diff=False))
        assert read(spelt_out) == spec, key
        compared += 1
    assert compared >= 7


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate False is not supported"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ("qwen3_5", {"hidden_act": "gelu_new"}, "hidden_act 'gelu_new'"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 4}, "without any attention layer"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 4}, "layer_types 'sliding_attention'"),
        ("qwen3_5", {"linear_num_value_heads": 3}, "no multiple of linear_num_key_heads"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_5_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_next", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3_vl", {"use_sliding_window": True}, "use_sliding_window"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all'"),
        ("gemma4", {"per_layer_config": {"01": {"sliding_window": 8}}}, "sliding_window in per_layer_config"),
        ("gemma4", {"per_layer_config": {"1": []}}, "must have an object for layer 1"),
        ("gemma4", {"rope_parameters": {"rope_theta": 100}}, "must have an entry for sliding_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "whose cache layer 1 could read"),
        ("gemma4_text", {"num_kv_shared_layers": 9}, "whose cache layer 0 could read"),
        ("gemma4_text", {"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input 300"),
        ("gemma4_unified", {"hidden_size_per_layer_input": 8}, "hidden_size_per_layer_input is not"),
        ("glm4v_moe", {"use_qk_norm": True}, "use_qk_norm is not"),
        ("gpt_oss", {"swiglu_limit": 5}, "swiglu_limit 5 is not supported; only 7.0 is"),
        ("gpt_oss", {"swiglu_alpha": 1}, "swiglu_alpha"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method 'greedy'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq 2"),
        ("deepseek_v3", {"num_key_value_heads": 2}, "num_key_value_heads 2"),
        ("deepseek_v3", {"qk_rope_head_dim": 15}, "qk_rope_head_dim"),
        ("kimi_k25", {"model_type": "kimi_linear"}, "text_config's model_type 'kimi_linear'"),
        ("mistral3", {"model_type": "mistral4"}, "text_config's model_type 'mistral4'"),
        ("phi3", {"lm_head_bias": True}, "lm_head_bias"),
        ("phi3", {"rope_scaling": LONGROPE | {"long_mscale": 1.2}}, "long_mscale"),
        ("phi3", {"rope_scaling": LONGROPE | {"long_factor": [2]}}, "must have the same length"),
        ("phi3", {"rope_scaling": LONGROPE | {"long_factor": 2}}, "long_factor must be a list"),
        ("phi3", {"rope_scaling": LONGROPE | {"long_factor": [0] * 8}}, "long_factor must be a positive"),
        ("phi3", {"rope_scaling": LONGROPE, "head_dim": 32}, "must each have 16 numbers"),
        ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache must be at least 2"),
        ("lfm2", {"full_attn_idxs": 2}, "full_attn_idxs must be a list"),
        ("deepseek_v3", {"model_type": "deepseek_v32"}, "'deepseek_v32'.* docs/extending.md"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(read, family, fields, cause):
    with pytest.raises(SetupError, match=cause):
        read(published_config(family, **fields))


@pytest.mark.parametrize(
    ("family", "key", "cause"),
    [
        ("deepseek_v3", "n_routed_experts", "experts in all"),
        ("mixtral", "num_local_experts", "experts in all"),
        ("gemma4", "num_experts", "experts in all"),
        ("deepseek_v3", "v_head_dim", "dimensions in all"),
        ("deepseek_v3", "kv_lora_rank", "dimensions in all"),
        ("qwen3_5", "head_dim", "dimensions in all"),
        ("qwen3_next", "linear_value_head_dim", "dimensions in all"),
    ],
)
def test_a_size_whose_parameters_would_take_hours_to_list_is_refused(read, family, key, cause):
    with pytest.raises(SetupError, match=f"{cause}, and the limit is"):
        read(published_config(family, **{key: 2**30}))


@pytest.mark.parametrize(("one", "other"), [("qwen3_5", "qwen3_5_text"), ("qwen3_5_text", "qwen3_5")])
def test_a_fine_tune_may_mix_the_names_of_a_multimodal_model_and_of_its_text_model(read, one, other):
    fields = published_config(one)
    assert read(fields | {"architectures": published_config(other)["architectures"]}) == read(fields)
    for architecture in ("Qwen3_5ForSequenceClassification", "Qwen3_5MoeForCausalLM"):
        with pytest.raises(SetupError, match=f"the architecture {architecture} .* is not supported"):
            read(fields | {"architectures": [architecture]})


def test_the_outer_quantization_config_outranks_one_that_the_text_config_has_kept(read):
    fields = published_config("kimi_k25", quantization_config={"quant_method": "stale"})
    read(fields | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}})
    with pytest.raises(SetupError, match="quant_method 'stale'"):
        read(fields)


def test_phi3s_first_name_for_longrope_is_read(read):
    first, later = ({"rope_scaling": LONGROPE | {"type": name}} for name in ("su", "longrope"))
    assert read(published_config("phi3", **first)) == read(published_config("phi3", **later))


def test_kimi_k2_is_a_deepseek_v3(read):
    fields = published_config("kimi_k2")
    assert replace(read(fields), family="deepseek_v3") == read(fields | {"model_type": "deepseek_v3"})


@pytest.mark.parametrize(("outer", "stops"), [({}, (1, 9)), ({"eos_token_id": [1, 106]}, (1, 9, 106))])
def test_a_multimodal_configs_stop_tokens_are_found(read, tmp_path, outer, stops):
    read(published_config("gemma4", eos_token_id=1, bos_token_id=2) | outer)
    added = [{"id": 9, "content": "<end>"}]
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {}}, "added_tokens": added}))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    assert (read_card(tmp_path).eos_ids, read_card(tmp_path).bos_id) == (stops, 2)
