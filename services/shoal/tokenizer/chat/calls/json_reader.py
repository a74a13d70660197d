"""Finds the tool calls in an answer as it is written, in the formats where a call is a JSON object."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from shoal.common.call_syntax.markup import partial_marker
from shoal.tokenizer.chat.tool_formats import JsonCalls, new_call_id
from shoal.v1 import inference_pb2 as pb

_STRUCTURE = re.compile(r'["\\{}]')
_HEAD = re.compile(r'\{(?:"type":"function",)?"name":"(?P<name>[^"]+)","(?P<key>\w+)":\{')
_STRING_OR_SPACE = re.compile(r'("[^"]*")|\s+')
_FIRST_KEYS = ('"name"', '"type"', '"arguments"', '"parameters"')


class _Braces:
    """Follows the nesting of JSON objects across pieces of text."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = False
        self._escaped = False

    def advance(self, text: str, start: int) -> int:
        """Reads up to and including the next brace outside a string. Returns the position after it."""
        while start < len(text):
            if self._escaped:
                self._escaped = False
                start += 1
            if not (found := _STRUCTURE.search(text, start)):
                break
            start, character = found.end(), found[0]
            if character == '"':
                self._in_string = not self._in_string
            elif character == "\\":
                self._escaped = self._in_string
            elif not self._in_string:
                self.depth += 1 if character == "{" else -1
                return start
        return len(text)


