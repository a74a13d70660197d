"""/v1/messages, through Anthropic's client."""

from functools import partial

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.http.plain import post
from tests.scripted_model import CONTEXT, MODEL_NAME, THOUGHTS, tool_call

ASKED = {"model": MODEL_NAME, "max_tokens": 1_024}
THINKING = {"type": "enabled", "budget_tokens": 1_024}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


class Weather(pydantic.BaseModel):
    city: str


WEATHER = {"name": "weather", "input_schema": Weather.model_json_schema()}


def said(content, role="user"):
    return {"role": role, "content": content}


@pytest.fixture
def create(scripted):
    return partial(scripted.anthropic.messages.create, **ASKED)


@pytest.fixture(params=["whole", "streamed"])
def parse(request, scripted):
    """Gives the parsed message, by `parse` or by the stream helper."""

    def streamed(**fields):
        with scripted.anthropic.messages.stream(**ASKED | fields) as stream:
            return stream.get_final_message()

    return streamed if request.param == "streamed" else partial(scripted.anthropic.messages.parse, **ASKED)


@pytest.mark.slow
def test_a_tool_loop_with_thinking_ends_in_a_structured_answer(parse, script):
    script.answer("Where is it cold?", f"Looking.\n{tool_call('weather', city='Oslo')}")
    script.answer("7 degrees", '{"city": "Oslo"}')
    history, options = [said("Where is it cold?")], {"tools": [WEATHER], "thinking": THINKING}

    asked = parse(messages=history, **options)
    thinking, text, call = asked.content
    assert (thinking.thinking.strip(), text.text.strip(), call.input) == (
        THOUGHTS,
        "Looking.",
        {"city": "Oslo"},
    )
    assert (asked.stop_reason, bool(thinking.signature)) == ("tool_use", True)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "7 degrees"}
    history += [said(asked.content, "assistant"), said([result])]
    answer = parse(messages=history, output_format=Weather, **options)
    assert (answer.stop_reason, answer.parsed_output) == ("end_turn", Weather(city="Oslo"))
    assert THOUGHTS in script.prompts()[-1]


