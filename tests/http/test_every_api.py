"""What the three chat APIs share: the prefix cache, failover, keep-alives, and errors in mid-stream."""

import json
from contextlib import ExitStack, closing

import anthropic
import openai
import pydantic
import pytest

from tests.http.plain import begin, events_in, post
from tests.scripted_model import MODEL_NAME, tool_call

pytestmark = pytest.mark.slow

SCHEMA = {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]}
RULES = "Read every page. " * 40
PAGE_TOKENS = 16
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": HELLO},
    "/v1/messages": {"messages": HELLO},
}


def chat_turn(scripted, history):
    """Takes one turn, adds it and its tool's result, and returns its prompt's tokens and the cached ones."""
    tools = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
    messages = [{"role": "system", "content": RULES}, *history]
    answer = scripted.openai.chat.completions.create(model=MODEL_NAME, messages=messages, tools=tools)
    message = answer.choices[0].message
    history += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": RULES}]
    return answer.usage.prompt_tokens, answer.usage.prompt_tokens_details.cached_tokens


def responses_turn(scripted, history):
    tools = [{"type": "function", "name": "read", "parameters": SCHEMA}]
    answer = scripted.openai.responses.create(
        model=MODEL_NAME, instructions=RULES, input=history, tools=tools
    )
    result = {"type": "function_call_output", "call_id": answer.output[-1].call_id, "output": RULES}
    history += [*answer.output, result]
    return answer.usage.input_tokens, answer.usage.input_tokens_details.cached_tokens


def messages_turn(scripted, history):
    billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={len(history)};"}
    answer = scripted.anthropic.messages.create(
        model=MODEL_NAME,
        max_tokens=1_024,
        system=[billing, {"type": "text", "text": RULES}],
        messages=history,
        tools=[{"name": "read", "input_schema": SCHEMA}],
        thinking={"type": "adaptive"},
    )
    result = {"type": "tool_result", "tool_use_id": answer.content[-1].id, "content": RULES}
    history += [{"role": "assistant", "content": answer.content}, {"role": "user", "content": [result]}]
    usage = answer.usage
    return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens


@pytest.mark.parametrize("turn", [chat_turn, responses_turn, messages_turn])
def test_an_agent_finds_its_last_prompt_in_the_cache_on_every_turn(scripted, script, turn):
    script.answer("", tool_call("read", page=1))
    history = [{"role": "user", "content": f"Begin, {turn.__name__}."}]
    before, _ = turn(scripted, history)
    for number in range(8):
        if number % 3 == 1:
            history.append({"role": "system", "content": f"It is now turn {number}."})
        prompt, cached = turn(scripted, history)
        assert before - PAGE_TOKENS < cached < prompt, f"turn {number}"
        before = prompt


class Page(pydantic.BaseModel):
    page: int


def test_openais_chat_helpers_finish_a_tool_loop_with_a_structured_answer(scripted, script):
    script.answer("Where is it?", tool_call("Page", page=3))
    script.answer("See page 7", '{"page": 7}')
    options = {"model": MODEL_NAME, "tools": [openai.pydantic_function_tool(Page)], "response_format": Page}

    def streamed(**fields):
        with scripted.openai.chat.completions.stream(**fields) as stream:
            return stream.get_final_completion()

    for parse in (scripted.openai.chat.completions.parse, streamed):
        history = [{"role": "user", "content": "Where is it?"}]
        message = parse(messages=history, **options).choices[0].message
        [call] = message.tool_calls
        assert call.function.parsed_arguments == Page(page=3)
        history += [message, {"role": "tool", "tool_call_id": call.id, "content": "See page 7"}]
        assert parse(messages=history, **options).choices[0].message.parsed == Page(page=7)


