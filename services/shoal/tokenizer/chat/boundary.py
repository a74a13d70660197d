"""Finds where a reply's free text ends and its constrained text begins, as the tokens come.

Stop strings act only before that boundary, and a tool grammar on demand starts there. The boundary depends
on the tokens alone, so every attempt at a request finds the same one.
"""

import re
from collections.abc import Collection, Sequence
from enum import Enum, auto

from shoal.tokenizer.chat.reasoning import ReasoningReader
from shoal.tokenizer.chat.tool_formats import SPACE, ToolFormat, partial_marker

_SPACE_IN_HEAD = re.compile(rf"(?<=[\[{{:,])(?:{SPACE})")
_TYPED = '"type":"function",'
_MAX_GAP = 64  # characters of whitespace between an opener and its call


class Boundary:
    """Its detector reads the answer that follows the reasoning, until it has `found` the constrained text.

    The detector's `pending` is how many of the last characters are, or may turn out to be, constrained text.
    """

    def __init__(self, reasoning: ReasoningReader | None, detector: "TriggerDetector | CallDetector") -> None:
        self.crossed = False
        self.first_token = 0  # once crossed: the index of the first token with non-space constrained text
        self._reasoning, self._detector = reasoning, detector
        self._held: list[tuple[int, str]] = []  # text that may be constrained, with its token's index

    @property
    def in_free_text(self) -> bool:
        """Whether the next token is certain to start outside the constrained text."""
        return not (self.crossed or self._held)

    def feed(self, text: str, token: int) -> tuple[str, str]:
        """Returns the free text that is now certain and, on crossing, the constrained text so far."""
        self._held.append((token, text))
        answer = self._reasoning.feed(text, final=False)[1] if self._reasoning else text
        self._detector.feed(answer)
        self.crossed = self._detector.found
        free = self._release(keep=self._detector.pending)
        if not self.crossed:
            return free, ""
        self.first_token = next((index for index, piece in self._held if piece.strip()), token)
        return free, self.flush()

    def flush(self) -> str:
        return self._release(keep=0)

    def _release(self, keep: int) -> str:
        """Returns the held text, apart from its last `keep` characters."""
        text, kept = "".join(piece for _, piece in self._held), []
        for index, piece in reversed(self._held):
            if keep > 0 and piece:
                kept.append((index, piece[-keep:]))
                keep -= len(piece)
        self._held = kept[::-1]
        return text[: len(text) - sum(len(piece) for _, piece in kept)]


class TriggerDetector:
    """Finds the first occurrence of any of a structural tag's triggers."""

    def __init__(self, triggers: Sequence[str]) -> None:
        self.found, self.pending = False, 0
        self._triggers, self._longest, self._tail = triggers, max(map(len, triggers)), ""

    def feed(self, text: str) -> None:
        text = self._tail + text
        ends = [text.find(each) + len(each) for each in self._triggers if each in text]
        if ends:
            self.found, self.pending = True, len(text) - min(ends)
        self._tail = text[-self._longest :]


class _Head(Enum):
    CALL = auto()
    TEXT = auto()
    TOO_SHORT = auto()


class CallDetector:
    """Finds the head of a tool call. An opener alone is not enough, since a model may mention one in prose.

    After an opener, a call begins with a brace and a quote. A bare call without an opener is told from other
    JSON only by a tool's name and the key of its arguments. `begun_call_grammar` accepts each of these heads.
    """

    def __init__(self, tool_format: ToolFormat, names: Collection[str]) -> None:
        self.found, self.pending = False, 0
        self._tool_format, self._names = tool_format, names
        self._text = ""  # from the start of what may be an opener or a head
        self._too_late = False  # A bare call counts only at the start of the answer.

    def feed(self, text: str) -> None:
        if self._too_late:
            return
        opener, self._text = self._tool_format.opener, self._text + text
        if self._tool_format.bare:
            self._text = self._text.lstrip()
            if self._text.startswith(opener):
                self._too_late = not self._consider(self._text.removeprefix(opener), opened=True)
            elif not opener.startswith(self._text):
                self._too_late = not self._consider(self._text, opened=False)
            return
        while (start := self._text.find(opener)) >= 0:
            head = self._text[start + len(opener) :]
            if self._consider(head, opened=True):
                self._text = self._text[start:]
                return
            self._text = head
        self._text = partial_marker(self._text, opener)[1]

    def _consider(self, head: str, opened: bool) -> bool:
        """Updates `found` and `pending`. Returns whether `head` begins a call, or still may."""
        verdict = self._classify(head, opened)
        self.found, self.pending = verdict is _Head.CALL, 0 if verdict is _Head.TEXT else len(head)
        return verdict is not _Head.TEXT

    def _classify(self, head: str, opened: bool) -> _Head:
        json = head.lstrip(" \t\r\n")
        if len(head) - len(json) > _MAX_GAP:
            return _Head.TEXT
        json = _SPACE_IN_HEAD.sub("", json)
        json = json if self._tool_format.bare else json.removeprefix("[")
        if json in ("", "{"):
            return _Head.TOO_SHORT
        if opened:
            fits = any(_one_is_prefix(json, start) for start in ('{"name":', "{" + _TYPED))
            return _Head.CALL if fits else _Head.TEXT
        if ("{" + _TYPED).startswith(json):
            return _Head.TOO_SHORT
        json = json.replace("{" + _TYPED, "{", 1)
        for name in self._names:
            if _one_is_prefix(json, whole := f'{{"name":"{name}","{self._tool_format.arguments_key}'):
                return _Head.CALL if len(json) >= len(whole) else _Head.TOO_SHORT
        return _Head.TEXT


def _one_is_prefix(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)
