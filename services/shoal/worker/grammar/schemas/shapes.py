"""Multiplies out a rewritten schema's `$ref`, `allOf` and `anyOf`, into the shapes that a value may have."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shoal.common.call_syntax.value_types import ANY_TYPE, Types, declared_types, type_of
from shoal.worker.grammar.schemas.nodes import Json

Conditions = Sequence[Json | bool]  # schemas that one value must all satisfy

_MAX_SHAPES = 1_024
_COMBINING = ("$ref", "$defs", "allOf", "anyOf", "oneOf")


@dataclass(frozen=True)
class Shape:
    parts: tuple[Json, ...] = ()  # A value must satisfy each, and none has alternatives of its own.

    def every(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @cached_property
    def types(self) -> Types:
        return ANY_TYPE.intersection(*map(declared_types, self.parts))

    @cached_property
    def values(self) -> list[Any] | None:
        """The only values that are allowed, or None if the schema lists none."""
        lists = [*self.every("enum"), *([value] for value in self.every("const"))]
        if not lists:
            return None
        others = [set(map(_canonical, each)) for each in lists[1:]]
        fitting = [value for value in lists[0] if type_of(value) in self.types]
        return [value for value in fitting if all(_canonical(value) in each for each in others)]

    def bounds(self, least: str, most: str) -> tuple[int, int | None]:
        return max(self.every(least), default=0), min(self.every(most), default=None)

    def of_property(self, name: str | None) -> Conditions:
        """None stands for any name that is not listed. Names that a pattern may match get no condition."""
        conditions = []
        for part in self.parts:
            if name in part.get("properties", {}):
                conditions.append(part["properties"][name])
            elif "patternProperties" not in part:
                conditions.append(part.get("additionalProperties", True))
        return conditions

    def of_item(self, index: int) -> Conditions:
        return [
            part["prefixItems"][index]
            if index < len(part.get("prefixItems", ()))
            else part.get("items", True)
            for part in self.parts
        ]

    def as_schema(self, *types: str) -> Json:
        """A schema for the values of this shape that have one of these types."""
        if len(self.parts) > 1:
            return {"type": list(types), "allOf": list(self.parts)}
        return {**next(iter(self.parts), {}), "type": list(types)}


def shapes_of(conditions: Conditions, definitions: Mapping[str, Json | bool]) -> list[Shape]:
    """Raises ValueError if there are too many, and RecursionError for a reference that is its own target."""
    shapes = [Shape()]
    for schema in conditions:
        if schema is False:
            return []
        if schema is True:
            continue
        own = {keyword: value for keyword, value in schema.items() if keyword not in _COMBINING}
        target = [definitions[schema["$ref"].removeprefix("#/$defs/")]] if "$ref" in schema else []
        shapes = _both(shapes, [Shape((own,) if own else ())])
        shapes = _both(shapes, shapes_of([*target, *schema.get("allOf", ())], definitions))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                either = [shape for each in schema[keyword] for shape in shapes_of([each], definitions)]
                shapes = _both(shapes, either)
    return shapes


def _both(first: list[Shape], second: list[Shape]) -> list[Shape]:
    if len(first) * len(second) > _MAX_SHAPES:
        raise ValueError(f"a value has over {_MAX_SHAPES:,} alternatives")
    shapes = (Shape(one.parts + other.parts) for one in first for other in second)
    return [shape for shape in shapes if shape.types and shape.values != []]


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True)
