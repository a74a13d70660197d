"""What a body asks for, in the same form for every API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from shoal.apis.reading import UnknownField
from shoal.v1 import inference_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class ParsedBody:
    """What the server needs to know of any body in order to name its fields in errors and warnings."""

    unknown: Sequence[UnknownField]
    names: Mapping[str, str] = field(default_factory=dict)
    """The body's own names for the protos' fields, by which errors are reworded."""


@dataclass(frozen=True, kw_only=True)
class Query(ParsedBody):
    """A body that asks for text to be generated."""

    id: str
    prompts: list[pb.GenerateRequest]  # Each holds only its input, until `requests` merges in `shared`.
    shared: pb.GenerateRequest  # the other parameters
    stream: bool
    returns_diagnostics: bool
    copied_bytes: int = 0  # the size of the copies of `shared` that a list of prompts needs
    kept_bytes: int = 0  # the size of the part of the body that is kept for the reply to repeat
    repeats_prompt: bool = False  # whether each choice of the reply holds its prompt again

    @cached_property
    def requests(self) -> list[pb.GenerateRequest]:
        """One request for each prompt, made on first use so that a server can reserve their memory first."""
        for number, request in enumerate(self.prompts):
            request.MergeFrom(self.shared)
            request.request_id = self.id if len(self.prompts) == 1 else f"{self.id}-{number}"
        return self.prompts


@dataclass(frozen=True, kw_only=True)
class TokenQuery(ParsedBody):
    """A body that asks for a prompt's tokens, or their number."""

    model: str
    request: pb.TokenizeRequest
    spells_tokens: bool = False
