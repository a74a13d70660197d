"""Writes "does not satisfy this schema" without `not`, for the keywords that have an opposite."""

from itertools import pairwise
from typing import Any

from shoal.worker.grammar.schemas.nodes import BASIC_TYPES, NOTHING, Json, any_of, basic_type_of, basic_types
from shoal.worker.grammar.schemas.patterns import other_than

_MOST_KEYWORDS = 48
_MOST_VALUES, _MOST_CHARACTERS = 32, 500  # of an enum

# By keyword: the type that it applies to, the opposite keyword, and what to add to the bound.
_OPPOSITE_BOUNDS = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}


class _NoOppositeError(Exception):
    pass


def negate(schema: Json) -> list[Json] | None:
    """Alternatives, of which a value satisfies one if and only if it breaks the schema.

    None if there are no such alternatives, or too many.
    """
    try:
        return _Negation().of(schema)
    except _NoOppositeError:
        return None


class _Negation:
    def __init__(self) -> None:
        self._keywords = 0  # The limit on these also ends a cycle of references.

    def of(self, schema: Json) -> list[Json]:
        return [way for keyword, value in schema.items() for way in self._ways_to_break(keyword, value)]

    def _ways_to_break(self, keyword: str, value: Any) -> list[Json]:
        self._keywords += 1
        if self._keywords > _MOST_KEYWORDS:
            raise _NoOppositeError
        match keyword:
            case "type" if "integer" not in value or "number" in value:
                return _other_types(basic_types(value))
            case "const" | "enum":
                return _other_values([value] if keyword == "const" else value)
            case "required":
                return [{"type": "object", "properties": {name: NOTHING}} for name in value]
            case "properties":
                return [
                    {"type": "object", "required": [name], "properties": {name: any_of(ways)}}
                    for name, schema in value.items()
                    if (ways := self.of(schema))
                ]
            case "not":
                return [value]
            case "$ref":
                return self.of(value.target)
            case "allOf":
                return [way for schema in value for way in self.of(schema)]
            case "anyOf" if value:
                return [{"allOf": [any_of(self.of(schema)) for schema in value]}]
            case _ if keyword in _OPPOSITE_BOUNDS:
                kind, opposite, step = _OPPOSITE_BOUNDS[keyword]
                bound = value + step
                return [{"type": kind, opposite: bound}] if kind == "number" or bound >= 0 else []
        raise _NoOppositeError


def _other_types(types: set[str]) -> list[Json]:
    others = [name for name in BASIC_TYPES if name not in types]
    return [{"type": others}] if others else []


def _other_values(values: list[Any]) -> list[Json]:
    by_type: dict[str, list[Any]] = {}
    for value in values:
        by_type.setdefault(basic_type_of(value), []).append(value)
    texts = by_type.get("string", [])
    too_many = len(values) > _MOST_VALUES or sum(map(len, texts)) > _MOST_CHARACTERS
    if too_many or by_type.keys() & {"array", "object"}:
        raise _NoOppositeError

    ways = _other_types(set(by_type))
    if texts:
        ways.append({"type": "string", "pattern": other_than(texts)})
    if booleans := by_type.get("boolean"):
        ways += [{"const": each} for each in (True, False) if each not in booleans]
    if numbers := sorted(set(by_type.get("number", []))):
        ways.append({"type": "number", "exclusiveMaximum": numbers[0]})
        for low, high in pairwise(numbers):
            ways.append({"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high})
        ways.append({"type": "number", "exclusiveMinimum": numbers[-1]})
    return ways
