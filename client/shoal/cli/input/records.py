"""Reads a file of JSON values in bounded memory: JSON Lines, one array, or a series of indented values."""

import io
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, TextIO

from shoal.cli.input.csv_detection import BLANK, is_csv, is_json
from shoal.cli.output.terminal import CommandError

MAX_RECORD_LENGTH = 64 * 2**20  # The cluster takes no longer request.
_PIECE = 2**16
_NOT_BLANK = re.compile(f"[^{BLANK}]")
_UNDECODED = re.compile("[\udc80-\udcff]")
_ARRAY = re.compile(r'\[[ \t]*[\n{"\]]')
# Also matches after a comment or a code fence: read by lines, the value's strings would pass for requests.
_INDENTED = re.compile(r'(?:[^\[{"\n].*\n|\n)*+[\[{][ \t]*\n[ \t]+[{"]')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class JsonRecord:
    line: int
    value: Any  # If there is a `problem`, this is the unparsed text.
    problem: str | None = None


class RecordFile:
    """The records of an open file, whose layout is detected. Each iteration starts again from the top."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text, self.name = text, name

    def __iter__(self) -> Iterator[JsonRecord]:
        try:
            self._text.seek(0)
            head = self._text.read(16 * _PIECE).lstrip(BLANK)
            self._text.seek(0)
            if _ARRAY.match(head) and not _is_first_of_several_lines(head):
                yield from _StreamingParser(self._text, self.name).array()
            elif _INDENTED.match(head):
                yield from _StreamingParser(self._text, self.name).series()
            elif is_csv(head, self.name):
                raise CommandError(
                    f"{self.name} looks like CSV, which is not read; write one JSON value on each line,"
                    ' such as {"prompt": "..."}'
                )
            else:
                yield from _lines(self._text, self.name)
        except UnicodeError:
            raise CommandError(f"{self.name} is not UTF-8 or UTF-16 text") from None


@contextmanager
def open_records(path: str) -> Iterator[RecordFile]:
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
        yield RecordFile(text, "standard input" if path == "-" else path)


def _is_first_of_several_lines(head: str) -> bool:
    """Whether the opening bracket is only that of the first of several lines."""
    first, _, rest = head.partition("\n")
    return is_json(first) and bool(rest.strip(BLANK))


def _record(line: int, source: str, value: Any) -> JsonRecord:
    if _UNDECODED.search(source):
        return JsonRecord(line, source, "this is not UTF-8 text; save the file as UTF-8")
    return JsonRecord(line, value)


def _invalid(error: Exception) -> str:
    reason = getattr(error, "msg", "too long a number, or nested too deeply")
    return f"not valid JSON: {reason.removesuffix(' at')}"


def _lines(text: TextIO, name: str) -> Iterator[JsonRecord]:
    """Reads JSON Lines. A bad line affects no other, unless it begins a value of several lines."""
    windows = pairwise(pairwise(chain(_bounded_lines(text), [(0, "")] * 2)))
    for ((number, line), _), ((_, second), (_, third)) in windows:
        if len(line) == MAX_RECORD_LENGTH and not line.endswith("\n"):
            yield JsonRecord(
                number, line[:_PIECE], f"longer than the limit of {MAX_RECORD_LENGTH:,} characters"
            )
            continue
        source = line.strip(BLANK)
        try:
            yield _record(number, source, json.loads(source))
        except json.JSONDecodeError as error:
            if _spans_lines(line, second, third):
                yield _multiline_value(number, line, (later for (later, _), _ in windows), name)
            else:
                yield JsonRecord(number, source, f"{_invalid(error)} at column {error.colno}")
        except (ValueError, RecursionError) as error:
            yield JsonRecord(number, source, _invalid(error))


def _bounded_lines(text: TextIO) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers, and cut to `MAX_RECORD_LENGTH`."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_LENGTH), ""), 1):
        if len(line) == MAX_RECORD_LENGTH and not line.endswith("\n"):
            while (rest := text.readline(_PIECE)) and not rest.endswith("\n"):
                pass
        if _NOT_BLANK.search(line):
            yield number, line


def _opened_brackets(line: str) -> int:
    bare = _STRING.sub("", line)
    return bare.count("{") + bare.count("[") - bare.count("}") - bare.count("]")


def _spans_lines(line: str, second: str, third: str) -> bool:
    """Tells, by the next two lines, the start of a longer value from a one-line record that was cut short."""
    if not second or _opened_brackets(line) <= 0:
        return False
    own_indent, next_indent = (len(each) - len(each.lstrip(" \t")) for each in (line, second))
    if next_indent > own_indent:
        return True
    ends_with_bracket = _STRING.sub('""', line).rstrip(BLANK).endswith(("{", "["))
    return ends_with_bracket and (not is_json(second.strip(BLANK)) or third.lstrip(BLANK).startswith("]"))


def _multiline_value(first: int, line: str, later: Iterator[tuple[int, str]], name: str) -> JsonRecord:
    """Takes lines until the brackets close. An error is fatal, or the value's parts could run as requests."""
    numbers, lines, depth, size = [first], [line.lstrip(BLANK)], _opened_brackets(line), len(line)
    for number, line in later:
        numbers.append(number)
        lines.append(line)
        depth, size = depth + _opened_brackets(line), size + len(line)
        if depth <= 0 or size > MAX_RECORD_LENGTH:
            break
    source = "".join(lines).rstrip(BLANK)
    try:
        return _record(first, source, json.loads(source))
    except (ValueError, RecursionError) as error:
        number = numbers[getattr(error, "lineno", 1) - 1]
        problem = (
            f"longer than the limit of {MAX_RECORD_LENGTH:,} characters"
            if size > MAX_RECORD_LENGTH
            else _invalid(error)
        )
        message = f"{name}, line {number}: {problem}, in the value that line {first} begins"
        raise CommandError(message) from None


class _StreamingParser:
    """Parses values that may span lines. An error is fatal, since the next value's start is then unknown."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._at, self._line = "", 0, 1

    def series(self) -> Iterator[JsonRecord]:
        while self._peek():
            yield self._value()

    def array(self) -> Iterator[JsonRecord]:
        self._skip("[")
        while not self._skip("]"):
            yield self._value()
            if not self._skip(",") and self._peek() != "]":
                raise self._error("the array needs a comma or its closing bracket here")
        if self._peek():
            raise self._error("there is more after the array's end")

    def _value(self) -> JsonRecord:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except (ValueError, RecursionError) as error:
                if self._read_more():
                    continue
                self._advance(getattr(error, "pos", self._at))
                raise self._error(_invalid(error)) from None
            if len(self._buffer) - end > 2 or not self._read_more():  # A number may go on, as in 1|e+5.
                record = _record(self._line, self._buffer[self._at : end], value)
                self._advance(end)
                return record

    def _peek(self) -> str:
        while not (found := _NOT_BLANK.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _skip(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        left = len(self._buffer) - self._at
        if more := self._text.read(min(max(_PIECE, left), MAX_RECORD_LENGTH - left)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _error(self, problem: str) -> CommandError:
        return CommandError(f"{self._name}, line {self._line}: {problem}")
