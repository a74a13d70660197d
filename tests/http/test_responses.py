"""/v1/responses, through OpenAI's client."""

import json
from functools import partial

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.http.plain import post
from tests.scripted_model import MODEL_NAME, THOUGHTS, tool_call

PATCH = '*** Begin\n+ "quoted" \\ 東京 \u2028\n*** End'
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Weather(pydantic.BaseModel):
    city: str


@pytest.fixture
def create(scripted):
    return partial(scripted.openai.responses.create, model=MODEL_NAME)


@pytest.fixture(params=["whole", "streamed"])
def parse(request, scripted):
    """Gives the parsed response, by `parse` or by the stream helper, which checks the events' order."""

    def streamed(**fields):
        with scripted.openai.responses.stream(model=MODEL_NAME, **fields) as stream:
            return stream.get_final_response()

    return (
        streamed
        if request.param == "streamed"
        else partial(scripted.openai.responses.parse, model=MODEL_NAME)
    )


def test_a_response_has_openais_shape_and_the_tokens_of_a_chat_completion(api, model):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    options = {"model": model, "temperature": 1, "top_p": 0.9, "extra_body": {"seed": 3}}
    wanted = api.chat.completions.create(messages=messages, max_tokens=8, **options)
    got = api.responses.create(instructions="Be brief.", input="Hi", max_output_tokens=8, **options)
    Response.model_validate(got.to_dict())
    assert got.output_text == wanted.choices[0].message.content
    assert (got.status, got.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (got.instructions, got.top_p, got.output[0].status) == ("Be brief.", 0.9, "incomplete")
    counted = api.responses.input_tokens.count(model=model, instructions="Be brief.", input="Hi")
    assert got.usage.input_tokens == counted.input_tokens == wanted.usage.prompt_tokens


@pytest.mark.slow
def test_a_tool_loop_ends_in_a_structured_answer(parse, script):
    calls = [tool_call("Weather", city=city) for city in ("Oslo", "Bergen")]
    script.answer("Where is it warm?", "\n".join(calls))
    script.answer("9 degrees", '{"city": "Bergen"}', thoughts="Nine is more.")
    options = {"tools": [openai.pydantic_function_tool(Weather)], "text_format": Weather}
    history = [{"role": "user", "content": "Where is it warm?"}]

    reasoning, *asked = parse(input=history, **options).output
    assert reasoning.content[0].text.strip() == THOUGHTS
    assert [call.parsed_arguments.city for call in asked] == ["Oslo", "Bergen"]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"{degrees} degrees"}
        for call, degrees in zip(asked, (7, 9), strict=True)
    ]
    answer = parse(input=[*history, reasoning, *asked, *results], **options)
    assert (answer.status, answer.output_parsed) == ("completed", Weather(city="Bergen"))
    assert answer.usage.output_tokens_details.reasoning_tokens > 0
    prompt = script.prompts()[-1]
    assert prompt.count("<|im_start|>assistant") == 2  # The reasoning and both calls are one turn.
    assert prompt.index(THOUGHTS) < prompt.index("Oslo") < prompt.index("7 degrees")


