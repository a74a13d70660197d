"""Who may call: pages of other sites, and callers with one of several keys."""

import http.client
import json
from contextlib import closing

import pytest

from shoal.client import Client
from tests.harness import is_serving, wait_until

BODY = json.dumps({"prompt": "a", "max_tokens": 1})
FRIEND, STRANGER = "https://friend.example", "https://stranger.example"
FIRST, SECOND = "first,with:marks;", "second"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}


@pytest.fixture(scope="module")
def guarded(cluster):
    """A second tokenizer, with two keys and two sites."""
    sites = "HTTPS://Friend.example:443 http://localhost:3000"
    service = cluster.add_tokenizer(api_key=f"{FIRST} {SECOND}", allowed_origins=sites)
    try:
        wait_until(lambda: is_serving(service.settings["listen"], "shoal.v1.InferenceService"))
        yield service
    finally:
        service.kill()


def send(service, headers, method="POST", key=None, body=BODY):
    with closing(http.client.HTTPConnection(service.settings["http_listen"])) as connection:
        shown = {"Authorization": f"Bearer {key}"} if key else {}
        connection.request(method, "/v1/completions", body, {"Content-Type": "text/plain"} | headers | shown)
        response = connection.getresponse()
        response.text = response.read().decode()
    return response


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": STRANGER},
        {"Origin": "null"},
        {"Origin": "http://rebound.example:8000", "Host": "rebound.example:8000"},
    ],
)
def test_a_keyless_cluster_refuses_a_page_and_serves_a_program(cluster, headers):
    refused = send(cluster.tokenizer, headers, key="made-up")
    assert (refused.status, refused.getheader("Access-Control-Allow-Origin")) == (403, None)
    assert "--allowed-origins" in json.loads(refused.text)["error"]["message"]
    assert send(cluster.tokenizer, {"Host": "any.name.example"}).status == 200


def test_an_allowed_site_passes_its_preflight_without_a_key_and_can_read_answers_and_errors(guarded):
    preflight = send(guarded, {"Origin": FRIEND} | PREFLIGHT, "OPTIONS", body=None)
    assert (preflight.status, preflight.getheader("Access-Control-Allow-Headers")) == (204, "authorization")
    streamed = json.dumps(json.loads(BODY) | {"stream": True})
    answers = [send(guarded, {"Origin": FRIEND}, key=SECOND, body=body) for body in (BODY, streamed)]
    answers.append(send(guarded, {"Origin": FRIEND}))
    assert [each.status for each in answers] == [200, 200, 401]
    assert {each.getheader("Access-Control-Allow-Origin") for each in (preflight, *answers)} == {FRIEND}


def test_another_site_fails_its_preflight_while_an_app_that_has_the_key_is_served(guarded):
    assert send(guarded, {"Origin": STRANGER} | PREFLIGHT, "OPTIONS", body=None).status == 403
    served = send(guarded, {"Origin": "app://notes"}, key=FIRST)
    assert (served.status, served.getheader("Access-Control-Allow-Origin")) == (200, None)


def test_each_key_of_the_variable_works_and_no_part_of_one(guarded):
    keys = (FIRST, SECOND, "first", f"{FIRST} {SECOND}")
    assert [send(guarded, {}, key=key).status for key in keys] == [200, 200, 401, 401]
    for key in (FIRST, SECOND):
        with Client(guarded.settings["listen"], api_key=key) as client:
            assert client.tokenize("a")


def test_a_key_can_be_shown_as_anthropics_clients_show_it(guarded):
    assert [send(guarded, {"X-Api-Key": key}).status for key in (SECOND, "first", "")] == [200, 401, 401]
    assert send(guarded, {"X-Api-Key": SECOND}, key="another service's").status == 200
