"""Every family against the reference back end: prefill in chunks, decoding, and recorded steps."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.weights import Checkpoint
from shoal.common.settings import WorkerSettings
from shoal.models.families import FAMILIES
from shoal.worker.engine.step import NO_STATE
from shoal.worker.runner.backends import open_backend
from shoal.worker.runner.decoder import Decoder
from tests.checkpoints import make_checkpoint, rewrite, tiny_config
from tests.quantized import RandomQuantizedWeights
from tests.worker.models.driving import Feed, make_step, random_tokens

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("poisoned_memory")]

TOKENS = random_tokens(90, 320)
LONG, SHORT = [7, 2, 9, 0, 4], [3]  # pages
# Each sequence has its feed, the state slot that it starts from, and the slots to write, by row.
STEPS = [
    # Too large for a recording: narrow tiles beside wide ones.
    [
        (Feed(TOKENS[80:83], 0, SHORT, []), NO_STATE, {2: 1}),
        (Feed(TOKENS[:66], 0, LONG, [0, 65]), NO_STATE, {65: 2}),
    ],
    # A recording with padding: a second chunk, guesses that each keep a state, and a new sequence.
    [
        (Feed(TOKENS[83:85], 3, SHORT), 1, {0: 1, 1: 3}),
        (Feed(TOKENS[66:73], 66, LONG, [6]), 2, {6: 2}),
        (Feed([9], 0, [1]), NO_STATE, {}),
    ],
    # So few rows that programs split the keys. The second goes back to the state before a rejected guess.
    [(Feed([5], 73, LONG), 2, {0: 0})],
    [(Feed([6], 4, SHORT), 1, {0: 1})],
]

ONE_LAYER = {"num_hidden_layers": 1}
FEW_HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
EVERYDAY = {
    "a hybrid": ("qwen3_5_text", {"num_hidden_layers": 2, **FEW_HEADS}),
    "sinks": ("gpt_oss", {**ONE_LAYER, "num_local_experts": 2}),
    "latents": ("deepseek_v3", ONE_LAYER),
}
OTHERS = {name: (name, {}) for name in FAMILIES if "mask_token_id" not in tiny_config(name)}
OTHERS |= {
    f"{name}, float16": (name, {"dtype": torch.float16})
    for name in ("gemma4_text", "deepseek_v3", "lfm2", "ministral3")
}
OTHERS["qwen3_5_text, float16"] = ("qwen3_5_text", {"dtype": torch.float16, "num_hidden_layers": 2})
# With these, the layers' tiles differ, or one row's heads take several programs.
OTHERS["heads of 256 and 512"] = (
    "gemma4",
    {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 8},
)
OTHERS["latents of 512, for 48 heads"] = (
    "deepseek_v3",
    {
        **ONE_LAYER,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "num_attention_heads": 48,
        "num_key_value_heads": 48,
    },
)
OTHERS["memories of 128 by 24"] = (
    "qwen3_5_text",
    {"num_hidden_layers": 2, **FEW_HEADS, "linear_key_head_dim": 128, "linear_value_head_dim": 24},
)
OTHERS["512 experts"] = ("qwen3_moe", {**ONE_LAYER, "num_experts": 512, "num_experts_per_tok": 2})


def logits_of_steps(name, place, spec, weights, cache_type=None):
    settings = WorkerSettings(
        backend=name, device=place, threads=1, max_step_tokens=16, kv_cache_dtype=cache_type
    )
    backend, found = open_backend(spec, settings), []
    executor = backend.executor(Decoder(spec, weights, backend.store()), [10] * len(spec.windows), 4)
    for sequences in STEPS:
        step = make_step(*(feed for feed, _, _ in sequences), groups=len(spec.windows))
        if spec.recurrent:
            sources = [source for _, source, _ in sequences]
            targets = [
                slots.get(at, NO_STATE) for feed, _, slots in sequences for at in range(len(feed.tokens))
            ]
            step = replace(step, state_sources=np.int32(sources), state_targets=np.int32(targets))
        executor.forward(step)
        found.extend(executor.logits())
    return np.array(found)


def assert_matches_the_reference(place, spec, weights, tolerance, cache_type=None):
    expected = logits_of_steps("reference", "cpu", spec, weights, cache_type)
    found = logits_of_steps("triton", place, spec, weights, cache_type)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, equal_nan=False)


def shrink_queries(file):
    """Gemma 4 leaves the scale of its scores to the norms' weights, and random ones are near 1.

    Heads of 512 would then have scores near 100, whose rounding to float32 alone takes up the tolerance.
    """
    norms = {name: weights for name, weights in load_file(file).items() if "q_norm" in name}
    rewrite(file, {name: weights * 2 / len(weights) ** 0.5 for name, weights in norms.items()})


@pytest.mark.parametrize("case", [*EVERYDAY, *(pytest.param(each, marks=pytest.mark.gpu) for each in OTHERS)])
def test_a_family_matches_the_reference(tmp_path, place, case):
    family, sizes = (EVERYDAY | OTHERS)[case]
    spec = read_spec(make_checkpoint(tmp_path, family, **sizes))
    if "global_head_dim" in sizes:
        shrink_queries(tmp_path / "model.safetensors")
    assert_matches_the_reference(place, spec, Checkpoint(tmp_path, spec), 0.05 if "dtype" in sizes else 2e-4)


@pytest.mark.parametrize(
    "case",
    [
        EVERYDAY["sinks"],
        *(
            pytest.param((each, {}), marks=pytest.mark.gpu)
            for each in ("gemma4", "qwen3_next", "deepseek_v3")
        ),
    ],
    ids=lambda case: case[0],
)
def test_a_quantized_family_matches_the_reference(tmp_path, place, case):
    spec = read_spec(make_checkpoint(tmp_path, case[0], **case[1]))
    weights = RandomQuantizedWeights(spec, ["MXFP4", "Q8_0", None])
    assert_matches_the_reference(place, spec, weights, 2e-4, "float32")
