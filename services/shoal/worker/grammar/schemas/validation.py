"""Validates a finished document against its whole schema, to catch what the grammar could not enforce."""

import json
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache, partial
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators

from shoal.worker.grammar.schemas import formats, probes
from shoal.worker.grammar.schemas.nodes import Json, Node, Place, reachable
from shoal.worker.grammar.schemas.patterns import substitute_pattern
from shoal.worker.grammar.schemas.reading import Schema

_TextTest = Callable[[str], object]

# pydantic's patterns are Rust's. Python would read [[:alpha:]] and [a-z&&[^x]] as other classes.
_RUST_CLASS = re.compile(r"\[:\^?[a-z]+:\]|&&\[")


class Validator:
    """Raises ValueError for a schema with a pattern that cannot be evaluated.

    The schema's references all point into itself, so nothing is ever fetched.
    """

    def __init__(self, schema: Schema) -> None:
        for node in reachable([schema.root]):
            assert isinstance(node, Node)
            if "pattern" in node and _pattern_test(node["pattern"]) is None:
                raise ValueError(f"pattern is not a regular expression (at {node.path[-200:]})")
            if not all(map(_is_regex, node.get("patternProperties", ()))):
                raise ValueError(f"patternProperties has a bad regular expression (at {node.path[-200:]})")
        root = Node("#")
        root.update({"allOf": [schema.root], "$defs": schema.definitions})
        self._validator = _Validator(root)

    def fault_in(self, text: bytes) -> Place | None:
        """The keyword that `text` breaks; of several, always the same. Raises RecursionError if too deep."""
        try:
            document = json.loads(text)
        except ValueError:  # Python reads no integer of over 4,300 digits.
            return Place("type", "#")
        return min(map(_place_of, self._validator.iter_errors(document)), default=None)


def _place_of(error: ValidationError) -> Place:
    assert isinstance(error.schema, Node)
    return error.schema.place(str(error.validator))


def _is_regex(text: str) -> bool:
    try:
        re.compile(text)
    except (re.error, OverflowError):
        return False
    return True


@cache
def _pattern_test(pattern: str) -> _TextTest | None:
    """Python's engine has lookaround, and llguidance's has Unicode's properties, as in \\p{L}."""
    # JavaScript writes (?<name>...) and \k<name> for a named group.
    translated = re.sub(r"\\k<(\w+)>", r"(?P=\1)", re.sub(r"\(\?<(?=\w)", "(?P<", pattern))
    if not _RUST_CLASS.search(pattern) and _is_regex(translated):
        return re.compile(translated).search
    schema: Json = {"pattern": pattern}
    if (substitute := substitute_pattern(schema)) and substitute.sufficient:
        schema = {"allOf": substitute.conditions}
    return partial(probes.accepts, probes.matcher_for(schema)) if probes.compiles(schema) else None


@cache
def _format_test(name: str) -> _TextTest:
    """Tests a format as the grammar defines it, since jsonschema's tests depend on what else is installed."""
    if definition := formats.definition_of(name):
        return partial(probes.accepts, probes.matcher_for(definition))
    return _is_regex if name == "regex" else lambda text: True


def _pattern(_: object, pattern: str, value: Any, schema: object) -> Iterator[ValidationError]:
    if isinstance(value, str) and not ((test := _pattern_test(pattern)) and test(value)):
        yield ValidationError("pattern")


def _format(_: object, name: str, value: Any, schema: object) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _format_test(name)(value):
        yield ValidationError("format")


def _multiple_of(_: object, step: float, value: Any, schema: object) -> Iterator[ValidationError]:
    """Tests in decimal, as the grammar does. In floats, 0.07 is no multiple of 0.01."""
    if type(value) in (int, float) and (value - value != 0 or Fraction(repr(value)) % Fraction(repr(step))):
        yield ValidationError("multipleOf")  # The first test finds infinity, which is what 1e999 reads as.


_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator, {"pattern": _pattern, "format": _format, "multipleOf": _multiple_of}
)
