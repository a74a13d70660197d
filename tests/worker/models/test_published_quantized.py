"""The quantized forms that makers publish their own models in, and --quantize, for each newer family."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

from tests.checkpoints import make_checkpoint, rewrite
from tests.published import logits_of, publish, published_config
from tests.quantized_checkpoints import change_quantization
from tests.worker.models.driving import BACKENDS, all_logits, open_runner, random_tokens

TOKENS = random_tokens(60, 320)
FP8 = torch.float8_e4m3fn


def usual_error(found, expected):
    """Of the median token. Rounding makes a few tokens choose other experts, and those differ much more."""
    return np.median(np.std(found - expected, axis=1)) / np.std(expected)


def in_fp8_blocks(name, weight):
    """DeepSeek's form. No side of the tiny matrices is a multiple of these blocks'."""
    rows, columns = weight.shape
    scales = torch.rand(-(-rows // 36), -(-columns // 48)) / 100 + 0.001
    spread = scales.repeat_interleave(36, 0).repeat_interleave(48, 1)[:rows, :columns]
    codes = (weight / spread).clamp(-448, 448).to(FP8)
    return codes.float() * spread, {name: codes, f"{name}_scale_inv": scales}


def in_static_fp8(name, weight):
    """Mistral's form, with one scale for the weights and one for the activations."""
    scale = (weight.abs().max() / 400).bfloat16()
    codes, activation_scale = (weight / scale).to(FP8), name.replace(".weight", ".activation_scale")
    return codes.float() * scale, {name: codes, f"{name}_scale_inv": scale, activation_scale: scale * 3}


def in_nvfp4(name, weight):
    """NVIDIA's form, with random codes."""
    codes, scales = (
        torch.randint(16, weight.shape),
        (torch.rand(len(weight), weight.shape[1] // 16) + 1).to(FP8),
    )
    values = torch.tensor(FP4_VALUES)[codes] * scales.float().repeat_interleave(16, 1) * 0.03
    packed, input_scale = (
        (codes[:, ::2] + 16 * codes[:, 1::2]).byte(),
        name.replace(".weight", ".input_scale"),
    )
    companions = {f"{name}_scale": scales, f"{name}_scale_2": torch.tensor(0.03), input_scale: torch.ones(())}
    return values, {name: packed, **companions}


def in_mxfp4(name, stack):
    """gpt-oss's form, with random codes, which transformers decodes."""
    experts, inputs, outputs = stack.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return values, {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}


# The text model's fields, the matrices that are quantized, their form, and the quantization_config.
FORMS = {
    "deepseek_v3": (
        {"num_nextn_predict_layers": 1},
        r"proj(_with_mqa)?\.weight$",
        in_fp8_blocks,
        {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [36, 48]},
    ),
    "mistral3": (
        {"model_type": "ministral3"},
        r"language_model.*proj\.weight$",
        in_static_fp8,
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    ),
    "gemma4": (
        {"enable_moe_block": False},
        r"language_model.*mlp.*proj\.weight$",
        in_nvfp4,
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.language_model.*.self_attn*"]},
    ),
    "gpt_oss": ({"intermediate_size": 96}, r"experts.*proj$", in_mxfp4, {"quant_method": "mxfp4"}),
}


@pytest.mark.parametrize("family", FORMS)
def test_a_makers_own_quantized_form_gives_the_logits_of_its_decoded_weights(tmp_path, family):
    torch.manual_seed(0)
    overrides, pattern, quantize, quantization = FORMS[family]
    model_class = type(publish(tmp_path, published_config(family, **overrides)))
    file, changes = tmp_path / "model.safetensors", {}
    tensors = load_file(file)
    for name in filter(re.compile(pattern).search, tensors):
        tensors[name], stored = quantize(name, tensors[name].clone())
        changes |= stored
    save_file({name: each.clone() for name, each in tensors.items()}, file, {"format": "pt"})
    expected = logits_of(model_class.from_pretrained(tmp_path, experts_implementation="eager"), TOKENS)

    # DeepSeek's layer for predicting further tokens comes after the last. It must not be read.
    unused = {"model.layers.9.self_attn.o_proj.weight": torch.full((2, 2), torch.nan).to(FP8)}
    rewrite(file, changes | unused)
    change_quantization(tmp_path, quantization)
    for backend in BACKENDS:
        runner = open_runner(tmp_path, backend, kv_cache_dtype="float32", context_length=256)
        if backend == "reference":
            np.testing.assert_allclose(all_logits(runner, TOKENS), expected, rtol=0, atol=3e-4)
        else:  # It rounds the activations.
            assert 0 < usual_error(all_logits(runner, TOKENS), expected) < 0.1


NEWER = (
    "qwen3_5_moe qwen3_next gemma4 gemma4_text gpt_oss deepseek_v3 phi3 ministral3 mixtral glm4_moe lfm2_moe"
)


@pytest.mark.slow
@pytest.mark.parametrize("family", NEWER.split())
def test_quantize_stays_near_the_original(tmp_path, family):
    """Unrelated logits would have an error of 1.4."""
    make_checkpoint(tmp_path, family)
    original, int8, int4 = (
        all_logits(open_runner(tmp_path, quantize=flag), TOKENS) for flag in (None, "int8", "int4")
    )
    assert 0 < usual_error(int8, original) < 0.1
    assert usual_error(int8, original) < usual_error(int4, original) < 0.7
