"""An agent's loop with a model that writes Harmony, whose markers are special tokens, through every API."""

import json
from types import SimpleNamespace

import anthropic
import openai
import pytest

from tests.scripted_model import MODEL_NAME, start_scripted
from tests.tokenizer.chat.format_templates import TEMPLATES

MARKERS = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")]
QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": CITY}
ARGUMENTS, ANSWER = {"city": "Oslo"}, '{"city": "snowy Oslo"}'

THOUGHT = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
CALLING = (
    THOUGHT.format("A tool knows.")
    + "<|channel|>commentary to=functions.weather <|constrain|>json"
    + f"<|message|>{json.dumps(ARGUMENTS)}<|call|>"
)
ANSWERING = THOUGHT.format("It snows.") + f"<|channel|>final<|message|>{ANSWER}<|return|>"


@pytest.fixture(scope="module")
def harmony(start_module_cluster, make_tiny_model, tmp_path_factory):
    (template := tmp_path_factory.mktemp("template") / "chat.jinja").write_text(TEMPLATES["harmony"])
    folder, settings = tmp_path_factory.mktemp("harmony"), {"chat_template": template}
    cluster, script = start_scripted(
        start_module_cluster, make_tiny_model, folder, special_tokens=MARKERS, tokenizer=settings
    )
    script.answer(when="Oslo", text=CALLING, thoughts=None)
    script.answer(when="Snow today", text=ANSWERING, thoughts=None)
    url = f"http://{cluster.tokenizer.settings['http_listen']}"
    with (
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as openai_client,
        anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as anthropic_client,
    ):
        yield SimpleNamespace(script=script, openai=openai_client, anthropic=anthropic_client)


def check_history(script):
    """The second prompt has the reasoning that led to the call, in its own channel."""
    assert "<|channel|>analysis<|message|>A tool knows.<|end|>" in script.prompts()[-1]


@pytest.mark.parametrize("streams", [False, True])
def test_chat_completions(harmony, streams):
    def ask(messages, **options):
        api, tools = harmony.openai.chat.completions, [{"type": "function", "function": FUNCTION}]
        options |= {"model": MODEL_NAME, "messages": messages, "tools": tools, "max_tokens": 200}
        if not streams:
            return api.create(**options).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in api.create(stream=True, **options):
            state.handle_chunk(chunk)
        return state.get_final_completion().choices[0]

    first = ask([QUESTION])
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", "A tool knows.")
    assert (json.loads(call.function.arguments), first.message.content or "") == (ARGUMENTS, "")
    result = {"role": "tool", "tool_call_id": call.id, "content": "Snow today"}
    schema = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
    second = ask([QUESTION, first.message, result], response_format=schema)
    assert (second.finish_reason, second.message.content) == ("stop", ANSWER)
    assert second.message.reasoning_content == "It snows."
    check_history(harmony.script)


@pytest.mark.parametrize("streams", [False, True])
def test_responses(harmony, streams):
    def ask(items, **options):
        api, tools = harmony.openai.responses, [{"type": "function", **FUNCTION}]
        options |= {"model": MODEL_NAME, "input": items, "tools": tools, "max_output_tokens": 200}
        return [*api.create(stream=True, **options)][-1].response if streams else api.create(**options)

    thought, call = ask([QUESTION], tool_choice="required").output
    assert (thought.content[0].text, json.loads(call.arguments)) == ("A tool knows.", ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow today"}
    second = ask([QUESTION, thought, call, result], tool_choice="none")
    assert (second.status, second.output_text) == ("completed", ANSWER)
    check_history(harmony.script)


@pytest.mark.parametrize("streams", [False, True])
def test_messages(harmony, streams):
    def ask(messages):
        api, tools = harmony.anthropic.messages, [{"name": "weather", "input_schema": CITY}]
        options = {"model": MODEL_NAME, "messages": messages, "tools": tools, "max_tokens": 200}
        if not streams:
            return api.create(**options)
        with api.stream(**options) as stream:
            return stream.get_final_message()

    first = ask([QUESTION])
    thought, call = first.content
    assert (first.stop_reason, thought.thinking, call.input) == ("tool_use", "A tool knows.", ARGUMENTS)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Snow today"}
    second = ask(
        [QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    )
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", ANSWER)
    check_history(harmony.script)
