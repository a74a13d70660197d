"""What Triton's compiler, ptxas and Triton's launcher make of the kernels, at real models' sizes.

This needs no card. compiling.py says how, and what a case is.
"""

import json
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from tests.worker.kernels.triton.checkers.inventory import launched_kernels
from tests.worker.kernels.triton.checkers.stub_libcuda import CARDS
from tests.worker.kernels.triton.real_models import MODELS

pytestmark = pytest.mark.slow

REGISTERS = 1 << 16  # for all the programs on one processor
MOST_VARIANTS = 30  # of one kernel in one model. A worker's first start waits for each to compile.

GENERATIONS = (80, 89, 90, 100)
# These launch every kernel between them.
ON_EVERY_CARD = ["small qwen3-next", "small deepseek-v3/fp8 blocks/adapters", "small gpt-oss/mxfp4"]
ON_EVERY_CARD += ["small llama/int4/fp8 cache/deterministic/adapters", "minilm"]
EVERYDAY = ["90/llama-8b", "90/llama-8b/no graphs", "90/llama-8b/adapters", "90/llada2-mini"]
EVERYDAY += [f"{capability}/{case}/sampled" for capability in GENERATIONS for case in ON_EVERY_CARD]

OTHERS = [f"90/{name}" for name in MODELS if not name.startswith("small") and f"90/{name}" not in EVERYDAY]
OTHERS += ["90/small qwen3-30b/every form", "90/small gpt-oss/mxfp4/adapters"]
OTHERS += [
    f"{capability}/{case}"
    for capability in CARDS
    for case in ("small llama/int4", "small llama/int8", "small llama/fp8", "small deepseek-v3/deterministic")
]
OTHERS += [f"{capability}/llama-8b/{each}" for capability in CARDS for each in ("deterministic", "no tuning")]
OTHERS += [f"90/{name}/int8 cache" for name in ("gemma3-4b", "gpt2", "qwen2-7b-float16")]
OTHERS += [
    f"90/{name}/{each} cache"
    for name in ("llama-8b", "gemma4-e2b", "deepseek-v3")
    for each in ("int8", "fp8", "float16", "float32")
]
OTHERS += [f"{capability}/llama-8b/fp8 cache" for capability in (80, 89, 100)]
OTHERS += [f"{capability}/{case}" for capability in CARDS for case in ON_EVERY_CARD]
OTHERS += [
    f"{capability}/{name}"
    for capability in sorted(CARDS.keys() - {90})
    for name in ("llama-8b", "llada2-mini", "qwen3.5-27b", "gemma4-26b", "deepseek-v3")
]
OTHERS += [
    f"{capability}/{case}"
    for capability in CARDS
    for case in (
        "small llama/int4/adapters",
        "small llama/fp8 blocks/adapters",
        "small llama/int4/adapters/no graphs",
    )
]
OTHERS += [
    f"90/{name}/adapters" for name in ("qwen2-7b-float16", "odd-float32", "qwen3.5-27b", "deepseek-v3")
]
OTHERS += [f"{capability}/bge-reranker/deterministic" for capability in CARDS]


@cache
def compiled(*cases):
    command = [sys.executable, "-m", "tests.worker.kernels.triton.compiling", *cases]
    lines = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[4])
    return list(map(json.loads, lines.splitlines()))


def everyday_kernels(capability):
    """One process for each generation, since a single one for all would come close to a test's time limit."""
    return compiled(*(case for case in EVERYDAY if case.startswith(f"{capability}/")))


@pytest.mark.parametrize("case", [*EVERYDAY, *(pytest.param(each, marks=pytest.mark.gpu) for each in OTHERS)])
def test_kernels_compile_before_serving_and_fit_the_card(case):
    capability, model, *_ = case.split("/")
    together = everyday_kernels(capability) if case in EVERYDAY else compiled(case)
    kernels = [each for each in together if each["case"] == case]
    variants = Counter(each["kernel"] for each in kernels)
    assert max(variants.values()) <= MOST_VARIANTS or "every form" in case, variants
    assert any(kernel["multiplies"] for kernel in kernels)
    for kernel in kernels:
        assert kernel["target"] == capability, kernel
        assert not kernel["serving"], f"a request would wait for the compiler: {kernel}"
        assert kernel["shared"] <= CARDS[int(capability)].shared_bytes, kernel
        assert not kernel["spilled"], kernel
        if kernel["kernel"] == "_recur":
            assert kernel["overlaps"], f"each token would wait for its loads: {kernel}"
        if kernel["multiplies"] and MODELS[model]["dtype"] != "float32":
            assert_is_a_fast_product(kernel)


def assert_is_a_fast_product(kernel):
    assert kernel["tensor_cores"], kernel
    if kernel["kernel"] == "_attend" and "no tuning" in kernel["case"]:  # It loads nothing ahead, by design.
        return
    if kernel["kernel"] == "_expand":  # Its loop usually has one turn, and so nothing to load ahead.
        assert not kernel["narrow_loads"], kernel
        return
    assert kernel["prefetches"], kernel
    assert kernel["prefetches_codes"] or not kernel["has_codes"], kernel
    assert kernel["has_scales"] or not kernel["narrow_loads"], kernel
    if kernel["target"] == "90" and 3 * 32 * kernel["warps"] * kernel["registers"] > REGISTERS:
        assert kernel["overlaps"], f"too few programs fit to hide each other's loads: {kernel}"


@pytest.mark.parametrize("capability", GENERATIONS)
def test_every_kernel_is_compiled_and_launched_for_each_generation(capability):
    kernels = everyday_kernels(capability)
    launched, unused = {each["kernel"] for each in kernels}, {"_round_rows"} if capability < 89 else set()
    assert launched == launched_kernels() - unused, (
        "a new kernel needs a case in ON_EVERY_CARD that launches it"
    )
    assert any(each["fp8_products"] for each in kernels) == (capability >= 89)


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["int4", "fp8", "fp8 blocks", "deterministic", "int4/adapters"])
@pytest.mark.parametrize("capability", CARDS)
def test_tuning_launches_the_tiles_that_fit_and_leaves_none_to_compile(capability, weights):
    plain, tuned = (
        [
            each
            for each in compiled(f"{capability}/small llama/{weights}{more}")
            if each["kernel"] == "multiply"
        ]
        for more in ("", "/every tile")
    )
    assert len(tuned) > 2 * len(plain)
    for kernel in tuned:
        assert not kernel["serving"], kernel
        assert_is_a_fast_product(kernel)
