"""Inputs become the tokens that sentence-transformers would feed, or are refused before any work."""

import json
from array import array
from itertools import product

import pytest

from shoal.common.errors import RequestError
from shoal.common.settings import TokenizerSettings
from shoal.tokenizer.cost.background import Background
from shoal.tokenizer.cost.budget import ACCEPTED_BYTES, Budget, Reservation
from shoal.tokenizer.embedding import planning
from shoal.tokenizer.embedding.input_encoder import InputEncoder
from shoal.tokenizer.pools.served_model import read_tokenizer_files
from shoal.v1 import inference_pb2 as pb
from tests.embedders import make_embedder, make_reranker, write_json

PROMPTS = {"query": "query: ", "passage": "The passage is "}
TEXTS = [
    "",
    " ",
    "  Fish swim\tin the SEA. \n",
    "ΟΔΟΣ İ é 魚 [SEP] </s>",
    *("cat dog " * n for n in range(4, 12)),
]


async def plan(folder, request, budget=None):
    files = read_tokenizer_files(TokenizerSettings(model=str(folder)))
    encoder, card = InputEncoder(files.vocabulary, files.layout, lambda: None), files.vocabulary.card
    try:
        reservation = Reservation(budget or Budget("requests", ACCEPTED_BYTES))
        planner = planning.PoolingPlanner(request, encoder, card.context_length, reservation)
        return await planner.plan(Background(), card.vocab_size, None)
    finally:
        for batcher in encoder.batchers:
            batcher.close()


def ids_of(planned):
    return [array("i", each.tokens).tolist() for each in planned.inputs]


def unpadded(features, name):
    return [
        row[mask == 1].tolist() for row, mask in zip(features[name], features["attention_mask"], strict=True)
    ]


def change(path, **fields):
    write_json(path, json.loads(path.read_text()) | fields)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return make_embedder(tmp_path_factory.mktemp("embedder"), prompts=PROMPTS, max_seq_length=16)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return make_reranker(tmp_path_factory.mktemp("reranker"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "qwen3"])
@pytest.mark.parametrize("unusual", [False, True])
async def test_texts_get_the_tokens_of_sentence_transformers(tmp_path, family, unusual):
    from sentence_transformers import SentenceTransformer

    options = {"default_prompt_name": "passage", "include_prompt": False} if unusual else {}
    make_embedder(tmp_path, family, prompts=PROMPTS, max_seq_length=24, **options)
    if unusual:
        change(tmp_path / "sentence_bert_config.json", do_lower_case=True)
        change(tmp_path / "tokenizer_config.json", truncation_side="left")
        truncation = {"direction": "Right", "max_length": 5, "strategy": "LongestFirst", "stride": 0}
        padding = {
            "strategy": {"Fixed": 20},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "?",
        }
        change(tmp_path / "tokenizer.json", truncation=truncation, padding=padding)
    oracle = SentenceTransformer(str(tmp_path), device="cpu")
    texts = [*TEXTS, "the sea " * 30_000 + "and the river"]
    for name, prompt in [(None, PROMPTS["passage"] * unusual), ("query", PROMPTS["query"]), ("", "")]:
        planned = await plan(tmp_path, pb.EmbedRequest(texts=texts, prompt_name=name, truncate=True))
        features = oracle.preprocess(texts, prompt=prompt)
        assert ids_of(planned) == unpadded(features, "input_ids")
        assert planned.skipped_tokens == (features.get("prompt_length", 0) if unusual else 0)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "limit"), list(product(["bert", "xlm-roberta"], [20, 21])))
async def test_pairs_are_cut_and_typed_as_by_sentence_transformers(tmp_path, family, limit):
    from sentence_transformers import CrossEncoder

    change(make_reranker(tmp_path, family) / "tokenizer_config.json", model_max_length=limit)
    oracle, documents = CrossEncoder(str(tmp_path), device="cpu"), [*TEXTS, *("sea " * n for n in range(30))]
    for words in (1, 7, 8, 9, 10, 17, 25):
        query = "fish " * words
        planned = await plan(tmp_path, pb.RerankRequest(query=query, documents=documents, truncate=True))
        features = oracle.preprocess([(query, each) for each in documents])
        assert ids_of(planned) == unpadded(features, "input_ids")
        types = [[0] * (n.length - n.second_text_tokens) + [1] * n.second_text_tokens for n in planned.inputs]
        wanted = unpadded(features, "token_type_ids") if family == "bert" else [[0] * len(n) for n in types]
        assert types == wanted


