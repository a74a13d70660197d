"""Real ranks over gloo give what one device gives."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from tests.checkpoints import make_checkpoint
from tests.worker.models.driving import open_runner
from tests.worker.parallel import rank_zero
from tests.worker.parallel.work import answers, three_steps

BIASED = {"attention_bias": True, "mlp_bias": True}
# All have 2 KV heads unless they say otherwise, which 4 ranks must replicate.
MODELS = {
    "dense with biases": ("llama", BIASED),
    "tied, with an odd vocabulary": ("qwen2", {"tie_word_embeddings": True, "vocab_size": 261}),
    "many heads": ("qwen3", {"num_attention_heads": 16, "num_key_value_heads": 8}),
    "rows longer than a disk's page": ("llama", {"intermediate_size": 2400}),
    "experts": ("qwen3_moe", {}),
    "diffusion": ("sdar", {}),
    "diffusion, fused QKV, shared experts": ("llada2_moe", {"use_qkv_bias": True, "use_bias": True}),
}


@contextmanager
def started(count):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda *arguments: process.submit(rank_zero.run, count, *arguments).result()


@pytest.fixture(scope="module", params=[2, 4])
def on_ranks(request):
    with started(request.param) as run:
        yield run


@pytest.mark.parametrize("model", MODELS)
def test_logits_and_the_fingerprint_match_one_device(on_ranks, tmp_path, model):
    family, config = MODELS[model]
    folder = make_checkpoint(tmp_path, family, dtype=torch.bfloat16, sharded=True, **config)
    (fingerprint, *wanted), got = three_steps(open_runner(folder, "reference")), on_ranks(folder, three_steps)
    assert got[0] == fingerprint
    for own, whole in zip(got[1:], wanted, strict=True):
        assert own.shape == whole.shape
        np.testing.assert_allclose(own, whole, rtol=0, atol=1e-4)


def test_the_real_model_gives_the_same_greedy_answers_on_three_ranks(real_model):
    tokenizer = Tokenizer.from_file(str(real_model / "tokenizer.json"))
    chat = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    questions = ["What is the capital of France?", "Write a haiku about fish."]
    work = partial(answers, [tokenizer.encode(chat.format(each)).ids for each in questions], 8)
    with started(3) as on_ranks:
        got = on_ranks(real_model, work)
    assert got == work(open_runner(real_model))
    assert "Paris" in tokenizer.decode(got[0])
