"""Where llguidance takes a keyword, and yet would let an invalid document through."""

import json
import re
from typing import Any

from shoal.worker.grammar.schemas.nodes import NOTHING, Json

# llguidance keeps numbers as doubles, which hold integers exactly only up to here.
_EXACT = 2**53 - 1
_OUTWARD = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}

# llguidance leaves out a character that only \u could write, where it should refuse the text.
_UNWRITABLE_IN_JSON = re.compile(r"\\u00[01]|\\u007f")
_UNWRITABLE_IN_PATTERN = re.compile(
    r"[\x00-\x07\x0b\x0e-\x1f\x7f]|\\[av]|\\(x|u00)([01].|7[fF])|\\[xu]\{0*(1?.|7[fF])\}"
)
# A class with a range or a negation can match other characters, so losing the unwritable ones is harmless.
_WIDE_CLASS = re.compile(r"\[(?:\^|(?=[^\]]*-))(?:[^\]\\]|\\.)*+\]")


def needs_check(schema: Json, keyword: str) -> bool:
    """Whether only a check of the finished document can be sure of this keyword."""
    value = schema[keyword]
    if keyword in ("const", "enum"):
        return bool(_UNWRITABLE_IN_JSON.search(json.dumps(value)))
    if keyword == "pattern":
        return bool(_UNWRITABLE_IN_PATTERN.search(_WIDE_CLASS.sub("", value)))
    if keyword == "minProperties":  # A name that is not listed can be written twice, and counts as two.
        closed = schema.get("additionalProperties") == NOTHING and "patternProperties" not in schema
        return not closed and bool(value > len(set(schema.get("required", []))) + 1)
    return False


def check_exact(keyword: str, value: Any) -> None:
    """Raises ValueError if only numbers that llguidance cannot hold would do."""
    if keyword in ("const", "enum") and _holds_inexact(value):
        raise ValueError(f"{keyword} holds a number beyond ±{_EXACT}, which cannot be enforced exactly")
    if keyword in _OUTWARD and value * _OUTWARD[keyword] < -_EXACT:
        raise ValueError(f"{keyword} is beyond ±{_EXACT}, and cannot be enforced exactly")


def repair_bounds(schema: Json) -> list[Json]:
    """Clamps the bounds in place to what llguidance holds exactly, and returns further conditions."""
    conditions = []
    for keyword, outward in _OUTWARD.items():
        if keyword not in schema:
            continue
        bound = schema[keyword] = max(-_EXACT, min(_EXACT, schema[keyword]))
        # 1.00000000000000000001 is above 1 until it is parsed, and llguidance lets 0 into (0, 0.5].
        if keyword.startswith("exclusive") and schema.get("type") != "integer":
            inside = float(f"{bound - outward * (abs(bound) or 1) * 1e-13:.14g}")
            conditions.append({keyword.removeprefix("exclusive").lower(): inside})
    return conditions


def _holds_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > _EXACT
