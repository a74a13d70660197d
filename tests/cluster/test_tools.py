"""Tool calls and reasoning through all three services."""

import json

import pytest
from transformers import AutoTokenizer

from shoal.client import InvalidRequest, ShoalError

CHAT = [{"role": "user", "content": "What is the weather in Oslo?"}]
AWKWARD = '東京 🐟 "}" \\ \n </tool_call>'
SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 400}


def tool(name, **properties):
    return {"name": name, "parameters": {"properties": properties, "required": list(properties)}}


TIME = {"name": "time"}
ECHO = tool("echo", text={"const": AWKWARD}, loud={"type": "boolean"})


def calls_of(completion):
    return [(call.name, json.loads(call.arguments)) for call in completion.tool_calls]


def test_a_tool_without_parameters_gets_an_empty_object(cluster):
    result = cluster.client.generate(CHAT, tools=[ECHO, TIME], tool_choice={"name": "time"}, **SAMPLED)
    assert {(call.name, call.arguments) for call in result.tool_calls} == {("time", "{}")}
    assert (result.text, result.finish_reason) == ("", "tool_calls")


def test_streamed_pieces_join_to_the_unary_call(cluster):
    options = {"tools": [ECHO], "tool_choice": "required", "max_tool_calls": 1, **SAMPLED}
    whole = cluster.client.generate(CHAT, **options)
    assert json.loads(whole.tool_calls[0].arguments)["text"] == AWKWARD

    first, *rest = [piece for chunk in cluster.client.stream(CHAT, **options) for piece in chunk.tool_calls]
    assert (first.name, bool(first.id)) == ("echo", True)
    assert not any(piece.name or piece.id or piece.index for piece in rest)
    assert "".join(piece.arguments for piece in (first, *rest)) == whole.tool_calls[0].arguments


def test_a_required_call_is_enforced_on_a_model_that_knows_no_tools(cluster):
    tools = [ECHO, TIME, tool("forbidden")]
    options = {"tool_choice": "required", "allowed_tools": ["echo", "time"], "max_tool_calls": 2, **SAMPLED}
    completions = cluster.client.generate(CHAT, tools=tools, n=16, **options).completions
    assert {each.finish_reason for each in completions} == {"tool_calls"}
    assert {len(each.tool_calls) for each in completions} == {1, 2}
    assert {name for each in completions for name, _ in calls_of(each)} == {"echo", "time"}
    ids = [call.id for each in completions for call in each.tool_calls]
    assert len(set(ids)) == len(ids)


def test_a_constraint_has_nothing_to_change_when_a_call_is_required(cluster):
    options = {"tools": [ECHO], "tool_choice": "required", "max_tool_calls": 1, **SAMPLED}
    constrained = cluster.client.generate(CHAT, json_schema={"type": "integer"}, **options)
    assert constrained.token_ids == cluster.client.generate(CHAT, **options).token_ids


def test_a_cut_call_ends_with_length(cluster):
    result = cluster.client.generate(CHAT, tools=[ECHO], tool_choice="required", max_tokens=24)
    assert result.finish_reason == "length"


def test_no_call_can_be_opened_when_none_is_allowed(cluster):
    (closing,) = cluster.client.tokenize(">")
    options = {"output_prefix": cluster.client.tokenize("<tool_call"), "logit_bias": {closing: 100}}
    options |= {"tools": [TIME], "max_tokens": len(options["output_prefix"]) + 1}
    assert cluster.client.generate(CHAT, **options).token_ids == (closing,)
    assert cluster.client.generate(CHAT, tool_choice="none", **options).token_ids != (closing,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"tools": [tool("tag", tags={"$ref": "other.json"}) | {"strict": True}]},
            "chat.tools cannot be enforced.*ref",
        ),
        ({"tools": [TIME], "ignore_eos": True}, "stopping.ignore_eos"),
        ({}, "chat.tools is empty"),
    ],
)
def test_a_required_call_that_cannot_be_enforced_is_refused(cluster, options, message):
    with pytest.raises(InvalidRequest, match=message):
        cluster.client.generate(CHAT, tool_choice="required", **options)


