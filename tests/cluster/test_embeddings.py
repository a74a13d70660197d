"""Embedding and reranking through real processes: the published models, and tiny ones for the faults."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import openai
import pytest

from shoal.client import Cancelled, Client, InvalidRequest, ShoalError, Timeout
from shoal.v1 import inference_pb2 as pb
from tests.embedders import E5, MINILM, MS_MARCO, fetch_embedder, make_embedder
from tests.faulty_worker import CRASH
from tests.harness import is_serving, wait_until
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
# So many that a fault is sure to find the request running.
MANY = [f"{number} fish swim in the sea " * 8 for number in range(3_000)]


@pytest.fixture(scope="module")
def published(start_module_cluster):
    models = [fetch_embedder(name) for name in (MINILM, E5, MS_MARCO)]
    return start_module_cluster(model=models, tokenizer={"served_model_name": [MINILM, E5, MS_MARCO]})


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return make_embedder(tmp_path_factory.mktemp("embedder"), vocab_size=CRASH + 1)


@pytest.fixture(scope="module")
def tiny(start_module_cluster, embedder):
    return start_module_cluster(2, model=embedder, worker={"module": "tests.faulty_worker"})


@pytest.fixture(scope="module")
def undisturbed(tiny):
    return tiny.client.embed(MANY).vectors


@pytest.fixture
def in_background():
    with ThreadPoolExecutor(4) as threads:
        yield threads.submit


def begin_many(cluster, in_background, **options):
    """Returns once a request for MANY has made some of its vectors, and has been paused."""

    def tokens_fed():
        return sum(each.prompt_tokens for each in cluster.status().workers)

    fed = tokens_fed()
    future = in_background(cluster.client.embed, MANY, **options)
    wait_until(lambda: tokens_fed() > fed + 10_000)
    assert cluster.admin.pause(mode="abort" if False else None).success
    assert not future.done()
    return future


@pytest.mark.parametrize("name", [MINILM, E5])
def test_a_published_embedder_agrees_with_sentence_transformers_and_with_itself_in_any_batch(published, name):
    from sentence_transformers import SentenceTransformer

    oracle = SentenceTransformer(str(fetch_embedder(name)), device="cpu")
    answer = published.client.embed(TEXTS, model=name, truncate=True)
    np.testing.assert_allclose(answer.vectors, oracle.encode(TEXTS), atol=1e-4, rtol=0)
    assert [each.truncated for each in answer.embeddings] == [False] * 4 + [True, False]
    assert (answer.model, answer.usage.prompt_tokens) == (name, oracle.preprocess(TEXTS)["attention_mask"].sum())
    assert [published.client.embed(text, model=name, truncate=True).vectors[0] for text in TEXTS] == answer.vectors
    crowd = published.client.embed(["a b c"] * 37 + TEXTS[::-1], model=name, truncate=True)
    assert crowd.vectors[:36:-1] == answer.vectors


def test_the_published_reranker_agrees_with_sentence_transformers_and_with_itself_in_any_batch(published):
    from sentence_transformers import CrossEncoder

    wanted = CrossEncoder(str(fetch_embedder(MS_MARCO)), device="cpu").predict([(QUERY, each) for each in TEXTS])
    results = published.client.rerank(QUERY, TEXTS, truncate=True).results
    assert [each.index for each in results] == np.argsort(-wanted).tolist()
    np.testing.assert_allclose([each.score for each in results], np.sort(wanted)[::-1], atol=1e-4, rtol=0)
    for each in results:
        assert published.client.rerank(QUERY, [TEXTS[each.index]], truncate=True).results[0].score == each.score


def test_openais_client_gets_the_same_vectors_in_every_form(published):
    texts = [TEXTS[0], TEXTS[1]]
    wanted, url = published.client.embed(texts).vectors, f"http://{published.tokenizer.settings['http_listen']}/v1"
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as api:

        def vectors(inputs, **options):
            return [each.embedding for each in api.embeddings.create(model=MINILM, input=inputs, **options).data]

        assert vectors(texts) == vectors(texts, encoding_format="float") == wanted
        assert vectors([list(published.client.tokenize(text)) for text in texts]) == wanted
        short = np.array(wanted)[:, :64]
        short /= np.linalg.norm(short, axis=1, keepdims=True)
        np.testing.assert_allclose(vectors(texts, dimensions=64), short, atol=1e-6)
        with pytest.raises(openai.BadRequestError, match=r"input\[4\] has 782 tokens, over .* 256") as refusal:
            vectors(TEXTS)
        assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
        with pytest.raises(openai.BadRequestError, match=f"is a reranker.*'{MINILM}', '{E5}' are"):
            api.embeddings.create(model=MS_MARCO, input="a")


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_reranking_over_http_gives_the_best_documents(published, path):
    reply = json.loads(post(published.tokenizer, path, {"query": QUERY, "documents": TEXTS[:3], "top_n": 1}).text)
    best = published.client.rerank(QUERY, TEXTS[:3]).results[0]
    wanted = {"index": 0, "relevance_score": best.score, "document": {"text": TEXTS[0]}}
    assert (reply["model"], reply["results"]) == (MS_MARCO, [wanted])


def test_a_reply_of_2048_vectors_of_4096_values_arrives(start_cluster, tmp_path):
    narrow = {"num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 16}
    cluster = start_cluster(model=make_embedder(tmp_path, "qwen3", hidden_size=4_096, **narrow))
    texts = [chr(ord("a") + number % 26) for number in range(2_048)]
    vectors = np.array(cluster.client.embed(texts).vectors)
    with openai.OpenAI(base_url=f"http://{cluster.tokenizer.settings['http_listen']}/v1", api_key="none") as api:
        over_http = [each.embedding for each in api.embeddings.create(model="", input=texts).data]
    assert vectors.shape == (2_048, 4_096)
    assert np.array_equal(vectors, over_http)
    assert np.array_equal(vectors[26:], vectors[:-26])
    cluster.wait_idle()


def test_a_large_request_spreads_over_the_workers_and_lets_a_small_one_pass(tiny, in_background, undisturbed):
    large = begin_many(tiny, in_background)
    small = in_background(tiny.client.embed, MANY[:1], request_id="small")
    wait_until(lambda: "small" in [each.request_id for each in tiny.admin.list_requests().requests])
    assert tiny.admin.resume().success
    assert (small.result().vectors, large.result().vectors) == (undisturbed[:1], undisturbed)
    assert sorted(large.result().diagnostics.worker_ids) == ["w1", "w2"]
    wait_until(lambda: large.result().request_id in tiny.tokenizer.log)
    assert tiny.tokenizer.log.index("request_id=small") < tiny.tokenizer.log.index(large.result().request_id)


@pytest.mark.parametrize("victim", ["worker", "scheduler"])
def test_the_loss_of_a_service_changes_no_bit(tiny, in_background, undisturbed, victim):
    future = begin_many(tiny, in_background)
    tiny.workers["w1"].freeze()  # It takes jobs when the cluster resumes, and so dies holding them.
    resuming = in_background(tiny.admin.resume, timeout=1)
    wait_until(lambda: resuming.done())
    tiny.workers["w1"].kill()
    if victim == "scheduler":
        tiny.scheduler.kill()
        tiny.scheduler.start()
    tiny.workers["w1"].start()
    assert future.result().vectors == undisturbed
    tiny.wait_ready().wait_idle()
