"""Puts a caller's arguments into protobuf fields, and names the argument when one does not fit.

Only types are checked here. Whether a value makes sense is for the server to say.
"""

import json
import math
import numbers
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message

from shoal.client.errors import InvalidRequest

M = TypeVar("M", bound=Message)

# Ten years. gRPC's clock overflows on far longer times, and then expires at once.
LONGEST_SECONDS = 315_360_000


def refuse(name: str, expected: str, value: object) -> NoReturn:
    raise InvalidRequest(f"{name} must be {expected}, not {reprlib.repr(value)}")


def fill(message: M, prefix: str = "", /, **values: object) -> M:
    """For arguments that are named as their fields are, after an optional prefix. Returns the message."""
    for field, value in values.items():
        if value is not None:
            put(message, field, value, prefix + field)
    return message


def put(message: Message, field: str, value: object, name: str) -> None:
    """Skips a default, because writing any field would mark its message as present."""
    if value is None:
        return
    descriptor = message.DESCRIPTOR.fields_by_name[field]
    if value is False and descriptor.type == FieldDescriptor.TYPE_BOOL and not descriptor.has_presence:
        return
    if descriptor.is_repeated:
        getattr(message, field).extend(_scalars(descriptor.type, items(value, name), name))
    else:
        setattr(message, field, _scalar(descriptor.type, value, name))


def _scalars(kind: int, values: list[Any], name: str) -> list[Any]:
    # A prompt has thousands of ids, and plain ones can be checked without a call for each.
    are_ints = kind == FieldDescriptor.TYPE_INT32 and set(map(type, values)) == {int}
    if are_ints and min(values) >= 0 and max(values) < 1 << 31:
        return values
    return [_scalar(kind, each, f"{name}[{place}]") for place, each in enumerate(values)]


def _scalar(kind: int, value: object, name: str) -> object:
    match kind:
        case FieldDescriptor.TYPE_STRING:
            return text(value, name)
        case FieldDescriptor.TYPE_BOOL:
            return flag(value, name)
        case FieldDescriptor.TYPE_DOUBLE:
            return number(value, name)
        case _:
            return integer(value, name, bits=64 if kind == FieldDescriptor.TYPE_INT64 else 32)


def text(value: object, name: str) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(
            f"{name} is not valid Unicode: a lone surrogate at index {error.start}"
        ) from None
    return value


def flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        refuse(name, "True or False", value)
    return value


def integer(value: object, name: str, bits: int = 32) -> int:
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        refuse(name, "an integer", value)
    if not -(1 << bits - 1) <= int(value) < 1 << bits - 1:
        raise InvalidRequest(f"{name} does not fit a signed {bits}-bit integer")
    return int(value)


def number(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | numbers.Real):
        refuse(name, "a number", value)
    try:
        return float(value)
    except OverflowError:
        raise InvalidRequest(f"{name} does not fit a float") from None


def seconds(value: object, name: str) -> float:
    checked = number(value, name)
    if math.isnan(checked):
        refuse(name, "a number of seconds", value)
    return checked


def duration(value: object, name: str) -> Duration | None:
    if value is None:
        return None
    checked = seconds(value, name)
    if not 0 <= checked <= LONGEST_SECONDS:
        refuse(name, f"between 0 and {LONGEST_SECONDS:,} seconds", value)
    result = Duration()
    result.FromNanoseconds(round(checked * 1e9))
    return result


def items(value: object, name: str, expected: str = "a list") -> list[Any]:
    if hasattr(value, "tolist"):  # A NumPy array or a tensor.
        value = value.tolist()
    if isinstance(value, str | bytes | bytearray | Mapping) or not isinstance(value, Iterable):
        refuse(name, expected, value)
    return list(value)


def entries(value: object, name: str, keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        refuse(name, "a dict", value)
    for key in value:
        if key not in keys:
            raise InvalidRequest(f"{name} has the unknown key {key!r}; it may have {', '.join(keys)}")
    return dict(value)


def json_text(value: object, name: str) -> str | None:
    """A dict, a pydantic model's schema, or text that is JSON already."""
    if value is None:
        return None
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    if isinstance(value, Mapping):
        try:
            value = json.dumps(dict(value), ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"{name} cannot be written as JSON: {error}") from None
    if not isinstance(value, str):
        refuse(name, "a dict or JSON text", value)
    return text(value, name)
