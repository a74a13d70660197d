"""The input items of a Responses body, and the messages that they become."""

import json
from typing import Annotated, Literal

from pydantic import BeforeValidator

from shoal.apis.conversation import ONLY_TEXT, MessageDraft, definition_of, draft_to_extend
from shoal.apis.fields import Array, BodyModel, JsonText, Text, by_type, string_as
from shoal.apis.responses.tools import INPUT, Tool, ToolTable, full_name

NOT_STORED = 'stores nothing: send the whole conversation as input, and set "store" to false'

_METADATA_FIELDS = frozenset({"id", "status", "phase", "caller", "async", "created_by", "provider_data"})


class _TextPart(BodyModel):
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


class _MessageItem(BodyModel):
    unused = _METADATA_FIELDS

    role: Literal["system", "developer", "user", "assistant"]
    content: _Content = []


class _ReasoningText(BodyModel):
    unused = frozenset({"type"})

    text: Text


class _ReasoningItem(BodyModel):
    unused = _METADATA_FIELDS | {"encrypted_content"}  # Only the vendor that encrypted it can read it.

    content: Array[_ReasoningText] = []
    summary: Array[_ReasoningText] = []


class _FunctionCall(BodyModel):
    unused = _METADATA_FIELDS | {"parsed_arguments"}

    call_id: Text = ""
    namespace: Text = ""
    name: Text
    arguments: JsonText = ""


class _CustomCall(BodyModel):
    unused = _METADATA_FIELDS

    call_id: Text = ""
    namespace: Text = ""
    name: Text
    input: Text = ""

    @property
    def arguments(self) -> str:
        return json.dumps({INPUT: self.input}, ensure_ascii=False)


class _CallOutput(BodyModel):
    unused = _METADATA_FIELDS | {"name", "namespace"}

    call_id: Text = ""
    output: _Content = []


class _AdditionalTools(BodyModel):
    unused = _METADATA_FIELDS | {"role"}

    tools: Array[Tool]


_ITEMS: dict[str, type[BodyModel]] = {
    "message": _MessageItem,
    "reasoning": _ReasoningItem,
    "function_call": _FunctionCall,
    "function_call_output": _CallOutput,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _CallOutput,
    "additional_tools": _AdditionalTools,
}


def _type_reference(item: object) -> object:
    """A reference to a stored item may leave out its type, as a message may."""
    return {"type": "item_reference"} if isinstance(item, dict) and item.keys() == {"id"} else item


Item = Annotated[
    _MessageItem | _ReasoningItem | _FunctionCall | _CustomCall | _CallOutput | _AdditionalTools,
    by_type(_ITEMS, "message", f"Shoal has no hosted tools, and {NOT_STORED}"),
    BeforeValidator(_type_reference),
]


def drafts_of(items: list[Item], tool_table: ToolTable) -> list[MessageDraft]:
    """The items of one reply (its reasoning, its text and its calls) join into one assistant message."""
    drafts: list[MessageDraft] = []
    for item in items:
        match item:
            case _MessageItem(role="assistant"):
                draft_to_extend("assistant", drafts).texts += _texts(item.content)
            case _MessageItem():
                drafts.append(MessageDraft(item.role, _texts(item.content)))
            case _ReasoningItem():
                if thoughts := item.content or item.summary:
                    draft_to_extend("assistant", drafts).thoughts += [thought.text for thought in thoughts]
            case _FunctionCall() | _CustomCall():
                name = full_name(item.namespace, item.name)
                draft_to_extend("assistant", drafts).add_call(item.call_id, name, item.arguments)
            case _CallOutput():
                drafts.append(MessageDraft("tool", _texts(item.output), tool_call_id=item.call_id))
            case _AdditionalTools():
                if added := tool_table.add(item.tools, deferred=True):
                    drafts.append(MessageDraft("developer", [definition_of(tool) for tool in added]))
    return drafts