class JsonCallReader:
    """Implements `CallReader`, as a state machine.

    Each state reads `_text` from `_at`, and returns False when it needs more. Between a pair of markers there
    may be one call or a JSON list of them, whichever the tool format prefers.
    """

    def __init__(
        self, tool_format: JsonCalls, names: Collection[str], anchored: bool, enforced: bool
    ) -> None:
        self._tool_format = tool_format
        self._names = names
        self._anchored = anchored
        self.enforced = enforced
        self.count = 0
        self.by_enforced: Counter[bool] = Counter()

        self._state: Callable[[], bool] = self._between_calls
        self._text = ""
        self._at = 0
        self._held: list[str] = []  # what precedes the JSON object, which is text unless a call follows
        self._object: list[str] = []
        self._streamed: list[str] = []  # the arguments of an unfinished call that have been passed on
        self._broken = False
        self._braces = _Braces()
        self._in_list = False
        self._read_markup = False  # whether a call or an empty list was read; later whitespace is dropped
        self._out: list[str] = []
        self._pieces: list[pb.ToolCall] = []

    @property
    def in_call(self) -> bool:
        return self._state not in (self._between_calls, self._prose, self._closing)

    def broke_arguments(self, stopped: bool) -> bool:
        return self._broken or (stopped and bool(self._streamed))

    def feed(self, text: str, final: bool) -> tuple[str, list[pb.ToolCall]]:
        self._text, self._at = self._text[self._at :] + text, 0
        while self._at < len(self._text) and self._state():
            pass
        if final:
            unread = "".join([*self._held, *self._object, self._text[self._at :]])
            is_trailer = self._state in (self._closing, self._after_item) or (
                self._read_markup and not unread.strip()
            )
            is_trailer |= self.enforced and self.count > 0  # Only the head of a call can have been cut off.
            self._out.append("" if is_trailer else unread)
            self._held, self._object, self._at = [], [], len(self._text)
        result = "".join(self._out), self._pieces
        self._out, self._pieces = [], []
        return result

    def _between_calls(self) -> bool:
        """At the start or after a call, where whitespace alone does not count as text."""
        self._hold(" \t\r\n;" if self._tool_format.bare and self.count else " \t\r\n")
        opener = self._tool_format.opener
        ahead = self._text[self._at : self._at + len(opener)]
        if ahead == opener:
            self._held.append(self._take(len(opener)))
            self._state = self._opened
        elif opener.startswith(ahead):
            return False
        elif self._tool_format.bare:
            self._state = self._opened
        else:
            self._treat_as_text()
        return True

    def _prose(self) -> bool:
        end = len(self._text) if self._anchored else self._text.find(self._tool_format.opener, self._at)
        if end < 0:
            end = len(self._text) - len(partial_marker(self._text[self._at :], self._tool_format.opener)[1])
        else:
            self._state = self._prose if self._anchored else self._between_calls
        self._out.append(self._take(end - self._at))
        return self._state == self._between_calls

    def _opened(self) -> bool:
        self._hold(" \t\r\n")
        if self._at == len(self._text):
            return False
        if self._text[self._at] == "{":
            self._braces = _Braces()
            self._object.append(self._read_to_brace())
            self._state = self._first_key
        elif self._text[self._at] == "[" and not (self._in_list or self._tool_format.bare):
            self._held.append(self._take(1))
            self._in_list = True
        elif self._text[self._at] == "]" and self._in_list:
            self._take(1)
            self._held, self._in_list, self._read_markup = [], False, True
            self._state = self._closing
        else:
            self._treat_as_text()
        return True

    def _after_item(self) -> bool:
        """The state after a call in a list. The closing bracket is optional, as the closer is."""
        self._hold(" \t\r\n,")
        if self._at == len(self._text):
            return False
        self._in_list = self._text[self._at] in "{]"
        self._state = self._opened if self._in_list else self._closing
        return True

    def _first_key(self) -> bool:
        """Recognises other JSON by its first key, so that it streams as text without delay."""
        self._hold(" \t\r\n", self._object)
        ahead = self._text[self._at : self._at + max(map(len, _FIRST_KEYS))]
        if ahead.startswith(_FIRST_KEYS):
            self._state = self._body
        elif any(key.startswith(ahead) for key in _FIRST_KEYS):
            return False
        else:
            self._treat_as_text()
        return True

    def _body(self) -> bool:
        depth = self._braces.depth
        self._object.append(self._read_to_brace())
        if self._braces.depth == 0:
            self._end_object()
        elif self.enforced and self._braces.depth > depth:
            head = _HEAD.fullmatch(_STRING_OR_SPACE.sub(r"\1", "".join(self._object)))
            if head and head["name"] in self._names and head["key"] == self._tool_format.arguments_key:
                self._begin_call(head["name"], "{")
                self._streamed, self._state = ["{"], self._arguments
            else:
                self._treat_as_text()
        return True

    def _arguments(self) -> bool:
        self._streamed.append(piece := self._read_to_brace())
        if self._pieces and self._pieces[-1].index == self.count:
            self._pieces[-1].arguments += piece
        else:
            self._pieces.append(pb.ToolCall(index=self.count, arguments=piece))
        if self._braces.depth == 1:
            self._broken |= not (self.enforced or is_json("".join(self._streamed)))
            self._count_call()
            self._streamed, self._state = [], self._after_arguments
        return True

    def _after_arguments(self) -> bool:
        self._read_to_brace()
        if self._braces.depth == 0:
            self._end_call()
        return True

    def _closing(self) -> bool:
        """The closer is optional: the call is complete without it, and models often stop before it."""
        self._hold(" \t\r\n")
        closer = self._tool_format.closer
        ahead = self._text[self._at : self._at + len(closer)]
        if ahead == closer:
            self._take(len(closer))
            self._held = []
        elif closer.startswith(ahead):
            return False
        self._state = self._between_calls
        return True

    def _end_object(self) -> None:
        # Under the grammar every call has arguments, so an object that ends here is text.
        call = None if self.enforced else _parse_call("".join(self._object))
        if call and call[0] in self._names:
            self._begin_call(*call)
            self._count_call()
            self._end_call()
        else:
            self._treat_as_text()

    def _begin_call(self, name: str, arguments: str) -> None:
        self._held, self._object = [], []
        call_id = new_call_id(self._tool_format)
        self._pieces.append(pb.ToolCall(index=self.count, id=call_id, name=name, arguments=arguments))

    def _count_call(self) -> None:
        self.count += 1
        self.by_enforced[self.enforced] += 1

    def _end_call(self) -> None:
        self._read_markup = True
        if self._in_list:
            self._state = self._after_item
        else:
            self._state = self._closing if self._tool_format.closer else self._between_calls

    def _treat_as_text(self) -> None:
        self._out += self._held + self._object
        self._held, self._object, self._in_list = [], [], False
        self._state = self._prose

    def _read_to_brace(self) -> str:
        return self._take(self._braces.advance(self._text, self._at) - self._at)

    def _hold(self, characters: str, into: list[str] | None = None) -> None:
        end = self._at
        while end < len(self._text) and self._text[end] in characters:
            end += 1
        (self._held if into is None else into).append(self._take(end - self._at))

    def _take(self, length: int) -> str:
        self._at += length
        return self._text[self._at - length : self._at]


def is_json(text: str) -> bool:
    try:
        json.dumps(json.loads(text), allow_nan=False)
    except (ValueError, RecursionError):
        return False
    return True


def _parse_call(text: str) -> tuple[str, str] | None:
    """The name and arguments of a call, or None if `text` is not one."""
    try:
        call: dict[str, Any] = json.loads(text)
        name = call.pop("name", None)
        arguments = call.pop("arguments" if "arguments" in call else "parameters", None)
        if isinstance(arguments, str):  # some models quote them, as OpenAI's API does
            arguments = json.loads(arguments)
        arguments = {} if arguments is None else arguments
        written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        written.encode()  # half a surrogate pair cannot be sent
    except (ValueError, RecursionError):
        return None
    well_formed = isinstance(name, str) and isinstance(arguments, dict) and call.keys() <= {"type", "id"}
    return (name, written) if well_formed else None
