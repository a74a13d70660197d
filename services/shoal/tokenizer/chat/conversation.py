"""Validates a chat, and converts it to the shapes that chat templates expect."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shoal.common.constraints import check_size, parse_json, parse_object, parse_schema
from shoal.common.errors import RequestError, invalid
from shoal.tokenizer.cost.json_values import JsonValueCounter
from shoal.v1 import inference_pb2 as pb

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_CALLS = 1_000
MAX_EARLIER_CALLS = 10_000
MAX_JSON_VALUES = 2**19  # in tools, earlier calls and template arguments together
_SHORT_JSON = 2**14  # JSON of fewer characters cannot reach that limit, so its values are not counted.

ROLES = ("system", "developer", "user", "assistant", "tool")
# Tool names are restricted, since templates and grammars quote them without escaping.
_MAX_NAME = 128
NAME_CHARACTERS = r"\w.:/-"
_NOT_IN_NAME = re.compile(f"[^{NAME_CHARACTERS}]")

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolPolicy:
    """Which tools the reply may call, and how often. It comes from the chat's tools and tool_choice."""

    schemas: dict[str, Json]  # of the parameters of each tool that may be called, by its name
    required: bool = False
    max_calls: int | None = None
    enforced: bool = False  # whether the caller asked for anything that takes a grammar
    strict: frozenset[str] = frozenset()  # the tools whose whole schema must be enforced

    @property
    def further_calls(self) -> int | None:
        """How many calls may follow the first. None if there is no limit."""
        return None if self.max_calls is None else self.max_calls - 1


@dataclass(frozen=True, slots=True)
class CheckedConversation:
    messages: list[Json]
    tools: list[Json]
    variables: Json  # for the template
    continues: bool  # whether the model continues the last message, instead of answering it

    @property
    def involves_tools(self) -> bool:
        return bool(self.tools) or any("tool_calls" in m or m["role"] == "tool" for m in self.messages)


@dataclass(frozen=True, slots=True)
class PartJoiner:
    """Joins a message's content parts into one text."""

    separator: str = "\n"
    trims: bool = False

    def join(self, parts: Iterable[str]) -> str:
        return self.separator.join(map(str.strip, parts) if self.trims else parts)


def read_conversation(chat: pb.Chat, joiners: Mapping[str, PartJoiner]) -> CheckedConversation:
    """Parts are joined here, so that a control token that is spelt across two of them is seen whole."""
    if not 1 <= len(chat.messages) <= MAX_MESSAGES:
        raise invalid(f"chat.messages has {len(chat.messages):,} messages; give 1 to {MAX_MESSAGES:,}")
    if len(chat.tools) > MAX_TOOLS:
        raise invalid(f"chat.tools has {len(chat.tools):,} tools; the limit is {MAX_TOOLS}")
    if chat.continue_final_message and chat.messages[-1].tool_calls:
        raise invalid("chat.continue_final_message cannot continue a message that has tool_calls")
    check_size(len(chat.template_arguments), "chat.template_arguments")
    if (calls := sum(len(message.tool_calls) for message in chat.messages)) > MAX_EARLIER_CALLS:
        raise invalid(f"chat.messages has {calls:,} tool calls; the limit is {MAX_EARLIER_CALLS:,}")
    _count_json(chat)
    return CheckedConversation(
        messages=[_message(each, joiners, f"chat.messages[{i}]") for i, each in enumerate(chat.messages)],
        tools=[_tool(tool, f"chat.tools[{i}]") for i, tool in enumerate(chat.tools)],
        variables=parse_object(chat.template_arguments or "{}", "chat.template_arguments"),
        continues=chat.continue_final_message,
    )


