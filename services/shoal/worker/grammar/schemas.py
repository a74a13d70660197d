"""Prepares a JSON Schema so that llguidance either enforces all of it or refuses it.

Each change here only narrows what may be written. What cannot be made safe raises ValueError.
"""

import json
import re
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

_OPTIONS = {
    "whitespace_pattern": r" |\n[ \t]{0,32}",
    # With \u, a key could be a second spelling of a listed one, and escape that one's schema.
    "json_allowed_escapes": 'nrbtf"\\',
}
_COMPACT_OPTIONS = {"whitespace_flexible": False, "json_allowed_escapes": _OPTIONS["json_allowed_escapes"]}

_SUBSCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_NAMED_SUBSCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "x-guidance"}

# llguidance skips a keyword that is younger than the draft which `$schema` names.
_DRAFT = re.compile(r"json-schema\.org/draft[-/](\d+)")
_FIRST_DRAFT = {
    **dict.fromkeys(["const", "contains", "propertyNames"], 6),
    **dict.fromkeys(["if"], 7),
    **dict.fromkeys(["dependentRequired", "dependentSchemas", "unevaluatedItems"], 2019),
    **dict.fromkeys(["unevaluatedProperties", "minContains", "maxContains", "$recursiveRef"], 2019),
    **dict.fromkeys(["prefixItems", "$dynamicRef"], 2020),
}

# llguidance keeps numbers as doubles, which hold integers exactly only up to here.
_EXACT = 2**53 - 1
_BOUNDS = (("maximum", "exclusiveMaximum", 1), ("minimum", "exclusiveMinimum", -1))

# Its formats let through the year 0000, 29 February in any year and a 60th second in any minute.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DATE = f"({_YEAR}-(0[13-9]-..|1.-..|02-([01].|2[0-8]))|{_LEAP_YEAR}-02-29)"
_FORMAT_REPAIRS: dict[str, Json] = {
    "date": {"pattern": f"^{_DATE}$"},
    "time": {"pattern": "^..:..:[0-5]"},
    "date-time": {"pattern": f"^{_DATE}...:..:[0-5]"},
    "hostname": {"maxLength": 253},
}


def json_rule(schema: Json) -> str:
    """The Lark expression for documents that satisfy `schema`. The schema is changed in place."""
    asked = schema.get("x-guidance")
    compact = isinstance(asked, dict) and asked.get("whitespace_flexible") is False
    named = _DRAFT.search(str(schema.get("$schema", "")))
    draft = int(named[1]) if named else 2020
    if draft < 4:
        raise ValueError(f"$schema names draft {draft}; use draft 4 or later")

    # A reference can make a schema of any object in the document, wherever it is kept.
    pending: list[tuple[Any, str]] = [(schema, "#")]
    seen: set[int] = set()
    while pending:
        node, path = pending.pop()
        if isinstance(node, dict) and node and id(node) not in seen:
            seen.add(id(node))
            pending += _children(node, path, schema)
            try:
                _repair(node, draft)
            except ValueError as error:
                raise ValueError(f"{error} (at {path[-200:]})") from None
    schema["x-guidance"] = _COMPACT_OPTIONS if compact else _OPTIONS
    return "%json " + json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


def _children(node: Json, path: str, root: Json) -> list[tuple[Any, str]]:
    found: list[tuple[Any, str]] = []
    for key, value in node.items():
        if key in _SUBSCHEMAS and isinstance(value, list):
            found += [(child, f"{path}/{key}/{index}") for index, child in enumerate(value)]
        elif key in _SUBSCHEMAS:
            found.append((value, f"{path}/{key}"))
        elif key in _NAMED_SUBSCHEMAS and isinstance(value, dict):
            found += [(child, f"{path}/{key}/{name}") for name, child in value.items()]
        elif key == "$ref" and isinstance(value, str) and value.startswith("#/"):
            found.append((_follow(value, root), value))
    return found


def _follow(pointer: str, target: Any) -> Any:
    for step in unquote(pointer).split("/")[1:]:
        try:
            target = target[int(step) if type(target) is list else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None  # llguidance reports it
    return target


def _repair(node: Json, draft: int) -> None:
    for key in _ANNOTATIONS & node.keys():
        del node[key]
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    for key in node:
        if _FIRST_DRAFT.get(key, 0) > draft:
            raise ValueError(f"{key} has no effect in the draft that $schema names; name a later one")

    least, required = node.get("minProperties"), node.get("required")
    closed = node.get("additionalProperties") is False and "patternProperties" not in node
    named = len(set(map(str, required))) if isinstance(required, list) else 0
    if isinstance(least, int | float) and least > named + 1 and not closed:
        raise ValueError("minProperties cannot be enforced over keys that are not listed: one could repeat")

    for key in ("const", "enum"):
        if key in node and _holds_inexact(node[key]):
            raise ValueError(f"{key} holds a number beyond ±{_EXACT}, which cannot be enforced exactly")
    for inclusive, exclusive, outward in _BOUNDS:
        if inclusive in node or exclusive in node:
            _repair_bound(node, inclusive, exclusive, outward)
    if isinstance(name := node.get("format"), str) and name in _FORMAT_REPAIRS:
        _also(node, _FORMAT_REPAIRS[name])


def _repair_bound(node: Json, inclusive: str, exclusive: str, outward: int) -> None:
    for key in (inclusive, exclusive):
        bound = node.get(key)
        if isinstance(bound, int | float) and abs(bound) > _EXACT:
            if bound * outward < 0:
                raise ValueError(f"{key} is beyond ±{_EXACT}, and cannot be enforced exactly")
            node[key] = _EXACT * outward

    # 1.00000000000000000001 is above 1 until it is parsed, and llguidance lets 0 into (0, 0.5].
    bound = node.get(inclusive) if node.get(exclusive) is True else node.get(exclusive)
    if isinstance(bound, int | float) and node.get("type") != "integer":
        _also(node, {inclusive: float(f"{bound - outward * (abs(bound) or 1) * 1e-13:.14g}")})


def _also(node: Json, condition: Json) -> None:
    if isinstance(conditions := node.setdefault("allOf", []), list):
        conditions.append(condition)


def _holds_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > _EXACT
