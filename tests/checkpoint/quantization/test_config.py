import pytest

from shoal.checkpoint.quantization.config import read_quantization
from shoal.models.config import ModelConfig

GPTQ, AWQ = {"quant_method": "gptq", "bits": 4}, {"quant_method": "awq"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4}


def compressed(format_name="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128, **weights}}}
    return {"quant_method": "compressed-tensors", "format": format_name, "config_groups": groups}


def read(fields):
    return read_quantization(ModelConfig({"quantization_config": fields}))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"quant_method": "bitsandbytes"},
            "quant_method 'bitsandbytes' is not supported; these are: auto-round",
        ),
        ({"quant_method": "quark"}, "quant_method 'quark'"),
        ({"bits": 4}, "quant_method is missing"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype 'fp4'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size must be a list of two"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size must be a positive"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"format": "bitblas"}, "format 'bitblas'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation is not supported"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 7}}}, "bits 7 is not supported"),
        (GPTQ | {"dynamic": {"+:.*": {"adapter": {"rank": 8}}}}, "adapter is not supported"),
        (GPTQ | {"dynamic": {str(at): {"group_size": at} for at in range(1, 99)}}, "the limit is 64"),
        (AWQ | {"version": "GEMV"}, "version 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "backend 'llm-awq'"),
        (AWQ | {"bits": 8}, "bits 8 is not supported"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "packing_format 'auto_round:mlx'"),
        (AUTO_ROUND | {"backend": "auto_round:marlin"}, "backend 'auto_round:marlin'"),
        (AUTO_ROUND | {"data_type": "mx_int"}, "data_type 'mx_int'"),
        (compressed("marlin-24"), "format 'marlin-24'"),
        (compressed("dense"), "format 'dense'"),
        (compressed(type="float"), "type 'float'"),
        (compressed(strategy="attn_head"), "strategy 'attn_head'"),
        (compressed(dynamic=True), "dynamic quantization of weights"),
        (compressed("float-quantized", type="float"), "num_bits 4"),
        (compressed("nvfp4-pack-quantized", type="float"), "needs a group_size of 16"),
        (compressed("mxfp4-pack-quantized", type="float", symmetric=False), "floats with zero points"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (
            compressed() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
            "transform_config",
        ),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        ({"quant_algo": "NVFP4", "pre_quant_scale": True}, "pre_quant_scale"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(fields, cause):
    with pytest.raises(ValueError, match=f"^in quantization_config, .*{cause}"):
        read(fields)


def test_mlx_is_refused_by_name():
    with pytest.raises(ValueError, match="MLX"):
        read_quantization(ModelConfig({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}))


def test_options_that_leave_the_weights_as_they_are_stored_are_accepted():
    dense = {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}, "transform_config": {}}
    assert read(compressed(actorder="weight") | dense) == read(compressed())
    assert read(GPTQ | {"dynamic": {"-:.*gate": {}, "+:.*head": {"bits": 16}}}) == read(GPTQ)
    assert read({"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {}}) == ()