def test_a_stop_string_does_not_act_inside_a_document(cluster):
    stops = {"stop": ["aa"], "stop_token_ids": cluster.client.tokenize("a")}
    result = cluster.client.generate(CHAT, regex="a{5}", **stops, **SAMPLED)
    assert (result.text, result.finish_reason, result.completions[0].matched_stop) == ("aaaaa", "stop", "")


def test_the_real_model_calls_a_tool_and_reads_its_result(real_cluster):
    client = real_cluster.client
    tools = [tool("weather", city={"type": "string"}) | {"description": "Tells the weather in a city."}]
    options = {"tools": tools, "temperature": 0, "max_tokens": 60}
    asked = client.generate(CHAT, tool_choice="required", max_tool_calls=1, **options)
    assert calls_of(asked) == [("weather", {"city": "Oslo"})]

    result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "It is snowing in Oslo."}
    answered = client.generate([*CHAT, asked.as_message(), result], tool_choice="none", **options)
    assert "snow" in answered.text


REASONING_TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}
<|im_start|>assistant {{ '<think></think>' if enable_thinking is false else '<think>' }}"""


@pytest.fixture(scope="module")
def reasoner(start_module_cluster, make_tiny_model, tmp_path_factory):
    """A client of a model whose markers are special tokens, and the id of `</think>`."""
    folder = make_tiny_model(tmp_path_factory.mktemp("reasoner"), vocab_size=49_200)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.chat_template = REASONING_TEMPLATE
    tokenizer.save_pretrained(folder)
    return start_module_cluster(model=folder).client, tokenizer.convert_tokens_to_ids("</think>")


@pytest.mark.slow
def test_a_constraint_waits_for_the_reasoning_which_may_not_stop(reasoner):
    client, end = reasoner
    eager = {client.get_model().eos_token_ids[0]: 100}
    thinking = client.generate(CHAT, regex=" [0-9]{3}", logit_bias=eager, max_tokens=10)
    assert (thinking.text, thinking.finish_reason, thinking.usage.reasoning_tokens) == ("", "length", 10)
    assert thinking.reasoning

    prefix = thinking.token_ids
    done = client.generate(CHAT, regex=" 1{3}", logit_bias={end: 100}, output_prefix=prefix, max_tokens=20)
    assert (done.text, done.finish_reason, done.usage.reasoning_tokens) == (" 111", "stop", 1)


@pytest.mark.slow
def test_a_constraint_holds_at_once_where_the_model_will_not_reason(reasoner):
    client, _ = reasoner
    for options in ({"template_arguments": {"enable_thinking": False}}, {"after_reasoning": False}):
        result = client.generate(CHAT, choices=["<think>a"], max_tokens=20, **options)
        assert (result.text, result.reasoning, result.finish_reason) == ("<think>a", "", "stop")


@pytest.mark.slow
def test_a_required_call_follows_the_reasoning(reasoner):
    client, end = reasoner
    options = {"tool_choice": "required", "max_tool_calls": 1, "logit_bias": {end: 100}, **SAMPLED}
    result = client.generate(CHAT, tools=[TIME], **options)
    assert (result.token_ids[0], result.text, calls_of(result)) == (end, "", [("time", {})])


def test_a_lenient_tool_is_served_and_reported_where_a_strict_one_fails(cluster):
    repeats = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    tag, options = tool("tag", tags=repeats), {"tool_choice": "required", "max_tool_calls": 1, **SAMPLED}
    result = cluster.client.generate(CHAT, tools=[tag], **options)
    assert calls_of(result) == [("tag", {"tags": [1, 1]})]
    assert ["uniqueItems" in each for each in result.diagnostics.unenforced] == [True]

    with pytest.raises(ShoalError, match="uniqueItems") as failure:
        cluster.client.generate(CHAT, tools=[tag | {"strict": True}], **options)
    assert failure.value.reason == "SCHEMA_MISMATCH"
