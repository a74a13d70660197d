"""Embedders and rerankers, against sentence-transformers."""

from dataclasses import replace

import numpy as np
import pytest

from shoal.checkpoint.model_card import read_card
from shoal.checkpoint.model_files import open_model
from shoal.common.pooling import PoolingMode
from tests.embedders import E5, MINILM, MS_MARCO, fetch_embedder, make_embedder, make_reranker
from tests.worker.models.driving import BACKENDS, PAGE, Feed, make_step, open_runner

QUERY = "What do fish in the sea do?"
TEXTS = [
    "Fish swim in the sea, and in the river.",
    "rain",
    "The city of Zürich had 443,037 people in 2022, and more cats than dogs.",
    "",
    "A shoal is a group of fish that stay together for social reasons.",
]


def encode(folder):
    tokenizer = open_model(folder).load_tokenizer()
    if read_card(folder).pooling.is_reranker:
        return [tokenizer([QUERY], [text]) for text in TEXTS]
    return [tokenizer([text]) for text in TEXTS]


def pooled(runner, inputs):
    """Of one step that has all the inputs."""
    feeds, types, page = [], [], 0
    for each in inputs:
        (tokens,) = each["input_ids"]
        pages = range(page, page := page + -(-len(tokens) // PAGE))
        feeds.append(Feed(tokens, 0, pages, [len(tokens) - 1 if runner.pooling == PoolingMode.LAST else 0]))
        types += each.get("token_type_ids", [[0] * len(tokens)])[0]
    runner.forward(replace(make_step(*feeds), token_types=np.array(types, np.int32)))
    return runner.logits()


def answers(folder, runner):
    card, rows = read_card(folder).pooling, pooled(runner, encode(folder))
    if card.is_reranker:
        return 1 / (1 + np.exp(-rows[:, 0])) if card.sigmoid else rows[:, 0]
    return rows / np.linalg.norm(rows, axis=1, keepdims=True) if card.normalises else rows


def expected(folder):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    card = read_card(folder)
    model = (CrossEncoder if card.pooling.is_reranker else SentenceTransformer)(str(folder), device="cpu")
    assert card.context_length == model.max_seq_length
    return (
        model.predict([(QUERY, text) for text in TEXTS]) if card.pooling.is_reranker else model.encode(TEXTS)
    )


def assert_agrees_with_sentence_transformers(folder):
    wanted = expected(folder)
    for backend in BACKENDS:
        np.testing.assert_allclose(answers(folder, open_runner(folder, backend)), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [MINILM, E5, MS_MARCO])
def test_a_published_model_agrees_with_sentence_transformers(name):
    assert_agrees_with_sentence_transformers(fetch_embedder(name))


@pytest.mark.parametrize(
    ("family", "pooling"),
    [
        ("bert", "max"),
        ("bert", "lasttoken"),
        ("xlm-roberta", "cls"),
        ("qwen3", "lasttoken"),
        ("qwen3", "mean"),
    ],
)
def test_each_family_and_pooling_agrees_with_sentence_transformers(tmp_path, family, pooling):
    assert_agrees_with_sentence_transformers(
        make_embedder(tmp_path, family, pooling=pooling, normalises=False)
    )


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_a_reranker_agrees_with_sentence_transformers(tmp_path, family):
    assert_agrees_with_sentence_transformers(make_reranker(tmp_path, family))
