"""Fields that Shoal does not know, those that change nothing, and vLLM's extras."""

import json
from functools import partial

import openai
import pytest

from tests.harness import is_serving, wait_until
from tests.http.plain import post

CHAT = [{"role": "user", "content": "Name a fish."}]
GREEDY = {"max_tokens": 6, "temperature": 0}
BODIES = {
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 1},
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
    "/v1/messages": {"messages": CHAT, "max_tokens": 1},
}


@pytest.fixture
def chat(api, model):
    return partial(api.chat.completions.create, model=model, messages=CHAT, **GREEDY)


@pytest.fixture
def complete(api, model):
    return partial(api.completions.create, model=model, prompt="Once upon a time", **GREEDY)


@pytest.mark.parametrize("path", BODIES)
def test_an_unknown_field_is_named_in_a_header_and_once_in_the_log(cluster, path):
    assert post(cluster.tokenizer, path, BODIES[path]).getheader("shoal-ignored") is None
    for stream in (False, True):
        body = BODIES[path] | {"temprature": 1, "fjörd,\r\n": [], "unset": None, "stream": stream}
        response = post(cluster.tokenizer, path, body)
        named = "temprature (did you mean temperature?), fj%C3%B6rd%2C%0D%0A"
        assert (response.status, response.getheader("shoal-ignored")) == (200, named)
    line = f"POST {path} ignores the unknown field temprature (did you mean temperature?)"
    assert wait_until(lambda: cluster.tokenizer.log.count(line)) == 1


def test_unknown_fields_are_found_at_any_depth_and_the_header_stays_short(cluster):
    path, noted = "/v1/chat/completions", CHAT[0] | {"mood": 1}
    body = BODIES[path] | {"messages": [CHAT[0], noted, noted], "stream_options": {"include_usge": True}}
    assert set(post(cluster.tokenizer, path, body).getheader("shoal-ignored").split(", ")) == {
        "messages[1].mood",
        "stream_options.include_usge (did you mean include_usage?)",
    }
    many = BODIES[path] | {f"{number:x<5000}": 1 for number in range(500)}
    assert len(post(cluster.tokenizer, path, many).getheader("shoal-ignored")) < 2_000


def test_strict_fields_refuses_an_unknown_field_and_takes_a_harmless_one(cluster):
    strict = cluster.add_tokenizer(strict_fields=True)
    try:
        wait_until(lambda: is_serving(strict.settings["listen"], "shoal.v1.InferenceService"))
        for path, body in BODIES.items():
            refused = post(strict, path, body | {"temprature": 1})
            assert refused.status == 400
            assert "temprature is not a known field (did you mean temperature?)" in refused.text
            assert post(strict, path, body | {"metadata": {"a": "b"}}).status == 200
    finally:
        strict.kill()


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"reasoning_effort": "low", "verbosity": "low"},
        {"prompt_cache_options": {"mode": "implicit"}},
        {"top_p": 0, "temperature": 1},
        {"stop": ""},
        {"tool_choice": "none", "extra_body": {"ignore_eos": True}},
    ],
    ids=str,
)
def test_a_field_with_nothing_to_change_is_served(api, chat, model, fields):
    raw = api.chat.completions.with_raw_response.create(model=model, messages=CHAT, **GREEDY | fields)
    assert raw.parse().choices[0].message == chat().choices[0].message
    assert "shoal-ignored" not in raw.headers


@pytest.mark.parametrize("arguments", [None, "", '{"city": "Os', {"city": "Oslo"}])
def test_a_history_from_another_vendor_or_a_cut_answer_is_served(api, model, arguments):
    earlier = {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}],
        "thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}],
        "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}],
    }
    messages = [*CHAT, earlier, {"role": "tool", "tool_call_id": "1", "content": "Cod"}]
    raw = api.chat.completions.with_raw_response.create(model=model, messages=messages, **GREEDY)
    assert (raw.parse().usage.completion_tokens, "shoal-ignored" in raw.headers) == (6, False)


@pytest.mark.parametrize(
    "constraint",
    [
        {"guided_json": {"const": "cod"}},
        {"guided_json": '{"const": "cod"}', "guided_decoding_backend": "xgrammar"},
        {"guided_regex": '"cod"'},
        {"guided_choice": ['"cod"']},
        {"guided_grammar": r'root ::= "\"cod\""'},
        {"structured_outputs": {"json": {"const": "cod"}}},
        {"structured_outputs": {"regex": '"cod"'}},
        {"structured_outputs": {"choice": ['"cod"']}},
        {"structured_outputs": {"grammar": r'root ::= "\"cod\""'}},
    ],
    ids=str,
)
def test_vllms_constraints_are_enforced(chat, constraint):
    [choice] = chat(extra_body=constraint).choices
    assert (choice.message.content, choice.finish_reason) == ('"cod"', "stop")


