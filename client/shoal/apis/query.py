"""What a body asks for, whichever API it came by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from shoal.apis.reading import UnknownField
from shoal.v1 import inference_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class ParsedBody:
    """What the server needs to know of any body, to speak of its fields."""

    unknown: Sequence[UnknownField]
    names: Mapping[str, str] = field(default_factory=dict)
    """The body's own names for the protos' fields, by which errors are reworded."""


@dataclass(frozen=True, kw_only=True)
class Query(ParsedBody):
    """A body that asks for text to be generated."""

    id: str
    prompts: list[pb.GenerateRequest]  # each with its input, until `requests` completes them
    shared: pb.GenerateRequest  # the other parameters
    stream: bool
    returns_diagnostics: bool
    copied_bytes: int = 0  # the size of the copies of `shared` that a list of prompts needs
    kept_bytes: int = 0  # of the body, which the reply repeats
    repeats_prompt: bool = False  # whether each choice of the reply holds its prompt again

    @cached_property
    def requests(self) -> list[pb.GenerateRequest]:
        """One for each prompt. They are made on first use, so that a server can first find room for them."""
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
