"""Whole steps in bfloat16, at awkward sizes, that between them launch every kernel.

Without a card, each launch is checked for stray accesses and races (see checkers/), and the small steps are
replayed by a simulated card. Recording its graphs also runs each kernel on a step that is all padding.
"""

from functools import cache

import numpy as np
import pytest
import torch

from shoal.worker.engine.step import NO_ADAPTER, Draw, Sampling, Scoring
from shoal.worker.kernels.triton import progress
from shoal.worker.kernels.triton.products import tiles
from tests.adapters import make_adapter
from tests.checkpoints import make_checkpoint
from tests.embedders import make_embedder
from tests.worker.kernels.triton.checkers.inventory import launched_kernels
from tests.worker.kernels.triton.checkers.simulated_card import serve_on_simulated_card
from tests.worker.kernels.triton.test_encoders import vectors_of
from tests.worker.models.driving import Feed, forward, open_runner, random_tokens
from tests.worker.models.test_decoder import ODD

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("poisoned_memory")]

ONE_LAYER = {"num_hidden_layers": 1}
# Every row takes every expert, since rounding would turn a close choice.
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 70}
HYBRID = {"num_hidden_layers": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
ODD_ENCODER = {"hidden_size": 62, "num_attention_heads": 2, "intermediate_size": 101}
FP8_WITH_SLOTS = {"quantize": "fp8", "adapter_slots": 2, "max_adapter_rank": 9}
ROOM_FOR_EXPERTS = {"adapter_slots": 2, "max_adapter_rank": 9, "max_expert_rank": 9}
# Each has a family, its sizes, the worker's settings, and the most relative error in a row of logits.
SCENARIOS = {
    "dense": ("llama", ODD | ONE_LAYER, {}, 0.04),
    "experts": ("qwen3_moe", ODD | ONE_LAYER | EXPERTS, {}, 0.04),
    "experts of 4 bits": ("qwen3_moe", ONE_LAYER | EXPERTS, {"quantize": "int4"}, 0.04),
    "FP8, whose rows the reference does not round, and an adapter": ("llama", ONE_LAYER, FP8_WITH_SLOTS, 0.2),
    "adapted experts": ("qwen3_moe", ODD | ONE_LAYER | EXPERTS, ROOM_FOR_EXPERTS, 0.04),
    "deterministic": ("llama", ODD | ONE_LAYER, {"deterministic": True, "kv_cache_dtype": "fp8"}, 0.08),
    "hybrid": ("qwen3_5_text", HYBRID, {}, 0.04),
    "latents": ("deepseek_v3", ONE_LAYER, {"kv_cache_dtype": "int8"}, 0.04),
    "fp8 cache": ("llama", ODD | ONE_LAYER, {"kv_cache_dtype": "fp8"}, 0.04),
    "an encoder": ("bert", ONE_LAYER | ODD_ENCODER, {"context_length": 8}, 0.04),
}

TOKENS, LONG, SHORT = random_tokens(150, 300), [7, 2, 9, 0, 4, 11, 5, 8, 6], [3]
STEPS = [
    [Feed(TOKENS[:131], 0, LONG, [0, 64, 130]), Feed(TOKENS[140:143], 0, SHORT, [2])],  # too large to replay
    [Feed(TOKENS[131:134], 131, LONG), Feed(TOKENS[143:145], 3, SHORT, [1])],  # with rows of padding
    [Feed([-1], 134, LONG)],  # So few rows that programs split the keys.
]
# Only one token is allowed, so both back ends go on with the same one.
DRAW = Draw(
    Sampling(0.7, top_p=0.9, presence_penalty=1),
    scoring=Scoring(2),
    history=np.int32([5, 9]),
    allowed=np.int32([1 << 9]),
)


def logits_of_steps(runner, adapter):
    if runner.pooling:
        return np.concatenate([vectors_of(runner, 7, 1, 8), vectors_of(runner, 2, 3)])
    if adapter:
        runner.load_adapter(1, runner.open_adapter(adapter))
    found = []
    for first, *others in STEPS:
        forward(runner, first._replace(adapter_slot=1 if adapter else NO_ADAPTER), *others)
        found.extend(logits := runner.logits())
        assert runner.sample([DRAW] * len(logits))().tokens == [9] * len(logits)
    return np.array(found)


@pytest.fixture(scope="module")
def errors_of(tmp_path_factory, place):
    """Runs a scenario once, whichever test asks first."""

    @cache
    def errors_of(scenario):
        family, sizes, settings, _ = SCENARIOS[scenario]
        folder, adapter = tmp_path_factory.mktemp("model"), None
        if family == "bert":
            make_embedder(folder, **sizes)
        else:
            make_checkpoint(folder, family, dtype=torch.bfloat16, **sizes)
        if "adapter_slots" in settings:
            adapter = make_adapter(tmp_path_factory.mktemp("adapter"), folder, rank=9, strength=1)
        shared = {name: settings[name] for name in ("quantize", "kv_cache_dtype") if name in settings}
        expected = logits_of_steps(open_runner(folder, "reference", **shared), adapter)
        with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
            patch.setattr(progress, "_MARKED_ROWS", 100)
            if place == "cpu":
                serve_on_simulated_card(patch)
            patch.setattr(tiles, "_DECODING_ROWS", 128)
            runner = open_runner(
                folder, "triton", device=place, dtype="bfloat16", max_step_tokens=8, **settings
            )
            assert "bfloat16" in runner.description
            found = logits_of_steps(runner, adapter)
        return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)

    return errors_of


@pytest.mark.filterwarnings("ignore:All-NaN")  # of rows of padding
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_steps_in_bfloat16_are_near_the_reference_in_float32(errors_of, scenario):
    assert errors_of(scenario).max() < SCENARIOS[scenario][-1]


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_the_scenarios_launch_every_kernel(errors_of, checked_interpreter):
    if checked_interpreter is None:
        pytest.skip("only the interpreter's launches are checked")
    for scenario in SCENARIOS:
        errors_of(scenario)
    launched = {function.__name__ for function in checked_interpreter.launched}
    assert launched == launched_kernels(), "a new kernel needs a scenario that launches it"
