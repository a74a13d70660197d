"""Embedding and reranking through real processes: the published models, and tiny ones for the faults."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import openai
import pytest

from shoal.client import Cancelled, Client, ShoalError, Timeout
from tests.embedders import E5, MINILM, MS_MARCO, fetch_embedder, make_embedder
from tests.faulty_worker import CRASH
from tests.gated_worker import GATE, closed_gate
from tests.harness import PATIENCE, is_serving, wait_until
from tests.http.plain import post

pytestmark = pytest.mark.slow

QUERY = "Why do fish swim together?"
TEXTS = [
    "A shoal is a group of fish that stay together for social reasons.",
    "  Zürich had 443,037 people in 2022.\n",
    "",
    "魚の群れ",
    "Fish in a school are harder for a predator to single out. " * 60,  # over every model's limit
    "rain",
]
# Inputs for dozens of jobs. A test can hold the request at the one with GATE.
MANY = [[GATE if number == 300 else 5, number % 300, number // 300] * 7 for number in range(1_000)]


@pytest.fixture(scope="module")
def published(start_module_cluster):
    models = [fetch_embedder(name) for name in (MINILM, E5, MS_MARCO)]
    return start_module_cluster(model=models, tokenizer={"served_model_name": [MINILM, E5, MS_MARCO]})


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return make_embedder(tmp_path_factory.mktemp("embedder"), vocab_size=CRASH + 1)


@pytest.fixture(scope="module")
def tiny(start_module_cluster, embedder):
    return start_module_cluster(
        model=embedder, worker={"module": "tests.gated_worker", "stall_timeout": PATIENCE}
    )


@pytest.fixture(scope="module")
def undisturbed(tiny):
    return tiny.client.embed(MANY).vectors


@pytest.fixture
def in_background():
    with ThreadPoolExecutor(4) as threads:
        yield threads.submit


@contextmanager
def half_done(cluster, call):
    """Yields the future of `call`, which embeds MANY, while its worker waits at the gate."""
    with closed_gate(cluster.model) as is_reached:
        future = call()
        wait_until(is_reached)
        yield future


@pytest.mark.parametrize("name", [MINILM, E5])
def test_a_published_embedder_agrees_with_sentence_transformers_and_with_itself_in_any_batch(published, name):
    from sentence_transformers import SentenceTransformer

    oracle = SentenceTransformer(str(fetch_embedder(name)), device="cpu")
    answer = published.client.embed(TEXTS, model=name, truncate=True)
    np.testing.assert_allclose(answer.vectors, oracle.encode(TEXTS), atol=1e-4, rtol=0)
    assert [each.truncated for each in answer.embeddings] == [False] * 4 + [True, False]
    assert (answer.model, answer.usage.prompt_tokens) == (
        name,
        oracle.preprocess(TEXTS)["attention_mask"].sum(),
    )
    assert [
        published.client.embed(text, model=name, truncate=True).vectors[0] for text in TEXTS
    ] == answer.vectors
    crowd = published.client.embed(["a b c"] * 37 + TEXTS[::-1], model=name, truncate=True)
    assert crowd.vectors[:36:-1] == answer.vectors


def test_the_published_reranker_agrees_with_sentence_transformers_and_with_itself_in_any_batch(published):
    from sentence_transformers import CrossEncoder

    wanted = CrossEncoder(str(fetch_embedder(MS_MARCO)), device="cpu").predict(
        [(QUERY, each) for each in TEXTS]
    )
    results = published.client.rerank(QUERY, TEXTS, truncate=True).results
    assert [each.index for each in results] == np.argsort(-wanted).tolist()
    np.testing.assert_allclose([each.score for each in results], np.sort(wanted)[::-1], atol=1e-4, rtol=0)
    for each in results:
        assert (
            published.client.rerank(QUERY, [TEXTS[each.index]], truncate=True).results[0].score == each.score
        )


def test_openais_client_gets_the_same_vectors_in_every_form(published):
    texts = [TEXTS[0], TEXTS[1]]
    wanted, url = (
        published.client.embed(texts).vectors,
        f"http://{published.tokenizer.settings['http_listen']}/v1",
    )
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as api:

        def vectors(inputs, **options):
            return [
                each.embedding for each in api.embeddings.create(model=MINILM, input=inputs, **options).data
            ]

        assert vectors(texts) == vectors(texts, encoding_format="float") == wanted
        assert vectors([list(published.client.tokenize(text)) for text in texts]) == wanted
        short = np.array(wanted)[:, :64]
        short /= np.linalg.norm(short, axis=1, keepdims=True)
        np.testing.assert_allclose(vectors(texts, dimensions=64), short, atol=1e-6)
        with pytest.raises(
            openai.BadRequestError, match=r"input\[4\] has 782 tokens, over .* 256"
        ) as refusal:
            vectors(TEXTS)
        assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
        with pytest.raises(openai.BadRequestError, match=f"is a reranker.*'{MINILM}', '{E5}' are"):
            api.embeddings.create(model=MS_MARCO, input="a")


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_reranking_over_http_gives_the_best_documents(published, path):
    reply = json.loads(
        post(published.tokenizer, path, {"query": QUERY, "documents": TEXTS[:3], "top_n": 1}).text
    )
    best = published.client.rerank(QUERY, TEXTS[:3]).results[0]
    wanted = {"index": 0, "relevance_score": best.score, "document": {"text": TEXTS[0]}}
    assert (reply["model"], reply["results"]) == (MS_MARCO, [wanted])


def test_a_reply_of_2048_vectors_of_4096_values_arrives(start_cluster, tmp_path):
    narrow = {"num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 16}
    cluster = start_cluster(model=make_embedder(tmp_path, "qwen3", hidden_size=4_096, **narrow))
    texts = [chr(ord("a") + number % 26) for number in range(2_048)]
    vectors = np.array(cluster.client.embed(texts).vectors)
    with openai.OpenAI(
        base_url=f"http://{cluster.tokenizer.settings['http_listen']}/v1", api_key="none"
    ) as api:
        over_http = [each.embedding for each in api.embeddings.create(model="", input=texts).data]
    assert vectors.shape == (2_048, 4_096)
    assert np.array_equal(vectors, over_http)
    assert np.array_equal(vectors[26:], vectors[:-26])
    cluster.wait_idle()


def test_a_large_request_spreads_over_the_workers_and_lets_a_small_one_pass(tiny, in_background, undisturbed):
    second = tiny.add_worker()
    assert tiny.wait_ready().admin.pause().success
    large = in_background(tiny.client.embed, MANY * 4, request_id="large")
    wait_until(lambda: tiny.status().queued_requests)
    small = in_background(tiny.client.embed, MANY[:1], request_id="small")
    wait_until(lambda: "small" in [each.request_id for each in tiny.admin.list_requests().requests])
    assert tiny.admin.resume().success
    assert (small.result().vectors, large.result().vectors) == (undisturbed[:1], undisturbed * 4)
    assert len(large.result().diagnostics.worker_ids) == 2
    wait_until(lambda: "request_id=large" in tiny.tokenizer.log)
    assert tiny.tokenizer.log.index("request_id=small") < tiny.tokenizer.log.index("request_id=large")
    second.kill()
    tiny.wait_ready().wait_idle()


def test_a_requests_own_jobs_do_not_fill_a_short_queue(start_cluster, embedder, undisturbed):
    cluster = start_cluster(model=embedder, scheduler={"max_queue": 1}, worker={"max_step_tokens": 64})
    assert cluster.client.embed(MANY).vectors == undisturbed


@pytest.mark.parametrize("victim", ["worker", "scheduler"])
def test_the_loss_of_a_service_changes_no_bit(tiny, in_background, undisturbed, victim):
    service = tiny.scheduler if victim == "scheduler" else tiny.workers["w1"]
    with half_done(tiny, lambda: in_background(tiny.client.embed, MANY)) as future:
        service.kill()
    service.start()
    assert future.result().vectors == undisturbed
    tiny.wait_ready().wait_idle()


def test_an_abort_at_any_replica_or_a_deadline_ends_the_request_and_leaves_nothing(tiny, in_background):
    other = tiny.add_tokenizer()
    wait_until(lambda: is_serving(other.settings["listen"], "ready"))
    with Client(other.settings["listen"]) as elsewhere:
        for client in (tiny.client, elsewhere):
            with half_done(tiny, lambda: in_background(tiny.client.embed, MANY, request_id="mine")) as future:
                with pytest.raises(ShoalError, match="still running"):
                    client.embed("a", request_id="mine")
                assert client.abort("mine")
                with pytest.raises(Cancelled, match="aborted"):
                    future.result()
            tiny.wait_idle()
    other.kill()
    with closed_gate(tiny.model), pytest.raises(Timeout):
        tiny.client.embed(MANY, timeout=0.5)
    tiny.wait_idle()
    assert not tiny.admin.list_requests().requests


def test_a_stopping_tokenizer_finishes_its_requests(tiny, in_background, undisturbed):
    stopping = tiny.add_tokenizer()
    wait_until(lambda: is_serving(stopping.settings["listen"], "ready"))
    with Client(stopping.settings["listen"]) as client:
        with half_done(tiny, lambda: in_background(client.embed, MANY)) as future:
            stopping.terminate()
            wait_until(lambda: not is_serving(stopping.settings["listen"], "ready"))
        assert (future.result().vectors, stopping.exit_code()) == (undisturbed, 0)


def test_an_input_that_kills_workers_fails_its_own_request_and_no_other(tiny, in_background, undisturbed):
    assert tiny.admin.pause().success
    killing, harmless = (in_background(tiny.client.embed, each) for each in ([[5], [CRASH]], MANY[:3]))
    wait_until(lambda: tiny.status().queued_requests == 2)
    tiny.admin.resume()
    for _ in range(3):
        assert tiny.workers["w1"].exit_code() == 3
        tiny.workers["w1"].start()
    with pytest.raises(ShoalError, match="3 workers died under the job of tokens") as failure:
        killing.result()
    assert (failure.value.code, failure.value.reason) == (grpc.StatusCode.INTERNAL, "KILLS_WORKERS")
    assert harmless.result().vectors == undisturbed[:3]
    tiny.wait_ready().wait_idle()


def test_after_an_update_during_a_request_every_vector_is_of_the_new_weights(
    tiny, in_background, undisturbed, tmp_path
):
    with half_done(tiny, lambda: in_background(tiny.client.embed, MANY)) as future:
        pausing = in_background(tiny.admin.pause)
        wait_until(lambda: not is_serving(tiny.address, "ready"))
    assert pausing.result().success
    assert tiny.admin.update_weights(make_embedder(tmp_path, seed=1, vocab_size=CRASH + 1)).success
    assert tiny.admin.resume().success
    assert future.result().embeddings == tiny.client.embed(MANY).embeddings
    assert future.result().vectors[0] != undisturbed[0]
    assert tiny.admin.update_weights(tiny.model).success
