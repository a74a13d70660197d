"""`embed`, `rerank`, and the calls that choose or describe a model."""

import pickle
import re

import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict
from grpc import StatusCode

from shoal.client import Cancelled, Client, InvalidRequest, Model, RankedDocument, RequestStatus
from shoal.v1 import admin_pb2
from shoal.v1 import inference_pb2 as pb
from tests.client.stand_in import Failure

EMBEDDED = pb.EmbedResponse(
    embeddings=[{"values": [0.5, -1], "weights_fingerprint": "f"}, {"values": [2, 0], "truncated": True}],
    model="embedder",
    usage={"prompt_tokens": 7},
)
COMMON = {"model": "m", "truncate": True, "priority": 2, "request_id": "r"}
LOST = Failure(StatusCode.UNAVAILABLE, "gone")


def sent(server):
    return MessageToDict(server.received().request, preserving_proto_field_name=True)


def test_every_field_of_an_embed_or_rerank_request_has_an_argument(server, client):
    client.embed(["a", ""], dimensions=8, prompt_name="", **COMMON)
    embed = sent(server)
    assert embed == {"texts": ["a", ""], "dimensions": 8, "prompt_name": "", **COMMON}
    assert embed.keys() | {"tokens"} == set(pb.EmbedRequest.DESCRIPTOR.fields_by_name)
    client.rerank("q", iter(["a", "b"]), top_n=1, **COMMON)
    rerank = sent(server)
    assert rerank == {"query": "q", "documents": ["a", "b"], "top_n": 1, **COMMON}
    assert rerank.keys() == set(pb.RerankRequest.DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ("one text", {"texts": ["one text"]}),
        (np.array(["a", "b"]), {"texts": ["a", "b"]}),
        ([[1, 2], (3,)], {"tokens": [{"ids": [1, 2]}, {"ids": [3]}]}),
        ([np.array([1, 2])], {"tokens": [{"ids": [1, 2]}]}),
    ],
)
def test_inputs_are_one_text_or_texts_or_lists_of_token_ids(server, client, texts, expected):
    client.embed(texts)
    assert sent(server) == expected


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("embed", [[]], "texts is an empty list"),
        ("embed", [None], "texts must be a string or a list"),
        ("embed", [["a", None]], "texts[1] must be a string"),
        ("embed", [[1, 2]], "texts[0] must be a string"),
        ("embed", [[b"a"]], "texts[0] must be a string"),
        ("embed", [[[1], "a"]], "texts[1] must be a list of token ids"),
        ("embed", [[[1, 2.5]]], "texts[0][1] must be an integer"),
        ("rerank", [None, ["a"]], "query must be a string"),
        ("rerank", ["q", "one document"], "documents must be a list"),
        ("rerank", ["q", [{"text": "a"}]], "documents[0] must be a string"),
    ],
)
def test_a_wrong_input_is_named_and_nothing_is_sent(server, client, method, arguments, message):
    with pytest.raises(InvalidRequest, match=re.escape(message)):
        getattr(client, method)(*arguments)
    assert server.calls.empty()


async def test_both_clients_return_plain_vectors_and_rankings(server, client, async_client):
    server.script = [EMBEDDED]
    result = client.embed(["a", "b"])
    assert result == await async_client.embed(["a", "b"]) == pickle.loads(pickle.dumps(result))
    assert (result.vectors, result.model, result.usage.prompt_tokens) == ([[0.5, -1], [2, 0]], "embedder", 7)
    assert [(each.truncated, each.weights_fingerprint) for each in result.embeddings] == [
        (False, "f"),
        (True, ""),
    ]

    server.script = [pb.RerankResponse(results=[{"index": 1, "score": 0.75}])]
    ranking = await async_client.rerank("q", ["a", "b"])
    assert ranking == client.rerank.submit("q", ["a", "b"]).result()
    assert ranking.results == (RankedDocument(index=1, score=0.75, truncated=False),)


def test_an_embed_is_sent_again_unless_this_client_has_aborted_it(server):
    with Client(server.address, retries=2) as client:
        attempts = iter([[LOST], [EMBEDDED]])
        server.script = lambda _: next(attempts)
        assert len(client.embed(["a", "b"]).vectors) == 2

        def abort_and_fail(request):
            if isinstance(request, pb.AbortRequest):
                return []
            client.abort(request.request_id)
            return [LOST]

        server.script = abort_and_fail
        with pytest.raises(Cancelled, match="aborted"):
            client.embed("a", request_id="r")
        with pytest.raises(Cancelled, match="aborted"):
            client.embed.submit("a", request_id="r").result()


def test_calls_about_tokens_and_models_name_their_model(server, client):
    client.tokenize("a", model="m")
    client.detokenize([1], model="m")
    client.get_model("m")
    assert [sent(server)["model"] for _ in range(3)] == ["m"] * 3


def test_listed_models_have_their_kinds_and_equal_those_that_older_programs_build(server, client):
    embedder = {"name": "e", "kind": pb.MODEL_KIND_EMBEDDER, "dimensions": 8, "prompt_names": ["query"]}
    server.script = [pb.ListModelsResponse(models=[{"name": "g", "pool": "p", "ready": True}, embedder])]
    first, second = client.list_models()
    assert (first.kind, first.pool, second.kind, second.prompt_names) == (
        "generator",
        "p",
        "embedder",
        ("query",),
    )
    sizes = {"context_length": 0, "vocab_size": 0, "block_size": 0}
    assert first == Model(name="g", bos_token_id=None, eos_token_ids=(), **sizes)


def test_a_cluster_has_its_pools_and_their_adapters(server, admin):
    adapter = {"name": "a", "slotted_worker_ids": ["w1"], "problems": {"w2": "no such folder"}}
    pools = [{"name": "p", "served_names": ["chat"], "batching": {"max_running": 3}, "adapters": [adapter]}]
    server.script = [admin_pb2.GetClusterResponse(workers=[{"pool": "p"}], pools=pools)]
    cluster = admin.get_cluster(model="chat")
    [pool], [worker] = cluster.pools, cluster.workers
    assert sent(server) == {"model": "chat"}
    assert (worker.pool, pool.served_names, pool.batching.max_running) == ("p", ("chat",), 3)
    assert (pool.adapters[0].slotted_worker_ids, pool.adapters[0].problems) == (("w1",), adapter["problems"])
    assert hash(pool)


def test_a_request_status_that_an_older_client_pickled_loads(monkeypatch):
    released = {"request_id": "r", "state": "queued", "age_seconds": 1, "priority": 0, "worker_id": ""}
    released |= {"output_tokens": 0, "trace_id": "t"}
    monkeypatch.setattr(RequestStatus, "__getstate__", lambda _: list(released.values()))
    assert pickle.loads(pickle.dumps(RequestStatus(**released, pool="p"))).pool == ""


@pytest.mark.parametrize("method", ["pause", "get_cluster", "retire_model"])
def test_an_empty_model_does_not_pass_for_every_pool(server, admin, method):
    with pytest.raises(InvalidRequest, match="model must be the name of a pool"):
        getattr(admin, method)(model="")
    assert server.calls.empty()
