"""What the chats of all APIs have in common: their messages, tool choices and template variables."""

import json
from dataclasses import dataclass, field

from shoal.apis.fields import BadField, BodyModel, ObjectText, Text
from shoal.apis.json_text import Json
from shoal.v1 import inference_pb2 as pb

ONLY_TEXT = "the model reads only text, and no images, sound or files"
TOOL_MODES = {"auto": pb.TOOL_MODE_UNSPECIFIED, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}


class FunctionTool(BodyModel):
    """A function, as both of OpenAI's APIs declare one. Its fields are named as in `pb.Tool`."""

    name: Text
    description: Text = ""
    parameters: ObjectText = ""
    strict: bool = False


@dataclass
class MessageDraft:
    """A message that is still growing. Protobuf would keep a copy of a text for each time that it grew."""

    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[pb.ToolCall] = field(default_factory=list)
    tool_call_id: str = ""
    name: str = ""

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        self.calls.append(pb.ToolCall(index=len(self.calls), id=call_id, name=name, arguments=arguments))

    def proto(self) -> pb.Message:
        """Several texts stay apart, since only the model's template knows how to join them."""
        texts = list(filter(None, self.texts))
        return pb.Message(
            role=self.role,
            content=texts[0] if len(texts) == 1 else "",
            content_parts=texts if len(texts) > 1 else (),
            reasoning="\n\n".join(filter(None, self.thoughts)),
            tool_calls=self.calls,
            tool_call_id=self.tool_call_id,
            name=self.name,
        )


def draft_to_extend(role: str, drafts: list[MessageDraft]) -> MessageDraft:
    """The last draft if it has that role, and otherwise a new one, which is appended."""
    if not drafts or drafts[-1].role != role:
        drafts.append(MessageDraft(role))
    return drafts[-1]


def definition_of(tool: pb.Tool) -> str:
    """Introduces a deferred tool in mid-conversation. Listing it at the top would spoil the prefix cache."""
    head = json.dumps({"name": tool.name, "description": tool.description}, ensure_ascii=False)
    return f'You can now call this tool too:\n{head[:-1]}, "parameters": {tool.parameters or "{}"}}}'


def mode_as_object(mode: str) -> object:
    """A tool choice that is a string is read as an object of that type."""
    if mode not in TOOL_MODES:
        raise ValueError(f"is {mode[:40]!r}; use {' or '.join(TOOL_MODES)}")
    return {"type": mode}


class TemplateFields(BodyModel):
    """The fields that set a chat template's variables."""

    chat_template_kwargs: ObjectText = ""

    def template_arguments(self, effort: str | None, thinks: bool | None = None) -> str:
        """The template's variables, as JSON. A template ignores the variables that it does not know."""
        variables: Json = {}
        if effort is not None:
            variables["reasoning_effort"] = effort
            thinks = effort != "none" if thinks is None else thinks
        if thinks is not None:
            variables |= {"enable_thinking": thinks, "thinking": thinks}  # Qwen's name, and DeepSeek's
        if not variables:
            return self.chat_template_kwargs
        try:
            return json.dumps(variables | json.loads(self.chat_template_kwargs or "{}"))
        except (ValueError, TypeError, RecursionError):
            raise BadField("chat_template_kwargs", "must be a JSON object") from None
