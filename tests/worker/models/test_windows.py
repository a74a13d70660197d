"""Sliding windows through the engine, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from shoal.common.errors import SetupError
from shoal.worker.runner.device import Device
from tests.checkpoints import make_checkpoint
from tests.worker.models.driving import PAGE, open_runner, random_tokens
from tests.worker.models.serving import Worker

WINDOW, VOCABULARY = 24, 40
SIZES = {"sliding_window": WINDOW, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
FAMILIES = {
    "gemma3_text": {},
    "mistral": {},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1},
}


@torch.no_grad()
def assert_as_in_transformers(oracle, prompt, answer):
    """Every token's log-probability is compared at each position, which is the logits up to a constant."""
    tokens = [token for token, _ in answer]
    expected = oracle(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    assert tokens == expected.argmax(1).tolist()
    for (_, score), row in zip(answer, expected.numpy(), strict=True):
        assert len(score.top_ids) == VOCABULARY
        np.testing.assert_allclose(score.top_logprobs, row[score.top_ids], rtol=0, atol=3e-4)


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *((family, backend) for family in FAMILIES for backend in ("cpu", "reference")),
        pytest.param("gemma3_text", "triton", marks=pytest.mark.slow),
    ],
)
def test_logits_match_over_five_windows_chunked_cached_preempted_and_moved(tmp_path, family, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    make_checkpoint(tmp_path, family, **SIZES | FAMILIES[family])
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    runner = open_runner(tmp_path, backend, max_step_tokens=29, max_running=1)
    prompt, count = random_tokens(5 * WINDOW + 3, VOCABULARY), 3 if backend == "triton" else 2 * WINDOW

    worker = Worker(runner)
    chunked = worker.add(prompt, count, top=VOCABULARY)
    worker.run(until=lambda: chunked.made > 1)
    worker.step()
    assert len(chunked.tables[-1].held) <= WINDOW // PAGE + 2 < len(chunked.tables[-1].pages)
    worker.run()
    assert_as_in_transformers(oracle, prompt, worker.outputs[chunked])

    other_end = [*prompt[: 7 * PAGE], 1, 2, 3]
    cached = worker.add(other_end, count, top=VOCABULARY)
    worker.run(until=lambda: cached.made)
    worker.planner.preempt_beyond(0)
    worker.cache.forget()
    worker.run()
    assert (cached.cached_tokens, worker.planner.preemptions) == (7 * PAGE, 1)
    assert_as_in_transformers(oracle, other_end, worker.outputs[cached])
    assert worker.is_empty()

    before, elsewhere = worker.outputs[chunked][: count // 2], Worker(runner)
    moved = elsewhere.add(prompt, count, [token for token, _ in before], top=VOCABULARY)
    elsewhere.run()
    assert_as_in_transformers(oracle, prompt, before + elsewhere.outputs[moved])


def test_a_sequence_may_be_longer_than_a_cache_whose_layers_all_have_windows(tmp_path):
    make_checkpoint(tmp_path, "mistral", **SIZES)
    runner = open_runner(tmp_path, kv_cache_tokens=4 * PAGE)
    worker, prompt = Worker(runner), random_tokens(400, VOCABULARY)
    sequence = worker.add(prompt, 112, top=VOCABULARY)
    worker.run()
    assert runner.cache_tokens == runner.context_length == len(sequence.tokens)
    assert_as_in_transformers(
        AutoModelForCausalLM.from_pretrained(tmp_path), prompt, worker.outputs[sequence]
    )


def test_a_window_that_covers_the_context_is_no_window(tmp_path):
    make_checkpoint(tmp_path, "gemma3_text", sliding_window=128)
    short, long = open_runner(tmp_path, context_length=128), open_runner(tmp_path, context_length=129)
    assert [len(each.cache_groups) for each in (short, long)] == [1, 2]
    assert short.fingerprint == long.fingerprint


def test_a_diffusion_model_is_served_only_as_far_as_its_window_reaches(tmp_path):
    make_checkpoint(tmp_path, "sdar", sliding_window=128, use_sliding_window=True, max_window_layers=0)
    with pytest.raises(SetupError, match=r"sliding window \(128 tokens\).* --context-length 128"):
        open_runner(tmp_path)
    assert open_runner(tmp_path, context_length=128).context_length == 128


def test_memory_that_windowed_layers_cannot_use_goes_to_the_others(tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 6, "sliding_window_pattern": 6, "max_position_embeddings": 32_768}
    make_checkpoint(tmp_path, "gemma3_text", sliding_window=512, **sizes)
    context, window, step = 32_768 // PAGE, 512 // PAGE + 2, 256 // PAGE

    def pages_in(megabytes):
        monkeypatch.setattr(Device, "free_memory", lambda _: megabytes * 1_000_000)
        groups = open_runner(tmp_path, kv_cache_tokens=None, max_running=8).cache_groups
        return [group.page_count for group in groups]

    assert pages_in(10_000) == [8 * context, 2 * 8 * window + step]
    full, windowed = pages_in(38)  # The windowed layers give up some windows, so that one context fits.
    assert full >= context
    assert 8 * window < windowed < 2 * 8 * window
    full, windowed = pages_in(20)  # Their five layers keep about half of the memory.
    assert full < context
    assert 5 * windowed == pytest.approx(full, rel=0.2)