def test_every_event_is_one_that_openai_declares_and_the_deltas_join_to_the_items(scripted, script):
    script.answer("Go", f"Looking.\n{tool_call('weather', city='Oslo')}\n{tool_call('patch', input=PATCH)}")
    function = {"type": "function", "name": "weather", "parameters": Weather.model_json_schema()}
    body = {"input": "Go", "tools": [function | {"strict": False}, {"type": "custom", "name": "patch"}]}
    response = post(scripted.cluster.tokenizer, "/v1/responses", body | {"stream": True})
    events = response.events()
    for event in events:
        EVENT.validate_python(event)
    names = [line.removeprefix("event: ") for line in response.text.splitlines() if line.startswith("event:")]
    assert names == [event["type"] for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (names[0], names[-1]) == ("response.created", "response.completed")

    items = events[-1]["response"]["output"]
    assert [each["item"] for each in events if each["type"] == "response.output_item.done"] == items
    joined = [
        "".join(each["delta"] for each in events if "delta" in each and each["item_id"] == item["id"])
        for item in items
    ]
    assert [item["type"] for item in items] == ["reasoning", "message", "function_call", "custom_tool_call"]
    assert joined == [*(item["content"][0]["text"] for item in items[:2]), items[2]["arguments"], PATCH]

    def without_ids(items):
        return [{name: value for name, value in item.items() if "id" not in name} for item in items]

    whole = json.loads(post(scripted.cluster.tokenizer, "/v1/responses", body).text)
    assert without_ids(whole["output"]) == without_ids(items)


def test_a_custom_tool_in_a_namespace_is_called_and_sent_back(parse, script):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /(?s:.)+/"}
    custom = {"type": "custom", "name": "patch", "format": grammar}
    tools = [{"type": "namespace", "name": "files", "description": "Edits files.", "tools": [custom]}]
    script.answer("Fix it", tool_call("files.patch", input=PATCH))
    script.answer("Applied", "Done.")

    asked = parse(input="Fix it", tools=tools)
    call = asked.output[-1]
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", PATCH)
    assert asked.shoal == {"unenforced": ['tool "files.patch": the Lark grammar of its input']}
    output = [{"type": "input_text", "text": "Applied"}]
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": output}
    history = [{"role": "user", "content": "Fix it"}, *asked.output, result]
    assert parse(input=history, tools=tools).output_text == "Done."
    assert all(text in script.prompts()[-1] for text in ("Edits files.", "start: /", '"name": "files.patch"'))


def test_a_custom_tools_regular_expression_is_enforced(api, model):
    tool = {
        "type": "custom",
        "name": "pin",
        "format": {"type": "grammar", "syntax": "regex", "definition": "a|[0-9]{4}"},
    }
    choice = {"type": "custom", "name": "pin"}
    [call] = api.responses.create(model=model, input="Hi", tools=[tool], tool_choice=choice).output
    assert call.input == "a" or (len(call.input), call.input.isdigit()) == (4, True)


def test_tools_that_join_in_mid_conversation_can_be_called_and_leave_the_prefix_alone(create, script):
    script.answer("later", tool_call("later"))
    first = [{"role": "user", "content": "Hi"}]
    added = {
        "type": "additional_tools",
        "role": "developer",
        "tools": [{"type": "function", "name": "later"}],
    }
    tools = [{"type": "function", "name": "early"}]
    create(input=first, tools=tools)
    assert create(input=[*first, added], tools=tools).output[-1].name == "later"
    before, *_, after = script.prompts()
    assert after.startswith(before[: before.index("Hi")])


def test_a_whole_call_stays_completed_when_the_next_is_cut_off(scripted, script):
    script.answer("Go", f"{tool_call('first')}\n{tool_call('first')}", thoughts=None)
    body = {"input": "Go", "tools": [{"type": "function", "name": "first"}]}
    whole = json.loads(post(scripted.cluster.tokenizer, "/v1/responses", body).text)
    body["max_output_tokens"] = whole["usage"]["output_tokens"] // 2 + 4
    cut = json.loads(post(scripted.cluster.tokenizer, "/v1/responses", body).text)
    items = [(item["type"], item["status"]) for item in cut["output"]]
    assert (cut["status"], items) == ("incomplete", [("function_call", "completed")])


def test_an_effort_of_none_turns_the_reasoning_off(create, script):
    script.answer("Hi", "Hello.")
    for effort, types in {"none": ["message"], "low": ["reasoning", "message"]}.items():
        assert [item.type for item in create(input="Hi", reasoning={"effort": effort}).output] == types


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole conversation"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type", "send the whole"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "runs no tools itself"),
        ({"input": [{"id": "msg_1"}]}, "input[0].type", "send the whole"),
        ({"background": True}, "background", "stream a long answer"),
        ({"input": []}, "input", "missing or empty"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]},
            "input[0].content[0].type",
            "no images",
        ),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        ({"max_output_tokens": -1}, "max_output_tokens", "must be between"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": "fish"}}}},
            "text.format",
            "enforced",
        ),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "not in tools"),
    ],
)
def test_what_shoal_cannot_do_is_refused_by_name_with_advice(api, model, fields, param, words):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match=words) as refused:
            api.responses.create(**{"model": model, "input": "Hi", "stream": stream} | fields)
        assert refused.value.param == param


def test_an_aborted_response_says_so(api, cluster, model):
    stream = api.responses.create(model=model, input="Hi", stream=True, extra_body={"ignore_eos": True})
    assert cluster.client.abort(next(stream).response.id)
    last = list(stream)[-1]
    assert (last.type, last.response.status) == ("response.incomplete", "cancelled")
