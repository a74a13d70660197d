"""Reads text that arrives in pieces, for parsers that are written as generators.

A method that may need more text is a generator, which yields until that text has been added. So a parser
reads from top to bottom, with `yield from` wherever it may have to wait, and does linear work in all.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from shoal.common.call_syntax.markup import partial_marker, pieces_of

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"[ \t\r\n]*")


class MalformedError(ValueError):
    """The text is not what the parser expects, or ends too early."""


class Scanner:
    def __init__(self) -> None:
        self.ended = False  # whether all the text has been added
        self._text, self._at = "", 0
        self._taken: list[str] = []

    @property
    def exhausted(self) -> bool:
        return self.ended and self._at == len(self._text)

    def add(self, text: str, final: bool) -> None:
        self._text, self._at, self.ended = self._text[self._at :] + text, 0, final

    def pop_taken(self) -> str:
        """The text that has been read since the last call."""
        taken, self._taken = "".join(self._taken), []
        return taken

    def peek(self, length: int = 1) -> Reading[str]:
        """Returns fewer characters only at the end."""
        while len(self._text) - self._at < length and not self.ended:
            yield
        return self._text[self._at : self._at + length]

    def take(self, length: int = 1) -> Reading[str]:
        if len((yield from self.peek(length))) < length:
            self._advance(len(self._text))
            raise MalformedError
        return self._advance(self._at + length)

    def comes_next(self, text: str) -> Reading[bool]:
        while (ahead := self._text[self._at : self._at + len(text)]) != text:
            if self.ended or not text.startswith(ahead):
                return False
            yield
        return True

    def accept(self, text: str) -> Reading[bool]:
        """Takes `text` if it comes next."""
        if found := (yield from self.comes_next(text)):
            self._advance(self._at + len(text))
        return found

    def accept_markup(self, markup: str) -> Reading[bool]:
        """Takes `markup` if it comes next, with any whitespace before each of its pieces."""
        start = len(self._taken)
        for piece in pieces_of(markup):
            yield from self.skip_space()
            if not (piece.isspace() or (yield from self.accept(piece))):
                self._put_back(start)
                return False
        return True

    def expect_markup(self, markup: str) -> Reading[None]:
        if not (yield from self.accept_markup(markup)):
            raise MalformedError

    def skip_space(self) -> Reading[None]:
        yield from self.run(_SPACE)

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Takes the longest run of a class of characters, such as `\\w*`. `sink` gets it as it comes."""
        parts = []
        while True:
            found = characters.match(self._text, self._at)
            if found and found[0]:
                parts.append(self._advance(found.end()))
                if sink:
                    sink(parts[-1])
            if self.ended or self._at < len(self._text):
                return "".join(parts)
            yield

    def up_to(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Gives `sink` the text before the first of `markers`. Returns that marker, untaken, or ""."""
        pattern = re.compile("|".join(map(re.escape, markers)))
        while not (found := pattern.search(self._text, self._at)):
            unread = self._text[self._at :]
            held = 0 if self.ended else max(len(partial_marker(unread, each)[1]) for each in markers)
            sink(self._advance(len(self._text) - held))
            if self.ended:
                return ""
            yield
        sink(self._advance(found.start()))
        return found[0]

    def rest(self, sink: Sink) -> Reading[None]:
        """Gives `sink` all the remaining text, as it comes."""
        while True:
            sink(self._advance(len(self._text)))
            if self.ended:
                return
            yield

    def _advance(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if text:
            self._taken.append(text)
        return text

    def _put_back(self, start: int) -> None:
        text = "".join(self._taken[start:])
        del self._taken[start:]
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0
