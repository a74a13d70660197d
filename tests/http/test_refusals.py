"""Bad requests get OpenAI's statuses and error objects, which name the cause."""

import gzip
import http.client
import json
import socket

import openai
import pytest

from shoal.common.addresses import split_address

CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BAD_FORMAT = {"type": "json_schema", "json_schema": {"schema": {"type": "fish"}}}


def send(cluster, body, path="/v1/completions", method="POST", headers=None):
    connection = http.client.HTTPConnection(cluster.tokenizer.settings["http_listen"])
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
    response = connection.getresponse()
    error = json.load(response)["error"]
    connection.close()
    assert set(error) == {"message", "type", "param", "code"}
    return response.status, error


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"temperature": -1}, "temperature", "temperature (-1.0) must be between"),
        ({"temperature": float("nan")}, "temperature", "must be between"),
        ({"temperature": "hot"}, "temperature", "must be a number, not 'hot'"),
        ({"max_tokens": True}, "max_tokens", "must be an integer"),
        ({"max_tokens": 2**40}, "max_tokens", "does not fit"),
        ({"n": 0}, "n", "must be between 1 and"),
        ({"stop": ["a" * 2_000]}, "stop", "stop[0] has 2,000, over the limit"),
        ({"stop": [1]}, "stop[0]", "must be a string, not 1"),
        ({"logit_bias": {"cod": 1}}, "logit_bias", "not a token id"),
        ({"logit_bias": {"999999": 1}}, "logit_bias", "outside the vocabulary"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"messages": []}, "messages", "missing or empty"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages", "messages[0].role is 'king'"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type", "use text"),
        ({"multi_modal_data": {"image": "data:,"}}, "multi_modal_data", "no images"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages[0].content", "lone surrogate"),
        ({"tool_choice": "required"}, "tool_choice", "tools is empty"),
        ({"regex": "("}, "regex", "regex"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "regex", "give one constraint"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema", "missing"),
        ({"response_format": BAD_FORMAT}, "response_format", "response_format cannot be enforced"),
        ({"max_completion_tokens": -1}, "max_completion_tokens", "must be between"),
        ({"prompt": "a", "logprobs": 21}, "logprobs", "must be between"),
        ({"tool_choice": "any"}, "tool_choice", "use auto or none or required"),
        ({"tool_choice": {"type": "function"}}, "tool_choice.function", "is missing"),
        ({"tool_choice": {"allowed_tools": {"mode": "all"}}}, "tool_choice.allowed_tools.mode", "'auto' or"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "use function"),
        ({"tools": [{"function": {}}]}, "tools[0].function.name", "is missing"),
        ({"functions": [{"name": "f"}]}, "functions", "is not supported; use tools"),
        ({"modalities": ["audio"]}, "modalities", 'only as ["text"]'),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens", "is not supported"),
        ({"add_generation_prompt": False}, "add_generation_prompt", "opposite of continue_final_message"),
        ({"guided_regex": "("}, "guided_regex", "guided_regex cannot be enforced"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", "has 0 texts"),
        ({"seed": 2**63}, "seed", "64-bit"),
        ({"messages": [{"role": "user"}] * 10_001}, "messages", "over the limit of 10,000"),
        ({"best_of": 3}, "best_of", "only as 1"),
        ({"prompt": "a", "suffix": "b"}, "suffix", 'only as ""'),
        ({"prompt": ""}, "prompt", "prompt is empty"),
        ({"prompt": []}, "prompt", "prompt is empty"),
        ({"prompt": ["a", [999999]]}, "prompt", "outside the vocabulary"),
        ({"prompt": [1, "a"]}, "prompt[1]", "must be an integer"),
        ({"prompt": ["a"] * 100, "n": 100}, "prompt", "2,048 choices"),
    ],
)
def test_a_bad_field_is_named_before_a_streams_first_byte(cluster, fields, param, words):
    path, body = (
        ("/v1/completions", fields) if "prompt" in fields else ("/v1/chat/completions", CHAT | fields)
    )
    for stream in (False, True):
        status, error = send(cluster, body | {"stream": stream}, path)
        assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
        assert words in error["message"]
    cluster.wait_idle()


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "not JSON"),
        (b'{"prompt": "\xff"}', 400, "not JSON"),
        (b"[]", 400, "the body must be an object"),
        (b"[" * 200_000, 400, "nested too deeply"),
        (b" " * (2**24 + 1), 413, "over the limit"),
    ],
    ids=["empty", "not UTF-8", "array", "deep", "huge"],
)
def test_a_bad_body_is_refused(cluster, body, status, words):
    got, error = send(cluster, body)
    assert (got, words in error["message"]) == (status, True), error


def test_a_compressed_body_is_read_and_a_bomb_is_refused_while_it_is_still_being_sent(cluster):
    compressed = {"Content-Encoding": "gzip"}
    body = gzip.compress(json.dumps({"prompt": "a", "n": 0, "metadata": {"a": " " * 2**20}}).encode())
    assert send(cluster, body, headers=compressed)[1]["param"] == "n"
    assert send(cluster, gzip.compress(b" " * 2**23) * 2**10, headers=compressed)[0] == 413


def test_a_wrong_path_or_method_says_what_there_is(cluster):
    status, error = send(cluster, {}, "/chat/completions")
    assert (status, "POST /v1/chat/completions" in error["message"]) == (404, True)
    assert send(cluster, None, method="GET")[0] == 405


def test_what_is_not_http_leaves_no_mark_in_the_log(cluster):
    with socket.create_connection(split_address(cluster.tokenizer.settings["http_listen"])) as connection:
        connection.sendall(b"my secret\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    assert send(cluster, b"my secret", headers={"Content-Encoding": "gzip"})[0] == 400
    assert send(cluster, b"")[0] == 400
    assert ("secret" in cluster.tokenizer.log, "Traceback" in cluster.tokenizer.log) == (False, False)


def test_openais_client_raises_its_own_errors_with_the_codes_that_frameworks_match(api, model):
    with pytest.raises(openai.NotFoundError) as missing:
        api.chat.completions.create(model="gpt-4", stream=True, **CHAT)
    with pytest.raises(openai.BadRequestError) as long:
        api.chat.completions.create(model=model, max_tokens=10**6, **CHAT)
    assert (missing.value.code, long.value.code) == ("model_not_found", "context_length_exceeded")
    assert len(long.value.request_id) == 32
