"""The input items of a Responses body, and the messages that they become."""

import json
from typing import Annotated, Literal

from shoal.apis.completions.chat import ONLY_TEXT
from shoal.apis.fields import Array, Fields, JsonText, Text, by_type, string_as
from shoal.apis.responses.tools import INPUT, Tool, Toolbox, full_name
from shoal.apis.shared_fields import add_texts, definition_of, message_of
from shoal.v1 import inference_pb2 as pb

NOT_STORED = 'Shoal stores nothing: send the whole conversation as input, and set "store" to false'

_ITEM_NOTES = frozenset({"id", "status", "phase", "caller", "async", "created_by", "provider_data"})


class _TextPart(Fields):
    unused = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint", "cache_control"})

    text: Text = ""
    refusal: Text = ""


_PARTS = dict.fromkeys(("input_text", "output_text", "text", "refusal"), _TextPart)
_Content = Annotated[
    Array[Annotated[_TextPart, by_type(_PARTS, advice=ONLY_TEXT)]],
    string_as(lambda text: [{"type": "input_text", "text": text}]),
]


def _texts(content: list[_TextPart]) -> list[str]:
    return [part.text or part.refusal for part in content]


class _Message(Fields):
    unused = _ITEM_NOTES

    role: Literal["system", "developer", "user", "assistant"]
    content: _Content = []


class _Thought(Fields):
    unused = frozenset({"type"})

    text: Text


class _Reasoning(Fields):
    unused = _ITEM_NOTES | {"encrypted_content"}  # Only the vendor that wrote it could read that.

    content: Array[_Thought] = []
    summary: Array[_Thought] = []


class _FunctionCall(Fields):
    unused = _ITEM_NOTES | {"parsed_arguments"}

    call_id: Text = ""
    namespace: Text = ""
    name: Text
    arguments: JsonText = ""


class _CustomCall(Fields):
    unused = _ITEM_NOTES

    call_id: Text = ""
    namespace: Text = ""
    name: Text
    input: Text = ""

    @property
    def arguments(self) -> str:
        return json.dumps({INPUT: self.input}, ensure_ascii=False)


class _Output(Fields):
    unused = _ITEM_NOTES | {"name", "namespace"}

    call_id: Text = ""
    output: _Content = []


class _AdditionalTools(Fields):
    unused = _ITEM_NOTES | {"role"}

    tools: Array[Tool]


_ITEMS: dict[str, type[Fields]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "function_call_output": _Output,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _Output,
    "additional_tools": _AdditionalTools,
}
Item = Annotated[
    _Message | _Reasoning | _FunctionCall | _CustomCall | _Output | _AdditionalTools,
    by_type(_ITEMS, "message", NOT_STORED),
]


def messages_of(items: list[Item], toolbox: Toolbox) -> list[pb.Message]:
    """The items of one reply (its reasoning, its text and its calls) join into one assistant message."""
    messages: list[pb.Message] = []

    def reply() -> pb.Message:
        if not messages or messages[-1].role != "assistant":
            messages.append(pb.Message(role="assistant"))
        return messages[-1]

    for item in items:
        match item:
            case _Message(role="assistant"):
                add_texts(reply(), _texts(item.content))
            case _Message():
                messages.append(message_of(item.role, _texts(item.content)))
            case _Reasoning():
                if thoughts := item.content or item.summary:
                    reply().reasoning += "\n\n".join(thought.text for thought in thoughts)
            case _FunctionCall() | _CustomCall():
                calls, name = reply().tool_calls, full_name(item.namespace, item.name)
                calls.add(index=len(calls), id=item.call_id, name=name, arguments=item.arguments)
            case _Output():
                messages.append(message_of("tool", _texts(item.output)))
                messages[-1].tool_call_id = item.call_id
            case _AdditionalTools():
                added = toolbox.add(item.tools)
                for tool in added:
                    tool.deferred = True
                messages.append(message_of("developer", [definition_of(tool) for tool in added]))
    return messages
