"""What is too slow for the interpreter, or means nothing without a card."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shoal.worker.engine.step import Draw, Sampling, Scoring
from shoal.worker.kernels.triton.progress import Progress
from tests.checkpoints import make_checkpoint
from tests.harness import wait_until
from tests.worker.models.driving import (
    Feed,
    all_logits,
    forward,
    greedy,
    make_step,
    open_runner,
    random_tokens,
)
from tests.worker.models.test_decoder import VARIANTS

pytestmark = pytest.mark.gpu
needs_card = pytest.mark.skipif(os.environ["TEST_DEVICE"] == "cpu", reason="it needs a card")


@torch.no_grad()
def logits_of_transformers(folder, tokens, dtype=torch.float32):
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager")
    return oracle(torch.tensor([tokens])).logits[0].float().numpy()


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, place, variant):
    family, overrides = VARIANTS[variant]
    folder, tokens = make_checkpoint(tmp_path, family, **overrides), random_tokens(70, 320)
    found = all_logits(open_runner(folder, "triton", device=place), tokens)
    np.testing.assert_allclose(found, logits_of_transformers(folder, tokens), rtol=0, atol=5e-4)


def test_the_real_model_is_as_near_to_float32_as_transformers_is_in_bfloat16(real_model, place):
    text = "Fish swim in shoals because a predator cannot easily follow one of many. " * 60
    tokens = AutoTokenizer.from_pretrained(real_model).encode(text)[: 12 if place == "cpu" else 800]
    runner, prompt, found = open_runner(real_model, "triton", device=place), len(tokens) * 7 // 8, []
    for start, end in [(0, prompt), *((at, at + 1) for at in range(prompt, len(tokens)))]:
        runner.forward(make_step(Feed(tokens[start:end], start, range(50))))
        found.extend(runner.logits())
    exact, rough = (
        logits_of_transformers(real_model, tokens, each) for each in (torch.float32, torch.bfloat16)
    )
    assert np.abs(found - exact).mean() < 1.5 * np.abs(rough - exact).mean()


@needs_card
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_next", "gemma4", "gpt_oss", "deepseek_v3"])
def test_no_step_waits_for_the_device(tmp_path, family):
    runner = open_runner(make_checkpoint(tmp_path, family), "triton", device="cuda", max_step_tokens=64)
    sampling, history = Sampling(0.8, top_k=5, top_p=0.9, presence_penalty=1), np.arange(3, dtype=np.int32)
    draw, waits = Draw(sampling, scoring=Scoring(3), allowed=~history, history=history), []
    torch.cuda.set_sync_debug_mode("error")
    try:
        for feed in (Feed([1] * 100, 0, range(8), [99]), Feed([-1], 100, range(8))):
            forward(runner, feed)
            waits.append(runner.sample([draw]))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(0 <= wait().tokens[0] < 96 for wait in waits)


@needs_card
def test_the_cache_takes_most_of_the_card_and_a_release_gives_it_back(real_model):
    before = torch.cuda.mem_get_info()[0]
    runner = open_runner(real_model, "auto", device="auto", kv_cache_tokens=None, max_running=4096)
    assert runner.description.startswith("triton (cuda:0")
    answer, held = greedy(runner, [5, 17], 8), before - torch.cuda.mem_get_info()[0]
    assert held > 0.6 * before
    fingerprint = runner.fingerprint
    runner.release()
    assert before - torch.cuda.mem_get_info()[0] < 1 << 30
    runner.load(real_model, fingerprint)
    assert greedy(runner, [5, 17], 8) == answer
    runner.release()  # Or torch would keep the memory from the next test.


@needs_card
def test_with_a_share_the_cache_no_longer_takes_most_of_the_card(real_model):
    """By its name, `make test-gpu` runs it while no other test uses the card."""
    before, total = torch.cuda.mem_get_info()
    try:
        settings = {"kv_cache_tokens": None, "max_running": 4096, "memory_share": 0.5}
        runner = open_runner(real_model, "auto", device="auto", **settings)
        all_logits(runner, [5] * runner.max_step_tokens)
        assert 0.3 * total < before - torch.cuda.mem_get_info()[0] < 0.5 * total
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@needs_card
def test_the_host_sees_the_card_reach_a_layer_without_calling_cuda():
    progress = Progress(torch.device("cuda:0"))
    for layer in (3, 4):
        progress.mark_layer(layer, rows=4096)
        wait_until(lambda layer=layer: progress.value()[1] == layer)


@needs_card
def test_a_process_whose_card_has_failed_exits_at_the_next_load():
    program = """
import torch
from shoal.worker.kernels.triton.devices import Cuda
card = Cuda("cuda:0")
torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")]  # This assertion fails on the device.
card.trim()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, "cuda:0 has failed" in result.stderr) == (1, True)