def read_tool_policy(chat: pb.Chat, tools: list[Json]) -> ToolPolicy:
    choice = chat.tool_choice
    offered: dict[str, Json] = {}
    for index, tool in enumerate(tools):
        name = tool["function"]["name"]
        if name in offered:
            raise invalid(f"chat.tools[{index}].name repeats {name!r}; each tool needs its own name")
        offered[name] = tool["function"]["parameters"]

    if choice.mode not in pb.ToolMode.values():
        raise invalid(f"chat.tool_choice.mode is {choice.mode}, which is not a ToolMode")
    for name in choice.names:
        if name not in offered:
            raise invalid(f"chat.tool_choice.names has {name[:128]!r}, which is not in chat.tools")
    required = choice.mode == pb.TOOL_MODE_REQUIRED
    if required and not offered:
        raise invalid("chat.tool_choice.mode requires a call, but chat.tools is empty")
    max_calls = choice.max_calls if choice.HasField("max_calls") else None
    if max_calls is not None and not int(required) <= max_calls <= MAX_CALLS:
        raise invalid(f"chat.tool_choice.max_calls is {max_calls}; give {int(required)} to {MAX_CALLS:,}")

    if choice.mode == pb.TOOL_MODE_NONE or max_calls == 0 or not offered:
        return ToolPolicy({}, enforced=bool(offered))
    allowed = {name: offered[name] for name in choice.names} or offered
    strict = frozenset(tool.name for tool in chat.tools if tool.strict and tool.name in allowed)
    enforced = required or bool(choice.names or strict) or max_calls is not None
    return ToolPolicy(allowed, required, max_calls, enforced, strict)


def _count_json(chat: pb.Chat) -> None:
    """Refuses a chat with too many JSON values, before any of its JSON is parsed."""
    texts = {"chat.template_arguments": chat.template_arguments}
    texts |= {f"chat.tools[{i}].parameters": tool.parameters for i, tool in enumerate(chat.tools)}
    for index, message in enumerate(chat.messages):
        for i, call in enumerate(message.tool_calls):
            texts[f"chat.messages[{index}].tool_calls[{i}].arguments"] = call.arguments
    if sum(map(len, texts.values())) > _SHORT_JSON:
        values = JsonValueCounter(MAX_JSON_VALUES, "a chat")
        for field, text in texts.items():
            values.add(text.encode(), field)


def _message(message: pb.Message, joiners: Mapping[str, PartJoiner], field: str) -> Json:
    if message.role not in ROLES:
        raise invalid(f"{field}.role is {message.role[:40]!r}; use one of {', '.join(ROLES)}")
    for name, role in (("tool_calls", "assistant"), ("reasoning", "assistant"), ("tool_call_id", "tool")):
        if getattr(message, name) and message.role != role:
            raise invalid(f"{field}.{name} is only for the role {role}")
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_earlier_call(call) for call in message.tool_calls],
    }
    parts = message.content_parts
    content = joiners.get(message.role, PartJoiner()).join(parts) if parts else message.content
    # Templates ask whether a key is there, so an empty one is left out.
    return {"role": message.role, "content": content} | {k: v for k, v in optional.items() if v}


def _earlier_call(call: pb.ToolCall) -> Json:
    """A call in the history is repaired, never refused: an agent sends it again with every later turn."""
    name = _NOT_IN_NAME.sub("_", call.name[:_MAX_NAME]) or "unnamed"
    function = {"name": name, "arguments": _earlier_arguments(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def _earlier_arguments(text: str) -> Json:
    """Templates need an object. Anything else is kept as text, so that the model can see its mistake."""
    try:
        value = parse_json(text.strip() or "null", "arguments")
    except RequestError:
        value = text
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"invalid_arguments": text}


def _tool(tool: pb.Tool, field: str) -> Json:
    parameters = parse_schema(tool.parameters or "{}", f"{field}.parameters")
    kind = parameters.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise invalid(f'{field}.parameters must describe an object: its "type" must be "object"')
    if not 1 <= len(tool.name) <= _MAX_NAME or _NOT_IN_NAME.search(tool.name):
        raise invalid(f"{field}.name must be 1 to {_MAX_NAME} letters, digits or characters from _.:/-")
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function}
