"""What Triton's compiler and ptxas make of the kernels, at real models' sizes. This needs no card."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.worker.kernels.triton.compiling import MODELS

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}  # for one program
REGISTERS = 1 << 16  # for all the programs on one processor
EVERYDAY = [(90, "llama-8b"), (90, "llada2-mini"), (90, "qwen3.5-27b")]
OTHERS = [(90, name) for name in MODELS if (90, name) not in EVERYDAY]
ON_EVERY_CARD = [*(name for _, name in EVERYDAY), "gemma4-26b", "deepseek-v3"]
OTHERS += [(capability, name) for capability in (80, 89, 120) for name in ON_EVERY_CARD]


def expected_attention_kernels(model):
    """Each kind of attention layer has one for wide tiles, and one for narrow ones."""
    if model.partition("/")[0] == "deepseek-v3":  # Its 128 heads fill a wide tile with one row.
        return 1
    return 4 if "sliding_attention" in MODELS[model].get("layer_types", ()) else 2


@cache
def compiled(capability, *models):
    command = [sys.executable, "-m", "tests.worker.kernels.triton.compiling", str(capability), *models]
    lines = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[4])
    return list(map(json.loads, lines.splitlines()))


@pytest.mark.parametrize(
    ("capability", "model"), [*EVERYDAY, *(pytest.param(*each, marks=pytest.mark.gpu) for each in OTHERS)]
)
@pytest.mark.slow
def test_kernels_compile_before_serving_and_fit_the_card(capability, model):
    together = [name for _, name in EVERYDAY] if (capability, model) in EVERYDAY else [model]
    kernels = [each for each in compiled(capability, *together) if each["model"] == model]
    products = [each for each in kernels if each["kernel"] in ("_attend", "_grouped_product")]
    decoding = [each for each in kernels if each["kernel"] == "_decoding_product"]
    has_experts = "num_experts" in MODELS[model] or "num_local_experts" in MODELS[model]
    assert len(products) == expected_attention_kernels(model) + (4 if has_experts and not decoding else 0)
    assert bool(decoding) == model.endswith("quantized")
    assert any(each["kernel"] == "_recur" for each in kernels) == ("linear_num_key_heads" in MODELS[model])
    assert all(kernel["tensor_cores"] for kernel in decoding)
    for kernel in kernels:
        assert not kernel["serving"], f"a request would wait for the compiler: {kernel}"
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        assert not kernel["spilled"], kernel
        assert kernel["kernel"] != "_recur" or kernel["overlaps"], (
            f"each token would wait for its loads: {kernel}"
        )
    if MODELS[model]["dtype"] != "float32":
        for kernel in products:
            assert (kernel["tensor_cores"], kernel["prefetches"], kernel["narrow_loads"]) == (
                True,
                True,
                0,
            ), kernel
            if capability == 90 and 3 * 32 * kernel["warps"] * kernel["registers"] > REGISTERS:
                assert kernel["overlaps"], f"too few programs fit to hide each other's loads: {kernel}"
