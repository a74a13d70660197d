"""Finds where a tool call begins in an answer that has no grammar yet."""

import re
from collections.abc import Collection
from enum import Enum, auto

from shoal.common.call_syntax.markup import partial_marker
from shoal.tokenizer.chat.calls.heads import CallHeads
from shoal.tokenizer.chat.tool_formats import SPACE, JsonCalls, NamedCalls, ToolFormat

_SPACE_IN_HEAD = re.compile(rf"(?<=[\[{{:,])(?:{SPACE})")
_TYPED = '"type":"function",'
_MAX_GAP = 64  # characters of whitespace between an opener and its call


class _Head(Enum):
    CALL = auto()
    TEXT = auto()
    TOO_SHORT = auto()


class CallDetector:
    """Finds the head of a tool call. An opener alone is not enough, since a model may mention one in prose.

    After an opener, a JSON call begins with a brace and a quote. A bare call without an opener is told from
    other JSON only by a tool's name and the key of its arguments. A named call begins with the markup before
    its name, or else with the start of a tool's name. `begun_call_grammar` accepts each of these heads.
    """

    def __init__(self, tool_format: ToolFormat, names: Collection[str]) -> None:
        self.found, self.pending = False, 0
        self._tool_format, self._names = tool_format, names
        self._text = ""  # from the start of what may be an opener or a head
        self._too_late = False  # A bare call counts only at the start of the answer.
        self._unopened: CallHeads | None = None
        if isinstance(tool_format, NamedCalls) and tool_format.opener_is_optional:
            self._unopened = CallHeads(tool_format.before_name, "", names)
        self._line = "\n"  # from the start of what may be a head without an opener

    def feed(self, text: str) -> None:
        self._find_opened(text)
        if self._unopened and not self.found:
            start, self.found = self._unopened.find(line := self._line + text)
            self._line = line[start:]
            self.pending = max(self.pending, len(self._line.lstrip()))

    def _find_opened(self, text: str) -> None:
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
        self._text, self.pending = partial_marker(self._text, opener)[1], 0

    def _consider(self, head: str, opened: bool) -> bool:
        """Updates `found` and `pending`. Returns whether `head` begins a call, or still may."""
        if isinstance(self._tool_format, JsonCalls):
            verdict = self._classify_json(self._tool_format, head, opened)
        else:
            verdict = self._classify_named(self._tool_format, head)
        self.found, self.pending = verdict is _Head.CALL, 0 if verdict is _Head.TEXT else len(head)
        return verdict is not _Head.TEXT

    def _classify_named(self, tool_format: NamedCalls, head: str) -> _Head:
        markup = tool_format.before_name
        markup = markup if head[:1] == markup[:1] else markup.lstrip()
        if not head or len(head) < len(markup):
            return _Head.TOO_SHORT if markup.startswith(head) else _Head.TEXT
        fits = any(_one_is_prefix(head, markup + name) for name in self._names)
        return _Head.CALL if fits else _Head.TEXT

    def _classify_json(self, tool_format: JsonCalls, head: str, opened: bool) -> _Head:
        json = head.lstrip(" \t\r\n")
        if len(head) - len(json) > _MAX_GAP:
            return _Head.TEXT
        json = _SPACE_IN_HEAD.sub("", json)
        json = json if tool_format.bare else json.removeprefix("[")
        if json in ("", "{"):
            return _Head.TOO_SHORT
        if opened:
            fits = any(_one_is_prefix(json, start) for start in ('{"name":', "{" + _TYPED))
            return _Head.CALL if fits else _Head.TEXT
        if ("{" + _TYPED).startswith(json):
            return _Head.TOO_SHORT
        json = json.replace("{" + _TYPED, "{", 1)
        for name in self._names:
            if _one_is_prefix(json, whole := f'{{"name":"{name}","{tool_format.arguments_key}'):
                return _Head.CALL if len(json) >= len(whole) else _Head.TOO_SHORT
        return _Head.TEXT


def _one_is_prefix(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)
