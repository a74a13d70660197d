"""One tokenizer in front of several models, by gRPC and by each HTTP API."""

import json
from urllib.parse import quote

import anthropic
import grpc
import openai
import pytest

from shoal.client import InvalidRequest, ShoalError
from tests.adapters import make_adapter
from tests.cluster.test_metrics import get
from tests.embedders import make_embedder
from tests.harness import is_serving, wait_until
from tests.http.plain import post

pytestmark = pytest.mark.slow

NAMES = ["embed", "org/chat", "empty"]


@pytest.fixture(scope="module")
def cluster(start_module_cluster, tiny_model, make_tiny_model, tmp_path_factory):
    """The default model is an embedder, and the last has no worker."""
    embedder = make_embedder(tmp_path_factory.mktemp("embedder"), prompts={"query": "query: "})
    empty = make_tiny_model(tmp_path_factory.mktemp("empty"), seed=1, max_position_embeddings=512)
    cluster = start_module_cluster(
        [1, 1, 0], [embedder, tiny_model, empty], tokenizer={"served_model_name": NAMES}
    )
    cluster.http = cluster.tokenizer.settings["http_listen"]
    wait_until(lambda: sum(each.ready for each in cluster.client.list_models()) == 2)
    return cluster


@pytest.fixture
def tuned(cluster, tiny_model, tmp_path):
    assert cluster.admin.load_adapter(make_adapter(tmp_path, tiny_model), "tuned", model="org/chat").success
    yield
    assert cluster.admin.unload_adapter("tuned").success


def test_every_model_is_listed_with_its_own_facts(cluster, tuned):
    models = cluster.client.list_models()
    assert [(each.name, each.kind, each.context_length, each.ready) for each in models] == [
        ("embed", "embedder", 128, True),
        ("org/chat", "generator", 32_768, True),
        ("empty", "generator", 512, False),
        ("tuned", "generator", 32_768, True),
    ]
    assert (models[0].dimensions, list(models[0].prompt_names)) == (64, ["query"])
    assert [cluster.client.get_model(each.name) for each in models] == list(models)
    assert cluster.client.get_model() == models[0]

    with openai.OpenAI(base_url=f"http://{cluster.http}/v1", api_key="none") as api:
        cards = list(api.models.list())
        assert [(each.id, each.kind) for each in cards] == [(each.name, each.kind) for each in models]
        assert ([api.models.retrieve(each.id) for each in cards], cards[3].parent) == (cards, "org/chat")
    with anthropic.Anthropic(base_url=f"http://{cluster.http}", api_key="none") as api:
        assert [each.id for each in api.models.list()] == [*NAMES, "tuned"]
    assert get(cluster.http, "/v1/models/" + quote("no/such"))[0] == 404


def test_text_is_tokenized_by_the_named_model(cluster):
    for name, text in [("embed", "[CLS] fish swim [SEP]"), ("org/chat", "Fish swim")]:
        ids = cluster.client.tokenize("Fish swim", model=name)
        assert cluster.client.detokenize(ids, model=name) == text
        reply = post(cluster.tokenizer, "/tokenize", {"model": name, "prompt": "Fish swim"})
        assert json.loads(reply.text)["tokens"] == list(ids)
        reply = post(cluster.tokenizer, "/detokenize", {"model": name, "tokens": list(ids)})
        assert json.loads(reply.text)["prompt"] == text


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 2}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 2}),
    ],
)
def test_each_http_api_answers_under_the_name_that_it_was_given(cluster, tuned, path, body):
    for name, answering in [("", "org/chat"), ("tuned", "tuned")]:
        assert json.loads(post(cluster.tokenizer, path, body | {"model": name}).text)["model"] == answering
    refusal = post(cluster.tokenizer, path, body | {"model": "embed"})
    assert (refusal.status, "is an embedder" in refusal.text, "'org/chat', 'empty' are" in refusal.text) == (
        400,
        True,
        True,
    )


def test_a_call_of_the_wrong_kind_is_told_what_would_work(cluster):
    with pytest.raises(InvalidRequest, match="needs an embedder; 'embed' is"):
        cluster.client.embed("a", model="org/chat")
    with pytest.raises(
        InvalidRequest, match="needs a reranker, and none is among 'embed', 'org/chat', 'empty'"
    ):
        cluster.client.rerank("a", ["b"])


def test_an_empty_pool_delays_no_other_and_shares_their_request_ids(cluster):
    waiting = cluster.client.submit("a", model="empty", request_id="taken")
    wait_until(lambda: cluster.status().queued_requests)
    assert is_serving(cluster.address, "ready")
    assert (get(cluster.http, "/ready")[0], get(cluster.http, "/health")[0]) == (200, 200)
    assert cluster.client.generate("a", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
    with pytest.raises(ShoalError, match="still running") as refusal:
        cluster.client.embed("a", request_id="taken")
    assert refusal.value.code == grpc.StatusCode.ALREADY_EXISTS
    assert cluster.client.abort("taken")
    assert waiting.result().finish_reason == "aborted"
    assert len(cluster.client.embed("a", request_id="taken").vectors) == 1


def test_a_request_right_after_a_load_has_the_new_adapter_and_none_of_the_old_cache(
    cluster, tiny_model, tmp_path
):
    def answer(name):
        return cluster.client.generate([7] * 40, model=name, max_tokens=4, logprobs=True, temperature=0)

    answers = [answer("org/chat")]
    for seed in range(3):
        folder = make_adapter(tmp_path / str(seed), tiny_model, seed)
        assert cluster.admin.load_adapter(folder, "same", model="org/chat").success
        answers.append(answer("same"))
        assert (answers[-1].usage.cached_tokens, answer("same").usage.cached_tokens) == (0, 32)
    assert len({str(each.completions[0].logprobs) for each in answers}) == 4
    assert cluster.admin.unload_adapter("same").success
    with pytest.raises(InvalidRequest, match="'same' is not served"):
        answer("same")


def test_metrics_name_the_model_and_only_the_log_names_its_adapter(cluster, tuned, tiny_model):
    request_id = cluster.client.generate("a", model="tuned", max_tokens=1).request_id
    cluster.client.embed("a")
    line = wait_until(lambda: [each for each in cluster.tokenizer.log.splitlines() if request_id in each])[0]
    assert f" model=tuned pool={tiny_model} " in line
    metrics = get(cluster.http, "/metrics")[1]
    durations = [each for each in metrics.splitlines() if each.startswith("gen_ai_server_request_duration")]
    assert any(
        f'gen_ai_request_model="org/chat",le="+Inf",model="{tiny_model}"' in each for each in durations
    )
    assert any('name="embeddings"' in each and 'gen_ai_request_model="embed"' in each for each in durations)
    assert "tuned" not in metrics
