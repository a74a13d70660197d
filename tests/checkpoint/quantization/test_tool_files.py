"""Files that each format's own tool wrote. scripts/make_quantized_fixtures.py makes them."""

import hashlib
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from shoal.checkpoint.quantized_matrix import DOUBLED_FP4, FP8, INT4, INT8, as_tensor
from shoal.checkpoint.tensors import BFLOAT16, FLOAT16, FLOAT32, Cut
from shoal.common.errors import SetupError
from tests.checkpoints import make_checkpoint, rewrite
from tests.quantized_checkpoints import FIXTURES, change_quantization, open_checkpoint

FILE = "model.safetensors"
QUERY, KEY, DOWN = (
    f"model.layers.0.{name}" for name in ("self_attn.q_proj", "self_attn.k_proj", "mlp.down_proj")
)
EXPERT = "model.layers.0.mlp.experts.1.up_proj"


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: Path(shutil.copytree(FIXTURES / name, tmp_path / name))


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.iterdir()))
def test_each_matrix_decodes_as_its_tool_decodes_it(name):
    checkpoint = pickle.loads(pickle.dumps(open_checkpoint(FIXTURES / name)))  # as a rank gets it
    expected = json.loads((FIXTURES / name / "expected.json").read_text())["matrices"]
    assert checkpoint.is_quantized
    assert len(expected) >= 4
    for module, digest in expected.items():
        values = as_tensor(checkpoint.read(checkpoint.spec.names.canonical(f"{module}.weight")))
        weighted_sum = values.ravel() @ np.sin(np.arange(values.size, dtype=np.float64))
        assert weighted_sum == pytest.approx(digest["weighted_sum"], abs=2e-6), module
        # That tool divides by the global scale. Shoal multiplies by its reciprocal, which is rounded.
        if name != "compressed-nvfp4":
            assert hashlib.sha256((values + 0.0).tobytes()).hexdigest()[:16] == digest["sha256"], module


@pytest.mark.parametrize(
    ("name", "module", "coding", "group_size", "scale_type", "extras"),
    [
        ("compressed-packed", QUERY, INT4, 32, BFLOAT16, ""),
        ("compressed-packed", KEY, INT8, 64, BFLOAT16, ""),
        ("compressed-packed", DOWN, INT4, 16, BFLOAT16, "offsets"),
        ("compressed-packed", "lm_head", INT4, 32, BFLOAT16, ""),
        ("compressed-packed", "model.embed_tokens", INT4, 32, BFLOAT16, ""),
        ("compressed-experts", EXPERT, INT4, 32, BFLOAT16, ""),
        ("compressed-reordered", DOWN, INT4, 16, BFLOAT16, "offsets input_groups"),
        ("compressed-bytes", QUERY, INT8, 64, BFLOAT16, ""),
        ("compressed-mxfp4", DOWN, DOUBLED_FP4, 32, BFLOAT16, ""),
        ("compressed-nvfp4", DOWN, DOUBLED_FP4, 16, FLOAT16, "factors"),
        ("modelopt-fp8", DOWN, FP8, 96, FLOAT32, ""),
        ("fp8-blocks", DOWN, FP8, 32, FLOAT32, ""),
        ("gptq", DOWN, INT4, 32, FLOAT16, "offsets"),
        ("auto-round-awq", DOWN, INT4, 32, FLOAT16, ""),
    ],
)
def test_a_matrix_keeps_its_smallest_form(name, module, coding, group_size, scale_type, extras):
    matrix = open_checkpoint(FIXTURES / name).read(f"{module}.weight")
    assert (matrix.coding, matrix.group_size, matrix.scales.values.dtype) == (coding, group_size, scale_type)
    parts = {"offsets": matrix.offsets, "input_groups": matrix.input_groups, "factors": matrix.scales.factors}
    assert [part for part, value in parts.items() if value is not None] == extras.split()


@pytest.mark.parametrize("name", ["compressed-reordered", "modelopt-nvfp4", "awq"])
def test_a_cut_holds_the_same_weights(name):
    checkpoint = open_checkpoint(FIXTURES / name)
    whole = as_tensor(checkpoint.read(f"{DOWN}.weight"))
    assert np.array_equal(as_tensor(checkpoint.read_cut(f"{DOWN}.weight", Cut(1, 48, 96))), whole[:, 48:])


@pytest.mark.parametrize("name", ["gptq", "modelopt-nvfp4"])
def test_a_tools_own_file_stands_in_for_the_quantization_config(copy_of, name):
    folder = copy_of(name)
    if name == "gptq":  # AutoGPTQ's file, which names no method. auto-round does not write one.
        fields = json.loads((folder / "config.json").read_text())["quantization_config"]
        del fields["quant_method"]
        (folder / "quantize_config.json").write_text(json.dumps(fields))
    change_quantization(folder, None)
    assert open_checkpoint(folder).fingerprint() == open_checkpoint(FIXTURES / name).fingerprint()


def test_the_first_tools_kept_the_config_in_other_places(copy_of):
    awq, compressed = copy_of("awq"), copy_of("compressed-experts")
    change_quantization(awq, None)
    (awq / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 32, "version": "GEMM"}')
    config = compressed / "config.json"
    config.write_text(config.read_text().replace("quantization_config", "compression_config"))
    for folder in (awq, compressed):
        assert open_checkpoint(folder).fingerprint() == open_checkpoint(FIXTURES / folder.name).fingerprint()


def test_a_tools_file_beside_unquantized_weights_changes_nothing(tmp_path):
    before = open_checkpoint(make_checkpoint(tmp_path)).fingerprint()
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "marlin"}')
    checkpoint = open_checkpoint(tmp_path)
    assert (checkpoint.fingerprint(), checkpoint.is_quantized) == (before, False)


