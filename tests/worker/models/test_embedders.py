"""Embedders and rerankers, against sentence-transformers."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from shoal.checkpoint.model_card import read_card
from shoal.checkpoint.model_files import open_model
from shoal.common.errors import SetupError
from shoal.common.pooling import PoolingMode
from tests.embedders import E5, MINILM, MS_MARCO, fetch_embedder, make_embedder, make_reranker
from tests.worker.models.driving import BACKENDS, PAGE, Feed, forward, make_step, open_runner, random_tokens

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


def test_a_folder_that_sentence_transformers_saved_reads_alike(tmp_path):
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from torch.nn import Identity

    prompts = {"query": "query: ", "document": "passage: "}
    for family in ("bert", "qwen3"):
        old = make_embedder(
            tmp_path / family, family, prompts=prompts, include_prompt=False, max_seq_length=99
        )
        SentenceTransformer(str(old), device="cpu").save(
            str(new := tmp_path / f"new-{family}"), create_model_card=False
        )
        assert read_card(new).pooling == read_card(old).pooling
        assert open_runner(new).fingerprint == open_runner(old).fingerprint

    old = make_reranker(tmp_path / "reranker", "xlm-roberta")
    model = CrossEncoder(str(old), device="cpu", activation_fn=Identity(), max_length=99)
    model.save(str(new := tmp_path / "new-reranker"), create_model_card=False)
    assert (read_card(old).pooling.sigmoid, read_card(new).pooling.sigmoid) == (True, False)
    assert_agrees_with_sentence_transformers(new)


def test_a_masked_lm_in_berts_first_layout_is_a_mean_pooled_embedder(tmp_path):
    """It has a prefix, an unused head, gamma and beta, vocab.txt, and no modules.json."""
    new = make_embedder(tmp_path / "new", normalises=False)
    old = make_embedder(tmp_path / "old", architectures=["BertForMaskedLM"], max_seq_length=50)
    tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): each
        for name, each in load_file(old / "model.safetensors").items()
    }
    unused = {
        "cls.predictions.bias": np.ones(320, np.float32),
        "bert.embeddings.position_ids": np.arange(128),
    }
    save_file(tensors | unused, old / "model.safetensors")
    vocabulary = open_model(old).token_lists()["model"]["vocab"]
    (old / "vocab.txt").write_text("".join(f"{piece}\n" for piece in sorted(vocabulary, key=vocabulary.get)))
    for name in ("tokenizer.json", "modules.json"):
        (old / name).unlink()
    assert read_card(old).vocabulary == read_card(new).vocabulary
    np.testing.assert_array_equal(answers(old, open_runner(old)), answers(new, open_runner(new)))


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", [MINILM, E5, MS_MARCO])
def test_a_published_model_gives_the_same_bits_in_any_batch(name, quantize):
    inputs, runner = encode(folder := fetch_embedder(name)), open_runner(folder, quantize=quantize)
    together = pooled(runner, inputs)
    np.testing.assert_array_equal(np.concatenate([pooled(runner, [each]) for each in inputs]), together)
    np.testing.assert_array_equal(pooled(runner, inputs[::-1] * 2)[len(inputs) :], together[::-1])


@pytest.mark.parametrize(("quantize", "least_cosine"), [("int8", 0.99), ("fp8", 0.99), ("int4", 0.9)])
def test_a_quantized_embedder_stays_near_the_original(quantize, least_cosine):
    original, rounded = open_runner(folder := fetch_embedder(MINILM)), open_runner(folder, quantize=quantize)
    cosines = (answers(folder, original) * answers(folder, rounded)).sum(1)
    assert least_cosine < cosines.min() < 1 - 1e-5
    assert rounded.weight_bytes < 0.7 * original.weight_bytes


def test_a_causal_embedder_may_be_fed_in_chunks(tmp_path):
    runner, tokens = open_runner(make_embedder(tmp_path, "qwen3")), random_tokens(40, 320)
    whole = pooled(runner, [{"input_ids": [tokens]}])
    assert not runner.feeds_whole_sequences
    forward(runner, Feed(tokens[:25], 0, [5, 6, 7], []))
    assert runner.logits().shape == (0, 64)
    forward(runner, Feed(tokens[25:], 25, [5, 6, 7], [14]))
    np.testing.assert_array_equal(runner.logits(), whole)


def test_a_model_that_runs_whole_inputs_gets_a_small_cache_that_holds_the_longest(tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 0}
    folder = make_embedder(tmp_path, "qwen3", pooling="mean", **window)
    runner = open_runner(folder, kv_cache_tokens=None, max_step_tokens=32, max_running=2)
    ((group,), tokens) = runner.cache_groups, random_tokens(runner.context_length, 320)
    assert len(tokens) <= group.page_count * group.page_size <= 3 * len(tokens)
    assert np.isfinite(pooled(runner, [{"input_ids": [tokens]}])).all()


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"pooling": "cls"}, "pooling.mode first, not mean"),
        ({"normalises": False}, "pooling.normalises False, not True"),
        ({"prompts": {"query": "q: "}}, "pooling.prompts"),
        ({"max_seq_length": 64}, "context_length 64, not 128"),
    ],
)
def test_an_update_must_pool_as_the_weights_before_it_did(tmp_path, change, difference):
    runner = open_runner(make_embedder(tmp_path / "first"))
    with pytest.raises(SetupError, match=f"is another model: .*{difference}"):
        runner.check(make_embedder(tmp_path / "changed", seed=1, **change))
    trained = make_embedder(tmp_path / "trained", seed=1)
    runner.load(trained, runner.check(trained))
    np.testing.assert_array_equal(answers(trained, runner), answers(trained, open_runner(trained)))


def test_a_model_with_one_token_type_gives_it_to_both_texts(tmp_path):
    runner, tokens = open_runner(make_reranker(tmp_path, type_vocab_size=1)), {"input_ids": [[2, 7, 3, 9, 3]]}
    typed = pooled(runner, [tokens | {"token_type_ids": [[0, 0, 0, 1, 1]]}])
    np.testing.assert_array_equal(typed, pooled(runner, [tokens]))
