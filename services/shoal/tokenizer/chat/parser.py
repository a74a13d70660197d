"""Splits a reply, as it is written, into reasoning, text and tool calls."""

from collections.abc import Sequence
from typing import NamedTuple

from shoal.tokenizer.chat.calls import CallReader
from shoal.tokenizer.chat.reasoning import ReasoningReader
from shoal.v1 import inference_pb2 as pb


class Parts(NamedTuple):
    text: str = ""
    reasoning: str = ""
    # A call's first piece has its id and name. The arguments of pieces with one index join up.
    tool_calls: Sequence[pb.ToolCall] = ()


class ReplyParser:
    """However a reply is cut into pieces, the parts join to the same result. Parsing takes linear time."""

    def __init__(self, reasoning: ReasoningReader | None = None, calls: CallReader | None = None) -> None:
        self._reasoning = reasoning
        self.calls = calls
        self.reasoning = False  # whether the text fed last was reasoning, or one of its markers

    @property
    def called(self) -> bool:
        """Whether a complete call has been read."""
        return self.calls is not None and self.calls.count > 0

    @property
    def in_call(self) -> bool:
        return self.calls is not None and self.calls.in_call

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
