"""Lets the optional properties of a tool's arguments come in any order.

llguidance holds `properties` to the schema's order. A model that writes `limit` before `offset` could then
never write `offset`, and the call would lack it without any sign. `patternProperties` have no order, so each
optional name becomes a pattern that matches only itself. The price is that such a name can come twice.
"""

from typing import Any

from shoal.worker.grammar.schemas.nodes import Json
from shoal.worker.grammar.schemas.patterns import escape

# llguidance cannot combine the patterns with a count, with other patterns, or with a second schema.
_KEEPS_ORDER = {"minProperties", "maxProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}
# llguidance proves each pair of patterns disjoint, which takes 20 ms for this many and 14 s for 300.
MAX_FREE_NAMES = 64


def with_free_order(document: Json) -> Json:
    """`document` is already in llguidance's keywords. The result allows all the values that it does."""
    shared: Json = {}
    root = _visit({keyword: value for keyword, value in document.items() if keyword != "$defs"}, shared)
    definitions = {name: _visit(each, shared) for name, each in document.get("$defs", {}).items()}
    return {**root, "$defs": definitions | shared}


def _visit(schema: Any, shared: Json) -> Any:
    """Adds to `shared` the definitions that the result refers to."""
    if not isinstance(schema, dict):
        return schema
    visited = dict(schema)
    for keyword, value in schema.items():
        if keyword in ("items", "additionalProperties"):
            visited[keyword] = _visit(value, shared)
        elif keyword in ("properties", "patternProperties"):
            visited[keyword] = {name: _visit(each, shared) for name, each in value.items()}
        elif keyword == "prefixItems" or (keyword in ("anyOf", "oneOf") and "properties" not in schema):
            visited[keyword] = [_visit(each, shared) for each in value]
    required = set(schema.get("required", []))
    is_required = [name in required for name in schema.get("properties", {})]
    if not 0 < is_required.count(False) <= MAX_FREE_NAMES or schema.keys() & _KEEPS_ORDER:
        return visited
    if is_required == sorted(is_required, reverse=True):
        return _required_first(visited)
    # The schema lists an optional name before a required one, and a model may well follow that order.
    visited["properties"] = {name: _share(each, shared) for name, each in visited["properties"].items()}
    return {"anyOf": [visited, _required_first(visited)]}


def _required_first(schema: Json) -> Json:
    listed, required = schema["properties"], set(schema.get("required", []))
    reordered = schema | {
        "properties": {name: each for name, each in listed.items() if name in required},
        "patternProperties": {
            f"^{escape(name)}$": each for name, each in listed.items() if name not in required
        },
    }
    if schema.get("additionalProperties") is False:
        reordered["maxProperties"] = len(listed)  # A model that repeats itself must still come to an end.
    return reordered


def _share(schema: Json | bool, shared: Json) -> Json | bool:
    """A reference to the schema. Copies would double the grammar at each level of nesting."""
    if isinstance(schema, bool):
        return schema
    shared[name := f"shared{len(shared)}"] = schema
    return {"$ref": f"#/$defs/{name}"}
