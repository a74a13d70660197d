"""Tiny models give the same answers on an emulated ARM processor as on the host. See scripts/test_arm.sh.

    python -m tests.arm.tiny_models FOLDER                 # on the host: writes the models and their answers
    TINY_MODELS=FOLDER pytest tests/arm/tiny_models.py     # under the emulator, which has no torch

This file's name keeps it out of `make test`.
"""

import os
import pickle
import platform
import sys
from pathlib import Path

import numpy as np
import pytest

from shoal.worker.engine.step import Draw, Sampling, Scoring
from tests.worker.models.driving import Feed, all_logits, forward, open_runner, random_tokens

# A family, the type of its weights, and the worker's settings.
MODELS = {
    "bfloat16": ("llama", "bfloat16", {}),
    "float16, LayerNorm": ("gpt2", "float16", {}),
    "float32, windows": ("gemma3_text", "float32", {}),
    "experts": ("qwen3_moe", "bfloat16", {}),
    "int8": ("llama", "bfloat16", {"quantize": "int8", "kv_cache_dtype": "int8"}),
    "int4, experts": ("qwen3_moe", "bfloat16", {"quantize": "int4"}),
}
TOKENS = random_tokens(40, 320)
SAMPLINGS = (Sampling(), Sampling(temperature=0.9, seed=1), Sampling(temperature=0.9, top_p=0.9, top_k=50))


def answers(folder, name, threads):
    runner = open_runner(folder / name, threads=threads, **MODELS[name][2])
    logits = all_logits(runner, TOKENS)
    draws = [Draw(SAMPLINGS[at % 3], position=at, scoring=Scoring(3)) for at in range(len(TOKENS))]
    return logits, runner.sample(draws)()


def write_models(folder):
    import torch

    from tests.checkpoints import make_checkpoint

    for name, (family, dtype, _) in MODELS.items():
        make_checkpoint(folder / name, family, dtype=getattr(torch, dtype))
        (folder / name / "answers").write_bytes(pickle.dumps(answers(folder, name, threads=1)))


@pytest.fixture
def folder():
    assert platform.machine() == "aarch64"
    return Path(os.environ["TINY_MODELS"])


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_draws_match_the_hosts(folder, name):
    expected_logits, expected = pickle.loads((folder / name / "answers").read_bytes())
    logits, drawn = answers(folder, name, threads=2)
    if "quantize" in MODELS[name][2]:  # A difference in a last bit can round an activation the other way.
        np.testing.assert_allclose(logits, expected_logits, rtol=0, atol=5e-2, equal_nan=False)
        return
    np.testing.assert_allclose(logits, expected_logits, rtol=0, atol=1e-4, equal_nan=False)
    assert drawn.tokens == expected.tokens
    for row, score in expected.scores.items():
        assert drawn.scores[row].top_ids == score.top_ids
        assert drawn.scores[row].logprob == pytest.approx(score.logprob, abs=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_no_bit_depends_on_chunks_or_threads(folder, name):
    expected, _ = answers(folder, name, threads=1)
    runner, start = open_runner(folder / name, threads=3, **MODELS[name][2]), 0
    for rows in (1, 2, 3, 4, 5, 6, 19):
        forward(runner, Feed(TOKENS[start : start + rows], start, [2, 0, 1]))
        assert runner.logits().tobytes() == expected[start : start + rows].tobytes()
        start += rows


if __name__ == "__main__":
    write_models(Path(sys.argv[1]))
