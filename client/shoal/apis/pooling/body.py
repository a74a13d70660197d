"""What the bodies and replies of /v1/embeddings and /v1/rerank have in common."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, TypeVar

from pydantic import BeforeValidator, Field

from shoal.apis.fields import BadField, BodyModel, Int32, Text, Unsupported, at_most
from shoal.apis.json_text import Json
from shoal.apis.limits import MAX_INPUTS
from shoal.apis.query import ParsedBody
from shoal.apis.reply import diagnostics_fields
from shoal.v1 import inference_pb2 as pb

T = TypeVar("T")

_ONLY_THE_END = "only the end of an input can be cut off"
_MODEL_LIMIT = -1  # as vLLM's truncate_prompt_tokens


class TruncationLimit(NamedTuple):
    """A length at which a body asks for its inputs to be cut, and the field that gave it."""

    param: str
    tokens: int


@dataclass(frozen=True, kw_only=True)
class PoolingQuery(ParsedBody):
    """A body that asks for embeddings or for a ranking."""

    token_limits: list[TruncationLimit]
    returns_diagnostics: bool

    def check_token_limits(self, context_length: int) -> None:
        """Inputs are cut only at the model's limit, which satisfies any limit that is no lower."""
        for param, tokens in self.token_limits:
            if tokens < context_length:
                raise BadField(
                    param,
                    f"is {tokens:,}, but inputs can be cut only at the model's limit of {context_length:,}"
                    " tokens; give at least that, or set truncate in its place",
                )

    def extras(self, diagnostics: pb.Diagnostics) -> Json:
        return {"shoal": diagnostics_fields(diagnostics)} if self.returns_diagnostics else {}


def _as_flag(value: object) -> object:
    """Cohere's and NVIDIA's clients name the side to cut."""
    if not isinstance(value, str):
        return value
    if value.upper() not in ("END", "NONE"):
        raise ValueError(f'is {value[:40]!r}; use true, false, "END" or "NONE", as {_ONLY_THE_END}')
    return value.upper() == "END"


Inputs = Annotated[list[T], Field(fail_fast=True), at_most(MAX_INPUTS)]


class PoolingBody(BodyModel):
    unused = frozenset({"user"})
    unsupported = {
        "truncation_side": Unsupported(_ONLY_THE_END, "right"),
        "stream": Unsupported(neutral=False),
    }

    model: Text = ""
    truncate: Annotated[bool | None, BeforeValidator(_as_flag)] = None  # TEI's and Jina's name
    truncation: bool | None = None  # Voyage's, and Jina's for reranking
    truncate_prompt_tokens: Int32 | None = None  # vLLM's
    truncation_direction: Literal["right", "Right"] = "right"  # TEI takes both spellings.
    priority: Int32 = 0
    request_id: Text = ""
    return_diagnostics: bool = False

    def token_limits(self) -> list[TruncationLimit]:
        if self.truncate_prompt_tokens is None or self.truncate_prompt_tokens == _MODEL_LIMIT:
            return []
        return [TruncationLimit("truncate_prompt_tokens", self.truncate_prompt_tokens)]

    def truncates(self) -> bool:
        """Whether any of the fields asks for overlong inputs to be cut. They must not disagree."""
        by_field = {"truncate": self.truncate, "truncation": self.truncation}
        if self.truncate_prompt_tokens is not None:
            by_field["truncate_prompt_tokens"] = True
        by_field |= {limit.param: True for limit in self.token_limits()}
        asking = next((name for name, wanted in by_field.items() if wanted), None)
        refusing = next((name for name, wanted in by_field.items() if wanted is False), None)
        if asking and refusing:
            raise BadField(refusing, f"forbids the truncation that {asking} asks for")
        return asking is not None


def usage_fields(usage: pb.Usage) -> Json:
    return {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens}
