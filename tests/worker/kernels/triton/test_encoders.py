"""Embedders and rerankers: against the reference back end, in recorded steps, and bit for bit."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from shoal.common.pooling import PoolingMode
from shoal.worker.kernels.triton.pooling import pool_rows
from shoal.worker.kernels.triton.sampling import sampler
from tests.embedders import E5, MINILM, MS_MARCO, fetch_embedder, make_embedder, make_reranker
from tests.worker.kernels.triton.checkers.simulated_card import serve_on_simulated_card
from tests.worker.models.driving import PAGE, Feed, make_step, open_runner, random_tokens
from tests.worker.models.test_embedders import answers, expected

pytestmark = [
    pytest.mark.usefixtures("poisoned_memory"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # The interpreter computes on padding too.
]

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "mean": lambda folder, **sizes: make_embedder(folder, **sizes),
    "max": lambda folder, **sizes: make_embedder(folder, "xlm-roberta", pooling="max", **sizes),
    "reranker": lambda folder, **sizes: make_reranker(folder, **sizes),
    "a decoder's mean": lambda folder, **sizes: make_embedder(folder, "qwen3", pooling="mean", **sizes),
}


def vectors_of(runner, *lengths):
    """Of one step. An input depends only on its length: it is a pair, whose pooling skips its first third."""
    feeds, page = [], 0
    for length in lengths:
        pages = range(page, page := page + -(-length // PAGE))
        feeds.append(Feed(random_tokens(length, 320, length), 0, pages, [length // 3]))
    types = np.concatenate([np.arange(length) > length // 2 for length in lengths]).astype(np.int32)
    runner.forward(replace(make_step(*feeds), token_types=types))
    return runner.logits()


def open_triton(folder, place, longest, **settings):
    """Its recordings go up to the `longest` input."""
    limits = {"max_step_tokens": longest, "context_length": longest}
    return open_runner(folder, "triton", device=place, threads=1, **limits, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_packed_inputs_match_the_reference(tmp_path, place, model):
    folder = MODELS[model](tmp_path, **SMALL)
    runner, reference = open_triton(folder, place, 72), open_runner(folder, "reference")
    # Too large for a recording; recorded with padding, in narrow tiles; and with a wide tile.
    for lengths in [(1, 70, 20), (18, 3), (2, 35)]:
        found = vectors_of(runner, *lengths)
        assert found.shape == (len(lengths), 1 if model == "reranker" else 64)
        np.testing.assert_allclose(found, vectors_of(reference, *lengths), rtol=0, atol=1e-4, equal_nan=False)


@pytest.mark.slow
@pytest.mark.skipif(os.environ["TEST_DEVICE"] != "cpu", reason="on a card, the other tests replay graphs")
def test_an_encoder_replays_graphs_and_compiles_no_sampler(tmp_path, place, monkeypatch):
    folder, card = make_embedder(tmp_path, **SMALL), serve_on_simulated_card(monkeypatch)
    monkeypatch.delattr(sampler, "sample")
    runner, reference = open_triton(folder, place, 8), open_runner(folder, "reference")
    replays_before = card.replays
    for lengths in [(3, 4), (5,)]:  # The second has stale rows for its padding.
        np.testing.assert_allclose(vectors_of(runner, *lengths), vectors_of(reference, *lengths), atol=1e-4)
    assert card.replays - replays_before == 2


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mean", "reranker"])
def test_deterministic_bits_depend_on_neither_the_batch_nor_the_recording(tmp_path, place, model):
    runner = open_triton(MODELS[model](tmp_path, **SMALL), place, 48, deterministic=True)
    (alone,) = vectors_of(runner, 37)
    assert (
        vectors_of(runner, 5, 37, 9)[1].tobytes() == vectors_of(runner, 3, 37)[1].tobytes() == alone.tobytes()
    )


@pytest.mark.parametrize("mode", [PoolingMode.MEAN, PoolingMode.MAX])
def test_a_nan_shows_in_its_own_inputs_vector_and_in_no_other(place, mode):
    x = -torch.rand(75, 70, generator=torch.Generator().manual_seed(0)).to(place)
    x[3, 5] = torch.nan
    firsts, ends = torch.tensor([[0, 40], [40, 75]], dtype=torch.int32, device=place)
    pooled = [rows.mean(0) if mode == PoolingMode.MEAN else rows.amax(0) for rows in x.split(40)]
    torch.testing.assert_close(pool_rows(x, firsts, ends, mode), torch.stack(pooled), equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [MINILM, E5, MS_MARCO])
def test_a_published_model_agrees_with_sentence_transformers(place, name):
    folder = fetch_embedder(name)
    runner = open_runner(folder, "triton", device=place, dtype="float32", max_step_tokens=512)
    np.testing.assert_allclose(answers(folder, runner), expected(folder), rtol=0, atol=1e-4)