def test_anthropics_tool_runner_finishes_its_loop(scripted, script):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tells the weather."""
        return f"7 degrees in {city}"

    script.answer("How is Oslo?", tool_call("weather", city="Oslo"))
    script.answer("7 degrees in Oslo", "Cold.")
    runner = scripted.anthropic.beta.messages.tool_runner(
        messages=[said("How is Oslo?")], tools=[weather], **ASKED
    )
    assert runner.until_done().content[0].text == "Cold."


def test_a_message_and_its_events_have_anthropics_shapes(scripted, create, script):
    script.answer("Go", f"Looking.\n{tool_call('weather', city='Oslo')}")
    fields = {"messages": [said("Go")], "tools": [WEATHER], "thinking": THINKING}
    Message.model_validate(create(**fields).to_dict(), strict=True)
    events = post(scripted.cluster.tokenizer, "/v1/messages", ASKED | fields | {"stream": True}).events()
    for event in events:
        EVENT.validate_python(event)
    block = ["content_block_start", "content_block_stop"]
    types = [event["type"] for event in events if event["type"] != "content_block_delta"]
    assert types == ["message_start", *block * 3, "message_delta", "message_stop"]


def test_usage_counts_cached_tokens_apart_and_agrees_with_count_tokens(scripted, parse, script):
    fields = {"system": "Be brief. " * 50, "messages": [said("Hi")], "tools": [WEATHER]}
    counted = scripted.anthropic.messages.count_tokens(model=MODEL_NAME, **fields).input_tokens
    parse(**fields)
    usage = parse(**fields).usage
    assert (usage.input_tokens + usage.cache_read_input_tokens, usage.input_tokens <= 16) == (counted, True)


def test_it_thinks_only_when_asked_and_says_why_it_stopped(parse, script):
    script.answer("Count", "one two three four")
    count = partial(parse, messages=[said("Count")])
    endings = [count(), count(stop_sequences=["never", " three"]), count(max_tokens=1)]
    assert [(each.content[0].text, each.stop_reason, each.stop_sequence) for each in endings] == [
        ("one two three four", "end_turn", None),
        ("one two", "stop_sequence", " three"),
        ("one", "max_tokens", None),
    ]


def test_max_tokens_may_exceed_the_context_but_the_prompt_may_not(start_cluster):
    tokenizer = start_cluster(worker={"kv_cache_tokens": 128}).tokenizer
    body = {"messages": [said("Hi")], "max_tokens": 128_000, "ignore_eos": True}
    assert '"stop_reason":"model_context_window_exceeded"' in post(tokenizer, "/v1/messages", body).text
    for words in (200, 40_000):  # more than the worker holds, and more than the model does
        refused = post(tokenizer, "/v1/messages", body | {"messages": [said(" a" * words)]})
        assert (refused.status, "prompt is too long" in refused.text) == (400, True)


def test_a_call_that_is_cut_off_has_the_arguments_that_are_whole(parse, script):
    script.answer("Go", tool_call("visit", days=2, city="Oslo " * 50))
    tools = [{"name": "visit", "input_schema": {"type": "object"}}]
    cut = parse(messages=[said("Go")], tools=tools, max_tokens=40)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {"days": 2})


def test_a_calls_numbers_are_passed_on_as_they_were_written(scripted, script):
    script.answer("Go", tool_call("add", x=7).replace("7", "1e999"))
    body = {"messages": [said("Go")], "tools": [{"name": "add", "input_schema": {"type": "object"}}]}
    assert '"input":{"x": 1e999}' in post(scripted.cluster.tokenizer, "/v1/messages", body).text


def test_an_empty_last_turn_asks_for_a_new_answer(create, script):
    create(messages=[said("Hi")])
    create(messages=[said("Hi"), said("", "assistant")])
    create(messages=[said("Hi"), said("Hello.", "assistant"), said([])])
    plain, prefilled, after_answer = script.prompts()
    assert (prefilled, after_answer.count("<|im_start|>assistant")) == (plain, 2)


def test_a_last_message_from_the_assistant_is_continued(create, script):
    create(messages=[said("Count"), said("one two", "assistant")], max_tokens=1)
    assert script.prompts()[-1].endswith("one two")


def test_blocks_reach_the_prompt_and_the_billing_line_does_not(create, script):
    cached = {"cache_control": {"type": "ephemeral"}}
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=1;"},
        {"type": "text", "text": "Be brief."} | cached,
    ]
    document = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "Cod."},
    }
    call = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oz"}}
    failed = {"type": "tool_result", "tool_use_id": "1", "content": "No such city", "is_error": True}
    after = [{"type": "text", "text": "Try again."}, failed]
    create(system=system, messages=[said([document]), said([call], "assistant"), said(after)])
    [prompt] = script.prompts()
    parts = ["system\nBe brief.", "Notes\nCod.", '"Oz"', "The tool failed:\nNo such city", "Try again."]
    assert sorted(parts, key=prompt.index) == parts
    assert "billing" not in prompt


def test_a_deferred_tool_is_described_where_it_is_found_and_can_then_be_called(create, script):
    script.answer("Hi", tool_call("search"))
    script.answer("weather", tool_call("weather", city="Oslo"))
    tools = [WEATHER | {"defer_loading": True}, {"name": "search", "input_schema": {"type": "object"}}]
    searching = create(messages=[said("Hi")], tools=tools).content
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    result = {"type": "tool_result", "tool_use_id": searching[0].id, "content": found}
    asked = create(messages=[said("Hi"), said(searching, "assistant"), said([result])], tools=tools)
    assert asked.content[0].input == {"city": "Oslo"}
    before, *_, after = script.prompts()
    assert ("weather" in before, after.startswith(before[: before.index("Hi")])) == (False, True)


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"model": "claude"}, "not_found_error", "is not served"),
        ({"messages": []}, "invalid_request_error", "messages is missing or empty"),
        ({"messages": [said([{"type": "image", "source": {}}])]}, "invalid_request_error", "no images"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "invalid_request_error", "runs no tools"),
        ({"stop_sequences": ["a"] * 300}, "invalid_request_error", "stop_sequences has 300"),
    ],
)
def test_errors_have_anthropics_shape(create, fields, kind, words):
    for stream in (False, True):
        with pytest.raises(anthropic.APIStatusError, match=words) as refused:
            create(**{"messages": [said("Hi")], "stream": stream} | fields)
        assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", kind)
        assert len(refused.value.request_id) == 32


def test_the_model_is_listed_in_anthropics_shape(scripted):
    [model] = scripted.anthropic.models.list()
    assert (model.id, model.max_input_tokens) == (MODEL_NAME, CONTEXT)
    assert scripted.anthropic.models.retrieve(MODEL_NAME) == model
