"""Validates a body against its declared fields, and finds those that are unknown or unsupported."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import NamedTuple, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from shoal.apis.fields import BadField, BodyModel, Unsupported
from shoal.apis.json_text import encode

F = TypeVar("F", bound=BodyModel)

MAX_UNKNOWN_FIELDS = 20  # the most that are reported for one body, since a header has little room
_NAME_CHARACTERS = 64
_MIN_SIMILARITY = 0.8  # how similar two names must be for one to count as a typo of the other

_KINDS = {
    "string_type": "a string",
    "int_type": "an integer",
    "float_type": "a number",
    "bool_type": "true or false",
    "list_type": "an array",
    "dict_type": "an object",
    "model_type": "an object",
}


class UnknownField(NamedTuple):
    param: str
    meant: str = ""  # the known field that it nearly spells

    @property
    def kind(self) -> str:
        """The field's path without array indexes, which differ from one request to the next."""
        return re.sub(r"\[\d+\]", "[]", self.param)

    def __str__(self) -> str:
        return self.param + self._hint

    def refusal(self) -> BadField:
        return BadField(self.param, f"is not a known field{self._hint}, and --strict-fields is on")

    @property
    def _hint(self) -> str:
        return f" (did you mean {self.meant}?)" if self.meant else ""


def read_body(kind: type[F], value: object) -> tuple[F, list[UnknownField]]:
    """Raises BadField. A field that is unknown in many objects of one kind is listed once."""
    try:
        body = kind.model_validate(value, context=count())
    except ValidationError as error:
        raise _bad_field(error.errors(include_url=False)[0]) from None
    unknown: dict[tuple[type[BodyModel], str], UnknownField] = {}
    for holder, name, given, path in _undeclared(body, ""):
        if name in holder.unsupported:
            _check_neutral(path + name, given, holder.unsupported[name])
        elif (holder, name) not in unknown and len(unknown) < MAX_UNKNOWN_FIELDS:
            shown = name[:_NAME_CHARACTERS]
            unknown[holder, name] = UnknownField(path + shown, _nearest(shown, holder))
    return body, list(unknown.values())


def missing_or_empty(body: BodyModel, name: str) -> BadField:
    return BadField(name, _missing(name, body.model_extra or (), "is missing or empty"))


def _missing(name: str, given: Iterable[str], problem: str = "is missing") -> str:
    """The problem to report for a required field. One of the `given` fields may be a typo of it."""
    others = [each[:_NAME_CHARACTERS] for each in islice(given, 100) if each != name]
    near = difflib.get_close_matches(name, others, 1, _MIN_SIMILARITY)
    return f"{problem} (did you mean it by {near[0]!r}?)" if near else problem


def _undeclared(fields: BodyModel, path: str) -> Iterator[tuple[type[BodyModel], str, object, str]]:
    """For each undeclared field: the class that holds it, its name, its value, and its path."""
    for name, given in (fields.model_extra or {}).items():
        if name not in fields.unused:
            yield type(fields), name, given, path
    for name, value in vars(fields).items():
        if isinstance(value, BodyModel):
            yield from _undeclared(value, f"{path}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], BodyModel):
            for number, item in enumerate(value):
                yield from _undeclared(item, f"{path}{name}[{number}].")


def _check_neutral(param: str, given: object, rule: Unsupported) -> None:
    if given not in (rule.neutral, "", [], {}):
        problem = "is not supported"
        if rule.neutral is not None:
            problem = f"is supported only as {encode(rule.neutral)}"
        raise BadField(param, f"{problem}; {rule.advice}" if rule.advice else problem)


def _nearest(name: str, holder: type[BodyModel]) -> str:
    if name in holder.counterparts:
        return holder.counterparts[name]
    declared = (field.alias or own for own, field in holder.model_fields.items())
    near = difflib.get_close_matches(name.lower(), [*declared, *holder.unused], 1, _MIN_SIMILARITY)
    return near[0] if near else ""


def _bad_field(error: ErrorDetails) -> BadField:
    """Rewords one of pydantic's errors in the style of Shoal's other errors."""
    place, context, given = list(error["loc"]), error.get("ctx", {}), reprlib.repr(error["input"])
    kind, cause = error["type"], context.get("error")
    if isinstance(cause, BadField):  # A validator has refused a part of its value.
        place.append(cause.param)
        problem = cause.problem
    elif cause is not None:
        problem = str(cause)
    elif kind in _KINDS:
        problem = f"must be {_KINDS[kind]}, not {given}"
    elif kind == "missing":
        problem = _missing(str(place[-1]), error["input"])
    elif kind == "string_too_long":
        problem = f"is over the limit of {context['max_length']} characters"
    elif kind == "string_unicode":  # A value's text is checked by `Text`, so this is a key.
        problem = "has a key that is not valid Unicode"
    elif kind == "literal_error":
        problem = f"is {given}; use {context['expected']}"
    elif kind in ("less_than", "greater_than_equal"):
        bound = context.get("lt") or -context["ge"]
        problem = f"does not fit a signed {bound.bit_length()}-bit integer"
    else:
        problem = f"is not valid: {error['msg']}"
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:_NAME_CHARACTERS]}" for step in place)
    return BadField("".join(steps).removeprefix("."), problem)
