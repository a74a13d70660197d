"""A tokenizer that is given another chat template serves that template's tool format, through every API."""

import json

import anthropic
import openai
import pytest

from tests.harness import is_serving, wait_until
from tests.tokenizer.chat.format_templates import TEMPLATES

QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
ARGUMENTS = {"code": "007", "days": [1, {"night": True}]}
SCHEMA = {
    "type": "object",
    "properties": {"code": {"enum": ["007"]}, "days": {"const": ARGUMENTS["days"]}},
    "required": list(ARGUMENTS),
}
FUNCTION = {"name": "weather", "parameters": SCHEMA, "strict": True}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture
def url(cluster, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(TEMPLATES["qwen-xml"])
    tokenizer = cluster.add_tokenizer(chat_template=template)
    wait_until(lambda: is_serving(tokenizer.settings["listen"], "ready"), "the second tokenizer")
    yield f"http://{tokenizer.settings['http_listen']}"
    tokenizer.terminate()
    tokenizer.exit_code()
    cluster.services.remove(tokenizer)


@pytest.mark.slow
def test_a_required_call_in_qwens_xml_comes_back_as_json(url, model):
    options = {"model": model, "tool_choice": "required", "parallel_tool_calls": False}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        tools = [{"type": "function", "function": FUNCTION}]
        chunks = client.chat.completions.create(
            messages=[QUESTION], tools=tools, stream=True, extra_body=NO_THINKING, **options
        )
        pieces = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
        assert json.loads("".join(piece.function.arguments for piece in pieces)) == ARGUMENTS

        tools = [{"type": "function", **FUNCTION}]
        response = client.responses.create(input=[QUESTION], tools=tools, extra_body=NO_THINKING, **options)
        assert [json.loads(item.arguments) for item in response.output] == [ARGUMENTS]

    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
        message = client.messages.create(
            model=model,
            max_tokens=200,
            messages=[QUESTION],
            tools=[{"name": "weather", "input_schema": SCHEMA}],
            tool_choice={"type": "any", "disable_parallel_tool_use": True},
        )
    assert [block.input for block in message.content] == [ARGUMENTS]
