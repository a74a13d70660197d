import json
import subprocess
import sys

import pytest

from shoal.checkpoint.model_config import read_spec
from shoal.common.errors import SetupError
from shoal.common.settings import ModelSettings
from shoal.models.rope import Llama3Bands, Rope

SMALLEST = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
}
LLAMA3 = {"factor": 32, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
MOE = {"model_type": "llada2_moe", "vocab_size": 157184, "max_position_embeddings": 512}
MOE |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.fixture
def read(tmp_path):
    def write_and_read(encoding="utf-8", **fields):
        (tmp_path / "config.json").write_text(json.dumps(SMALLEST | fields), encoding=encoding)
        return read_spec(tmp_path)

    return write_and_read


def test_both_spellings_of_a_config_read_alike(read):
    old = read(rope_theta=500_000, rope_scaling={"type": "llama3", **LLAMA3}, torch_dtype="float16")
    new = read(rope_parameters={"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}, dtype="float16")
    assert old.layers[0].mixer.rope == Rope(5e5, 32, Llama3Bands(8192, 1, 4))
    assert (old, repr(old), old.dtype) == (new, repr(new), "float16")


def test_blocks_come_from_a_flag_or_else_the_config_or_else_the_family(read, tmp_path):
    assert read(**MOE).blocks == (32, 156895)
    assert read(**MOE | {"model_type": "sdar_moe"}).blocks == (4, 151669)
    assert read(**MOE | {"model_type": None, "architectures": ["SDARForCausalLM"]}).blocks == (4, 151669)
    assert read(**MOE, block_size=16, mask_token_id=5).blocks == (16, 5)
    assert read_spec(tmp_path, ModelSettings(block_size=8, mask_token_id=0)).blocks == (8, 0)
    assert read(block_size=16).blocks is None
    with pytest.raises(SetupError, match="--block-size is for block-diffusion models"):
        read_spec(tmp_path, ModelSettings(block_size=8))


def test_nulls_and_a_byte_order_mark_are_harmless(read):
    nulls = ["head_dim", "num_key_value_heads", "rope_scaling", "quantization_config", "architectures"]
    config = read("utf-8-sig", **dict.fromkeys(nulls))
    assert config == read()
    assert (config.layers[0].mixer.head_size, config.layers[0].mixer.kv_heads, config.context_length) == (
        8,
        8,
        2048,
    )


@pytest.mark.parametrize(
    ("fields", "windows"),
    [
        ({"sliding_window": 8}, [None] * 4),
        ({"model_type": "mistral"}, [4096] * 4),
        ({"model_type": "mistral", "sliding_window": None}, [None] * 4),
        ({"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False}, [None] * 4),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 4}, [None] * 4),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 3},
            [None, None, None, 4096],
        ),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 0}, [4096] * 4),
        (
            {
                "model_type": "qwen3",
                "use_sliding_window": True,
                "layer_types": ["sliding_attention", "full_attention"] * 2,
            },
            [4096, None] * 2,
        ),
    ],
)
def test_each_layer_gets_its_window(read, fields, windows):
    assert [layer.mixer.window for layer in read(**fields).layers] == windows


def test_the_activation_is_part_of_a_first_familys_identity(read):
    assert read(hidden_act="gelu_new").identity != read().identity == read(hidden_act="swish").identity


def test_yarn_stretches_the_context_of_a_config_that_leaves_it_as_it_was(read):
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1000}
    assert read(rope_scaling=yarn, max_position_embeddings=1200).context_length == 4000
    assert read(rope_scaling=yarn, max_position_embeddings=5000).context_length == 5000


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "architecture Gemma2ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": ["llama"]}, "architecture unnamed"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq' is not supported"),
        ({"quantization": {"bits": 4}}, "quantized"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        (MOE | {"hidden_act": "gelu_new"}, "hidden_act 'gelu_new'"),
        ({"is_causal": False}, "is_causal must be true"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope type 'dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": -1}}, "beta_fast must be a positive"),
        (
            {"model_type": "mistral", "layer_types": ["linear_attention"] * 4},
            "layer_types 'linear_attention'",
        ),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "each of the 4 layers"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3", "text_config": []}, "text_config must be an object"),
        ({"model_type": "gpt2", "activation_function": "relu"}, "activation_function 'relu'"),
        ({"model_type": "gpt2", "num_attention_heads": 7}, "no multiple of n_head"),
        ({"num_hidden_layers": 2**30}, "num_hidden_layers must be a whole number up to 4,096"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"rope_scaling": {"rope_type": "llama3", **LLAMA3, "low_freq_factor": 4}}, "must be greater"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": "many"}, "vocab_size must be a positive number"),
        ({"num_attention_heads": 0}, "num_attention_heads must be a positive number"),
        ({"num_hidden_layers": 2.5}, "num_hidden_layers must be a whole number"),
        ({"num_key_value_heads": 3}, "no multiple"),
        ({"head_dim": 7}, "must be even"),
        (MOE | {"partial_rotary_factor": 0.4}, "even part of head_dim"),
        (MOE | {"score_function": "softmax"}, "score_function"),
        (MOE | {"norm_head": True}, "norm_head"),
        (MOE | {"num_experts_per_tok": 9}, "exceeds the 8 experts"),
        (MOE | {"n_group": 3}, "n_group"),
        (MOE | {"n_group": 8}, "n_group"),
        (MOE | {"block_size": "4"}, "block_size"),
        (MOE | {"vocab_size": 100}, r"mask_token_id \(156895\)"),
    ],
)
def test_what_cannot_run_is_refused_by_name(read, fields, cause):
    with pytest.raises(SetupError, match=cause) as refusal:
        read(**fields)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "cannot read"),
        (b"{", "not valid JSON"),
        (b"\xff\xfe", "not valid JSON"),
        (b"[]", "JSON object"),
    ],
)
def test_an_unreadable_config_is_refused(tmp_path, contents, cause):
    if contents:
        (tmp_path / "config.json").write_bytes(contents)
    with pytest.raises(SetupError, match=cause):
        read_spec(tmp_path)


def test_reading_a_config_and_preparing_the_process_import_no_kernels():
    code = "import sys, shoal.worker.host.threads, shoal.checkpoint.model_config\n"
    code += "sys.exit('torch' in sys.modules or 'numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
