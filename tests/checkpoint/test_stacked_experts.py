"""A stack of experts, in each of its layouts, is the same model as the separate experts."""

import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from shoal.checkpoint.quantized_matrix import as_tensor
from shoal.checkpoint.tensors import Cut
from shoal.common.errors import SetupError
from tests.checkpoints import make_checkpoint, rewrite
from tests.quantized_checkpoints import change_quantization, open_checkpoint

EXPERTS = "model.layers.0.mlp.experts"
GATE_UP, DOWN = f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"
UP = f"{EXPERTS}.2.up_proj.weight"


def stack_experts(folder, transposed=False, interleaved=False):
    """Returns the separate tensors that were there."""
    file = folder / "model.safetensors"
    separate = {name: each for name, each in load_file(file).items() if name.startswith(EXPERTS)}
    changes, count = dict.fromkeys(separate), sum(name.endswith("down_proj.weight") for name in separate)
    for kind, suffix in (("weight", ""), ("bias", "_bias")):
        if f"{EXPERTS}.0.down_proj.{kind}" in separate:
            gate, up, down = (
                torch.stack([separate[f"{EXPERTS}.{number}.{matrix}_proj.{kind}"] for number in range(count)])
                for matrix in ("gate", "up", "down")
            )
            gate_up = torch.stack([gate, up], 2 if interleaved else 1).flatten(1, 2)
            for name, stack in ((GATE_UP, gate_up), (DOWN, down)):
                changes[name + suffix] = stack.transpose(1, -1).contiguous() if transposed else stack
    rewrite(file, changes)
    return separate


@pytest.mark.parametrize("inner", [32, 64, 40])  # At the first two sizes, one of the matrices is square.
@pytest.mark.parametrize(
    ("family", "transposed"), [("qwen3_moe", False), ("qwen3_vl_moe", True), ("gpt_oss", True)]
)
def test_a_stack_has_the_values_and_the_fingerprint_of_separate_experts(tmp_path, family, transposed, inner):
    make_checkpoint(
        tmp_path, family, num_hidden_layers=1, moe_intermediate_size=inner, intermediate_size=inner
    )
    fingerprint = open_checkpoint(tmp_path).fingerprint()
    separate = stack_experts(tmp_path, transposed, interleaved=family == "gpt_oss")
    assert open_checkpoint(tmp_path).fingerprint() == fingerprint
    checkpoint = open_checkpoint(tmp_path)
    for name, tensor in separate.items():
        assert np.array_equal(checkpoint.read(name), tensor), name
    assert checkpoint.fingerprint() == fingerprint
    for cut in (Cut(0, 8, 24), Cut(1, 16, 48)):
        assert np.array_equal(checkpoint.read_cut(UP, cut), cut.of(separate[UP].numpy()))


@pytest.mark.parametrize("transposed", [False, True])
def test_reading_an_expert_reads_no_other(tmp_path, monkeypatch, transposed):
    separate = stack_experts(make_checkpoint(tmp_path, "qwen3_vl_moe"), transposed)
    checkpoint, counts, preadv = open_checkpoint(tmp_path), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(preadv(*arguments)) or counts[-1])
    checkpoint.read(UP)
    assert sum(counts) == separate[UP].nbytes * (2 if transposed else 1)  # A transposed row has the gate too.


def stack_in_fp8(folder, block, transposed=False):
    """Returns the weights that the stack of gates and ups stands for."""
    stack_experts(folder, transposed)
    stored, changes, weights = load_file(folder / "model.safetensors"), {}, {}
    for name in (GATE_UP, DOWN):
        experts, rows, columns = stored[name].shape
        scales = torch.rand(experts, -(-rows // block), -(-columns // block)) + 0.5
        changes |= {name: stored[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        spread = scales.repeat_interleave(block, 1).repeat_interleave(block, 2)[:, :rows, :columns]
        weights[name] = changes[name].float() * spread
    rewrite(folder / "model.safetensors", changes)
    change_quantization(folder, {"quant_method": "fp8", "weight_block_size": [block, block]})
    return weights[GATE_UP].mT if transposed else weights[GATE_UP]


@pytest.mark.parametrize("transposed", [False, True])
def test_fp8_scales_are_unstacked_with_their_weights(tmp_path, transposed):
    weights = stack_in_fp8(
        make_checkpoint(tmp_path, "qwen3_vl_moe", moe_intermediate_size=48), 24, transposed
    )
    assert np.array_equal(as_tensor(open_checkpoint(tmp_path).read(UP)), weights[2, 48:])


def test_a_block_of_fp8_that_has_both_gates_and_ups_is_refused(tmp_path):
    stack_in_fp8(make_checkpoint(tmp_path, "qwen3_vl_moe", moe_intermediate_size=24), 32)
    with pytest.raises(SetupError, match="blocks of 32 rows do not divide an expert's 24 gates"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (GATE_UP, torch.ones(11, 80, 64), "but the config has 12 experts"),
        (GATE_UP, torch.ones(()), "but the config has 12 experts"),
        (GATE_UP, torch.ones(12, 81, 64), "has 81 rows for each expert"),
        (GATE_UP, torch.ones(12, 82, 64), r"gate_up_proj has the shape \[41, 64\], but .* \[40, 64\]"),
        (GATE_UP, torch.ones(12), r"gate_up_proj has the shape \[\]"),
        (GATE_UP, torch.ones(12, 80, 64).to(torch.float8_e5m2), r"\(F8_E5M2\) is not supported"),
        (GATE_UP, torch.ones(12, 80, 64).to(torch.float8_e4m3fn), "no quantization_config describes it"),
        (f"{DOWN}_offsets", torch.ones(12, 64), r"down_proj_offsets \(F32\) is not supported"),
        (DOWN, None, "missing the tensor model.layers.0.mlp.experts.0.down_proj.weight"),
        (DOWN, torch.full((12, 64, 40), torch.nan), "down_proj holds a NaN"),
    ],
)
def test_a_stack_that_does_not_fit_is_refused(tmp_path, name, tensor, cause):
    stack_experts(make_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=1))
    rewrite(tmp_path / "model.safetensors", {name: tensor})
    with pytest.raises(SetupError, match=cause):
        open_checkpoint(tmp_path).fingerprint()