def test_a_stream_that_waits_in_the_queue_is_kept_alive(scripted, script):
    script.answer("Hello", "7", thoughts=None)
    plain = {"stream": True, "chat_template_kwargs": {"enable_thinking": False}}
    waiting = [(path, body | plain) for path, body in BODIES.items()]
    # This one's headers would wait for its grammar, which only a worker can compile.
    waiting.append(("/v1/chat/completions", waiting[0][1] | {"regex": "7"}))
    with ExitStack() as stack:
        scripted.cluster.admin.pause()
        try:
            sent = [
                stack.enter_context(closing(begin(scripted.cluster.tokenizer, *each))) for each in waiting
            ]
            responses = [connection.getresponse() for connection in sent]
            assert all(b": keep-alive\n" in response for response in responses)
        finally:
            scripted.cluster.admin.resume()
        chat, responses, messages, constrained = (events_in(each.read().decode()) for each in responses)
    for chunks in (chat, constrained):
        assert "".join(each["choices"][0]["delta"].get("content", "") for each in chunks) == "7"
    assert (responses[0]["type"], responses[-1]["type"]) == ("response.in_progress", "response.completed")
    assert (messages[0]["type"], messages[-1]["type"]) == ("ping", "message_stop")


def test_a_failure_in_mid_stream_is_raised_by_each_client(scripted, script):
    script.answer("Hello", '{"all": ["a", "a"]}')
    items = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    schema = {"type": "object", "properties": {"all": items}}
    asked, named = {"model": MODEL_NAME, "stream": True}, {"name": "All", "schema": schema}
    streams = [
        scripted.openai.chat.completions.create(
            messages=HELLO, response_format={"type": "json_schema", "json_schema": named}, **asked
        ),
        scripted.openai.responses.create(
            input=HELLO, text={"format": {"type": "json_schema"} | named}, **asked
        ),
        scripted.anthropic.messages.create(
            messages=HELLO,
            max_tokens=99,
            output_config={"format": {"type": "json_schema", "schema": schema}},
            **asked,
        ),
    ]
    for stream in streams:
        with pytest.raises((openai.APIError, anthropic.APIError), match="uniqueItems"):
            list(stream)

    body = {"input": HELLO, "text": {"format": {"type": "json_schema"} | named}}
    failed = post(scripted.cluster.tokenizer, "/v1/responses", body | asked).events()[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "schema_mismatch")
    whole = post(scripted.cluster.tokenizer, "/v1/responses", body)
    assert (whole.status, json.loads(whole.text)["error"]["code"]) == (400, "schema_mismatch")


def test_a_stream_of_each_api_survives_its_workers_death(scripted, script):
    """It replaces the module's worker."""
    cluster, city = scripted.cluster, "Oslo " * 60
    script.answer("Hello", tool_call("visit", city=city), delay=0.02)
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    function = {"name": "visit", "parameters": schema}
    asked = {"model": MODEL_NAME, "extra_body": {"return_diagnostics": True}}
    with ExitStack() as stack:
        chat, responses, messages = (
            stack.enter_context(manager)
            for manager in (
                scripted.openai.chat.completions.stream(
                    messages=HELLO,
                    tools=[{"type": "function", "function": function | {"strict": True}}],
                    **asked,
                ),
                scripted.openai.responses.stream(
                    input=HELLO, tools=[{"type": "function"} | function], **asked
                ),
                scripted.anthropic.messages.stream(
                    messages=HELLO, max_tokens=999, tools=[{"name": "visit", "input_schema": schema}], **asked
                ),
            )
        )
        next(event for event in responses if event.type == "response.function_call_arguments.delta")
        next(chat), next(messages)
        cluster.workers["w1"].kill()
        cluster.add_worker()
        last_chunk = [event.chunk for event in chat if event.type == "chunk"][-1]
        completion, response = chat.get_final_completion(), responses.get_final_response()
        ending = next(event for event in messages if event.type == "message_delta")
        message = messages.get_final_message()
    arguments = [
        json.loads(completion.choices[0].message.tool_calls[0].function.arguments),
        json.loads(response.output[-1].arguments),
        message.content[-1].input,
    ]
    assert arguments == [{"city": city}] * 3
    assert [each.shoal["worker_ids"] for each in (last_chunk, response, ending)] == [["w1", "w2"]] * 3
