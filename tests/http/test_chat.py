"""/v1/chat/completions, through OpenAI's client, against what gRPC answers."""

import json
from functools import partial
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

CHAT = [{"role": "user", "content": "Name a fish that lives in the seas around Norway, please."}]
SAMPLED = {"temperature": 1, "seed": 5}
AWKWARD = '東京 🐟 "}" \\ \n \u2028'


class Fish(pydantic.BaseModel):
    name: Literal[AWKWARD]
    salty: bool


@pytest.fixture
def create(api, model):
    return partial(api.chat.completions.create, model=model, messages=CHAT)


def test_an_answer_has_openais_shape_and_grpcs_content(create, cluster, model):
    shared = {"n": 2, "top_p": 0.9, "frequency_penalty": 0.5, "presence_penalty": -1, "top_logprobs": 2}
    extras = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2, "min_tokens": 2, "priority": 1}
    shared |= SAMPLED | {"logprobs": True}
    wanted = cluster.client.generate(CHAT, max_tokens=8, logit_bias={500: 1}, **shared, **extras)
    answer = create(max_completion_tokens=8, max_tokens=1, logit_bias={"500": 1}, extra_body=extras, **shared)

    ChatCompletion.model_validate(answer.to_dict(), strict=True)
    assert (answer.model, answer.id[:9]) == (model, "chatcmpl-")
    for choice, completion in zip(answer.choices, wanted.completions, strict=True):
        assert (choice.message.content, choice.finish_reason) == (completion.text, "length")
        scores = choice.logprobs.content
        assert [each.logprob for each in scores] == list(completion.logprobs)
        assert b"".join(bytes(each.bytes) for each in scores).decode(errors="replace") == completion.text
        assert {len(each.top_logprobs) for each in scores} == {2}
    usage, prompt = answer.usage, wanted.usage.prompt_tokens
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 16, prompt + 16)


def test_a_stream_joins_to_the_whole_answer_and_ends_with_usage(create):
    options = {"n": 2, "max_tokens": 12, "logprobs": True, **SAMPLED}
    whole = create(**options)
    *chunks, last = create(stream=True, stream_options={"include_usage": True}, **options)
    for chunk in (*chunks, last):
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    for wanted in whole.choices:
        pieces = [each.choices[0] for each in chunks if each.choices[0].index == wanted.index]
        assert "".join(each.delta.content or "" for each in pieces) == wanted.message.content
        assert [score for each in pieces for score in each.logprobs.content] == wanted.logprobs.content
        rest = [None] * (len(pieces) - 1)
        assert [each.delta.role for each in pieces] == ["assistant", *rest]
        assert [each.finish_reason for each in pieces] == [*rest, "length"]
    assert {(each.id, each.usage) for each in chunks} == {(last.id, None)}
    assert (last.choices, last.usage.completion_tokens) == ([], 24)
    assert last.usage.prompt_tokens_details.cached_tokens >= 16


def test_openais_stream_helper_gets_each_score_of_each_choice_once(api, create, model):
    options = {"n": 3, "max_tokens": 6, "logprobs": True, **SAMPLED}
    with api.chat.completions.stream(model=model, messages=CHAT, **options) as stream:
        stream.until_done()
        joined = stream.current_completion_snapshot.choices
    assert [each.logprobs.content for each in joined] == [
        each.logprobs.content for each in create(**options).choices
    ]


def test_a_stop_string_cuts_the_answer(create):
    text = create(max_tokens=12, **SAMPLED).choices[0].message.content
    stop = text[len(text) // 2 :][:6]
    for given in (stop, ["never!", stop]):
        [choice] = create(max_tokens=12, stop=given, **SAMPLED).choices
        assert (choice.message.content, choice.finish_reason) == (text[: text.index(stop)], "stop")


def test_text_parts_the_developer_role_nulls_and_harmless_fields_change_nothing(create):
    plain = [
        {"role": "system", "content": "Be\nbrief."},
        *CHAT,
        {"role": "assistant", "content": "Cod"},
        *CHAT,
    ]
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]
    said = {"role": "assistant", "content": "Cod", "refusal": None, "tool_calls": None, "annotations": []}
    nulls = dict.fromkeys(["stop", "n", "tools", "tool_choice", "response_format", "logprobs", "audio"])
    harmless = {"user": "u", "store": False, "metadata": {"a": "b"}, "parallel_tool_calls": True}
    options = {"max_tokens": 4, "temperature": 0}
    wanted = create(messages=plain, logprobs=True, **options)
    dressed = [{"role": "developer", "content": parts}, *CHAT, said, *CHAT]
    got = create(messages=dressed, extra_body={"top_k": -1}, **nulls, **harmless, **options)
    assert got.choices[0].message == wanted.choices[0].message
    assert got.usage.prompt_tokens == wanted.usage.prompt_tokens


def test_response_formats_are_enforced(api, create, model):
    parsed = api.chat.completions.parse(model=model, messages=CHAT, response_format=Fish, **SAMPLED)
    assert parsed.choices[0].message.parsed.name == AWKWARD
    [choice] = create(response_format={"type": "json_object"}, max_tokens=3).choices
    assert choice.message.content.startswith("{")


@pytest.mark.parametrize(
    "constraint",
    [{"regex": '"cod"'}, {"grammar": r'root ::= "\"cod\""'}, {"json_schema": {"const": "cod"}}],
)
def test_the_extra_constraints_are_enforced(create, constraint):
    [choice] = create(extra_body=constraint).choices
    assert (choice.message.content, choice.finish_reason) == ('"cod"', "stop")


def test_a_tool_call_streams_and_can_be_sent_back(api, create, model):
    tools = [openai.pydantic_function_tool(Fish), openai.pydantic_function_tool(Fish, name="other")]
    options = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "Fish"}}, **SAMPLED}
    [whole] = create(**options).choices
    [call] = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content, call.function.name) == ("tool_calls", None, "Fish")
    assert json.loads(call.function.arguments)["name"] == AWKWARD

    with api.chat.completions.stream(model=model, messages=CHAT, **options) as stream:
        message = stream.get_final_completion().choices[0].message
    [joined] = message.tool_calls
    assert (joined.function.name, joined.function.arguments) == ("Fish", call.function.arguments)
    result = {"role": "tool", "tool_call_id": joined.id, "content": "noted"}
    for sent in (message, message.model_dump()):
        assert create(messages=[*CHAT, sent, result], tools=tools, max_tokens=1).usage.completion_tokens == 1


def test_a_strict_tool_is_enforced_when_the_model_chooses_to_call_it(create, cluster):
    opening = cluster.client.tokenize("<tool_call>")
    biases = {str(token): 100 - 10 * place for place, token in enumerate(opening)}
    # A list of calls may be empty, so a brace is favoured over the bracket that would close it.
    biases[str(*cluster.client.tokenize('{"'))] = 40
    options = {"logit_bias": biases, "frequency_penalty": 100, "temperature": 0, "max_tokens": 200}
    [choice] = create(tools=[openai.pydantic_function_tool(Fish)], **options).choices
    assert json.loads(choice.message.tool_calls[0].function.arguments)["name"] == AWKWARD


def test_the_tools_that_may_be_called_and_their_number_are_enforced(create):
    tools = [{"type": "function", "function": {"name": name}} for name in "abc"]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[:2]}}
    choices = create(tools=tools, tool_choice=allowed, parallel_tool_calls=False, n=12, **SAMPLED).choices
    assert {tuple(call.function.name for call in each.message.tool_calls) for each in choices} == {
        ("a",),
        ("b",),
    }
