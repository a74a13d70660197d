"""Substitutes for keywords that look at all of an object's names, or at all of an array's items."""

from itertools import permutations
from math import perm
from typing import Any

from shoal.worker.grammar.schemas.formats import NAME_PATTERNS
from shoal.worker.grammar.schemas.nodes import (
    LEFT_OUT,
    NOTHING,
    Json,
    Substitute,
    any_of,
    basic_type_of,
    reachable,
)
from shoal.worker.grammar.schemas.summary import Summary

_MOST_ORDERS = 120  # all the orders of five values
_MOST_VALUES = 1000

# The keywords whose subschemas apply to the same value as the schema that has them.
_IN_PLACE = ("$ref", "allOf", "anyOf", "oneOf", "if", "then", "else", "dependentSchemas")


def substitute_property_names(schema: Json) -> Substitute:
    names = Summary(schema["propertyNames"])
    stated = names.stated
    if "string" not in names.types:
        return Substitute([{"additionalProperties": NOTHING}])
    if names.values is not None:
        listed: Json = {name: {} for name in names.values if isinstance(name, str)}
        return Substitute([{"properties": listed, "additionalProperties": NOTHING}], len(stated) == 1)

    # llguidance takes one pattern for a name, since it cannot intersect those of patternProperties.
    if patterns := names.every("pattern"):
        pattern, sufficient = patterns[0], len(stated) == 1
    elif formats := [name for name in names.every("format") if name in NAME_PATTERNS]:
        pattern, sufficient = NAME_PATTERNS[formats[0]], len(stated) == 1
    elif lengths := [keyword for keyword in stated if keyword in ("minLength", "maxLength")]:
        least, most = max(names.every("minLength"), default=0), min(names.every("maxLength"), default="")
        pattern, sufficient = rf"^[\s\S]{{{least},{most}}}$", lengths == stated
    else:
        return Substitute([], sufficient=not stated)
    return Substitute([{"patternProperties": {pattern: {}}, "additionalProperties": NOTHING}], sufficient)


def substitute_unevaluated_properties(schema: Json) -> Substitute:
    parts, rest = reachable([schema], through=_IN_PLACE), schema["unevaluatedProperties"]
    if not rest or "additionalProperties" in schema:
        return Substitute([])
    others_open = any(part.keys() & {"additionalProperties", "unevaluatedProperties"} for part in parts[1:])
    if others_open or any("patternProperties" in part for part in parts):
        return LEFT_OUT
    listed: Json = {name: {} for part in parts for name in part.get("properties", {})}
    # A name that only one alternative lists counts only when that alternative holds.
    unconditional = listed.keys() == set(Summary(schema).names)
    return Substitute([{"properties": listed, "additionalProperties": rest}], unconditional)


def substitute_unevaluated_items(schema: Json) -> Substitute:
    if not schema["unevaluatedItems"] or "items" in schema:
        return Substitute([])
    if schema.keys() & {*_IN_PLACE, "contains"}:
        return LEFT_OUT
    skipped: list[Json] = [{} for _ in schema.get("prefixItems", [])]
    return Substitute([{"prefixItems": skipped, "items": schema["unevaluatedItems"]}])


def substitute_contains(schema: Json) -> Substitute:
    least = schema.get("minContains", 1)
    return Substitute([{"minItems": least}], sufficient=not least and "maxContains" not in schema)


def substitute_unique_items(schema: Json) -> Substitute:
    """Where the items are a few listed values, the grammar spells out every order that they can come in."""
    if not schema["uniqueItems"] or schema.get("maxItems", 2) <= 1:
        return Substitute([])
    items = Summary(schema.get("items", {}))
    if "prefixItems" in schema or (values := _distinct_values(items)) is None:
        return LEFT_OUT
    longest = min(len(values), schema.get("maxItems", len(values)))
    if longest <= 1:
        return Substitute([{"maxItems": longest}])
    if perm(len(values), longest - 1) > _MOST_ORDERS:
        return Substitute([{"maxItems": longest}], sufficient=False)
    # An array may end anywhere in its prefixItems, so the longest orders stand for the shorter ones too.
    orders: list[Json] = []
    for first in permutations(values, longest - 1):
        last = {"enum": [value for value in values if value not in first]}
        orders.append({"prefixItems": [*({"const": value} for value in first), last], "maxItems": longest})
    # Intersecting every order with `items` would take most of the compile.
    has_floats = any(isinstance(value, float) for value in values)
    only_listed = items.stated in ([], ["enum"], ["const"]) and not has_floats
    return Substitute([any_of(orders)], True, len(orders), also_replaces="items" if only_listed else "")


def _distinct_values(summary: Summary) -> list[Any] | None:
    values = _listed_values(summary)
    if summary.stated == ["anyOf"]:  # as pydantic writes an optional enum
        (alternatives,) = summary.every("anyOf")
        lists = [_listed_values(Summary(*summary.parts, alternative)) for alternative in alternatives]
        values = None if None in lists else [value for each in lists for value in each or ()]
    if values is None or len(values) > _MOST_VALUES:
        return None
    return [value for index, value in enumerate(values) if value not in values[:index]]


def _listed_values(summary: Summary) -> list[Any] | None:
    if summary.values is None and summary.types <= {"boolean", "null"}:
        return [value for value in (True, False, None) if basic_type_of(value) in summary.types]
    return summary.values
