"""The body of POST /v1/completions."""

from typing import Annotated

from pydantic import Field, PlainValidator, TypeAdapter

from shoal.apis.completions.body import CompletionBody, CompletionQuery
from shoal.apis.fields import Int32, Text, TokenIds
from shoal.apis.limits import MAX_CHOICES
from shoal.apis.reading import read_body
from shoal.v1 import inference_pb2 as pb

_TEXT, _IDS = TypeAdapter(Text), TypeAdapter(TokenIds)


def _prompt(given: object) -> pb.GenerateRequest:
    if not isinstance(given, list):
        return pb.GenerateRequest(text=_TEXT.validate_python(given, strict=True))
    request = pb.GenerateRequest(tokens=pb.TokenIds())
    request.tokens.ids.extend(_IDS.validate_python(given, strict=True))
    return request


_PROMPTS = TypeAdapter(Annotated[list[Annotated[object, PlainValidator(_prompt)]], Field(fail_fast=True)])


def _prompts(given: object) -> object:
    """A prompt is a text or token ids, and there may be one or a list of them."""
    if given == []:
        raise ValueError("is empty")
    if not (isinstance(given, list) and isinstance(given[0], str | list)):
        return [_prompt(given)]
    if len(given) > MAX_CHOICES:
        raise ValueError(f"has {len(given):,} prompts, over the limit of {MAX_CHOICES:,}")
    return _PROMPTS.validate_python(given)


class _TextBody(CompletionBody):
    prompt: Annotated[list[pb.GenerateRequest], PlainValidator(_prompts)]
    echo: bool = False
    logprobs: Int32 | None = None


def read_text_completion(value: object) -> CompletionQuery:
    body, unknown = read_body(_TextBody, value)
    return body.query("cmpl-", body.prompt, body.logprobs, body.echo, unknown)
