"""The body of POST /v1/responses."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from shoal.apis.constraints import ObjectFormat, SchemaFormat, TextFormat
from shoal.apis.conversation import MessageDraft, TemplateFields, mode_as_object
from shoal.apis.errors import RENUMBERED
from shoal.apis.fields import Array, BadField, BodyModel, Int32, Text, Unsupported, by_type, string_as
from shoal.apis.json_text import Json, encode, merged
from shoal.apis.query import Query, TokenQuery
from shoal.apis.reading import missing_or_empty, read_body
from shoal.apis.responses.items import NOT_STORED, Item, drafts_of
from shoal.apis.responses.tools import DeclaredTool, Tool, ToolChoice, ToolTable
from shoal.apis.shared_fields import SERVICE_FIELDS, GenerationBody
from shoal.v1 import inference_pb2 as pb

_NO_LOGPROBS = "/v1/chat/completions gives log-probabilities"
_NAMES = {
    "messages": "input" + RENUMBERED,
    "tools": "tools" + RENUMBERED,
    "max_tokens": "max_output_tokens",
    "json_schema": "text.format",
}
# The settings that a response repeats, each with the value to show if the body left it out.
_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": {"effort": None, "summary": None},
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
_encode_finite = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode
_FORMATS = {"text": TextFormat, "json_object": ObjectFormat, "json_schema": SchemaFormat}


@dataclass(frozen=True, kw_only=True)
class ResponseQuery(Query):
    settings: str  # those that the response repeats, as a JSON object
    offered: Mapping[str, DeclaredTool]
    unenforced: Sequence[str]


class _TextOptions(BodyModel):
    unused = frozenset({"verbosity"})

    format: Annotated[TextFormat, by_type(_FORMATS, default="text")] | None = None


class _ReasoningOptions(BodyModel):
    unused = frozenset({"summary", "generate_summary", "context", "mode", "experimental"})

    effort: Text | None = None


class _ResponseBody(GenerationBody, TemplateFields):
    unused = (
        SERVICE_FIELDS
        | {"client_metadata", "stream_options", "storage_routing", "access_programs", "image"}
        # The first two act only on an overlong input, which is refused, and the third on hosted tools.
        | {"truncation", "context_management", "max_tool_calls"}
    )
    unsupported = {
        "previous_response_id": Unsupported(f"Shoal {NOT_STORED}"),
        "conversation": Unsupported(f"Shoal {NOT_STORED}"),
        "prompt": Unsupported("Shoal stores no prompts: send its text as instructions"),
        "background": Unsupported("stream a long answer instead", False),
        "moderation": Unsupported(),
        "top_logprobs": Unsupported(_NO_LOGPROBS, 0),
    }
    counterparts = {
        "max_tokens": "max_output_tokens",
        "max_completion_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
        "system": "instructions",
    }

    instructions: Text = ""
    input: Annotated[Array[Item], string_as(lambda text: [{"role": "user", "content": text}])] = []
    max_output_tokens: Int32 | None = None
    tools: Array[Tool] = []
    tool_choice: Annotated[ToolChoice, string_as(mode_as_object, dict)] | None = None
    parallel_tool_calls: bool = True
    text: _TextOptions | None = None
    reasoning: _ReasoningOptions | None = None
    include: Array[Text] = []

    def chat(self, tool_table: ToolTable) -> pb.Chat:
        tool_table.add(self.tools)
        instructions = [MessageDraft("system", [self.instructions])] if self.instructions else []
        if not (messages := [draft.proto() for draft in (*instructions, *drafts_of(self.input, tool_table))]):
            raise missing_or_empty(self, "input")
        chat = pb.Chat(
            messages=messages,
            tools=tool_table.protos,
            tool_choice=self.tool_choice.proto() if self.tool_choice else None,
            template_arguments=self.template_arguments(self.reasoning.effort if self.reasoning else None),
        )
        if chat.tools and not self.parallel_tool_calls:
            chat.tool_choice.max_calls = 1
        return chat


def read_response(value: object) -> ResponseQuery:
    body, unknown = read_body(_ResponseBody, value)
    assert isinstance(value, dict)
    if "message.output_text.logprobs" in body.include:
        raise BadField("include", f"has message.output_text.logprobs, which is not supported; {_NO_LOGPROBS}")
    shared, tool_table = body.parameters(body.max_output_tokens), ToolTable()
    if body.text and body.text.format and (constraint := body.text.format.constraint()) is not None:
        shared.constraint.CopyFrom(constraint)
    settings = _settings_text(value)
    return ResponseQuery(
        id=body.answer_id("resp_"),
        unknown=unknown,
        names=_NAMES,
        prompts=[pb.GenerateRequest(chat=body.chat(tool_table))],
        shared=shared,
        stream=body.stream,
        returns_diagnostics=body.return_diagnostics,
        kept_bytes=sys.getsizeof(settings),
        settings=settings,
        offered=tool_table.offered,
        unenforced=tool_table.unenforced,
    )


def _settings_text(body: Json) -> str:
    texts = []
    for name, absent in _REPEATED.items():
        try:
            texts.append(_encode_finite({name: absent if body.get(name) is None else body[name]}))
        except ValueError:
            raise BadField(name, "holds a number that is not finite") from None
    return merged(*texts, encode({"store": False, "previous_response_id": None}))


def read_input_token_count(value: object) -> TokenQuery:
    body, unknown = read_body(_ResponseBody, value)
    request = pb.TokenizeRequest(chat=body.chat(ToolTable()), model=body.model)
    return TokenQuery(unknown=unknown, names=_NAMES, model=body.model, request=request)
