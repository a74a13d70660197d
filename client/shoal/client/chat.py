"""Messages and tools as callers write them: in the proto's flat shape, or in OpenAI's."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from shoal.client.arguments import entries, fill, items, json_text, put, refuse, text
from shoal.client.errors import InvalidRequest
from shoal.client.results import ToolCall
from shoal.v1 import inference_pb2 as pb

_TOOL_MODES = {"auto": pb.TOOL_MODE_UNSPECIFIED, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}


def add_messages(chat: pb.Chat, messages: list[Any]) -> None:
    for i, each in enumerate(messages):
        name = f"prompt[{i}]"
        given = entries(each, name, ("role", "content", "tool_calls", "tool_call_id", "reasoning", "name"))
        if "role" not in given:
            raise InvalidRequest(f"{name} needs a role")
        calls = given.pop("tool_calls", None)
        if isinstance(given.get("content"), list | tuple):
            parts = _texts_of(given["content"], f"{name}.content")
            # A server that knows `content_parts` reads them in place of `content`, which is for older ones.
            given |= {"content": "\n".join(parts), "content_parts": parts if len(parts) > 1 else None}
        message = chat.messages.add()
        fill(message, f"{name}.", **given)
        for j, call in enumerate([] if calls is None else items(calls, f"{name}.tool_calls")):
            _fill_tool_call(message.tool_calls.add(index=j), call, f"{name}.tool_calls[{j}]")


def options(
    tools: object, choice: object, allowed: object, max_calls: object, arguments: object, continues: object
) -> pb.Chat:
    """A chat that lacks only its messages."""
    chat = pb.Chat()
    for i, each in enumerate([] if tools is None else items(tools, "tools")):
        name = f"tools[{i}]"
        given = _function(each, name, ("name", "description", "parameters", "strict", "deferred"))
        given["parameters"] = json_text(given.get("parameters"), f"{name}.parameters")
        fill(chat.tools.add(), f"{name}.", **given)
    _choose_tools(chat, choice, allowed, max_calls)
    fill(chat, template_arguments=json_text(arguments, "template_arguments"))
    return fill(chat, continue_final_message=continues)


def _choose_tools(chat: pb.Chat, choice: object, allowed: object, max_calls: object) -> None:
    if isinstance(choice, Mapping):
        if allowed is not None:
            raise InvalidRequest("tool_choice names a tool, so allowed_tools must be left out")
        allowed = [text(_function(choice, "tool_choice", ("name",)).get("name"), "tool_choice.name")]
        choice = "required"
    if choice is not None:
        if not isinstance(choice, str) or choice not in _TOOL_MODES:
            refuse("tool_choice", '"auto", "none", "required" or {"name": ...}', choice)
        chat.tool_choice.mode = _TOOL_MODES[choice]
    put(chat.tool_choice, "names", allowed, "allowed_tools")
    if allowed is not None and not chat.tool_choice.names:
        raise InvalidRequest('allowed_tools is empty; to allow no tool, use tool_choice="none"')
    put(chat.tool_choice, "max_calls", max_calls, "max_tool_calls")


def _fill_tool_call(target: pb.ToolCall, call: object, name: str) -> None:
    flat = asdict(call) if isinstance(call, ToolCall) else call
    given = _function(flat, name, ("index", "id", "name", "arguments"))
    given["arguments"] = json_text(given.get("arguments"), f"{name}.arguments")
    fill(target, f"{name}.", **given)


def _function(value: object, name: str, keys: tuple[str, ...]) -> dict[str, Any]:
    """Flattens OpenAI's {"type": "function", "function": {...}}."""
    given = entries(value, name, (*keys, "type", "function"))
    if (kind := given.pop("type", "function")) != "function":
        refuse(f"{name}.type", '"function"', kind)
    inner = entries(given.pop("function", {}), f"{name}.function", keys)
    return given | inner


def _texts_of(parts: list[Any] | tuple[Any, ...], name: str) -> list[str]:
    texts = []
    for i, part in enumerate(parts):
        if not isinstance(part, Mapping) or part.get("type") != "text":
            refuse(f"{name}[{i}]", '{"type": "text", "text": ...}, since the model reads no images', part)
        texts.append(text(entries(part, f"{name}[{i}]", ("type", "text")).get("text"), f"{name}[{i}].text"))
    return texts
