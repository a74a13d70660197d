"""Keywords that llguidance lacks, and that the grammar holds all the same."""

import json

import jsonschema
import pytest

from tests.worker.grammar.walking import schema

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
PAIR = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
SHAPES = [
    {"properties": {"shape": {"const": "circle"}}, "required": ["radius"]},
    {"properties": {"shape": {"const": "square"}}, "required": ["side"]},
]


@pytest.mark.parametrize(
    ("value", "good", "bad"),
    [
        ({"propertyNames": {"const": "a"}}, [{}, {"a": 1}], [{"b": 1}]),
        (
            {"propertyNames": {"pattern": "^x"}, "additionalProperties": PAIR},
            [{"xy": {}}],
            [{"y": {}}, {"x": 1}],
        ),
        (PAIR | {"dependentRequired": {"b": ["a"]}}, [{}, {"a": 1}, {"a": 1, "b": 2}], [{"b": 2}]),
        (PAIR | DRAFT_7 | {"dependencies": {"a": {"required": ["b"]}}}, [{"a": 1, "b": 2}], [{"a": 1}]),
        (PAIR | {"not": {"required": ["a", "b"]}}, [{"a": 1}, {"b": 2}], [{"a": 1, "b": 2}]),
        ({"not": {"enum": ["no", "n.t", "", 2]}}, ["n", "nor", "nut", 1, 2.5, None], ["no", "n.t", "", 2]),
        ({"not": {"type": ["null", "number"]}}, ["a", []], [None, 1]),
        (
            PAIR | {"if": {"properties": {"a": {"minimum": 5}}}, "then": {"required": ["b"]}},
            [{"a": 4}, {"a": 5, "b": 0}],
            [{"a": 5}, {}],
        ),
        (
            PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"a": 1}, {"b": 2}],
            [{"a": 1, "b": 2}],
        ),
        ({"oneOf": SHAPES}, [{"shape": "square", "side": 1}], [{"radius": 1, "side": 1}, 3]),
        ({"oneOf": [{"maximum": 5}, {"minimum": 3}]}, [2, 6], [4, "a"]),
        ({"items": {"enum": list("abcde")}, "uniqueItems": True}, [[], list("edcba")], [list("aba")]),
        ({"items": {"enum": list(range(50))}, "uniqueItems": True, "maxItems": 2}, [[7, 3]], [[7, 7]]),
        ({"allOf": [PAIR], "unevaluatedProperties": False}, [{"a": 1}], [{"c": 1}]),
        ({"prefixItems": [{}], "unevaluatedItems": False}, [[1]], [[1, 2]]),
        ({"pattern": r"^(?=.*\d)(?=.*[A-Z])(?!.*\s).{3,}$"}, ["aB1"], ["ab1", "aBc", "a B1"]),
        ({"pattern": r"^(?!\s*$)(?!-)(?!.*/$).+"}, ["a-/b"], [" ", "-a", "a/"]),
        ({"format": "json-pointer"}, ["/a/~0"], ["a"]),
        ({"type": "string", "format": "colour", "required": True}, ["red"], [1]),
        (
            DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False},
            [2],
            [1],
        ),
        (
            {"$id": "http://a/b", "$ref": "c#n", "$defs": {"c": {"$id": "c", "$anchor": "n", **PAIR}}},
            [{}],
            [1],
        ),
    ],
)
async def test_the_grammar_alone_tells_valid_from_invalid(smol, value, good, bad):
    assert not (await smol.grammars.get(schema(value))).checks
    for document in good:
        jsonschema.validators.validator_for(value)(value).validate(document)
        assert await smol.accepts(schema(value), json.dumps(document))
    for document in bad:
        assert not await smol.accepts(schema(value), json.dumps(document))


@pytest.mark.parametrize("named", [DRAFT_4, {"$schema": "http://example.com/mine"}])
async def test_a_keyword_is_enforced_whatever_draft_is_named(smol, named):
    assert await smol.texts(schema(named | {"const": 2}), count=1) == ["2"]
