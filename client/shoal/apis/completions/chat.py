"""The body of POST /v1/chat/completions."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from shoal.apis.completions.body import CompletionBody, CompletionQuery
from shoal.apis.conversation import (
    ONLY_TEXT,
    TOOL_MODES,
    FunctionTool,
    MessageDraft,
    TemplateFields,
    mode_as_object,
)
from shoal.apis.fields import (
    Array,
    BadField,
    BodyModel,
    Int32,
    JsonText,
    Text,
    Unsupported,
    by_type,
    string_as,
)
from shoal.apis.reading import missing_or_empty, read_body
from shoal.v1 import inference_pb2 as pb

# Client libraries and other vendors add these to messages that they received, or want to have cached.
_METADATA_FIELDS = frozenset(
    {"annotations", "parsed", "provider_specific_fields", "extra_content", "id", "index"}
    | {"cache_control", "prompt_cache_breakpoint"}
)
_USE_TOOLS = Unsupported("use tools, tool_choice and tool_calls")


class _ChatTextPart(BodyModel):
    unused = _METADATA_FIELDS

    text: Text = Field(validation_alias=AliasChoices("text", "refusal"))


class _ThinkingPart(BodyModel):
    """Reasoning, as another vendor's model left it in the history. Some vendors' is encrypted."""

    unused = _METADATA_FIELDS | {"type", "signature", "data", "summary", "encrypted_content"}

    thinking: JsonText = Field("", validation_alias=AliasChoices("thinking", "reasoning", "text"))


_PARTS: dict[str, type[BodyModel]] = {
    **dict.fromkeys(("text", "refusal"), _ChatTextPart),
    **dict.fromkeys(("thinking", "redacted_thinking", "reasoning"), _ThinkingPart),
}
_Part = Annotated[_ChatTextPart | _ThinkingPart, by_type(_PARTS, advice=ONLY_TEXT)]


class _CalledFunction(BodyModel):
    unused = frozenset({"parsed_arguments"})

    name: Text = ""
    arguments: JsonText = ""


class _ToolCall(BodyModel):
    unused = _METADATA_FIELDS | {"type"}

    id: Text = ""
    function: _CalledFunction


class _ChatMessage(BodyModel):
    unused = _METADATA_FIELDS | {"reasoning_details", "reasoning_items", "is_error"}
    unsupported = {
        "function_call": _USE_TOOLS,
        "audio": Unsupported(ONLY_TEXT),
        "images": Unsupported(ONLY_TEXT),
    }

    role: Text
    content: Annotated[Array[_Part], string_as(lambda text: [{"type": "text", "text": text}])] = []
    refusal: Text = ""
    name: Text = ""
    tool_call_id: Text = ""
    tool_calls: Array[_ToolCall] = []
    reasoning_content: Text = ""
    reasoning: Text = ""
    thinking_blocks: Array[_ThinkingPart] = []

    def proto(self) -> pb.Message:
        texts = [part.text for part in self.content if isinstance(part, _ChatTextPart)] + [self.refusal]
        draft = MessageDraft(self.role, texts, name=self.name, tool_call_id=self.tool_call_id)
        blocks = self.thinking_blocks or [part for part in self.content if isinstance(part, _ThinkingPart)]
        reasoning = self.reasoning_content or self.reasoning
        draft.thoughts = [reasoning] if reasoning else [block.thinking for block in blocks]
        for call in self.tool_calls:
            draft.add_call(call.id, call.function.name, call.function.arguments)
        return draft.proto()


class _ChatTool(BodyModel):
    unused = _METADATA_FIELDS

    function: FunctionTool


_AnyTool = Annotated[
    _ChatTool, by_type({"function": _ChatTool}, "function", "/v1/responses takes custom tools")
]


class _AllowedTools(BodyModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Array[_AnyTool] = []


class _ChatToolChoice(BodyModel):
    type: Literal["auto", "none", "required", "function", "allowed_tools"] = "function"
    function: FunctionTool | None = None
    allowed_tools: _AllowedTools | None = None

    def proto(self) -> pb.ToolChoice:
        if allowed := self.allowed_tools:
            if not allowed.tools:
                problem = 'is empty; to allow no tool, set tool_choice to "none"'
                raise BadField("tool_choice.allowed_tools.tools", problem)
            names = [tool.function.name for tool in allowed.tools]
            return pb.ToolChoice(mode=TOOL_MODES[allowed.mode], names=names)
        if self.type in TOOL_MODES:
            return pb.ToolChoice(mode=TOOL_MODES[self.type])
        if self.function is None:
            raise BadField(f"tool_choice.{self.type}", "is missing")
        return pb.ToolChoice(mode=pb.TOOL_MODE_REQUIRED, names=[self.function.name], max_calls=1)


class ChatFields(TemplateFields):
    """The fields that make up a chat's prompt."""

    unsupported = {
        "functions": _USE_TOOLS,
        "function_call": _USE_TOOLS._replace(neutral="none"),
        "web_search_options": Unsupported("Shoal runs no tools itself"),
        "chat_template": Unsupported("the server's is used, which --chat-template sets"),
        "documents": Unsupported("pass them in chat_template_kwargs"),
        "echo": Unsupported(neutral=False),
    }

    messages: Array[_ChatMessage] = []
    tools: Array[_AnyTool] = []
    tool_choice: Annotated[_ChatToolChoice, string_as(mode_as_object, dict)] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Text | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def chat(self) -> pb.Chat:
        if not self.messages:
            raise missing_or_empty(self, "messages")
        if self.add_generation_prompt == self.continue_final_message:
            raise BadField(
                "add_generation_prompt", "is supported only as the opposite of continue_final_message"
            )
        chat = pb.Chat(
            messages=[message.proto() for message in self.messages],
            tools=[pb.Tool(**vars(tool.function)) for tool in self.tools],
            tool_choice=self.tool_choice.proto() if self.tool_choice else None,
            template_arguments=self.template_arguments(self.reasoning_effort),
            continue_final_message=self.continue_final_message,
        )
        if self.tools and not self.parallel_tool_calls:
            chat.tool_choice.max_calls = 1
        return chat


class _ChatBody(CompletionBody, ChatFields):
    unsupported = {**CompletionBody.unsupported, **ChatFields.unsupported}
    counterparts = {
        "max_output_tokens": "max_completion_tokens",
        "stop_sequences": "stop",
        "reasoning": "reasoning_effort",
    }

    logprobs: bool = False
    top_logprobs: Int32 = 0


def read_chat_completion(value: object) -> CompletionQuery:
    body, unknown = read_body(_ChatBody, value)
    if body.top_logprobs and not body.logprobs:
        raise BadField("top_logprobs", "needs logprobs to be true")
    top = body.top_logprobs if body.logprobs else None
    return body.query("chatcmpl-", [pb.GenerateRequest(chat=body.chat())], top, False, unknown)
