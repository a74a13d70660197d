"""LoRA adapters, against peft."""

import numpy as np
import pytest

from tests.adapters import PeftOracle, make_adapter
from tests.checkpoints import make_checkpoint
from tests.worker.models.driving import BACKENDS, Feed, all_logits, forward, open_runner, random_tokens

TOKENS = random_tokens(40, 320)
DENSE = {"first_k_dense_replace": 3}
FAMILIES = {
    "llama, tied": ("llama", {"tie_word_embeddings": True}),
    "phi3, fused": ("phi3", {}),
    "gpt2, transposed": ("gpt2", {}),
    "gemma4, shared KV and inputs for each layer": ("gemma4_text", {}),
    "gemma4, keys as values": ("gemma4_unified_text", {}),
    "deepseek, compressed queries": ("deepseek_v3", DENSE),
    "deepseek, shared experts": ("deepseek_v3", {"q_lora_rank": None}),
    "qwen3.5, gated attention": ("qwen3_5_text", {}),
    "qwen3-next, rows by key head": ("qwen3_next", {}),
    "lfm2, convolutions": ("lfm2", {}),
}


def adapted_logits(runner, slot, tokens=TOKENS):
    forward(runner, Feed(tokens, 0, range(4), adapter_slot=slot))
    return runner.logits()


def assert_agrees_with_peft(base, adapter):
    expected = PeftOracle(base, adapter).logits(TOKENS)
    for backend in BACKENDS:
        runner = open_runner(base, backend, speculative_tokens=0)
        runner.load_adapter(3, runner.open_adapter(adapter))
        np.testing.assert_allclose(adapted_logits(runner, 3), expected, atol=2e-3)
        assert np.abs(all_logits(runner, TOKENS) - expected).max() > 0.1


@pytest.mark.parametrize(("family", "config"), FAMILIES.values(), ids=FAMILIES)
def test_every_layer_that_can_be_adapted_agrees_with_peft(tmp_path, family, config):
    base = make_checkpoint(tmp_path / "base", family, **config)
    assert_agrees_with_peft(base, make_adapter(tmp_path / "adapter", base, targets=[""], strength=0.3))
