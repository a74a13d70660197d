"""`shoal batch` on a cluster with several models."""

import json

import pytest
from google.rpc.error_details_pb2 import ErrorInfo
from grpc import StatusCode

from shoal.v1 import inference_pb2 as pb
from tests.cli.test_batch import CHAT, Job, named
from tests.client.stand_in import Failure

MODELS = [
    {"name": "embed", "kind": pb.MODEL_KIND_EMBEDDER, "context_length": 256},
    {"name": "chat", "kind": pb.MODEL_KIND_GENERATOR},
    {"name": "rank", "kind": pb.MODEL_KIND_RERANKER},
    {"name": "tuned", "kind": pb.MODEL_KIND_GENERATOR},
]


def answer(request):
    """A generator answers with the model that it was asked for, and a vector holds its text's length."""
    match request:
        case pb.ListModelsRequest():
            return [pb.ListModelsResponse(models=MODELS)]
        case pb.GenerateRequest():
            completion = {"text": request.model, "finish_reason": 1, "weights": [named(request.model or "c")]}
            return [pb.GenerateResponse(completions=[completion])]
        case pb.EmbedRequest(texts=["abort"]):
            return [Failure(StatusCode.CANCELLED, "it was aborted", (ErrorInfo(reason="ABORTED"),))]
        case pb.EmbedRequest():
            same = {"truncated": request.truncate, "weights_fingerprint": "e"}
            return [pb.EmbedResponse(embeddings=[{"values": [len(each)], **same} for each in request.texts])]
        case pb.RerankRequest():
            return [pb.RerankResponse(results=[{"index": len(request.documents) - 1, "score": 0.5}])]


def openai(url, **body):
    return {"custom_id": "c", "method": "POST", "url": url, "body": body}


@pytest.fixture
def job(tmp_path, server):
    job = Job(tmp_path, server)
    server.script = answer
    return job


def test_one_file_generates_embeds_and_reranks_and_resumes(shoal, job):
    job.write(
        [
            "a",
            {"prompt": "a", "model": "tuned"},
            {"id": 1, "texts": ["a", "bb"], "truncate": True},
            {"query": "q", "documents": ["a", "b"], "top_n": 1.0},
            openai("/v1/embeddings", input="abc"),
            openai("/v2/rerank", query="q", documents=["a", "b"]),
            openai("/v1/chat/completions", messages=CHAT),
        ]
    )
    result = shoal(*job.command)
    assert (result.returncode, result.stderr) == (0, "7 of 7 requests succeeded\n")
    results = job.results()
    assert [each["model"] for each in results] == ["chat", "tuned", "embed", "rank", "embed", "rank", "chat"]
    _, _, vectors, ranking, *theirs = results
    assert (vectors["id"], vectors["vectors"], vectors["truncated"]) == (1, [[1], [2]], [0, 1])
    assert (vectors["weights"], ranking["results"]) == ([{"fingerprint": "e"}], [{"index": 1, "score": 0.5}])
    embedded, ranked, chatted = (each["response"]["body"] for each in theirs)
    assert embedded["data"][0]["embedding"] == [3]
    assert (ranked["results"][0]["document"], chatted["model"]) == ({"text": "b"}, "chat")

    job.output.write_text("".join(json.dumps(each) + "\n" for each in results[:4]))
    resumed = shoal(*job.command).stderr.splitlines()
    assert resumed == [f"resuming: {job.output} has 4 of the 7 results", "7 of 7 requests succeeded"]


def test_the_model_flag_fills_in_or_with_any_model_overrules_and_binds_the_output(shoal, job, monkeypatch):
    monkeypatch.setenv("SHOAL_MODEL", "for the services")
    job.write(["a", {"prompt": "a", "model": "chat"}])
    for flags, models in [
        ([], ["", "chat"]),
        (["--model", "tuned", "--any-model"], ["tuned", "tuned"]),
        (["--model", "tuned"], ["tuned", "chat"]),
    ]:
        shoal(*job.command, "--overwrite", *flags)
        assert job.texts() == models
    assert "other requests or flags" in shoal(*job.command, "--model", "chat").stderr


def test_plain_texts_are_embedded_when_the_flag_names_an_embedder(shoal, job):
    job.write(["a", "bb"])
    assert "does not generate text" in shoal(*job.command, "--model", "embed", "--max-tokens", 1).stderr
    assert "serves only embed, chat, rank, tuned" in shoal(*job.command, "--model", "typo").stderr
    assert not job.output.exists()
    assert shoal(*job.command, "--model", "embed").returncode == 0
    assert [each["vectors"] for each in job.results()] == [[[1]], [[2]]]


def test_any_model_is_suggested_only_for_a_line_that_names_a_model(shoal, job, server):
    missing = [Failure(StatusCode.NOT_FOUND, "none is served")]
    server.script = lambda request: missing if isinstance(request, pb.EmbedRequest) else answer(request)
    job.write([{"texts": "a"}, {"texts": "a", "model": "other"}])
    shoal(*job.command)
    assert ["--any-model" in each["error"]["message"] for each in job.results()] == [False, True]


def test_a_bad_or_aborted_line_gets_its_error_and_is_not_retried(shoal, job):
    lines = {
        "unknown key 'text' (did you mean texts?)": {"text": "a"},
        "unknown key 'max_tokens'": {"texts": "a", "max_tokens": 1},
        "needs both query and documents": {"query": "q"},
        "unknown key 'document' (did you mean documents?)": {"query": "q", "document": ["a"]},
        "it was aborted": {"texts": "abort"},
        "the model's limit of 256": openai("/v1/embeddings", input="a", truncate_prompt_tokens=9),
    }
    job.write(lines.values())
    assert shoal(*job.command, "--retry-for", 0).returncode == 1
    for message, result in zip(lines, job.results(), strict=True):
        assert message in result["error"]["message"]
