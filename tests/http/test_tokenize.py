"""/tokenize and /detokenize."""

import json

import pytest

from tests.http.plain import post

CHAT = [{"role": "user", "content": "Name a fish."}]
TEXT = "Cod <|im_end|> 東京 🐟" * 1_000


def answer(cluster, path, body):
    response = post(cluster.tokenizer, path, body)
    assert response.status == 200, response.text
    return json.loads(response.text)


def test_a_text_goes_to_the_tokens_of_grpc_and_back(cluster, model):
    ids = list(cluster.client.tokenize(TEXT))
    got = answer(cluster, "/tokenize", {"model": model, "prompt": TEXT})
    assert got == {"count": len(ids), "max_model_len": 32768, "tokens": ids, "token_strs": None}
    assert answer(cluster, "/detokenize", {"model": model, "tokens": ids}) == {"prompt": TEXT}
    assert answer(cluster, "/tokenize", {"prompt": ""})["tokens"] == []
    spelled = answer(cluster, "/tokenize", {"prompt": "a fish", "return_token_strs": True})
    assert spelled["token_strs"] == ["a", "Ġfish"]


def test_a_chat_has_the_tokens_that_its_completion_is_given(cluster):
    chat = {"messages": CHAT, "tools": [{"type": "function", "function": {"name": "f"}}]}
    given = answer(cluster, "/v1/chat/completions", chat | {"max_tokens": 1, "return_token_ids": True})
    defaults = {"add_generation_prompt": True, "add_special_tokens": False}
    assert answer(cluster, "/tokenize", chat | defaults)["tokens"] == given["prompt_token_ids"]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/tokenize", {}, 400, "either prompt or messages"),
        ("/tokenize", {"prompt": "a", "messages": CHAT}, 400, "either prompt or messages"),
        ("/tokenize", {"prompt": "a", "tool_choice": "none"}, 400, "tool_choice goes with messages"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "is not served"),
        ("/detokenize", {"tokens": [10**6]}, 400, "tokens has the token id 1000000"),
        ("/detokenize", {"tokens": ["a"]}, 400, "tokens[0] must be an integer"),
    ],
)
def test_a_bad_body_is_refused(cluster, path, body, status, words):
    response = post(cluster.tokenizer, path, body)
    assert (response.status, words in response.text) == (status, True), response.text
