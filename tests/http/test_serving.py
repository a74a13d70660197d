"""Hang-ups, aborts, keys, TLS and shutting down."""

import http.client
import json
import shutil
import ssl
import subprocess

import openai
import pytest

from tests.harness import wait_until

ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}
THINKING = """{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}\
<|im_start|>assistant {{ '<think></think>' if enable_thinking is false else '<think>' }}"""


def endless(api, **extras):
    return api.completions.create(model="", prompt="a", stream=True, extra_body=ENDLESS | extras)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_work(cluster, stream):
    before = cluster.tokens_made()
    connection = http.client.HTTPConnection(cluster.tokenizer.settings["http_listen"])
    connection.request(
        "POST", "/v1/completions", json.dumps(ENDLESS | {"prompt": ["a", "b"], "stream": stream})
    )
    wait_until(lambda: cluster.status().workers[0].running_requests == 2)
    connection.close()
    cluster.wait_idle()
    assert cluster.tokens_made() - before < ENDLESS["max_tokens"]


def test_an_answers_id_can_be_aborted_and_is_taken_while_it_runs(api, cluster):
    stream = endless(api)
    taken = next(stream).id
    with pytest.raises(openai.ConflictError, match="still running"):
        endless(api, request_id=taken)
    assert cluster.client.abort(taken)
    assert list(stream)[-1].choices[0].finish_reason == "abort"


@pytest.fixture(scope="module")
def replica(cluster, tmp_path_factory):
    """A second tokenizer, with a key, TLS, and a chat template that reasons. The last test stops it."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    folder = shutil.copytree(cluster.model, tmp_path_factory.mktemp("replica") / "model")
    (folder / "chat_template.jinja").write_text(THINKING)
    cert, key = folder / "cert.pem", folder / "key.pem"
    names = ["-subj", "/CN=shoal", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", cert]
    subprocess.run([*command, *names], check=True, capture_output=True)
    service = cluster.add_tokenizer(model=folder, api_key="k", tls_cert=cert, tls_key=key, drain_timeout=3600)
    address, trust = service.settings["http_listen"], ssl.create_default_context(cafile=cert)

    def get(path, **headers):
        connection = http.client.HTTPSConnection(address, context=trust)
        try:
            connection.request("GET", path, headers=headers)
            return connection.getresponse().status
        except ConnectionRefusedError:
            return None
        finally:
            connection.close()

    transport = openai.DefaultHttpxClient(verify=trust)
    with openai.OpenAI(
        base_url=f"https://{address}/v1", api_key="k", max_retries=0, http_client=transport
    ) as api:
        try:
            wait_until(lambda: get("/health") == 200)
            service.api, service.get = api, get
            yield service
        finally:
            service.kill()


def test_all_but_health_needs_the_key_and_tls(replica):
    with pytest.raises(openai.AuthenticationError) as refused:
        endless(replica.api.with_options(api_key="wrong"))
    assert refused.value.code == "invalid_api_key"
    for path in ("/v1/models", "/metrics"):
        shown = [{}, {"Authorization": "Bearer \xe9"}, {"Authorization": "Bearer k"}]
        assert [replica.get(path, **headers) for headers in shown] == [401, 401, 200]
    plain = http.client.HTTPConnection(replica.settings["http_listen"])
    plain.request("GET", "/health")
    with pytest.raises((ConnectionError, http.client.HTTPException)):
        plain.getresponse()


def test_reasoning_is_kept_apart_from_the_content(replica):
    options = {"model": "", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6, "seed": 1}
    create = replica.api.chat.completions.create
    whole = create(**options)
    thought = whole.choices[0].message
    assert (thought.content, bool(thought.reasoning_content)) == ("", True)
    assert whole.usage.completion_tokens_details.reasoning_tokens == 6
    deltas = [each.choices[0].delta for each in create(stream=True, **options)]
    assert "".join(getattr(each, "reasoning_content", "") for each in deltas) == thought.reasoning_content
    [direct] = create(extra_body={"chat_template_kwargs": {"enable_thinking": False}}, **options).choices
    assert (bool(direct.message.content), hasattr(direct.message, "reasoning_content")) == (True, False)


def test_a_drain_finishes_what_it_can_and_ends_the_rest_with_an_error(replica, cluster):
    cluster.admin.pause()
    try:
        short, long = endless(replica.api, max_tokens=20), endless(replica.api)
        replica.terminate()
        wait_until(lambda: replica.get("/health") == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down") as refused:
            endless(replica.api)
        assert refused.value.status_code == 503
    finally:
        cluster.admin.resume()
    assert list(short)[-1].choices[0].finish_reason == "length"
    next(long)
    replica.terminate()
    with pytest.raises(openai.APIError, match="shutting down"):
        list(long)
    assert replica.exit_code() == 0
    cluster.wait_idle()
