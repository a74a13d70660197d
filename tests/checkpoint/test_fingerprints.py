"""Fingerprints are stored in users' state.json. The values in RELEASED were computed by release 0.1.0."""

import math
from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.weights import Checkpoint, RandomWeights
from shoal.models.config import ModelConfig
from shoal.models.declarations import list_parameters
from shoal.models.identity import identity_text
from tests.checkpoints import make_checkpoint

LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
CONFIGS = {
    "llama": {},
    "llama, tied and biased": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama, linear rope": {"rope_scaling": {"rope_type": "linear", "factor": 2}},
    "llama, llama3 rope": {"rope_scaling": LLAMA3},
    "mistral": {"sliding_window": 512},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"mlp_only_layers": [0]},
    "sdar": {},
    "sdar_moe": {},
    "llada2_moe": {},
}
# Of the checkpoint, and of --random-weights.
RELEASED = {
    "llama": ("0e3ec81e7610e13bacd4298f00a00089", "e1d25be20d4a11831c86f33f0abb3d1a"),
    "llama, tied and biased": ("4945203855063b7ffb9b9d2ae9e7afa5", "87cd1494b413434e8ea42e0264708043"),
    "llama, linear rope": ("a524b5ebe30bf55a9a23fec394be140f", "5ae9be73f35afba08a34f5f311716167"),
    "llama, llama3 rope": ("e5d2c949d5291aaf56aeb6c1a098d787", "5983ab5d0858dc9ca043c5b5007de047"),
    "mistral": ("554f0ce04c384489e71c8f783efa800f", "ff85bc2a14ea04e26b917e28c1dac9a2"),
    "qwen2": ("11e45a7f80baf3564ce9a48f2eded96f", "8267192a0b5e715b3b8e8d6ba93aa376"),
    "qwen3": ("88f34b4d10f90b5d5795384903a54f7f", "10e40a9b4639e5ee28f5de25cbfac887"),
    "qwen3_moe": ("a3a33acc978d649c36aaa917c856e978", "874ce3d11b225baafd86bfdfe84dcbae"),
    "sdar": ("adc5d827302600fd46c1cc3239c56c0e", "791098738c676ed8d6d485099709d537"),
    "sdar_moe": ("57345e4015cfd96082417609541bee4c", "fed3a01406afddbea68124c995a647c2"),
    "llada2_moe": ("91c078753e787b550f5cb3a57dff44ed", "f09177a5365ee0a4844b998a5b606813"),
}
YARN = {"rope_type": "yarn", "factor": 4}
# Each config, and the fingerprint that the first release to serve it gave.
LATER = {
    "gemma3_text": ({}, "9c2dd219e3104165b33de8f384cec54e"),
    "gpt2": ({}, "33ae92d1de2e054f80d094ff542063f2"),
    "qwen3_moe, yarn": ({"rope_scaling": YARN}, "e02a66600507b1b9374acdecb6e61ace"),
}


def write(folder, case):
    """Weights that depend on no library's random numbers."""
    make_checkpoint(folder, case.partition(",")[0], **CONFIGS[case] if case in CONFIGS else LATER[case][0])
    spec = read_spec(folder)
    shapes = {name: each.shape for name, each in list_parameters(spec).items()}
    tensors = {
        name: ((np.arange(math.prod(shape)) + len(name)) % 17).astype(np.float16).reshape(shape)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    return spec


@pytest.mark.parametrize("case", CONFIGS)
def test_fingerprints_are_the_released_ones(tmp_path, case):
    spec = write(tmp_path, case)
    found = Checkpoint(tmp_path, spec).fingerprint(), RandomWeights(spec).fingerprint()
    assert found == RELEASED[case]


def test_the_real_models_fingerprint_is_the_released_one(real_model):
    assert Checkpoint(real_model, read_spec(real_model)).fingerprint() == "4003e9dd4f61c1076fb2d8f7d8784fa7"


@pytest.mark.parametrize("case", LATER)
def test_fingerprints_of_later_families_and_options_stay_as_they_are(tmp_path, case):
    assert Checkpoint(tmp_path, write(tmp_path, case)).fingerprint() == LATER[case][1]


def variations(value):
    """Copies of a spec that differ from it in one field, however deep."""
    if is_dataclass(value):
        for name in [each.name for each in fields(value) if each.compare]:
            for other in variations(getattr(value, name)):
                copy = replace(value)
                object.__setattr__(copy, name, other)
                yield copy
    elif type(value) is tuple:
        for at, each in enumerate(value):
            yield from ((*value[:at], other, *value[at + 1 :]) for other in variations(each))
    else:
        yield -1


def test_every_field_that_tells_models_apart_is_in_the_fingerprint(tmp_path):
    spec = read_spec(make_checkpoint(tmp_path, "gemma3_text", rope_scaling=YARN))
    texts = [identity_text(each, ModelConfig({})) for each in (spec, *variations(spec))]
    assert len(set(texts)) == len(texts) > 3 * len(fields(spec))


@pytest.mark.parametrize(
    "change",
    [
        {"use_qk_norm": False},
        {"use_qkv_bias": True},
        {"use_bias": True},
        {"use_sliding_window": True, "sliding_window": 512},
        {"rms_norm_eps": 0.1},
        {"partial_rotary_factor": 1},
        {"rope_scaling": LLAMA3 | {"high_freq_factor": 5}},
        {"rope_scaling": YARN},
        {"norm_topk_prob": False},
        {"moe_router_enable_expert_bias": False},
        {"first_k_dense_replace": 2},
        {"routed_scaling_factor": 2},
        {"topk_group": 3},
        {"mask_token_id": 8},
    ],
    ids=str,
)
def test_the_first_releases_text_tells_models_apart_too(tmp_path, change):
    usual = read_spec(make_checkpoint(tmp_path, "llada2_moe", rope_scaling=LLAMA3))
    changed = read_spec(make_checkpoint(tmp_path, "llada2_moe", **{"rope_scaling": LLAMA3} | change))
    assert usual.identity != changed.identity
