"""The pydantic types that declare bodies. They check a value's type, and the server checks its meaning."""

import json
import reprlib
from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar, NamedTuple, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from shoal.apis.limits import MAX_BODY_OBJECTS, MAX_OBJECTS

T = TypeVar("T")


class BadField(ValueError):
    """A body is refused for the field at `param`, such as messages[0].role."""

    def __init__(self, param: str, problem: str) -> None:
        super().__init__(f"{param or 'the body'} {problem}")
        self.param, self.problem = param, problem


class Unsupported(NamedTuple):
    """A field for a feature that Shoal lacks. It is refused unless its value is empty or `neutral`."""

    advice: str = ""
    neutral: object = None


class BodyModel(BaseModel):
    """One JSON object of a body. A null counts as absent. `reading.py` handles undeclared fields."""

    model_config = ConfigDict(extra="allow", strict=True)

    unused: ClassVar[frozenset[str]] = frozenset()
    """The fields that cannot change an answer, and so are accepted with any value."""
    unsupported: ClassVar[Mapping[str, Unsupported]] = {}
    counterparts: ClassVar[Mapping[str, str]] = {}
    """For a field that belongs to another API, the field of this API to suggest in its place."""

    @model_validator(mode="before")
    @classmethod
    def _count_and_drop_nulls(cls, value: object, info: ValidationInfo) -> object:
        """`info.context` is an `itertools.count` of the body's objects."""
        if info.context and next(info.context) >= MAX_BODY_OBJECTS:
            raise ValueError(f"takes the body over the limit of {MAX_BODY_OBJECTS:,} objects")
        if isinstance(value, dict):
            return {name: each for name, each in value.items() if each is not None}
        return value


def _as_int(value: object) -> object:
    """Data frames and some languages write 5 as 5.0."""
    return int(value) if type(value) is float and value.is_integer() else value


def _as_ints(values: object) -> object:
    return [_as_int(each) for each in values] if isinstance(values, list) else values


def _check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"is not valid Unicode: a lone surrogate at index {error.start}") from None
    return text


def _dumped(value: object) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise ValueError("is nested too deeply") from None


def _dumped_object(value: object) -> str:
    if not isinstance(value, str | dict):
        raise ValueError(f"must be an object, not {reprlib.repr(value)}")
    return _dumped(value)


def at_most(limit: int) -> BeforeValidator:
    """Refuses a longer array before any of its entries is validated."""

    def check(values: object) -> object:
        if isinstance(values, list) and len(values) > limit:
            raise ValueError(f"has {len(values):,} entries, over the limit of {limit:,}")
        return values

    return BeforeValidator(check)


_Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int32 = Annotated[_Int32, BeforeValidator(_as_int)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_as_int)]
Text = Annotated[str, AfterValidator(_check_unicode)]
# An object, or text that is JSON already.
ObjectText = Annotated[Text, BeforeValidator(_dumped_object)]
# Any JSON value, or text that is JSON already.
JsonText = Annotated[Text, BeforeValidator(_dumped)]
# Without fail_fast, an array of a million bad items would become a million errors.
Array = Annotated[list[T], Field(fail_fast=True), at_most(MAX_OBJECTS)]
TokenIds = Annotated[list[_Int32], Field(fail_fast=True), BeforeValidator(_as_ints)]


def by_type(
    kinds: Mapping[str, type[BodyModel]], default: str | None = None, advice: str = ""
) -> PlainValidator:
    """Validates an object as the class in `kinds` that its "type" names."""

    def read(value: object, info: ValidationInfo) -> BodyModel:
        if not isinstance(value, dict):
            raise ValueError(f"must be an object, not {reprlib.repr(value)}")
        kind = value.get("type") or default
        if kind is None:
            raise BadField("type", "is missing")
        if not isinstance(kind, str) or kind not in kinds:
            why = f"; {advice}" if advice else ""
            raise BadField("type", f"is {reprlib.repr(kind)}; use {' or '.join(kinds)}{why}")
        rest = {name: each for name, each in value.items() if name != "type"}
        return kinds[kind].model_validate(rest, context=info.context)

    return PlainValidator(read)


def string_as(shape: Callable[[str], object], otherwise: type = list) -> BeforeValidator:
    """Lets a field be a string, which `shape` expands to the list or object that it is short for."""

    def expand(value: object) -> object:
        if not isinstance(value, (str, otherwise)):
            longer = "an array" if otherwise is list else "an object"
            raise ValueError(f"must be a string or {longer}, not {reprlib.repr(value)}")
        return shape(_check_unicode(value)) if isinstance(value, str) else value

    return BeforeValidator(expand)
