"""The scripted model keeps the promises on which other tests lean."""

import json

import pytest
from openai import OpenAI

from tests.scripted_model import MODEL_NAME, UNSCRIPTED, start_scripted, tool_call

pytestmark = pytest.mark.slow

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
QUESTION = {"role": "user", "content": "Is Oslo cold?"}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def scripted(start_module_cluster, make_tiny_model, tmp_path_factory):
    return start_scripted(start_module_cluster, make_tiny_model, tmp_path_factory.mktemp("model"), workers=2)


@pytest.fixture
def script(scripted):
    scripted[1].clear()
    return scripted[1]


@pytest.fixture
def chat(scripted):
    with OpenAI(base_url=f"http://{scripted[0].tokenizer.settings['http_listen']}/v1", api_key="-") as client:
        yield lambda *messages, **fields: client.chat.completions.create(
            model=MODEL_NAME, messages=messages, max_tokens=200, **fields
        )


def test_each_turn_gets_the_rule_for_what_came_after_the_last_answer(script, chat):
    script.answer(when="7 degrees", text="Yes: 7 °C.")
    script.answer(when="Oslo", text=tool_call("get_weather", city="Oslo"), thoughts="A tool knows.")

    first = chat(QUESTION, tools=TOOLS).choices[0].message
    [call] = first.tool_calls
    assert first.reasoning_content.strip() == "A tool knows."
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})

    result = {"role": "tool", "tool_call_id": call.id, "content": "7 degrees"}
    assert chat(QUESTION, first, result, tools=TOOLS).choices[0].message.content == "Yes: 7 °C."
    assert "<tool_response>\n7 degrees\n</tool_response>" in script.prompts()[-1]
    assert chat({"role": "user", "content": "And Rome?"}).choices[0].message.content == UNSCRIPTED


def test_thoughts_are_left_out_when_thinking_is_off(script, chat):
    script.answer(when="Oslo", text="Yes.", thoughts="It is far north.")
    message = chat(QUESTION, extra_body=NO_THINKING).choices[0].message
    assert (message.content, getattr(message, "reasoning_content", None)) == ("Yes.", None)


@pytest.mark.parametrize(("text", "city"), [('{"city":\n "Oslo"}', "Oslo"), ('{"city": 7}', "")])
def test_a_grammar_wins_over_the_script(script, chat, text, city):
    script.answer(when="Oslo", text=text)
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
    assert json.loads(chat(QUESTION, response_format=form).choices[0].message.content) == {"city": city}


def test_an_answer_goes_on_at_another_worker(scripted, script, chat):
    cluster, text = scripted[0], " ".join(map(str, range(30)))
    script.answer(when="Oslo", text=text, delay=0.05)
    pieces = (chunk.choices[0].delta.content or "" for chunk in chat(QUESTION, stream=True))
    first = next(filter(None, pieces))
    cluster.workers[cluster.busy_worker()].kill()
    assert first + "".join(pieces) == text
    assert len(script.prompts()) == 2
