"""Writes a schema in the keywords that llguidance takes, and lists the keywords that this leaves unenforced.

The result may refuse a few documents that the caller's schema allows. It allows one that the caller's schema
refuses only by way of a listed gap.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from shoal.worker.grammar.schemas import containers, formats, logic, probes
from shoal.worker.grammar.schemas.keywords import KEYWORDS
from shoal.worker.grammar.schemas.llguidance_limits import needs_check, repair_bounds
from shoal.worker.grammar.schemas.nodes import LEFT_OUT, NOTHING, Json, Node, Place, Substitute
from shoal.worker.grammar.schemas.patterns import substitute_pattern
from shoal.worker.grammar.schemas.reading import Schema
from shoal.worker.grammar.schemas.summary import Summary

# Alternatives that substitutes may add. Those for one value multiply, and the parser follows them all.
_ALTERNATIVES_FOR_A_VALUE = 128
_ALTERNATIVES_IN_ALL = 512

# Each returns None where llguidance takes the keyword as it is.
_SUBSTITUTES: dict[str, Callable[[Json], Substitute | None]] = {
    "pattern": substitute_pattern,
    "format": formats.substitute_format,
    "not": logic.substitute_not,
    "if": logic.substitute_if,
    "dependentRequired": logic.substitute_dependent_required,
    "dependentSchemas": logic.substitute_dependent_schemas,
    "propertyNames": containers.substitute_property_names,
    "unevaluatedProperties": containers.substitute_unevaluated_properties,
    "unevaluatedItems": containers.substitute_unevaluated_items,
    "uniqueItems": containers.substitute_unique_items,
    "contains": containers.substitute_contains,
}
_PART_OF_ANOTHER = {"then", "else", "minContains", "maxContains"}
_COUNTS_OF_PROPERTIES = ("minProperties", "maxProperties")


class Simplification(IntEnum):
    """Only compiling shows what llguidance can do with a schema. Each level gives up more than the last."""

    NONE = 0
    # Keywords that llguidance takes only with some values are tried alone, and left out if they fail.
    PROBE_KEYWORDS = 1
    # llguidance takes a oneOf only if it can prove the alternatives disjoint, so it is given an anyOf.
    REPLACE_ONE_OF = 2
    # Nothing is kept that makes llguidance intersect objects or arrays.
    NO_INTERSECTIONS = 3


@dataclass
class _AlternativeCount:
    """How many alternatives one JSON value has. All the schemas that apply to the value share this count."""

    alternatives: int = 1


class Rewriting:
    def __init__(self, schema: Schema, level: Simplification) -> None:
        self.gaps: dict[Place, None] = {}  # in order, without repeats
        self._level = level
        self._alternatives = 0
        self._probed: dict[str, bool] = {}
        self._has_substitutes = self._has_one_of = False

        source = Place("the schema", "#")
        root = self._rewrite(schema.root, source, _AlternativeCount())
        self.document: Json = root if isinstance(root, dict) else {"allOf": [root]}
        if schema.definitions:
            targets = schema.definitions.items()
            self.document["$defs"] = {
                name: self._rewrite(node, source, _AlternativeCount()) for name, node in targets
            }

    @property
    def sufficient(self) -> bool:
        """Whether every document that the grammar allows is sure to be valid.

        llguidance proves a oneOf's alternatives disjoint as it sees them, and a substitute can narrow one.
        """
        return not self.gaps and not (self._has_substitutes and self._has_one_of)

    def _rewrite(self, schema: Json, source: Place, value: _AlternativeCount) -> Json | bool:
        """`source` is the caller's keyword that a generated schema stands for."""
        if schema.get("not") == {}:
            return False
        kept: Json = {}
        conditions: list[Json | bool] = []
        keywords = [keyword for keyword in schema if keyword not in _PART_OF_ANOTHER]
        substitutes = {keyword: self._substitute(schema, keyword, value) for keyword in keywords}
        replaced = {each.also_replaces for each in substitutes.values() if each}
        for keyword, substitute in substitutes.items():
            place = schema.place(keyword) if isinstance(schema, Node) else source
            if keyword in replaced:
                continue
            if substitute is None:
                kept[keyword] = self._with_subschemas(keyword, schema[keyword], place, value)
                sufficient = not needs_check(schema, keyword)
            else:
                conditions += [self._rewrite(each, place, value) for each in substitute.conditions]
                self._has_substitutes |= bool(substitute.conditions)
                sufficient = substitute.sufficient
            if not sufficient:
                self.gaps[place] = None
        self._has_one_of |= "oneOf" in kept
        conditions += [*repair_bounds(kept), *formats.BUILT_IN.get(kept.get("format", ""), [])]
        # The schema's own keywords go first, since properties are written in the order of first mention.
        return {"allOf": [kept, *conditions]} if conditions else kept

    def _with_subschemas(self, keyword: str, content: Any, place: Place, value: _AlternativeCount) -> object:
        match keyword:
            case "items" | "additionalProperties":
                return self._rewrite(content, place, _AlternativeCount())
            case "properties" | "patternProperties":
                return {
                    name: self._rewrite(each, place, _AlternativeCount()) for name, each in content.items()
                }
            case "prefixItems":
                return [self._rewrite(each, place, _AlternativeCount()) for each in content]
            case "allOf":
                return [self._rewrite(each, place, value) for each in content]
            case "anyOf" | "oneOf":
                return [self._rewrite(each, place, _AlternativeCount(value.alternatives)) for each in content]
        return content

    def _substitute(self, schema: Json, keyword: str, value: _AlternativeCount) -> Substitute | None:
        if self._level >= Simplification.NO_INTERSECTIONS and _causes_intersection(schema, keyword):
            return LEFT_OUT
        if keyword == "oneOf" and self._level >= Simplification.REPLACE_ONE_OF:
            may_separate = self._level is Simplification.REPLACE_ONE_OF
            separate = may_separate and self._reserve_alternatives(len(schema[keyword]), _AlternativeCount())
            return logic.separate_one_of(schema) if separate else logic.loosen_one_of(schema)
        if (substitute := _SUBSTITUTES[keyword](schema) if keyword in _SUBSTITUTES else None) is None:
            return None if self._level is Simplification.NONE or self._compiles(schema, keyword) else LEFT_OUT
        if not substitute.conditions or KEYWORDS[keyword].applies_to == "string":
            return substitute
        if self._level >= Simplification.NO_INTERSECTIONS:
            return LEFT_OUT
        return substitute if self._reserve_alternatives(substitute.alternatives, value) else LEFT_OUT

    def _reserve_alternatives(self, alternatives: int, value: _AlternativeCount) -> bool:
        """Counts the alternatives against both limits. Returns False, and counts none, if they do not fit."""
        combined = value.alternatives * alternatives
        added = combined if alternatives > 1 else 0
        if combined > _ALTERNATIVES_FOR_A_VALUE or self._alternatives + added > _ALTERNATIVES_IN_ALL:
            return False
        value.alternatives, self._alternatives = combined, self._alternatives + added
        return True

    def _compiles(self, schema: Json, keyword: str) -> bool:
        """Whether llguidance takes this keyword, with just enough of its schema around it."""
        alone: Json
        if keyword in ("pattern", "multipleOf"):
            alone = {keyword: schema[keyword]}
        elif keyword in ("patternProperties", "additionalProperties") and "patternProperties" in schema:
            # Without the patterns, additionalProperties would apply to their names, so both go together.
            alone = {"patternProperties": dict.fromkeys(schema["patternProperties"], True)}
        elif keyword in _COUNTS_OF_PROPERTIES:
            alone = {key: schema[key] for key in (*_COUNTS_OF_PROPERTIES, "required") if key in schema}
            alone["properties"] = dict.fromkeys(schema.get("properties", {}), True)
            if "propertyNames" in schema:  # Its substitute may list optional names.
                conditions = containers.substitute_property_names(schema).conditions
                alone["properties"] |= dict.fromkeys(Summary(*conditions).names, True)
            alone["additionalProperties"] = schema.get("additionalProperties") != NOTHING
        else:
            return True
        if (key := json.dumps(alone)) not in self._probed:
            self._probed[key] = probes.compiles(alone)
        return self._probed[key]


def _causes_intersection(schema: Json, keyword: str) -> bool:
    if "$ref" in schema and keyword != "$ref":
        return True
    patterned = keyword in ("patternProperties", "additionalProperties") and "patternProperties" in schema
    return patterned or keyword in _COUNTS_OF_PROPERTIES
