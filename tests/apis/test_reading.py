"""Bodies as queries, without a server."""

import pytest

from shoal.apis.endpoints import ENDPOINTS
from shoal.apis.fields import BadField
from shoal.v1 import inference_pb2 as pb

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HELLO = {"role": "user", "content": "Hello"}


def read(path, **body):
    return ENDPOINTS[path].read(body)


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (RESPONSES, {"input": "a", "max_tokens": 1}, "max_tokens (did you mean max_output_tokens?)"),
        (RESPONSES, {"input": "a", "response_format": {}}, "response_format (did you mean text.format?)"),
        (MESSAGES, {"messages": [HELLO], "stop": "a"}, "stop (did you mean stop_sequences?)"),
        (CHAT, {"messages": [HELLO], "maxTokens": 1}, "maxTokens (did you mean max_tokens?)"),
    ],
)
def test_another_apis_field_is_named_with_the_one_that_does_its_work(path, body, named):
    assert list(map(str, read(path, **body).unknown)) == [named]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, {"mesages": [HELLO]}, "messages is missing or empty (did you mean it by 'mesages'?)"),
        ("/v1/completions", {"promt": "a"}, "prompt is missing (did you mean it by 'promt'?)"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "content must be a string or an array, not 5"),
        (CHAT, {"messages": [HELLO], "\ud800": 1}, "the body has a key that is not valid Unicode"),
        (CHAT, {"messages": [HELLO | {"thinking_blocks": [{}] * 10_000}] * 11}, "limit of 100,000 objects"),
        (RESPONSES, {"input": "a", "metadata": {"a": float("nan")}}, "metadata holds a number that is not"),
        (
            RESPONSES,
            {"input": "a", "tools": [{"type": "namespace", "name": "n" * 129, "tools": []}]},
            "tools[0].name is over the limit of 128 characters",
        ),
    ],
)
def test_a_refusal_names_its_cause(path, body, words):
    with pytest.raises(BadField) as refused:
        read(path, **body)
    assert words in str(refused.value)


def test_an_unsupported_field_that_asks_for_nothing_is_accepted():
    plain = read(CHAT, messages=[HELLO], request_id="a").requests
    query = read(CHAT, messages=[HELLO], request_id="a", functions=[], function_call="none", documents=[])
    assert (query.requests, query.unknown) == (plain, [])
    assert read(RESPONSES, input="a", previous_response_id="").unknown == []


def test_a_tool_is_described_once_however_often_it_is_found():
    found = [{"type": "tool_reference", "tool_name": "f"}] * 3
    messages = [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": found}]}]
    tools = [{"name": "f", "description": "Unique.", "defer_loading": True}]
    [request] = read(MESSAGES, messages=messages, tools=tools).requests
    assert str(request.chat.messages).count("Unique.") == 1

    tools = [{"type": "function", "name": "f"}]
    [request] = read(
        RESPONSES, input=[HELLO, {"type": "additional_tools", "tools": tools}], tools=tools
    ).requests
    assert (len(request.chat.tools), len(request.chat.messages)) == (1, 1)


def test_the_system_fingerprint_follows_a_return_to_earlier_weights():
    reply = ENDPOINTS[CHAT].reply(read(CHAT, messages=[HELLO]), "model", ())
    spans = [{"version": name, "fingerprint": name} for name in "aba"]
    assert reply.whole([pb.GenerateResponse(completions=[{"weights": spans}])])["system_fingerprint"] == "a"
