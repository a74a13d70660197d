"""The decoder against transformers, on both back ends."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.checkpoints import make_checkpoint
from tests.worker.models.driving import BACKENDS, all_logits, greedy, open_runner, random_tokens

# No size divides a vector or a tile.
ODD = {"hidden_size": 69, "intermediate_size": 101, "vocab_size": 333, "head_dim": 22}
ODD |= {"num_attention_heads": 3, "num_key_value_heads": 1}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
YARN_OPTIONS = {"beta_fast": 8, "beta_slow": 2, "mscale": 1.5, "mscale_all_dim": 0.7, "truncate": False}
WINDOW = {"use_sliding_window": True, "sliding_window": 30}
LAYER_TYPES = {"layer_types": ["sliding_attention", "full_attention"] * 2}
VARIANTS = {
    "llama": ("llama", {}),
    "llama, odd sizes, tied": ("llama", {**ODD, "tie_word_embeddings": True}),
    "llama, biases": ("llama", {**ODD, "attention_bias": True, "mlp_bias": True}),
    "llama 3 rope": ("llama", {"rope_scaling": LLAMA3, "rope_theta": 500_000.0}),
    "linear rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 900.0}},
    ),
    "yarn": ("qwen3", {"rope_scaling": YARN}),
    "yarn, all options": ("llama", {"rope_scaling": YARN | YARN_OPTIONS}),
    "yarn, two original contexts": ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 32}),
    "yarn, a given magnitude": ("llama", {"rope_scaling": YARN | {"attention_factor": 0.8}}),
    "gpt2": ("gpt2", {}),
    "gpt2, odd sizes, scaled by layer": (
        "gpt2",
        {
            "hidden_size": 69,
            "num_attention_heads": 3,
            "n_inner": None,
            "scale_attn_by_inverse_layer_idx": True,
        },
    ),
    "gemma3": ("gemma3_text", {"tie_word_embeddings": True}),
    "gemma3, odd sizes, biases": ("gemma3_text", {**ODD, "attention_bias": True}),
    "qwen3_moe, windows": (
        "qwen3_moe",
        {"use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1},
    ),
    "mistral, no groups": ("mistral", {"num_key_value_heads": 4, "sliding_window": 512}),
    "qwen2, groups of 7": ("qwen2", {"num_attention_heads": 14, "hidden_size": 224}),
    "qwen3, wide heads": ("qwen3", {"head_dim": 80}),
    "qwen3, odd sizes": ("qwen3", ODD),
    "qwen3_moe, odd sizes": ("qwen3_moe", {**ODD, "num_experts": 37, "moe_intermediate_size": 21}),
    "qwen3_moe, a dense layer": (
        "qwen3_moe",
        {"mlp_only_layers": [0], "norm_topk_prob": False, "num_experts": 4},
    ),
    "smollm3, an unused window": ("smollm3", {"sliding_window": 30}),
    "smollm3, odd sizes, attention bias": ("smollm3", ODD | {"attention_bias": True}),
    "smollm3, no groups, mlp bias": ("smollm3", {"num_key_value_heads": None, "mlp_bias": True}),
    "llama, gelu": ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    "smollm3, yarn, a null window": ("smollm3", {"rope_scaling": YARN, "use_sliding_window": True}),
    "smollm3, an interval, windows": ("smollm3", WINDOW | {"no_rope_layer_interval": 2}),
    "smollm3, no rope at all": ("smollm3", {"no_rope_layer_interval": 1}),
    "smollm3, a long list, windows": ("smollm3", WINDOW | {"no_rope_layers": [0, 1, 0, 1, 0]}),
    "smollm3, layer types": ("smollm3", WINDOW | LAYER_TYPES),
    "smollm3, layer types without the flag": ("smollm3", LAYER_TYPES | {"sliding_window": 30}),
}


def assert_logits_match_transformers(folder: Path) -> None:
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    tokens = random_tokens(150, oracle.config.vocab_size)
    with torch.no_grad():
        expected = oracle(torch.tensor([tokens])).logits[0].numpy()
    for backend in BACKENDS:
        found = all_logits(open_runner(folder, backend), tokens)
        np.testing.assert_allclose(found, expected, rtol=0, atol=3e-4, err_msg=backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant, dtype):
    family, overrides = VARIANTS[variant]
    sharded = dtype == torch.float16
    assert_logits_match_transformers(make_checkpoint(tmp_path, family, 1, dtype, sharded, **overrides))


def test_smollm3_has_the_defaults_of_transformers(tmp_path):
    defaults = {"num_key_value_heads": 4, "tie_word_embeddings": True}
    file = make_checkpoint(tmp_path, "smollm3", num_attention_heads=8, **defaults) / "config.json"
    left_out = {*defaults, "max_position_embeddings", "rms_norm_eps", "rope_theta"}
    config = json.loads(file.read_text())
    file.write_text(json.dumps({key: value for key, value in config.items() if key not in left_out}))
    assert_logits_match_transformers(tmp_path)


def test_a_checkpoint_may_mix_types(tmp_path):
    file = make_checkpoint(tmp_path, "qwen2") / "model.safetensors"
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    tensors = {name: tensor.to(dtypes[at % 3]) for at, (name, tensor) in enumerate(load_file(file).items())}
    save_file(tensors, file, {"format": "pt"})
    assert_logits_match_transformers(tmp_path)


@pytest.mark.parametrize(("family", "rope"), [("llama", LLAMA3), ("qwen3", YARN), ("gpt2", None)])
def test_a_checkpoint_saved_by_transformers_runs(tmp_path, family, rope):
    made = make_checkpoint(tmp_path / "made", family, rope_scaling=rope, tie_word_embeddings=True)
    AutoModelForCausalLM.from_pretrained(made).save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    assert_logits_match_transformers(tmp_path / "saved")
    assert open_runner(made).check(tmp_path / "saved") == open_runner(made).fingerprint


@pytest.mark.slow
def test_the_real_model_is_greedy_as_in_transformers(real_model):
    chat = [{"role": "user", "content": "Why do fish swim in shoals?"}]
    prompt = AutoTokenizer.from_pretrained(real_model).apply_chat_template(chat, add_generation_prompt=True)
    prompt = prompt["input_ids"]
    oracle = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    expected = oracle.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=32)[0, len(prompt) :]
    assert len(expected) == 32
    assert greedy(open_runner(real_model, "cpu"), prompt, 32) == expected.tolist()
    assert greedy(open_runner(real_model, "reference"), prompt, 8) == expected[:8].tolist()
