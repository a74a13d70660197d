"""The bodies and replies of /v1/embeddings and /v1/rerank, without a server."""

import base64
import json
import re

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse

from shoal.apis.endpoints import POOLING_ENDPOINTS
from shoal.apis.errors import failure_of
from shoal.apis.fields import BadField
from shoal.apis.limits import MAX_INPUTS
from shoal.v1 import inference_pb2 as pb

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
SMALLEST = {EMBEDDINGS: {"input": "a"}, RERANK: {"query": "q", "documents": ["a"]}}
VECTORS = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32) * np.float32([[1], [1e-30], [1e30]])


def read(path, **body):
    return POOLING_ENDPOINTS[path].read(SMALLEST[path] | body)


def reply(path, response, **body):
    return json.loads("".join(POOLING_ENDPOINTS[path].write(read(path, **body), response)))


def embedded():
    embeddings = [{"values": each, "truncated": place == 1} for place, each in enumerate(VECTORS.tolist())]
    return pb.EmbedResponse(request_id="r", model="m", embeddings=embeddings, usage={"prompt_tokens": 9})


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("a", {"texts": ["a"]}),
        (["a", ""], {"texts": ["a", ""]}),
        ([1, 2.0], {"tokens": [{"ids": [1, 2]}]}),
        ([[1], [2, 3]], {"tokens": [{"ids": [1]}, {"ids": [2, 3]}]}),
    ],
)
def test_an_input_has_any_of_openais_four_forms(given, expected):
    options = {"model": "m", "dimensions": 4, "prompt_name": "", "priority": 1, "request_id": "r"}
    query = read(EMBEDDINGS, input=given, user="u", encoding_format=None, **options)
    assert (query.request, query.unknown) == (pb.EmbedRequest(**expected, **options), [])


def test_floats_and_base64_both_hold_every_bit():
    as_floats = reply(EMBEDDINGS, embedded())
    parsed = CreateEmbeddingResponse.model_validate(as_floats)
    assert np.array_equal([each.embedding for each in parsed.data], VECTORS)
    assert (parsed.model, parsed.usage.total_tokens) == ("m", 9)
    assert [(each["index"], each.get("truncated")) for each in as_floats["data"]] == [
        (0, None),
        (1, True),
        (2, None),
    ]
    packed = reply(EMBEDDINGS, embedded(), encoding_format="base64")["data"]
    assert b"".join(base64.b64decode(each["embedding"]) for each in packed) == VECTORS.astype("<f4").tobytes()


def test_a_ranking_has_what_coheres_and_jinas_clients_read():
    results = [{"index": 1, "score": 0.75, "truncated": True}, {"index": 0, "score": 0.25}]
    response = pb.RerankResponse(request_id="r", model="m", results=results, usage={"prompt_tokens": 9})
    documents = ["a", {"text": 'b"'}]
    assert reply(RERANK, response, documents=documents) == {
        "id": "r",
        "object": "list",
        "model": "m",
        "results": [
            {"index": 1, "relevance_score": 0.75, "document": {"text": 'b"'}, "truncated": True},
            {"index": 0, "relevance_score": 0.25, "document": {"text": "a"}},
        ],
        "usage": {"prompt_tokens": 9, "total_tokens": 9},
        "meta": {"tokens": {"input_tokens": 9}},
    }
    bare = reply(RERANK, response, documents=documents, return_documents=False, return_diagnostics=True)
    assert (bare["results"][1], bare["shoal"]["moves"]) == ({"index": 0, "relevance_score": 0.25}, 0)


def test_a_top_n_of_0_means_all_and_other_fields_of_a_document_are_named_as_ignored():
    query = read(RERANK, top_n=0, top_k=3, documents=[{"text": "a", "title": "t"}])
    assert not query.request.HasField("top_n")
    assert list(map(str, query.unknown)) == ["top_k (did you mean top_n?)", "documents[0].title"]
    assert read(RERANK, top_n=2).request.top_n == 2


@pytest.mark.parametrize("path", SMALLEST)
def test_truncation_is_off_until_a_body_asks_in_any_spelling(path):
    asking = [{"truncate": True}, {"truncate": "END"}, {"truncation": True}, {"truncate_prompt_tokens": -1}]
    assert [read(path, **each).request.truncate for each in asking] == [True] * 4
    assert not any(read(path, **each).request.truncate for each in ({}, {"truncate": "NONE"}))


@pytest.mark.parametrize(
    ("path", "name"), [(EMBEDDINGS, "truncate_prompt_tokens"), (RERANK, "max_tokens_per_doc")]
)
def test_a_limit_in_tokens_is_taken_only_if_the_models_own_satisfies_it(path, name):
    query = read(path, **{name: 512})
    assert query.request.truncate
    query.check_token_limits(512)
    with pytest.raises(BadField, match=f"^{name} is 512, but .* limit of 513"):
        query.check_token_limits(513)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (EMBEDDINGS, {"input": None, "inputs": "a"}, "input is missing"),
        (EMBEDDINGS, {"input": []}, "input is empty"),
        (EMBEDDINGS, {"input": 5}, "input must be a string or an array"),
        (EMBEDDINGS, {"input": ["a", 1]}, "input[1] must be a string"),
        (EMBEDDINGS, {"input": [1, "a"]}, "input[1] must be an integer"),
        (EMBEDDINGS, {"input": [[1], [2**31]]}, "input[1][0] does not fit"),
        (EMBEDDINGS, {"input": ["\ud800"]}, "input[0] is not valid Unicode"),
        (EMBEDDINGS, {"input": [""] * (MAX_INPUTS + 1)}, "input has 16,385 entries"),
        (EMBEDDINGS, {"encoding_format": "int8"}, "encoding_format is 'int8'; use 'float' or 'base64'"),
        (EMBEDDINGS, {"task": "retrieval.query"}, "task is not supported; give one of the model's prompts"),
        (EMBEDDINGS, {"normalize": False}, "normalize is not supported; vectors have a length of 1 if"),
        (EMBEDDINGS, {"normalized": True}, "normalized is not supported"),
        (RERANK, {"raw_scores": False}, "raw_scores is not supported; the checkpoint decides"),
        (EMBEDDINGS, {"truncate": "START"}, "truncate is 'START'; use true, false"),
        (EMBEDDINGS, {"truncation_side": "left"}, 'truncation_side is supported only as "right"'),
        (RERANK, {"truncate": False, "max_tokens_per_doc": 9}, "truncate forbids the truncation that max_"),
        (RERANK, {"documents": ["a", 1]}, "documents[1] must be a string or an object"),
        (RERANK, {"documents": [{"txt": "a"}]}, "documents[0].text is missing"),
        (RERANK, {"rank_fields": ["title"]}, "rank_fields is supported only as"),
    ],
)
def test_a_bad_field_is_named(path, body, message):
    with pytest.raises(BadField, match=f"^{re.escape(message)}"):
        read(path, **body)


def test_a_servers_error_gets_the_bodys_name_for_its_field():
    failure = failure_of("INVALID_ARGUMENT", "", "texts[3] is too long", read(EMBEDDINGS).names, 0)
    assert (failure.message, failure.param) == ("input[3] is too long", "input")
    assert failure_of("INVALID_ARGUMENT", "", "top_n must be 1 or more", {}, 0).param == "top_n"