def test_what_only_a_tools_file_says_is_refused_too(copy_of):
    folder = copy_of("gptq")
    (folder / "quantize_config.json").write_text('{"is_marlin_format": true}')
    with pytest.raises(SetupError, match=r"quantize_config\.json: is_marlin_format is not supported"):
        open_checkpoint(folder)


def test_the_fingerprint_follows_what_changes_the_weights_and_nothing_else(copy_of):
    folder = copy_of("gptq")
    original = open_checkpoint(folder).fingerprint()
    change_quantization(folder, {"damp_percent": 0.5})
    rewrite(folder / FILE, {f"{DOWN}.input_scale": torch.tensor(3.0), f"{KEY}.k_scale": torch.tensor(2.0)})
    assert open_checkpoint(folder).fingerprint() == original
    change_quantization(folder, {"checkpoint_format": "gptq_v2"})
    second_version = open_checkpoint(folder).fingerprint()
    rewrite(folder / FILE, {f"{DOWN}.scales": 2 * load_file(folder / FILE)[f"{DOWN}.scales"]})
    assert len({original, second_version, open_checkpoint(folder).fingerprint()}) == 3


def filled(value):
    return lambda tensor: torch.full(tensor.shape, value).to(tensor.dtype)


@pytest.mark.parametrize(
    ("name", "suffix", "change", "cause"),
    [
        ("gptq", "qzeros", lambda _: None, "the tensor {}.qzeros is missing"),
        ("gptq", "scales", lambda old: old[:2], r"{}.scales has the shape \[2, 64\], .* needs \[3, 64\]"),
        ("gptq", "g_idx", lambda old: old.float(), "{}.g_idx is F32, but the config needs I32 or I64"),
        ("awq", "qweight", lambda old: old.T.contiguous(), r"{}.qweight has the shape \[8, 96\]"),
        ("fp8-blocks", "weight_scale_inv", lambda _: None, "{}.weight has no weight_scale or"),
        ("fp8-blocks", "weight", lambda old: old.float().to(torch.float8_e5m2), "{}.weight is F8_E5M2"),
        ("fp8-blocks", "weight", lambda old: old.float(), "{}.weight is F32, but the config needs F8_E4M3"),
        ("modelopt-nvfp4", "weight_scale_2", lambda _: None, "{}.weight_scale_2 is missing"),
        (
            "modelopt-nvfp4",
            "pre_quant_scale",
            lambda _: torch.ones(96),
            "{}.pre_quant_scale is not supported",
        ),
        ("compressed-packed", "weight_zero_point", lambda old: old[1:], "{}.weight_zero_point has the shape"),
        ("compressed-reordered", "weight_zero_point", lambda _: None, "{}.weight_zero_point is missing"),
        ("compressed-reordered", "weight_g_idx", lambda _: None, "{}.weight_g_idx is missing"),
        ("compressed-mxfp4", "v_input.weight", lambda _: torch.eye(2), "{}.v_input.weight is not supported"),
    ],
)
def test_a_companion_that_does_not_fit_is_named_from_the_header(copy_of, name, suffix, change, cause):
    file = copy_of(name) / FILE
    rewrite(file, {f"{DOWN}.{suffix}": change(load_file(file).get(f"{DOWN}.{suffix}"))})
    with pytest.raises(SetupError, match=cause.format(DOWN)):
        open_checkpoint(file.parent)


@pytest.mark.parametrize(
    ("name", "suffix", "change", "cause"),
    [
        ("gptq", "g_idx", filled(3), "{} has a g_idx that names the group 3, but its groups are 0 to 2"),
        ("gptq", "g_idx", filled(-1), "{} has a g_idx that names the group -1"),
        ("gptq", "bias", lambda _: torch.ones(64), "{} has a bias that is not all zeros"),
        ("awq", "scales", filled(float("inf")), "{} holds an infinity"),
        ("fp8-blocks", "weight", filled(float("nan")), "{} holds a NaN"),
        ("compressed-packed", "weight_shape", filled(2**40), r"{} has a weight_shape of \[1099"),
        ("compressed-mxfp4", "weight_scale", filled(255), "{} has a weight_scale that holds a NaN"),
        ("compressed-nvfp4", "weight_global_scale", filled(0), "{} has a weight_global_scale of 0"),
        ("modelopt-nvfp4", "weight_scale", filled(float("nan")), "{} has a weight_scale that holds a NaN"),
    ],
)
def test_a_value_that_is_out_of_range_is_named(copy_of, name, suffix, change, cause):
    file = copy_of(name) / FILE
    rewrite(file, {f"{DOWN}.{suffix}": change(load_file(file).get(f"{DOWN}.{suffix}"))})
    with pytest.raises(SetupError, match=cause.format(DOWN)):
        open_checkpoint(file.parent).fingerprint()


def test_quantized_tensors_that_nothing_describes_are_named(copy_of):
    folder = copy_of("compressed-mxfp4")
    change_quantization(folder, None)
    with pytest.raises(SetupError, match="weight_packed is U8, and no quantization_config describes it"):
        open_checkpoint(folder)


def test_a_matrix_that_the_model_does_not_use_is_not_checked(copy_of):
    folder = copy_of("awq")
    rewrite(folder / FILE, {"vision_tower.fc1.qweight": torch.zeros(3, dtype=torch.int32)})
    assert open_checkpoint(folder).fingerprint() == open_checkpoint(FIXTURES / "awq").fingerprint()
