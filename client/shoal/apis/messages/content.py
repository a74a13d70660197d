"""The messages of a Messages body, whose content is a list of blocks."""

from collections.abc import Mapping
from typing import Annotated, Literal

from shoal.apis.completions.chat import ONLY_TEXT
from shoal.apis.fields import Array, Fields, JsonText, Text, by_type, string_as
from shoal.apis.shared_fields import add_texts, definition_of, message_of
from shoal.v1 import inference_pb2 as pb

# Claude Code opens its system prompt with this line for Anthropic's billing. Its end differs from one
# conversation to the next, so in the prompt it would keep them from sharing any prefix.
_BILLING_LINE = "x-anthropic-billing-header:"

_BLOCK_NOTES = frozenset({"cache_control", "citations"})
_AS_TEXT_BLOCK = string_as(lambda text: [{"type": "text", "text": text}])


class _TextBlock(Fields):
    unused = _BLOCK_NOTES | {"parsed_output"}

    text: Text


class _PlainSource(Fields):
    unused = frozenset({"media_type"})

    data: Text


class _Document(Fields):
    unused = _BLOCK_NOTES

    source: Annotated[_PlainSource, by_type({"text": _PlainSource}, advice=ONLY_TEXT)]
    title: Text = ""
    context: Text = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


class _Thinking(Fields):
    unused = _BLOCK_NOTES | {"signature", "data"}  # Only Anthropic could check or decrypt these.

    thinking: Text = ""


class _ToolUse(Fields):
    unused = _BLOCK_NOTES | {"caller", "toolset_name"}

    id: Text
    name: Text
    input: JsonText = ""


class _ToolReference(Fields):
    unused = _BLOCK_NOTES

    tool_name: Text


_RESULT_BLOCKS: dict[str, type[Fields]] = {
    "text": _TextBlock,
    "document": _Document,
    "tool_reference": _ToolReference,
}
_ResultBlock = Annotated[_TextBlock | _Document | _ToolReference, by_type(_RESULT_BLOCKS, advice=ONLY_TEXT)]


class _ToolResult(Fields):
    unused = _BLOCK_NOTES | {"status", "toolset_name"}

    tool_use_id: Text
    content: Annotated[Array[_ResultBlock], _AS_TEXT_BLOCK] = []
    is_error: bool = False

    def proto(self, tools: Mapping[str, pb.Tool]) -> pb.Message:
        texts = ["The tool failed:"] if self.is_error else []
        for block in self.content:
            if not isinstance(block, _ToolReference):
                texts.append(block.text)
            elif tool := tools.get(block.tool_name):
                texts.append(definition_of(tool))
            else:
                texts.append(f"The tool {block.tool_name} is no longer there.")
        message = message_of("tool", texts)
        message.tool_call_id = self.tool_use_id
        return message


_BLOCKS: dict[str, type[Fields]] = {
    "text": _TextBlock,
    "document": _Document,
    "thinking": _Thinking,
    "redacted_thinking": _Thinking,
    "tool_use": _ToolUse,
    "tool_result": _ToolResult,
}
_Block = Annotated[
    _TextBlock | _Document | _Thinking | _ToolUse | _ToolResult, by_type(_BLOCKS, advice=ONLY_TEXT)
]
System = Annotated[Array[Annotated[_TextBlock, by_type({"text": _TextBlock}, "text")]], _AS_TEXT_BLOCK]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Array[_Block], _AS_TEXT_BLOCK]


def system_messages(system: list[_TextBlock]) -> list[pb.Message]:
    texts = [
        block.text.partition("\n")[2] if block.text.startswith(_BILLING_LINE) else block.text
        for block in system
    ]
    return [message_of("system", texts)] if any(texts) else []


def messages_of(turns: list[Turn], tools: Mapping[str, pb.Tool]) -> list[pb.Message]:
    """Turns of one role in a row are one message, and each tool's result is a message of its own."""
    messages: list[pb.Message] = []

    def latest(role: str) -> pb.Message:
        if not messages or messages[-1].role != role:
            messages.append(pb.Message(role=role))
        return messages[-1]

    for turn in turns:
        # Templates expect results right after their calls, wherever in the turn they were put.
        messages += [block.proto(tools) for block in turn.content if isinstance(block, _ToolResult)]
        for block in turn.content:
            match block:
                case _TextBlock() | _Document():
                    add_texts(latest(turn.role), [block.text])
                case _Thinking():
                    latest(turn.role).reasoning += block.thinking
                case _ToolUse():
                    calls = latest(turn.role).tool_calls
                    calls.add(index=len(calls), id=block.id, name=block.name, arguments=block.input)
    return messages


def referenced_tools(turns: list[Turn]) -> set[str]:
    """The names that the client's own search for tools has found."""
    results = (block for turn in turns for block in turn.content if isinstance(block, _ToolResult))
    return {
        each.tool_name for result in results for each in result.content if isinstance(each, _ToolReference)
    }
