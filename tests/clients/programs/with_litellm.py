"""LiteLLM, which leaves the tool loop to its caller."""

import json

import litellm
from weather import Weather, get_weather

PREFIXES = {"chat": "openai", "messages": "anthropic"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]


async def ask(api, model, question, with_tool, structured, streamed):
    messages = [{"role": "user", "content": question}]

    def complete(**fields):
        tools = TOOLS if with_tool else None
        reply = litellm.completion(
            f"{PREFIXES[api]}/{model}", messages, tools=tools, stream=streamed, **fields
        )
        return (litellm.stream_chunk_builder(list(reply)) if streamed else reply).choices[0].message

    form = {"response_format": Weather} if structured else {}
    # In the Messages API, LiteLLM gets a format by forcing a call to a tool of its own. That rules out
    # any other call, so there the format has to wait for the tool's result.
    message = complete(**({} if with_tool and api == "messages" else form))
    if with_tool:
        messages.append(message)
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        message = complete(**form)
    return Weather.model_validate_json(message.content) if structured else message.content