async def test_only_the_inputs_that_were_cut_are_marked(embedder):
    texts, tokens = ["cat " * 14, "cat " * 15], [{"ids": [5] * 16}, {"ids": range(17)}]
    for request in (
        pb.EmbedRequest(texts=texts, truncate=True),
        pb.EmbedRequest(tokens=tokens, truncate=True),
    ):
        planned = await plan(embedder, request)
        assert [(each.length, each.truncated) for each in planned.inputs] == [(16, False), (16, True)]
    assert ids_of(planned) == [[5] * 16, list(range(16))]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"texts": ["a"] * 700 + ["cat " * 15]},
            r"texts\[700\] has 17 tokens, over the model's limit of 16;",
        ),
        ({"texts": ["cat " * 13], "prompt_name": "query"}, r"texts\[0\] has 17 tokens with its prompt, over"),
        ({"texts": ["a", "cat " * 100_000]}, r"texts\[1\] has more than 1\d,\d{3} tokens, over"),
        ({"tokens": [{"ids": [5]}, {"ids": [5] * 17}]}, r"tokens\[1\] has 17 tokens, over"),
    ],
)
async def test_an_overlong_input_is_refused_by_its_index(embedder, fields, message):
    with pytest.raises(RequestError, match=message) as refusal:
        await plan(embedder, pb.EmbedRequest(**fields))
    assert refusal.value.reason == "CONTEXT_LENGTH_EXCEEDED"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "texts is empty"),
        ({"texts": ["a"], "tokens": [{"ids": [5]}]}, "texts cannot go with tokens"),
        ({"tokens": [{"ids": [5]}, {}]}, r"tokens\[1\] is empty"),
        ({"tokens": [{"ids": [320] * 17}]}, r"tokens\[0\] has the token id 320, outside .* send the text"),
        ({"tokens": [{"ids": [5]}], "prompt_name": "query"}, "prompt_name applies only to texts"),
        ({"texts": ["a"], "prompt_name": "title"}, "'title' is not one .* choose one of passage, query"),
        ({"texts": ["a"], "dimensions": 0}, r"dimensions \(0\) must be between 1 and 64"),
        ({"texts": ["a"], "dimensions": 65}, r"dimensions \(65\)"),
        ({"texts": ["a"] * 16_385}, "texts has 16,385, over the limit of 16,384"),
        ({"texts": ["a"], "request_id": "x" * 1_025}, "request_id has 1,025"),
    ],
)
async def test_a_bad_request_to_embed_is_refused(embedder, fields, message):
    with pytest.raises(RequestError, match=message):
        await plan(embedder, pb.EmbedRequest(**fields))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"documents": ["a"]}, "query is empty"),
        ({"query": "a"}, "documents is empty"),
        ({"query": "a", "documents": ["a"], "top_n": 0}, r"top_n \(0\)"),
        (
            {"query": "cat " * 100, "documents": ["a", "dog " * 26]},
            r"documents\[1\] has 129 tokens with the query",
        ),
    ],
)
async def test_a_bad_request_to_rerank_is_refused(reranker, fields, message):
    with pytest.raises(RequestError, match=message):
        await plan(reranker, pb.RerankRequest(**fields))


async def test_a_query_counts_toward_the_limit_once_for_each_document(reranker, monkeypatch):
    monkeypatch.setattr(planning, "MAX_REQUEST_TOKENS", 1_000)
    assert (await plan(reranker, pb.RerankRequest(query="cat " * 96, documents=["a"] * 10))).tokens == 1_000
    with pytest.raises(RequestError, match="documents is over the limit of 1,000 tokens in all"):
        await plan(reranker, pb.RerankRequest(query="cat " * 96, documents=["a"] * 11))


async def test_the_largest_reply_is_admitted_beside_other_pools_and_a_larger_one_is_refused(tmp_path):
    make_embedder(tmp_path, hidden_size=2_048, num_hidden_layers=1, intermediate_size=16)
    budget = Budget("requests", ACCEPTED_BYTES)
    budget.is_shared = True
    await plan(tmp_path, pb.EmbedRequest(texts=["a"] * 8_192), budget)
    assert budget.used > 3 * 4 * 2**24
    with pytest.raises(RequestError, match="send at most 8,192 at once"):
        await plan(tmp_path, pb.EmbedRequest(texts=["a"] * 8_193))
