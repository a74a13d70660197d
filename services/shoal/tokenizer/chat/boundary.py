"""Finds where a reply's free text ends and its constrained text begins, as the tokens come.

Stop strings act only before that boundary. For calls in the default mode, it is also where the grammar
takes over. It depends on the tokens alone, so every attempt at a request finds the same one.
"""

import re
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import Protocol

from shoal.tokenizer.chat.dialects import SPACE, Dialect, partial_marker
from shoal.tokenizer.chat.reasoning import ReasoningReader

_SPACE_IN_HEAD = re.compile(rf"(?<=[\[{{:,])(?:{SPACE})")
_TYPED = '"type":"function",'
_MAX_GAP = 64  # characters of whitespace between an opener and its call


class Opening(Protocol):
    """Recognises how the constrained text opens, in the answer that follows the reasoning."""

    found: bool
    pending: int  # how many of the last characters are, or may turn out to be, constrained text

    def feed(self, text: str) -> None: ...


class Boundary:
    def __init__(self, reasoning: ReasoningReader | None, opening: Opening) -> None:
        self.crossed = False
        self.first_token = 0  # once crossed: the one with the first constrained character that is not a space
        self._reasoning, self._opening = reasoning, opening
        self._held: list[tuple[int, str]] = []  # text that may be constrained, with its token's index

    @property
    def in_free_text(self) -> bool:
        """Whether the next token is certain to start outside the constrained text."""
        return not (self.crossed or self._held)

    def feed(self, text: str, token: int) -> tuple[str, str]:
        """Returns the free text that is now certain and, on crossing, the constrained text so far."""
        self._held.append((token, text))
        answer = self._reasoning.feed(text, final=False)[1] if self._reasoning else text
        self._opening.feed(answer)
        self.crossed = self._opening.found
        free = self._release(keep=self._opening.pending)
        if not self.crossed:
            return free, ""
        self.first_token = next((index for index, piece in self._held if piece.strip()), token)
        return free, self.flush()

    def flush(self) -> str:
        return self._release(keep=0)

    def _release(self, keep: int) -> str:
        """All that is held, but for its last `keep` characters."""
        text, kept = "".join(piece for _, piece in self._held), []
        for index, piece in reversed(self._held):
            if keep > 0 and piece:
                kept.append((index, piece[-keep:]))
                keep -= len(piece)
        self._held = kept[::-1]
        return text[: len(text) - sum(len(piece) for _, piece in kept)]


class TriggerOpening:
    """The first of a structural tag's triggers."""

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


class CallOpening:
    """The head of a call. An opener alone is not enough, since a model may mention one in prose.

    After an opener, a call begins with a brace and a quote. A bare call without an opener is told from other
    JSON only by a tool's name and the key of its arguments. `begun_call_grammar` accepts each of these heads.
    """

    def __init__(self, dialect: Dialect, names: Collection[str]) -> None:
        self.found, self.pending = False, 0
        self._dialect, self._names = dialect, names
        self._text = ""  # from the start of what may be an opener or a head
        self._too_late = False  # A bare call counts only at the start of the answer.

    def feed(self, text: str) -> None:
        if self._too_late:
            return
        opener, self._text = self._dialect.opener, self._text + text
        if self._dialect.bare:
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
        """Whether `head` begins a call, or still may."""
        verdict = self._judge(head, opened)
        self.found, self.pending = verdict is _Head.CALL, 0 if verdict is _Head.TEXT else len(head)
        return verdict is not _Head.TEXT

    def _judge(self, head: str, opened: bool) -> _Head:
        json = head.lstrip(" \t\r\n")
        if len(head) - len(json) > _MAX_GAP:
            return _Head.TEXT
        json = _SPACE_IN_HEAD.sub("", json)
        json = json if self._dialect.bare else json.removeprefix("[")
        if json in ("", "{"):
            return _Head.TOO_SHORT
        if opened:
            fits = any(_agree(json, start) for start in ('{"name":', "{" + _TYPED))
            return _Head.CALL if fits else _Head.TEXT
        if ("{" + _TYPED).startswith(json):
            return _Head.TOO_SHORT
        json = json.replace("{" + _TYPED, "{", 1)
        for name in self._names:
            if _agree(json, whole := f'{{"name":"{name}","{self._dialect.arguments_key}'):
                return _Head.CALL if len(json) >= len(whole) else _Head.TOO_SHORT
        return _Head.TEXT


def _agree(one: str, other: str) -> bool:
    """Whether one is the start of the other."""
    return one.startswith(other) or other.startswith(one)
