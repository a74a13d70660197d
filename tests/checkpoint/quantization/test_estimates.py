"""Sizes from a config alone, beside those that the tools' own files give."""

import pytest

from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.quantization.config import find_quantization
from shoal.checkpoint.quantization.estimates import EstimatedWeights
from tests.checkpoints import make_checkpoint
from tests.quantized_checkpoints import FIXTURES, open_checkpoint

MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
GPTQ = {"quant_method": "gptq", "bits": 8, "group_size": 16}
# The tiny Qwen3-VL's weights in these parts.
TABLE, ATTENTION, MLP = 320 * 64, 2 * (64 + 32) * 64, 3 * 112 * 64


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.iterdir()))
def test_the_config_gives_the_sizes_that_the_headers_give(name):
    checkpoint = open_checkpoint(FIXTURES / name)
    estimate = EstimatedWeights(checkpoint.spec, find_quantization(FIXTURES / name))
    assert estimate.size == checkpoint.size
    # AutoRound's configs say float16 of tensors in bfloat16, so the floats' names may differ.
    assert (estimate.sizes_by_format - checkpoint.sizes_by_format).keys() <= {"F16", "BF16"}


@pytest.mark.parametrize(
    ("fields", "in_floats"),
    [
        (MODELOPT, TABLE),
        (
            MODELOPT | {"ignore": ["lm_head", "model.language_model.layers.1.self_attn*"]},
            2 * TABLE + ATTENTION,
        ),
        (MODELOPT | {"exclude_modules": ["re:.*mlp"]}, TABLE + 2 * MLP),
        ({"quant_method": "fp8", "modules_to_not_convert": ["model.layers.*.mlp"]}, 2 * TABLE + 2 * MLP),
        ({"quant_method": "fp8", "modules_to_not_convert": ["mlp.gate", "layers.10"]}, 2 * TABLE),
        (GPTQ | {"lm_head": True, "dynamic": {r"-:.*\.0\.": {}}}, TABLE + ATTENTION + MLP),
    ],
)
def test_what_a_config_leaves_out_stays_in_floats(tmp_path, fields, in_floats):
    estimate = EstimatedWeights(read_spec(make_checkpoint(tmp_path, "qwen3_vl")), fields)
    norms = 5 * 64 + 4 * 16
    assert estimate.sizes_by_format["F32"] == 4 * (in_floats + norms)


@pytest.mark.parametrize(("ignore", "message"), [(["re:("], "not a regular expression"), ("a", "list of")])
def test_a_bad_ignore_list_is_named(tmp_path, ignore, message):
    with pytest.raises(ValueError, match=message):
        EstimatedWeights(read_spec(make_checkpoint(tmp_path)), MODELOPT | {"ignore": ignore})
