"""Reads a call's arguments in any notation, and passes them on as JSON text while they are being written."""

import json
import re
from functools import partial

from shoal.common.call_syntax.notations import CONSTANTS, LiteralNotation, Members, Notation, TaggedNotation
from shoal.common.call_syntax.scanner import MalformedError, Reading, Scanner, Sink
from shoal.common.call_syntax.value_types import ArgumentTypes, Types, type_of
from shoal.common.constraints import MAX_NESTING

_NOT_STRUCTURE = re.compile(r'[^"\\{}\[\]]*')
_WORD = re.compile(r"[\w.+-]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_LEADING_ZEROS = re.compile(r"^(-?)0+(?=[0-9])")
_PLAIN_INSIDE = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_ESCAPES = dict(zip("nrtbf\\/\"'", "\n\r\t\b\f\\/\"'", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def read_arguments(
    scanner: Scanner, notation: Notation | None, types: ArgumentTypes, sink: Sink
) -> Reading[None]:
    """A `notation` of None is JSON. Raises MalformedError."""
    yield from scanner.skip_space()
    if isinstance(notation, TaggedNotation):
        yield from _read_tagged(scanner, notation, types, sink)
    elif isinstance(notation, LiteralNotation):
        yield from _LiteralReader(scanner, notation, sink).members(notation.arguments, depth=0)
    elif (yield from scanner.peek()) == "{":
        yield from _copy_json(scanner, sink)
    else:
        raise MalformedError


def arguments_as_json(text: str, notation: Notation, types: ArgumentTypes) -> str:
    """Converts complete arguments to JSON text. Raises MalformedError."""
    scanner, pieces = Scanner(), list[str]()
    scanner.add(text, final=True)
    next(read_arguments(scanner, notation, types, pieces.append), None)
    return "".join(pieces)


def _copy_json(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Passes on one object or array. Only its nesting is followed, so it may not be valid."""
    depth, in_string = 0, False
    while True:
        sink(character := (yield from scanner.take()))
        if character == '"':
            in_string = not in_string
        elif character == "\\":
            sink((yield from scanner.take()))
        elif not in_string and not (depth := depth + (1 if character in "{[" else -1)):
            return
        yield from scanner.run(_NOT_STRUCTURE, sink)


def _read_tagged(
    scanner: Scanner, notation: TaggedNotation, types: ArgumentTypes, sink: Sink
) -> Reading[None]:
    closers = (notation.padding + notation.after_value, notation.after_value)
    sink("{")
    comma = ""
    while not (yield from scanner.accept_markup(notation.end)):
        yield from scanner.expect_markup(notation.before_key)
        key = yield from _read_key(scanner, notation.key_pattern, notation.after_key)
        sink(f"{comma}{_quoted(key)}: ")
        comma, allowed = ", ", types.of(key)
        yield from scanner.accept(notation.padding)
        if allowed == {"string"}:
            yield from _read_raw_string(scanner, closers, sink)
        elif "string" not in allowed and (yield from scanner.peek()) in ("{", "["):
            yield from _copy_json(scanner, sink)  # A string inside it may spell the closing tag.
            yield from scanner.expect_markup(notation.after_value)
        else:
            parts: list[str] = []
            yield from _read_through(scanner, closers, parts.append)
            sink(_typed("".join(parts), allowed))
    sink("}")


def _typed(text: str, allowed: Types) -> str:
    """The JSON for an untyped value. It is a string if it can be read as nothing else that is allowed."""
    word = CONSTANTS.get(text.strip(), text.strip())
    may_be_string = "string" in allowed
    if not may_be_string and _SCALAR.fullmatch(word):
        return word  # as it is, since a float could not hold every number
    try:
        value = json.loads(word if may_be_string else _LEADING_ZEROS.sub(r"\1", word))
        written = json.dumps(value, ensure_ascii=False, allow_nan=False)
        written.encode()  # Half a surrogate pair cannot be sent.
    except (ValueError, RecursionError):
        return _quoted(text)
    is_text = may_be_string and (isinstance(value, str) or type_of(value) not in allowed)
    return _quoted(text) if is_text else written


class _LiteralReader:
    def __init__(self, scanner: Scanner, notation: LiteralNotation, sink: Sink) -> None:
        self._scanner, self._notation, self._sink = scanner, notation, sink

    def members(self, members: Members, depth: int) -> Reading[None]:
        scanner, sink = self._scanner, self._sink
        yield from scanner.expect_markup(members.start)
        sink("{")
        is_first = True
        while (yield from self._has_next(members.end, is_first)):
            is_first = False
            if (yield from self._string()):
                yield from scanner.expect_markup(members.after_key)
            elif members.key_pattern:
                sink(_quoted((yield from _read_key(scanner, members.key_pattern, members.after_key))))
            else:
                raise MalformedError
            sink(": ")
            yield from self._value(depth + 1)
        sink("}")

    def _value(self, depth: int) -> Reading[None]:
        scanner, sink = self._scanner, self._sink
        if depth > MAX_NESTING:
            raise MalformedError
        yield from scanner.skip_space()
        if (yield from scanner.peek()) == "{":
            yield from self.members(self._notation.objects, depth)
        elif (yield from scanner.accept("[")):
            sink("[")
            is_first = True
            while (yield from self._has_next("]", is_first)):
                is_first = False
                yield from self._value(depth + 1)
            sink("]")
        elif not (yield from self._string()):
            word = yield from scanner.run(_WORD)
            if scanner.exhausted or not _SCALAR.fullmatch(word := CONSTANTS.get(word, word)):
                raise MalformedError
            sink(word)

    def _has_next(self, end: str, is_first: bool) -> Reading[bool]:
        """Takes the comma before the next item, or else the end. A comma may come before the end too."""
        has_comma = not is_first and (yield from self._scanner.accept_markup(","))
        if (yield from self._scanner.accept_markup(end)):
            return False
        if not (is_first or has_comma):
            raise MalformedError
        self._sink(", " * has_comma)
        yield from self._scanner.skip_space()
        return True

    def _string(self) -> Reading[bool]:
        """Returns whether a string came next."""
        scanner, marker = self._scanner, self._notation.quote
        for quote in [marker] if marker else _PLAIN_INSIDE:
            if (yield from scanner.accept(quote)):
                if marker:
                    yield from _read_raw_string(scanner, (marker,), self._sink)
                else:
                    yield from _read_python_string(scanner, quote, self._sink)
                return True
        return False


def _read_key(scanner: Scanner, pattern: str, after_key: str) -> Reading[str]:
    parts: list[str] = []
    yield from scanner.up_to((after_key[0],), parts.append)
    if not re.fullmatch(pattern, key := "".join(parts)):
        raise MalformedError
    yield from scanner.expect_markup(after_key)
    return key


def _read_through(scanner: Scanner, closers: tuple[str, ...], sink: Sink) -> Reading[None]:
    if not (closer := (yield from scanner.up_to(closers, sink))):
        raise MalformedError
    yield from scanner.accept(closer)


def _read_raw_string(scanner: Scanner, closers: tuple[str, ...], sink: Sink) -> Reading[None]:
    sink('"')
    yield from _read_through(scanner, closers, partial(_send_escaped, sink))
    sink('"')


def _read_python_string(scanner: Scanner, quote: str, sink: Sink) -> Reading[None]:
    sink('"')
    while True:
        yield from scanner.run(_PLAIN_INSIDE[quote], partial(_send_escaped, sink))
        if (yield from scanner.take()) == quote:
            break
        if (letter := (yield from scanner.take())) not in _HEX_DIGITS:
            # Python keeps the backslash of an escape that it does not know, as in "\d".
            _send_escaped(sink, _ESCAPES.get(letter, "\\" + letter))
            continue
        digits = yield from scanner.take(_HEX_DIGITS[letter])
        try:
            # The escape stays an escape, since it may be half of a surrogate pair.
            sink(json.dumps(chr(int(digits, 16)))[1:-1])
        except (ValueError, OverflowError):
            raise MalformedError from None
    sink('"')


def _send_escaped(sink: Sink, text: str) -> None:
    sink(_quoted(text)[1:-1])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
