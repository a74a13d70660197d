"""Splits a reply into reasoning, text and tool calls as it is written."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from shoal.tokenizer.chat.reply.reasoning import ReasoningSplitter
from shoal.v1 import inference_pb2 as pb


class Parts(NamedTuple):
    text: str = ""
    reasoning: str = ""
    # A call's first piece has its id and name. The arguments of pieces with one index join up.
    tool_calls: Sequence[pb.ToolCall] = ()


class CallReader(Protocol):
    """Finds the tool calls in an answer, and gives their arguments as JSON.

    An `enforced` answer is written under our grammar, so a call's arguments are passed on as they come.
    Otherwise a call is held until it is whole, and becomes text if it is not well formed. Readers also take
    `anchored`, which means that calls count only before any text.
    """

    enforced: bool  # This changes when a grammar starts on demand, and if that grammar fails.
    count: int  # of finished calls
    by_enforced: Counter[bool]  # the same count, split by `enforced`

    @property
    def in_call(self) -> bool:
        """Whether the next text is part of what may be a call."""

    def broke_arguments(self, stopped: bool) -> bool:
        """Whether streamed arguments turned out not to be JSON. With `stopped`, no more will come."""

    def feed(self, text: str, final: bool) -> tuple[str, list[pb.ToolCall]]:
        """Returns the text and the pieces of calls that are now certain."""


class ReplyParser:
    """Takes linear time, and gives the same result however the reply is cut into pieces."""

    def __init__(self, reasoning: ReasoningSplitter | None = None, calls: CallReader | None = None) -> None:
        self._reasoning = reasoning
        self.calls = calls
        self.reasoning = False  # whether the text fed last was reasoning, or one of its markers

    @property
    def called(self) -> bool:
        """Whether a complete call has been read."""
        return self.calls is not None and self.calls.count > 0

    @property
    def finished(self) -> bool:
        """Whether the reply has ended with a marker that is a stop token only in that place."""
        return self._reasoning is not None and self._reasoning.finished

    def set_enforced(self, enforced: bool) -> None:
        """Says whether the text from here on is written under the grammar for calls."""
        if self.calls is not None:
            self.calls.enforced = enforced

    def feed(self, text: str, final: bool = False) -> Parts:
        """Text that may start a marker or a call is held back until it is decided, or until `final`."""
        thought = ""
        if self._reasoning is not None:
            thought, text = self._reasoning.feed(text, final)
            self.reasoning = self._reasoning.was_inside
        if self.calls is None:
            return Parts(text, thought)
        text, calls = self.calls.feed(text, final)
        return Parts(text, thought, calls)
