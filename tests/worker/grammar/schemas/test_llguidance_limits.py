import json

import jsonschema
import pytest

from shoal.common.errors import Code, RequestError
from shoal.v1 import inference_pb2 as pb
from tests.worker.grammar.walking import as_lark, as_tag, schema

LISTED = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
DATE = {"type": "string", "format": "date"}


@pytest.mark.parametrize(
    "value",
    [
        LISTED,
        True,
        DATE,
        {"type": "string", "pattern": "^[a-f]{2}-\\d+$", "maxLength": 6},
        {"type": "number", "exclusiveMinimum": 0.1, "exclusiveMaximum": 0.3},
        {"type": "integer", "minimum": -7, "maximum": 2**63 - 1, "multipleOf": 3},
        {"enum": ["<|im_end|>", "日本語 🐟", 'a "quote"\n', None, 1.5, {"title": [1]}]},
        {"type": "array", "items": {"$ref": "#"}, "maxItems": 2, "uniqueItems": False},
        {"type": "object", "properties": {"title": {"type": "null"}}, "required": ["title"]},
    ],
)
async def test_whatever_stops_is_valid(smol, value):
    for text in await smol.texts(schema(value)):
        jsonschema.validate(json.loads(text), value, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("value", "good", "bad"),
    [
        (LISTED, '{"a": 1, "b": "x"}', '{"a": 1, "\\u0061": "x"}'),
        (LISTED, '{\n    "a": 1\n}', '{\n\n"a": 1}'),
        (LISTED, '{ "a": 1}', "{" + " " * 40 + '"a": 1}'),
        (LISTED | {"x-guidance": {"whitespace_pattern": r"\s+"}}, '{"a": 1}', '{"a":\n\n\n1}'),
        (LISTED | {"x-guidance": {"key_separator": "="}}, '{"a":1}', '{"a"=1}'),
        (LISTED | {"x-guidance": {"whitespace_flexible": False}}, '{"a":1}', '{"a": 1}'),
        (DATE, '"2024-02-29"', '"2023-02-29"'),
        (DATE, '"2000-02-29"', '"1900-02-29"'),
        (DATE, '"0001-12-31"', '"0000-01-01"'),
        ({"format": "date-time"}, '"2024-01-31T10:00:59Z"', '"2024-01-31T10:00:60Z"'),
        ({"format": "time"}, '"10:00:59+02:00"', '"10:00:60Z"'),
        ({"format": "hostname"}, '"a.example"', '"' + "a." * 130 + 'a"'),
        ({"$ref": "#/kept/0", "kept": [DATE]}, '"2023-02-28"', '"2023-02-29"'),
        ({"type": "number", "exclusiveMinimum": 1}, "1.001", "1.00000000000000000001"),
        ({"type": "number", "exclusiveMaximum": 1}, "0.90", "0.99999999999999999999"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.001}, "0.0001", "0"),
        ({"type": "integer", "maximum": 2**63 - 1}, "12", str(2**63)),
    ],
)
async def test_invalid_values_are_refused_wherever_a_schema_can_stand(smol, value, good, bad):
    for wrap, form in [(schema, "{}"), (as_lark, "{}"), (as_tag, "so <f>{}</f>")]:
        assert await smol.accepts(wrap(value), form.format(good))
        assert not await smol.accepts(wrap(value), form.format(bad))


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ({"type": "fish", "x-guidance": {"lenient": True}}, "type"),
        ({"properties": {"a": {"required": True}}}, "required must be a list of names (at #/properties/a)"),
        ({"properties": {"a": "string"}}, "#/properties/a"),
        ({"type": "string", "pattern": "(a"}, "pattern"),
        ({"$dynamicRef": "#node"}, "$dynamicRef"),
        ({"not": {"$ref": "http://127.0.0.1:9/other.json"}}, "$ref leads outside"),
        ({"$ref": "#/$defs/missing"}, "$ref"),
        ({"$ref": "other.json"}, "$ref"),
        ({"properties": {"id": {"const": 2**53 + 1}}}, "#/properties/id"),
        ({"minimum": 2**53 + 1}, "minimum"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "not": {"const": 2}}, "const"),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "prefixItems": [], "items": {}},
            "prefixItems",
        ),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"type": "array", "minItems": 3, "maxItems": 2}}}, "minItems"),
        ({"$schema": "http://json-schema.org/draft-03/schema#", "divisibleBy": 2}, "$schema"),
        ({"type": "array", "minItems": 3, "maxItems": 2}, "minItems"),
    ],
)
async def test_what_cannot_be_enforced_is_refused_by_name(smol, value, named):
    for wrap in (schema, as_lark, as_tag):
        with pytest.raises(RequestError) as refusal:
            await smol.grammars.get(wrap(value))
        assert refusal.value.code == Code.INVALID_ARGUMENT
        field, _, reason = str(refusal.value).partition(" cannot be enforced: ")
        assert field.startswith("constraint.")
        assert named in reason


async def test_a_schema_saved_with_a_bom_and_crlf_works(smol):
    text = "\ufeff" + json.dumps(LISTED, indent=2).replace("\n", "\r\n")
    assert await smol.accepts(pb.Constraint(json_schema=text), '{"a": 1}')
