"""Separates the reasoning with which a reply opens from the answer after it."""

from enum import Enum, auto
from typing import Protocol

from shoal.common.call_syntax.markup import partial_marker
from shoal.tokenizer.chat.calls.heads import CallHeads
from shoal.tokenizer.chat.reasoning_formats import ReasoningFormat


class ReasoningSplitter(Protocol):
    was_inside: bool  # whether the text fed last was reasoning, or one of its markers
    finished: bool  # whether the text has shown that the reply is over
    pending: int  # how many of the last characters are held back, and may yet turn out to be a call's head

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """Returns reasoning and answer."""


class _Section(Enum):
    START = auto()
    LABEL = auto()
    REASONING = auto()
    GAP = auto()  # the whitespace after the end marker
    ANSWER = auto()


class ReasoningReader:
    """Implements `ReasoningSplitter`, for reasoning between a pair of markers."""

    def __init__(
        self,
        markers: ReasoningFormat,
        begun: bool,
        trims_answer: bool,
        exact: str = "",
        calls: CallHeads | None = None,
    ) -> None:
        """With `begun`, all is reasoning up to the end marker, whether or not the reply opens it.

        With `exact`, only a reply that opens with just that text reasons, as a worker's grammar reads it.
        With `calls`, the head of a call ends the reasoning too.
        """
        self._markers = markers
        self._begun = begun
        self._exact = exact
        self._calls = calls
        self._trims_answer = trims_answer
        self._section = _Section.START
        self._space: list[str] = []
        self._held = ""
        self.was_inside = begun
        self.finished = False
        self.pending = 0

    @property
    def inside(self) -> bool:
        """Whether the text that comes next is reasoning."""
        if self._section is _Section.START:
            return self._begun
        return self._section in (_Section.LABEL, _Section.REASONING)

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        text, self._held = self._held + text, ""
        thought, self.pending = "", 0
        if self._section is _Section.START:
            text = self._open(text, final)
        if self._section is _Section.LABEL:
            text = self._skip_label(text, final)
        self.was_inside = self.inside
        if self._section is _Section.REASONING:
            thought, text = self._read_reasoning(text, final)
        if self._section is _Section.GAP:
            text = text.lstrip()
            if text:
                self._section = _Section.ANSWER
        return thought, text

    def _read_reasoning(self, text: str, final: bool) -> tuple[str, str]:
        thought, marker, answer = text.partition(self._markers.end)
        head, is_call = self._calls.find(thought) if self._calls else (len(thought), False)
        if is_call:
            self._section = _Section.ANSWER
            return text[:head], text[head:]
        if marker:
            self._section = _Section.GAP if self._trims_answer else _Section.ANSWER
        elif not final:
            certain = min(head, len(partial_marker(text, self._markers.end)[0]))
            thought, self._held = text[:certain], text[certain:]
            self.pending = max(0, len(text) - head - len(self._calls.marker)) if self._calls else 0
        return thought, answer

    def _open(self, text: str, final: bool) -> str:
        rest = text if self._exact else text.lstrip()
        self._space.append(text[: len(text) - len(rest)])
        start = self._exact or self._markers.start
        if rest.startswith(start):
            self._section = _Section.LABEL
            return rest.removeprefix(start)
        if start.startswith(rest) and not final:
            self._held = rest
            self.pending = len(rest) if self._calls else 0  # It may be a call that lacks its opener.
            return ""
        self._section = _Section.REASONING if self._begun else _Section.ANSWER
        return "".join(self._space) + rest

    def _skip_label(self, text: str, final: bool) -> str:
        label = self._markers.label
        if len(text) < len(label) and label.startswith(text):
            self._held = "" if final else text
            return ""
        self._section = _Section.REASONING
        return text.removeprefix(label)
