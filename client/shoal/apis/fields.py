"""Reads JSON objects strictly. Whether a value makes sense is the server's to say."""

import json
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

T = TypeVar("T")
Json = dict[str, Any]

encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode

MAX_OBJECTS = 10_000  # in one array, such as messages; counted before any of them is read

_KINDS = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "an array",
    dict: "an object",
}


class BadField(ValueError):
    def __init__(self, param: str, problem: str) -> None:
        super().__init__(f"{param or 'the body'} {problem}")
        self.param = param


def checked(value: Any, kind: type[T], param: str, bits: int = 32) -> T:
    """Returns a value that protobuf will take."""
    if kind is float and type(value) is int and value.bit_length() < 1_000:
        value = float(value)
    elif kind is int and type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not kind:
        raise BadField(param, f"must be {_KINDS[kind]}, not {reprlib.repr(value)}")
    if isinstance(value, int) and not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise BadField(param, f"does not fit a signed {bits}-bit integer")
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise BadField(param, f"is not valid Unicode: a lone surrogate at index {error.start}") from None
    return value


class Fields:
    """One object. A null is as good as absent, and `finish` refuses whatever was not taken."""

    def __init__(self, value: object, path: str = "") -> None:
        self.given, self._path = value, path
        self._left = {name: each for name, each in checked(value, dict, path).items() if each is not None}

    def param(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def holds(self, name: str, kind: type) -> bool:
        return isinstance(self._left.get(name), kind)

    def take(self, name: str, kind: type[T], bits: int = 32) -> T | None:
        return checked(self._left.pop(name), kind, self.param(name), bits) if name in self._left else None

    def need(self, name: str, kind: type[T]) -> T:
        if (value := self.take(name, kind)) is None:
            raise BadField(self.param(name), "is missing")
        return value

    def one_of(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.need(name, str) if default is None or name in self._left else default
        if value not in choices:
            raise BadField(self.param(name), f"is {reprlib.repr(value)}; use {' or '.join(choices)}")
        return value

    def array(self, name: str, kind: type[T]) -> list[T]:
        param = self.param(name)
        return [checked(each, kind, f"{param}[{i}]") for i, each in enumerate(self.take(name, list) or ())]

    def inner(self, name: str) -> "Fields":
        return Fields(self.take(name, dict) or {}, self.param(name))

    def inners(self, name: str) -> list["Fields"]:
        if self.holds(name, list) and (count := len(self._left[name])) > MAX_OBJECTS:
            raise BadField(self.param(name), f"has {count:,} entries, over the limit of {MAX_OBJECTS:,}")
        return [Fields(each, f"{self.param(name)}[{i}]") for i, each in enumerate(self.array(name, dict))]

    def json_text(self, name: str) -> str | None:
        """An object, or text that is JSON already."""
        if self.holds(name, str):
            return self.take(name, str)
        if (value := self.take(name, dict)) is None:
            return None
        try:
            return checked(json.dumps(value, ensure_ascii=False), str, self.param(name))
        except RecursionError:
            raise BadField(self.param(name), "is nested too deeply") from None

    def finish(self, harmless: Collection[str] = (), neutral: Mapping[str, object] | None = None) -> None:
        """`harmless` fields never change an answer, and `neutral` ones do not at the value given."""
        for name, value in self._left.items():
            if neutral and name in neutral:
                if value != neutral[name]:
                    raise BadField(self.param(name), f"is supported only as {json.dumps(neutral[name])}")
            elif name not in harmless:
                raise BadField(self.param(name[:100]), "is not supported")
