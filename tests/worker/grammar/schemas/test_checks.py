"""Keywords that no grammar holds: checked in a strict schema, and reported in a lenient one."""

import json
from functools import partial

import pytest
from llguidance import LLParserLimits

from shoal.common.errors import Code, RequestError
from shoal.v1 import inference_pb2 as pb
from shoal.worker.grammar.sandbox import matchers
from tests.worker.grammar.walking import STOP, allowed_ids, as_lark, as_tag, as_tools, position_after, schema

UNIQUE = {"type": "array", "uniqueItems": True}
TAGS = {"type": "object", "properties": {"tags": UNIQUE}}
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


async def mismatch(walker, constraint, text):
    with pytest.raises(RequestError) as failure:
        await walker.accepts(constraint, text)
    assert (failure.value.code, failure.value.reason) == (Code.FAILED_PRECONDITION, "SCHEMA_MISMATCH")
    return str(failure.value)


@pytest.mark.parametrize(
    ("value", "good", "bad", "place"),
    [
        (TAGS, {"tags": [1, True]}, {"tags": ["secret", "secret"]}, "uniqueItems at #/properties/tags"),
        ({"additionalProperties": UNIQUE}, {}, {"secret": [1, 1.0]}, "uniqueItems at #/additionalProperties"),
        (
            {"$ref": "#/definitions/u", "definitions": {"u": UNIQUE}},
            [],
            [1, 1],
            "uniqueItems at #/definitions/u",
        ),
        ({"contains": {"format": "date"}}, [1], ["2023-02-29"], "contains at #"),
        ({"not": {"pattern": r"^\p{Lu}"}}, "é", "É", "not at #"),
        ({"if": {"pattern": "a"}, "then": {"maxLength": 1}}, "bb", "ab", "maxLength at #/then"),
        ({"pattern": r"^(?<x>.)\k<x>\b"}, "aa", "ab", "pattern at #"),
        ({"oneOf": [{"pattern": "a"}, {"pattern": "b"}]}, "a", "ab", "oneOf at #"),
        ({"properties": {"a": {}, "b": {}}, "maxProperties": 1}, {"b": 1}, {"a": 1, "b": 1}, "maxProperties"),
        (
            {"patternProperties": {"^a": UNIQUE, "b$": False}},
            {"a": []},
            {"b": 1},
            "false at #/patternProperties",
        ),
        (UNIQUE | {"items": {"multipleOf": 0.01}}, [0.07], [0.07, 0.07], "uniqueItems"),
        (UNIQUE | {"items": {"pattern": "^[[:alpha:]]+$"}}, ["ab"], ["ab", "ab"], "uniqueItems"),
        (UNIQUE | {"items": {"pattern": "^[a-z&&[^x]]$"}}, ["a"], ["a", "a"], "uniqueItems"),
        ({"format": "regex"}, "a+", "(a", "format at #"),
        ({"enum": ["a", "b\x01c"]}, "a", "bc", "enum at #"),
        ({"pattern": r"^(a|b\x01c)$"}, "a", "bc", "pattern at #"),
    ],
)
async def test_a_finished_document_is_checked_wherever_a_schema_can_stand(smol, value, good, bad, place):
    forms = [(schema, "%s"), (as_lark, "%s"), (as_tag, "so <f>%s</f>")]
    for wrap, form in [*forms, (lambda value: as_tools(lenient=False, f=value), "f(%s)")]:
        assert await smol.accepts(wrap(value), form % json.dumps(good, ensure_ascii=False))
        message = await mismatch(smol, wrap(value), form % json.dumps(bad, ensure_ascii=False))
        assert place in message
        assert "secret" not in message


async def test_a_name_that_is_written_twice_counts_once(smol):
    await mismatch(smol, schema({"type": "object", "minProperties": 2}), '{"a": 1, "a": 2}')


async def test_a_bad_call_fails_as_soon_as_its_arguments_are_complete(smol):
    tools = as_tools(lenient=False, tag=TAGS, count=COUNT)
    before = 'tag({"tags": [1]})count({"n": 1})tag({"tags": [2, 2]'
    assert allowed_ids(await smol.grammars.get(tools), smol.encode(before))
    assert 'the call to tool "tag" breaks uniqueItems' in await mismatch(smol, tools, before + "}")


async def test_looking_ahead_stops_at_a_mismatch_and_moves_nothing(smol):
    position = position_after(await smol.grammars.get(schema(UNIQUE)), smol.encode("[1,"))
    assert len(position.allowed_ahead(smol.encode("2]"))) == 2
    assert len(position.allowed_ahead(smol.encode("1]"))) == 1
    position.advance(smol.encode("1]"))
    with pytest.raises(RequestError, match="uniqueItems"):
        position.allowed()


