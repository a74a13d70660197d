"""The bodies of POST /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Literal

from shoal.apis.constraints import SchemaFormat
from shoal.apis.conversation import TOOL_MODES, TemplateFields
from shoal.apis.errors import RENUMBERED
from shoal.apis.fields import (
    Array,
    BadField,
    BodyModel,
    Int32,
    JsonText,
    ObjectText,
    Text,
    Unsupported,
    by_type,
)
from shoal.apis.messages.content import InputMessage, System, drafts_of, system_drafts
from shoal.apis.query import Query, TokenQuery
from shoal.apis.reading import missing_or_empty, read_body
from shoal.apis.shared_fields import GenerationBody
from shoal.v1 import inference_pb2 as pb

_NO_HOSTED_TOOLS = "Shoal runs no tools itself, and knows none by name: give the tool an input_schema"
_NAMES = {
    "messages": "messages" + RENUMBERED,
    "tools": "tools" + RENUMBERED,
    "strings": "stop_sequences",
    "json_schema": "output_config.format",
}
_MODES = TOOL_MODES | {"any": pb.TOOL_MODE_REQUIRED, "tool": pb.TOOL_MODE_REQUIRED}

_Format = Annotated[SchemaFormat, by_type({"json_schema": SchemaFormat}, "json_schema")]


class _Tool(BodyModel):
    unused = frozenset({"cache_control", "allowed_callers", "eager_input_streaming"})

    name: Text
    description: Text = ""
    input_schema: ObjectText = ""
    input_examples: Array[JsonText] = []
    strict: bool = False
    defer_loading: bool = False

    def proto(self) -> pb.Tool:
        examples = [f"An example of its input: {example}" for example in self.input_examples]
        return pb.Tool(
            name=self.name,
            description="\n".join(filter(None, [self.description, *examples])),
            parameters=self.input_schema,
            strict=self.strict,
            deferred=self.defer_loading,
        )


class _ToolChoice(BodyModel):
    type: Literal["auto", "none", "any", "tool"]
    name: Text = ""
    disable_parallel_tool_use: bool = False

    def proto(self) -> pb.ToolChoice:
        if self.type == "tool" and not self.name:
            raise BadField("tool_choice.name", "is missing")
        return pb.ToolChoice(
            mode=_MODES[self.type],
            names=[self.name] if self.type == "tool" else [],
            max_calls=1 if self.type == "tool" or self.disable_parallel_tool_use else None,
        )


class _ThinkingConfig(BodyModel):
    unused = frozenset({"budget_tokens", "display"})

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class _OutputConfig(BodyModel):
    unused = frozenset({"task_budget"})

    effort: Text | None = None
    format: _Format | None = None


class _MessageBody(GenerationBody, TemplateFields):
    unused = frozenset(
        {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "betas"}
        | {"user_profile_id", "workspace_id", "billing_policy", "server_timeout_minutes", "anthropic_version"}
        | {"context_management"}  # This acts only on an overlong input, which Shoal refuses.
    )
    unsupported = {
        "thread": Unsupported("Shoal stores nothing: send the whole conversation as messages"),
        "container": Unsupported("Shoal runs no code"),
        "mcp_servers": Unsupported("let the client call them, and offer their tools as its own", []),
        "compaction": Unsupported("ask the model for a summary instead"),
    }
    counterparts = {
        "stop": "stop_sequences",
        "max_completion_tokens": "max_tokens",
        "max_output_tokens": "max_tokens",
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
    }

    max_tokens: Int32 | None = None
    system: System = []
    messages: Array[InputMessage] = []
    stop_sequences: Array[Text] = []
    tools: Array[Annotated[_Tool, by_type({"custom": _Tool}, "custom", _NO_HOSTED_TOOLS)]] = []
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # where output_config.format was at first

    def chat(self) -> pb.Chat:
        tools = [tool.proto() for tool in self.tools]
        undescribed = {tool.name: tool for tool in tools if tool.deferred}
        messages = [draft.proto() for draft in drafts_of(self.messages, undescribed)]
        if messages and messages[-1] == pb.Message(role="assistant"):
            messages.pop()  # There is nothing to continue, and a new answer gets the template's own opening.
        if not messages:
            raise missing_or_empty(self, "messages")
        # In this API a model thinks only when it is asked to.
        thinks = self.thinking is not None and self.thinking.type != "disabled"
        effort = self.output_config.effort if self.output_config else None
        last = messages[-1]
        return pb.Chat(
            messages=[*(draft.proto() for draft in system_drafts(self.system)), *messages],
            tools=[tool for tool in tools if tool.name not in undescribed],
            tool_choice=self.tool_choice.proto() if self.tool_choice else None,
            template_arguments=self.template_arguments(effort, thinks),
            continue_final_message=last.role == "assistant" and not last.tool_calls,
        )


def read_message(value: object) -> Query:
    body, unknown = read_body(_MessageBody, value)
    shared = body.parameters(body.max_tokens, body.stop_sequences)
    # This API requires max_tokens, so clients send the most that Anthropic's models can write.
    shared.clamp_max_tokens = True
    if schema := (body.output_config and body.output_config.format) or body.output_format:
        shared.constraint.CopyFrom(schema.constraint())
    return Query(
        id=body.answer_id("msg_"),
        unknown=unknown,
        names=_NAMES,
        prompts=[pb.GenerateRequest(chat=body.chat())],
        shared=shared,
        stream=body.stream,
        returns_diagnostics=body.return_diagnostics,
    )


def read_token_count(value: object) -> TokenQuery:
    body, unknown = read_body(_MessageBody, value)
    request = pb.TokenizeRequest(chat=body.chat(), model=body.model)
    return TokenQuery(unknown=unknown, names=_NAMES, model=body.model, request=request)
