"""Variants that the tools behind the fixtures do not write. Each is written here from its definition."""

import json

import numpy as np
import pytest
import torch

from shoal.common.errors import SetupError
from tests.checkpoints import make_checkpoint, rewrite
from tests.quantized_checkpoints import change_quantization, open_checkpoint

DOWN, OUTPUTS, INPUTS = "model.layers.0.mlp.down_proj", 64, 112


@pytest.fixture
def decode(tmp_path):
    """Replaces one matrix of an unquantized checkpoint, and reads it."""

    def read(config, **tensors):
        changes = {f"{DOWN}.{suffix}": tensor for suffix, tensor in {"weight": None, **tensors}.items()}
        rewrite(make_checkpoint(tmp_path) / "model.safetensors", changes)
        change_quantization(tmp_path, config)
        return open_checkpoint(tmp_path).read(f"{DOWN}.weight")

    torch.manual_seed(0)
    return read


def pack(codes, bits):
    """Along each row, lowest bits first."""
    size = -(-codes.shape[1] * bits // 32) * 4
    numbers = [sum(code << bits * at for at, code in enumerate(row)) for row in codes.tolist()]
    stream = bytearray().join(number.to_bytes(size, "little") for number in numbers)
    return torch.frombuffer(stream, dtype=torch.int32).reshape(len(codes), -1)


def compressed(format_name, *weights):
    groups = {f"group_{at}": {"targets": ["Linear"], "weights": each} for at, each in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "format": format_name, "config_groups": groups}


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("version", "stored_less"), [("gptq", 1), ("gptq_v2", 0)])
def test_gptq_with_reordered_inputs_a_short_group_and_a_bias_of_zeros(decode, bits, version, stored_less):
    codes, zeros = torch.randint(2**bits, (OUTPUTS, INPUTS)), torch.randint(2**bits, (4, OUTPUTS))
    zeros[0, :2] = torch.tensor([0, 2**bits - 1])
    scales, groups = torch.randn(4, OUTPUTS).half(), torch.randperm(INPUTS) // 32
    # GPTQModel subtracts from whole words, so the zero point of 0 above borrows from its neighbour.
    qzeros = pack(zeros, bits) - pack(torch.full_like(zeros, stored_less), bits)
    if bits == 3:
        qzeros = pack((zeros - stored_less) % 8, bits)
    matrix = decode(
        {
            "quant_method": "gptq",
            "bits": bits,
            "group_size": 32,
            "desc_act": True,
            "checkpoint_format": version,
        },
        qweight=pack(codes, bits).T.contiguous(),
        qzeros=qzeros,
        scales=scales,
        g_idx=groups.int(),
        bias=torch.zeros(OUTPUTS).half(),
    )
    assert np.array_equal(matrix.dequantize(), (codes - zeros[groups].T) * scales[groups].T.float())


@pytest.mark.parametrize(
    ("config", "suffix", "shape", "block"),
    [
        ({"quant_method": "fp8"}, "weight_scale", (), (OUTPUTS, INPUTS)),
        ({"quant_method": "fp8"}, "weight_scale", (OUTPUTS,), (1, INPUTS)),
        ({"quant_method": "fp8", "weight_block_size": [48, 32]}, "weight_scale_inv", (2, 4), (48, 32)),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale_inv", (1, 1), (128, 128)),
        ({"quant_method": "fbgemm_fp8"}, "weight_scale", (OUTPUTS, 1), (1, INPUTS)),
        ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "weight_scale", (OUTPUTS,), (1, INPUTS)),
    ],
)
def test_fp8_by_tensor_channel_and_ragged_block(decode, config, suffix, shape, block):
    codes, scales = (100 * torch.randn(OUTPUTS, INPUTS)).clamp(-448, 448), torch.rand(shape)
    codes = codes.to(torch.float8_e4m3fn)
    spread = torch.kron(scales.reshape(-(-OUTPUTS // block[0]), -1), torch.ones(block))[:OUTPUTS, :INPUTS]
    matrix = decode(config, weight=codes, **{suffix: scales})
    assert np.array_equal(matrix.dequantize(), codes.float() * spread)


def test_the_smallest_mxfp4_exponents_are_exact(decode):
    exponents = torch.tensor([0, 1, 2, 254], dtype=torch.uint8).repeat(OUTPUTS, 1)
    halves = torch.full((OUTPUTS, INPUTS // 2), 0x11, dtype=torch.uint8)
    config = compressed("mxfp4-pack-quantized", {"type": "float", "num_bits": 4, "group_size": 32})
    matrix = decode(config, weight_packed=halves, weight_scale=exponents)
    assert matrix.dequantize()[0, ::32].tolist() == [2.0**-128, 2.0**-127, 2.0**-126, 2.0**126]


def test_early_compressed_tensors_have_unpacked_zero_points_and_an_unset_order(decode):
    codes, zeros = torch.randint(-8, 8, (OUTPUTS, INPUTS)), torch.randint(-8, 8, (OUTPUTS, 1))
    scales = torch.rand(OUTPUTS, 1).half()
    matrix = decode(
        compressed("pack-quantized", {"num_bits": 4, "strategy": "channel", "symmetric": False}),
        weight_packed=pack(codes + 8, 4),
        weight_shape=torch.tensor([OUTPUTS, INPUTS]),
        weight_scale=scales,
        weight_zero_point=zeros.to(torch.int8),
        weight_g_idx=torch.full((INPUTS,), -1, dtype=torch.int32),
    )
    assert np.array_equal(matrix.dequantize(), (codes - zeros) * scales.float())


@pytest.mark.parametrize("code", [8, -9])
def test_a_byte_that_is_too_large_for_its_bits_is_refused(decode, code):
    codes = torch.full((OUTPUTS, INPUTS), code, dtype=torch.int8)
    with pytest.raises(SetupError, match=f"{DOWN} has a code that does not fit in 4 bits"):
        decode(compressed("int-quantized", {"num_bits": 4}), weight=codes, weight_scale=torch.ones(1))


def test_tensors_that_fit_two_groupings_are_refused(decode):
    config = compressed("int-quantized", {"group_size": 64}, {"group_size": 56})
    codes = torch.ones(OUTPUTS, INPUTS, dtype=torch.int8)
    with pytest.raises(SetupError, match=f"{DOWN} fit more than one"):
        decode(config, weight=codes, weight_scale=torch.ones(OUTPUTS, 2))


def test_modelopt_may_mix_its_algorithms(decode, tmp_path):
    layers = {"a": {"quant_algo": "NVFP4", "group_size": 16}, DOWN: {"quant_algo": "FP8"}}
    fields = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(fields))
    codes = torch.ones(OUTPUTS, INPUTS).to(torch.float8_e4m3fn)
    assert (decode(None, weight=codes, weight_scale=torch.tensor(3.0)).dequantize() == 3).all()


def test_codes_that_were_widened_without_their_scales_are_refused(decode):
    with pytest.raises(SetupError, match=f"{DOWN}.weight is F32, but the config needs F8_E4M3"):
        decode({"quant_method": "fp8"}, weight=torch.ones(OUTPUTS, INPUTS), weight_scale=torch.tensor(3.0))
