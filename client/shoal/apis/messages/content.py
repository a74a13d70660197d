"""The messages of a Messages body, whose content is a list of blocks."""

from typing import Annotated, Literal

from shoal.apis.conversation import ONLY_TEXT, MessageDraft, definition_of, draft_to_extend
from shoal.apis.fields import Array, BodyModel, JsonText, Text, Unsupported, by_type, string_as
from shoal.v1 import inference_pb2 as pb

# Claude Code opens its system prompt with this line for Anthropic's billing. Its end differs from one
# conversation to the next, so leaving it in the prompt would keep conversations from sharing a cached prefix.
_BILLING_LINE = "x-anthropic-billing-header:"

_METADATA_FIELDS = frozenset({"cache_control", "citations"})
_AS_TEXT_BLOCK = string_as(lambda text: [{"type": "text", "text": text}])


class _TextBlock(BodyModel):
    unused = _METADATA_FIELDS | {"parsed_output"}

    text: Text


class _PlainSource(BodyModel):
    unused = frozenset({"media_type"})

    data: Text


class _DocumentBlock(BodyModel):
    unused = frozenset({"cache_control"})
    unsupported = {"citations": Unsupported(neutral={"enabled": False})}

    source: Annotated[_PlainSource, by_type({"text": _PlainSource}, advice=ONLY_TEXT)]
    title: Text = ""
    context: Text = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


class _ThinkingBlock(BodyModel):
    unused = _METADATA_FIELDS | {"signature", "data"}  # Only Anthropic could check or decrypt these.

    thinking: Text = ""


class _ToolUse(BodyModel):
    unused = _METADATA_FIELDS | {"caller", "toolset_name"}

    id: Text
    name: Text
    input: JsonText = ""


class _ToolReference(BodyModel):
    unused = _METADATA_FIELDS

    tool_name: Text


_RESULT_BLOCKS: dict[str, type[BodyModel]] = {
    "text": _TextBlock,
    "document": _DocumentBlock,
    "tool_reference": _ToolReference,
}
_ResultBlock = Annotated[
    _TextBlock | _DocumentBlock | _ToolReference, by_type(_RESULT_BLOCKS, advice=ONLY_TEXT)
]


class _ToolResult(BodyModel):
    unused = _METADATA_FIELDS | {"status", "toolset_name"}

    tool_use_id: Text
    content: Annotated[Array[_ResultBlock], _AS_TEXT_BLOCK] = []
    is_error: bool = False

    def draft(self, undescribed: dict[str, pb.Tool]) -> MessageDraft:
        """A deferred tool is described at its first reference, which takes it out of `undescribed`."""
        texts = ["The tool failed:"] if self.is_error else []
        for block in self.content:
            if not isinstance(block, _ToolReference):
                texts.append(block.text)
            elif tool := undescribed.pop(block.tool_name, None):
                texts.append(definition_of(tool))
            else:
                texts.append(f"Found the tool {block.tool_name}.")
        return MessageDraft("tool", texts, tool_call_id=self.tool_use_id)


_BLOCKS: dict[str, type[BodyModel]] = {
    "text": _TextBlock,
    "document": _DocumentBlock,
    "thinking": _ThinkingBlock,
    "redacted_thinking": _ThinkingBlock,
    "tool_use": _ToolUse,
    "tool_result": _ToolResult,
}
_Block = Annotated[
    _TextBlock | _DocumentBlock | _ThinkingBlock | _ToolUse | _ToolResult, by_type(_BLOCKS, advice=ONLY_TEXT)
]
_SystemBlock = Annotated[_TextBlock, by_type({"text": _TextBlock}, "text", ONLY_TEXT)]
System = Annotated[Array[_SystemBlock], _AS_TEXT_BLOCK]


class InputMessage(BodyModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Array[_Block], _AS_TEXT_BLOCK]


def system_drafts(system: list[_TextBlock]) -> list[MessageDraft]:
    texts = [
        block.text.partition("\n")[2] if block.text.startswith(_BILLING_LINE) else block.text
        for block in system
    ]
    return [MessageDraft("system", texts)] if any(texts) else []


def drafts_of(turns: list[InputMessage], undescribed: dict[str, pb.Tool]) -> list[MessageDraft]:
    """Consecutive turns of one role become one message, and each tool result becomes a message of its own.

    `undescribed` holds the deferred tools, and is left with those to which no result refers.
    """
    drafts: list[MessageDraft] = []
    for turn in turns:
        # Templates expect results right after their calls, wherever in the turn they were put.
        results = [block.draft(undescribed) for block in turn.content if isinstance(block, _ToolResult)]
        drafts += results
        if results and len(results) == len(turn.content):
            continue
        draft = draft_to_extend(turn.role, drafts)
        for block in turn.content:
            match block:
                case _TextBlock() | _DocumentBlock():
                    draft.texts.append(block.text)
                case _ThinkingBlock():
                    draft.thoughts.append(block.thinking)
                case _ToolUse():
                    draft.add_call(block.id, block.name, block.input)
    return drafts
