"""A file of JSON values, read in bounded memory: one on each line, an array, or indented in a row."""

import io
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from shoal.cli.terminal import CommandError

LONGEST = 64 * 2**20  # The cluster takes no longer request.
_PIECE = 2**16
_BLANK = " \t\n\ufeff"  # Files that were joined have a BOM in the middle.
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_UNDECODED = re.compile("[\udc80-\udcff]")
_ARRAY = re.compile(r'\[[ \t]*[\n{"\]]')
# Also after a comment or a fence: read line by line, its inner strings would pass for requests.
_INDENTED = re.compile(r'(?:[^\[{"\n].*\n|\n)*+[\[{][ \t]*\n[ \t]+[{"]')
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class Record:
    line: int
    value: Any
    """With a problem, the text as it stands."""
    problem: str | None = None


class Records:
    """Each iteration starts again from the top."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text, self.name = text, name

    def __iter__(self) -> Iterator[Record]:
        try:
            self._text.seek(0)
            head = self._text.read(16 * _PIECE).lstrip(_BLANK)
            self._text.seek(0)
            if _ARRAY.match(head) and not _first_of_several(head):
                yield from _Values(self._text, self.name).of_array()
            elif _INDENTED.match(head):
                yield from _Values(self._text, self.name).in_a_row()
            else:
                yield from _lines(self._text)
        except UnicodeError:
            raise CommandError(f"{self.name} is not UTF-8 or UTF-16 text") from None


@contextmanager
def open_records(path: str) -> Iterator[Records]:
    """`-` is standard input. What comes through a pipe is kept in a temporary file."""
    with ExitStack() as stack:
        try:
            data: Any = sys.stdin.buffer if path == "-" else stack.enter_context(Path(path).open("rb"))
            if path == "-" or not data.seekable():
                shutil.copyfileobj(data, data := stack.enter_context(tempfile.TemporaryFile()))
                data.seek(0)
            encoding = json.detect_encoding(data.read(4))
            data.seek(0)
        except OSError as error:
            raise CommandError(f"cannot read {path}: {error.strerror}") from None
        text = stack.enter_context(io.TextIOWrapper(data, encoding, errors="surrogateescape"))
        yield Records(text, "standard input" if path == "-" else path)


def _first_of_several(head: str) -> bool:
    """Whether the opening bracket is only that of the first of several lines."""
    first, _, rest = head.partition("\n")
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        return False
    return bool(rest.strip(_BLANK))


def _record(line: int, source: str, value: Any) -> Record:
    if _UNDECODED.search(source):
        return Record(line, source, "this is not UTF-8 text; save the file as UTF-8")
    return Record(line, value)


def _invalid(error: Exception) -> str:
    reason = getattr(error, "msg", "too long a number, or nested too deeply")
    return f"not valid JSON: {reason.removesuffix(' at')}"


def _lines(text: TextIO) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST), ""), 1):
        if len(line) == LONGEST and not line.endswith("\n"):
            while (rest := text.readline(_PIECE)) and not rest.endswith("\n"):
                pass
            yield Record(number, line[:_PIECE], f"longer than the limit of {LONGEST:,} characters")
        elif source := line.strip(_BLANK):
            try:
                yield _record(number, source, json.loads(source))
            except (ValueError, RecursionError) as error:
                column = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
                yield Record(number, source, _invalid(error) + column)


class _Values:
    """Values that may span lines. After a fault there is no telling where the next begins, so it is fatal."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text, self._name = text, name
        self._held, self._at, self._line = "", 0, 1

    def in_a_row(self) -> Iterator[Record]:
        while self._peek():
            yield self._value()

    def of_array(self) -> Iterator[Record]:
        self._skip("[")
        while not self._skip("]"):
            yield self._value()
            if not self._skip(",") and self._peek() != "]":
                raise self._fault("the array needs a comma or its closing bracket here")
        if self._peek():
            raise self._fault("there is more after the array's end")

    def _value(self) -> Record:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._held, self._at)
            except (ValueError, RecursionError) as error:
                if self._read_more():
                    continue
                self._advance(getattr(error, "pos", self._at))
                raise self._fault(_invalid(error)) from None
            if len(self._held) - end > 2 or not self._read_more():  # A number may go on, as in 1|e+5.
                record = _record(self._line, self._held[self._at : end], value)
                self._advance(end)
                return record

    def _peek(self) -> str:
        while not (found := _NOT_BLANK.search(self._held, self._at)):
            self._advance(len(self._held))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _skip(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _advance(self, to: int) -> None:
        self._line += self._held.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        left = len(self._held) - self._at
        if more := self._text.read(min(max(_PIECE, left), LONGEST - left)):
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)

    def _fault(self, problem: str) -> CommandError:
        return CommandError(f"{self._name}, line {self._line}: {problem}")
