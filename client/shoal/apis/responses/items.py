"""The input items of a Responses body, and the messages that they become."""

import json
from typing import Annotated, Literal

from pydantic import BeforeValidator

from shoal.apis.conversation import ONLY_TEXT, Draft, definition_of, latest_of
from shoal.apis.fields import Array, Fields, JsonText, Text, by_type, string_as
from shoal.apis.responses.tools import INPUT, Tool, Toolbox, full_name

NOT_STORED = 'stores nothing: send the whole conversation as input, and set "store" to false'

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


def _mark_reference(item: object) -> object:
    """A reference to a stored item may leave out its type, as a message may."""
    return {"type": "item_reference"} if isinstance(item, dict) and item.keys() == {"id"} else item


Item = Annotated[
    _Message | _Reasoning | _FunctionCall | _CustomCall | _Output | _AdditionalTools,
    by_type(_ITEMS, "message", f"Shoal has no hosted tools, and {NOT_STORED}"),
    BeforeValidator(_mark_reference),
]


def drafts_of(items: list[Item], toolbox: Toolbox) -> list[Draft]:
    """The items of one reply (its reasoning, its text and its calls) join into one assistant message."""
    drafts: list[Draft] = []
    for item in items:
        match item:
            case _Message(role="assistant"):
                latest_of("assistant", drafts).texts += _texts(item.content)
            case _Message():
                drafts.append(Draft(item.role, _texts(item.content)))
            case _Reasoning():
                if thoughts := item.content or item.summary:
                    latest_of("assistant", drafts).thoughts += [thought.text for thought in thoughts]
            case _FunctionCall() | _CustomCall():
                name = full_name(item.namespace, item.name)
                latest_of("assistant", drafts).add_call(item.call_id, name, item.arguments)
            case _Output():
                drafts.append(Draft("tool", _texts(item.output), tool_call_id=item.call_id))
            case _AdditionalTools():
                if added := toolbox.add_deferred(item.tools):
                    drafts.append(Draft("developer", [definition_of(tool) for tool in added]))
    return drafts