async def test_an_invalid_number_may_not_stop_while_it_can_go_on(smol):
    odd = schema({"type": "integer", "minimum": 0, "maximum": 99, "not": {"multipleOf": 2}})
    grammar = await smol.grammars.get(odd)
    assert STOP not in allowed_ids(grammar, smol.encode("2"))
    assert STOP in allowed_ids(grammar, smol.encode("21"))
    await mismatch(smol, odd, "22")
    named_stop = pb.Constraint(ebnf=f"start: %json {odd.json_schema} <|im_end|>")
    assert STOP in allowed_ids(await smol.grammars.get(named_stop), smol.encode("21"))
    await mismatch(smol, named_stop, "22")


async def test_a_check_that_recurses_for_ever_is_too_costly(smol):
    grammar = await smol.grammars.get(schema({"type": "null", "not": {"$ref": "#"}}))
    with pytest.raises(RequestError, match="nests too deeply"):
        allowed_ids(grammar, smol.encode("null"))


async def test_only_a_grammar_for_tools_can_be_lenient(smol):
    for wrap, text in [(schema, "[1, 1]"), (as_lark, "[1, 1]"), (as_tag, "<f>[1, 1]")]:
        await mismatch(smol, wrap(UNIQUE | {"x-guidance": {"lenient": True, "tool": "f"}}), text)


@pytest.mark.parametrize(
    ("parameter", "unenforced"),
    [
        (UNIQUE, "uniqueItems at #/properties/q"),
        ({"pattern": "a(?=b)"}, "pattern at #/properties/q"),
        ({"pattern": "(a"}, "pattern at #/properties/q"),
        ({"type": "any"}, "type at #/properties/q"),
        ({"$ref": "http://["}, "$ref at #/properties/q"),
        ({"$ref": "#/missing"}, "$ref at #/properties/q"),
        ({"const": 2**60}, "const at #/properties/q"),
        ("string", "the schema at #/properties/q"),
    ],
)
async def test_a_lenient_tool_loses_only_the_keyword_that_cannot_be_enforced(smol, parameter, unenforced):
    tools = as_tools(search=COUNT | {"properties": COUNT["properties"] | {"q": parameter}}, count=COUNT)
    grammar = await smol.grammars.get(tools)
    assert (grammar.unenforced, grammar.checks) == ((f'tool "search": {unenforced}',), {})
    assert await smol.accepts(tools, 'search({"n": 1, "q": [1, 1]})')
    assert not await smol.accepts(tools, 'search({"n": "1"})')


@pytest.mark.parametrize("parameter", [{"type": "string"}, {"type": "string", "enum": ["a"]}])
async def test_openapis_nullable_admits_null_in_a_lenient_tool_only(smol, parameter):
    nullable = {"properties": {"q": parameter | {"nullable": True}}}
    assert await smol.accepts(as_tools(f=nullable), 'f({"q": null})f({"q": "a"})')
    assert not await smol.accepts(as_tools(f=nullable), 'f({"q": 1})')
    assert not await smol.accepts(as_tools(lenient=False, f=nullable), 'f({"q": null})')


@pytest.mark.parametrize("hopeless", [{"type": "array", "minItems": 3, "maxItems": 2}, {"not": {}}])
async def test_a_lenient_tool_that_cannot_be_compiled_takes_any_object(smol, hopeless):
    tools = as_tools(odd=hopeless, count=COUNT)
    assert (await smol.grammars.get(tools)).unenforced == ('tool "odd": the whole schema at #',)
    assert await smol.accepts(tools, 'odd({"x": 1})count({"n": 1})')
    assert not await smol.accepts(tools, "odd(1)")
    assert not await smol.accepts(tools, "count({})")


async def test_when_lenient_tools_are_too_much_together_the_largest_gives_way(smol, monkeypatch):
    monkeypatch.setattr(matchers, "LLParserLimits", partial(LLParserLimits, max_grammar_size=1000))
    large = {"properties": {f"p{number}": {"const": number} for number in range(300)}}
    large["required"] = list(large["properties"])
    grammar = await smol.grammars.get(as_tools(count=COUNT, large=large))
    assert grammar.unenforced == ('tool "large": the whole schema at #',)


async def test_the_report_is_bounded(smol):
    many = {"properties": {f"{'long' * 100}{number}": UNIQUE for number in range(100)}}
    unenforced = (await smol.grammars.get(as_tools(many=many))).unenforced
    assert (len(unenforced), unenforced[-1]) == (16, "and 85 more")
    assert max(map(len, unenforced)) < 200
