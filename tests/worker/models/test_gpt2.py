"""GPT-2's published weights against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shoal.checkpoint import hub
from tests.worker.models.driving import greedy, open_runner


@pytest.mark.slow
def test_greedy_tokens_equal_those_of_transformers():
    folder = hub.fetch("openai-community/gpt2", weights=True)
    prompt = AutoTokenizer.from_pretrained(folder).encode("Fish swim in shoals because")
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = oracle.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=32)[0, len(prompt) :]
    assert len(expected) == 32
    assert greedy(open_runner(folder, "cpu"), prompt, 32) == expected.tolist()
    assert greedy(open_runner(folder, "reference"), prompt, 8) == expected[:8].tolist()
