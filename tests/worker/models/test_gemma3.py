"""Gemma 3 in each form in which it is published or saved."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Gemma3Config, Gemma3ForConditionalGeneration

from shoal.checkpoint.model_config import read_spec
from shoal.models.rope import Rope
from tests.checkpoints import make_checkpoint
from tests.worker.models.driving import BACKENDS, all_logits, open_runner, random_tokens
from tests.worker.models.test_decoder import assert_logits_match_transformers

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION |= {"image_size": 28, "patch_size": 14}


@pytest.fixture(scope="module")
def text_only(tmp_path_factory):
    scaling = {"rope_type": "linear", "factor": 8.0}
    folder = tmp_path_factory.mktemp("text")
    return make_checkpoint(folder, "gemma3_text", tie_word_embeddings=True, rope_scaling=scaling)


def test_a_config_saved_by_transformers_has_its_ropes_by_layer_type(text_only, tmp_path):
    AutoModelForCausalLM.from_pretrained(text_only).save_pretrained(tmp_path)
    assert "sliding_attention" in json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    assert_logits_match_transformers(tmp_path)
    assert open_runner(tmp_path).fingerprint == open_runner(text_only).fingerprint


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_multimodal_checkpoint_serves_its_text_model(text_only, tmp_path, prefix):
    text = AutoModelForCausalLM.from_pretrained(text_only)
    config = Gemma3Config(text_config=text.config, vision_config=VISION, mm_tokens_per_image=4)
    whole, tokens = Gemma3ForConditionalGeneration(config).eval(), random_tokens(130, 320)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    assert "language_model.model.norm.weight" in tensors
    save_file(
        {name.replace("language_model.model.", prefix): each.clone() for name, each in tensors.items()}, file
    )
    with torch.no_grad():
        expected = whole(torch.tensor([tokens])).logits[0].numpy()
    for backend in BACKENDS:
        np.testing.assert_allclose(
            all_logits(open_runner(tmp_path, backend), tokens), expected, rtol=0, atol=3e-4
        )


def test_what_a_multimodal_config_leaves_out_is_as_in_transformers(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    config = {
        "model_type": "gemma3",
        "text_config": text | {"rope_scaling": {"rope_type": "linear", "factor": 8}},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec, expected = read_spec(tmp_path), Gemma3Config.from_pretrained(tmp_path).text_config
    windowed, full = spec.layers[0].mixer, spec.layers[5].mixer
    assert [bool(each.mixer.window) for each in spec.layers] == [
        "slid" in each for each in expected.layer_types
    ]
    assert (windowed.rope, full.rope) == (Rope(10_000), Rope(1_000_000, 8))
    assert (spec.vocab_size, spec.context_length) == (expected.vocab_size, expected.max_position_embeddings)
    assert (full.heads, full.kv_heads) == (expected.num_attention_heads, expected.num_key_value_heads)
    assert (full.head_size, full.scale) == (expected.head_dim, expected.query_pre_attn_scalar**-0.5)
    assert (spec.layers[0].feed_forward.size, spec.tied_embeddings) == (expected.intermediate_size, True)
