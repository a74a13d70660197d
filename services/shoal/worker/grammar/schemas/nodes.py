"""A schema as `reading.py` leaves it: only keywords that validate, all in the spelling of draft 2020-12."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

Json = dict[str, Any]

# JSON's own types, among which an integer is a number.
BASIC_TYPES = ("null", "boolean", "number", "string", "array", "object")
_TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
NOTHING: Json = {"not": {}}  # the schema `false`

# The keywords that hold one subschema, a list of them, or an object of them.
ONE_SUBSCHEMA = {
    *("items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames"),
    *("unevaluatedProperties", "not", "if", "then", "else"),
}
LISTED_SUBSCHEMAS = {"prefixItems", "allOf", "anyOf", "oneOf"}
NAMED_SUBSCHEMAS = {"properties", "patternProperties", "dependentSchemas"}


class Place(NamedTuple):
    """A keyword in the caller's schema."""

    keyword: str
    path: str  # a JSON pointer to the subschema that has it

    def __str__(self) -> str:
        path = self.path if len(self.path) <= 120 else f"#/…{self.path[-120:]}"
        return f"{self.keyword} at {path}"


class Node(dict[str, Any]):
    """A subschema that remembers where the caller wrote it. Generated subschemas are plain dicts."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.spellings: dict[str, str] = {}  # the caller's word for a keyword, where it differs

    def place(self, keyword: str) -> Place:
        return Place(self.spellings.get(keyword, keyword), self.path)


class Reference(str):
    """The value of a `$ref`: a pointer into the new root's `$defs`, with the node that it points to."""

    target: Node


class Substitute(NamedTuple):
    """What stands in for a keyword that llguidance does not take."""

    conditions: list[Json]  # A value must satisfy each of these schemas.
    sufficient: bool = True  # whether a value that does so is sure to satisfy the keyword
    alternatives: int = 1  # how many ways to write the value the grammar must follow at once
    also_replaces: str = ""  # another keyword of the same schema, which the conditions enforce too


LEFT_OUT = Substitute([], sufficient=False)


def basic_type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "number")


def basic_types(declared: Any) -> set[str]:
    """The basic types that the value of a `type` keyword admits."""
    names = declared if isinstance(declared, list) else [declared]
    return {"number" if name == "integer" else name for name in names}


def any_of(alternatives: list[Json]) -> Json:
    return {"anyOf": alternatives} if alternatives else NOTHING


def subschemas(schema: Json, keywords: Iterable[str]) -> Iterator[Json]:
    for keyword in keywords:
        if (value := schema.get(keyword)) is None:
            continue
        if keyword == "$ref":
            yield value.target
        elif keyword in ONE_SUBSCHEMA:
            yield value
        elif keyword in LISTED_SUBSCHEMAS:
            yield from value
        elif keyword in NAMED_SUBSCHEMAS:
            yield from value.values()


def reachable(schemas: Iterable[Json], through: Iterable[str] | None = None) -> list[Json]:
    """The schemas, and all that they lead to by the keywords in `through`, or by any."""
    found = {id(schema): schema for schema in schemas}
    ordered = list(found.values())
    for schema in ordered:
        for child in subschemas(schema, through or schema):
            if id(child) not in found:
                found[id(child)] = child
                ordered.append(child)
    return ordered
