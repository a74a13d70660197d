"""The keywords that validate: what each applies to, what its value looks like, and which draft brought it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shoal.worker.grammar.schemas.nodes import BASIC_TYPES


class ValueRule(NamedTuple):
    """What a keyword's value must be."""

    description: str
    fits: Callable[[Any], bool]


class Keyword(NamedTuple):
    rule: ValueRule
    applies_to: str | None = None  # the JSON type that the keyword constrains, or None for every type
    first_draft: int = 4


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_types(value: Any) -> bool:
    return all(name in (*BASIC_TYPES, "integer") for name in (value if isinstance(value, list) else [value]))


def _is_dependencies(value: Any) -> bool:
    return isinstance(value, dict) and all(_is_names(each) or _is_schema(each) for each in value.values())


_ANYTHING = ValueRule("anything", lambda value: True)
_SCHEMA = ValueRule("a schema", _is_schema)
_LIST = ValueRule("a list", lambda value: isinstance(value, list))
_OBJECT = ValueRule("an object", lambda value: isinstance(value, dict))
_TEXT = ValueRule("a string", lambda value: isinstance(value, str))
_NUMBER = ValueRule("a number", _is_number)
COUNT = ValueRule("a whole number, 0 or more", lambda n: _is_number(n) and n >= 0 and not n % 1)
_EXCLUSIVE = ValueRule("a number", lambda value: isinstance(value, int | float))  # or a boolean, in draft 4
_DEPENDENCIES = ValueRule("an object of schemas or of lists of names", _is_dependencies)

KEYWORDS = {
    "type": Keyword(ValueRule(f"among {', '.join(BASIC_TYPES)} and integer", _is_types)),
    "enum": Keyword(_LIST),
    "const": Keyword(_ANYTHING, first_draft=6),
    "$ref": Keyword(_TEXT),
    "$recursiveRef": Keyword(_TEXT, first_draft=2019),
    "$dynamicRef": Keyword(_TEXT, first_draft=2020),
    **dict.fromkeys(["allOf", "anyOf", "oneOf"], Keyword(_LIST)),
    "not": Keyword(_SCHEMA),
    **dict.fromkeys(["if", "then", "else"], Keyword(_SCHEMA, first_draft=7)),
    **dict.fromkeys(["minimum", "maximum"], Keyword(_NUMBER, "number")),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], Keyword(_EXCLUSIVE, "number")),
    "multipleOf": Keyword(ValueRule("above 0", lambda value: _is_number(value) and value > 0), "number"),
    **dict.fromkeys(["minLength", "maxLength"], Keyword(COUNT, "string")),
    **dict.fromkeys(["pattern", "format"], Keyword(_TEXT, "string")),
    "items": Keyword(ValueRule("a schema", lambda value: isinstance(value, dict | bool | list)), "array"),
    "prefixItems": Keyword(_LIST, "array", 2020),
    "additionalItems": Keyword(_SCHEMA, "array"),
    "unevaluatedItems": Keyword(_SCHEMA, "array", 2019),
    **dict.fromkeys(["minItems", "maxItems"], Keyword(COUNT, "array")),
    "uniqueItems": Keyword(ValueRule("true or false", lambda value: isinstance(value, bool)), "array"),
    "contains": Keyword(_SCHEMA, "array", 6),
    **dict.fromkeys(["minContains", "maxContains"], Keyword(COUNT, "array", 2019)),
    **dict.fromkeys(["properties", "patternProperties"], Keyword(_OBJECT, "object")),
    "additionalProperties": Keyword(_SCHEMA, "object"),
    "unevaluatedProperties": Keyword(_SCHEMA, "object", 2019),
    "propertyNames": Keyword(_SCHEMA, "object", 6),
    "required": Keyword(ValueRule("a list of names", _is_names), "object"),
    **dict.fromkeys(["minProperties", "maxProperties"], Keyword(COUNT, "object")),
    "dependencies": Keyword(_DEPENDENCIES, "object"),
    **dict.fromkeys(["dependentRequired", "dependentSchemas"], Keyword(_DEPENDENCIES, "object", 2019)),
}