def test_a_structural_tag_is_a_response_format(chat, cluster):
    tag = {"triggers": ["<"], "structures": [{"begin": "<f>", "schema": {"const": 7}, "end": "</f>"}]}
    [opening] = cluster.client.tokenize("<")
    answer = chat(response_format={"type": "structural_tag"} | tag, logit_bias={opening: 100}, max_tokens=12)
    assert answer.choices[0].message.content.startswith("<f>7</f>")


def test_token_ids_are_returned_and_an_output_prefix_goes_on_from_them(chat, complete, cluster):
    ids = {"return_token_ids": True}
    wanted = list(cluster.client.generate(CHAT, **GREEDY).token_ids)
    whole, chunks = chat(extra_body=ids), list(chat(extra_body=ids, stream=True))
    assert whole.prompt_token_ids == chunks[0].prompt_token_ids == list(cluster.client.tokenize(CHAT))
    assert whole.choices[0].token_ids == wanted
    assert [token for each in chunks for token in each.choices[0].token_ids] == wanted
    assert chat(extra_body=ids | {"output_prefix": wanted[:2]}).choices[0].token_ids == wanted[2:]
    choices = complete(prompt=[[5, 6], [7]], extra_body=ids).choices
    assert [(each.prompt_token_ids, len(each.token_ids)) for each in choices] == [([5, 6], 6), ([7], 6)]


def test_prompt_logprobs_are_those_of_grpc(chat, complete, cluster):
    ids = cluster.client.tokenize("Once upon a time")
    wanted = cluster.client.generate(ids, max_tokens=0, prompt_logprobs=True).prompt.logprobs
    first, *rest = complete(extra_body={"prompt_logprobs": 2}).choices[0].prompt_logprobs
    assert first is None
    assert [each[str(token)]["logprob"] for each, token in zip(rest, ids[1:], strict=True)] == list(wanted)
    assert all({1, 2} <= {entry["rank"] for entry in each.values()} for each in rest)
    assert rest[0][str(ids[1])]["decoded_token"] == " upon"
    answer = chat(extra_body={"prompt_logprobs": 0})
    assert len(answer.prompt_logprobs) == answer.usage.prompt_tokens


def test_control_tokens_and_the_stop_string_are_kept_on_request(complete, cluster):
    [control] = cluster.client.tokenize("<|im_start|>")
    forced = {"logit_bias": {control: 100}, "max_tokens": 2, "logprobs": 0}
    assert complete(**forced).choices[0].text == ""
    extras = {"skip_special_tokens": False, "return_tokens_as_token_ids": True}
    [shown] = complete(**forced, extra_body=extras).choices
    assert (shown.text, shown.logprobs.tokens) == ("<|im_start|>" * 2, [f"token_id:{control}"] * 2)

    text = complete().choices[0].text
    stop = text[5:9]
    [kept] = complete(stop=stop, extra_body={"include_stop_str_in_output": True}).choices
    assert kept.text == text[: text.index(stop)] + stop


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_reply_can_say_which_weights_made_it_and_where_the_time_went(cluster, path, stream):
    body = BODIES[path] | {"stream": stream}
    assert '"shoal"' not in post(cluster.tokenizer, path, body).text
    response = post(cluster.tokenizer, path, body | {"return_diagnostics": True})
    objects = response.events() if stream else [json.loads(response.text)]
    [told] = [inner["shoal"] for each in objects if "shoal" in (inner := each.get("response", each))]
    status = cluster.status()
    assert told["weights"] == [{"version": status.weights_version, "fingerprint": status.weights_fingerprint}]
    assert (told["worker_ids"], told["trace_id"]) == (["w1"], response.getheader("shoal-trace-id"))
    assert told["prefill_seconds"] > 0


def test_the_system_fingerprint_is_that_of_the_weights(chat, cluster):
    given = {chat().system_fingerprint, *(chunk.system_fingerprint for chunk in chat(stream=True))}
    assert given == {cluster.status().weights_fingerprint}


def test_a_prompt_over_the_context_is_refused_in_the_words_that_frameworks_match(chat):
    for fields in ({"max_tokens": 10**6}, {"messages": [{"role": "user", "content": " a" * 40_000}]}):
        with pytest.raises(
            openai.BadRequestError, match=r"context length is 32768 tokens.*prompt is too long"
        ) as refused:
            chat(**fields)
        assert refused.value.code == "context_length_exceeded"
