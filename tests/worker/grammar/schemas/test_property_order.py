"""A tool that is not strict takes its optional arguments in any order."""

import json
from itertools import permutations

import pytest

from tests.worker.grammar.walking import as_tools

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def closed(required, **properties):
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def call(arguments):
    return f"f({json.dumps(arguments, ensure_ascii=False)})"


READ = closed(["path"], path=TEXT, offset=NUMBER, limit=NUMBER)
BACKWARDS = {"path": "a", "limit": 1, "offset": 2}


async def test_optional_arguments_follow_the_required_ones_in_any_order(smol):
    optional = {"a.b": 1, "a": 2, "größe ($)": 3}
    tools = as_tools(f=closed(["path"], path=TEXT, **dict.fromkeys(optional, NUMBER)))
    for count in range(4):
        for order in permutations(optional.items(), count):
            assert await smol.accepts(tools, call({"path": "x", **dict(order)}))
    for bad in [{"a": 1}, {"path": "x", "a": "1"}, {"path": "x", "axb": 1}, {"path": "x", "aa": 1}]:
        assert not await smol.accepts(tools, call(bad))


@pytest.mark.parametrize(
    ("outer", "arguments"),
    [
        (closed([], read=READ), {"read": BACKWARDS}),
        (closed([], reads={"type": "array", "items": READ}), {"reads": [BACKWARDS]}),
        (closed([], read={"anyOf": [READ, {"type": "null"}]}), {"read": BACKWARDS}),
        (closed([], read={"$ref": "#/$defs/read"}) | {"$defs": {"read": READ}}, {"read": BACKWARDS}),
        ({"additionalProperties": READ}, {"x": BACKWARDS}),
        (READ | {"additionalProperties": True}, {"path": "a", "other": 0, "limit": 1, "offset": 2}),
    ],
)
async def test_the_order_is_free_at_every_depth(smol, outer, arguments):
    assert await smol.accepts(as_tools(f=outer), call(arguments))
    assert not await smol.accepts(as_tools(f=outer), call(arguments).replace('"limit": 1', '"limit": "1"'))


async def test_an_optional_argument_that_is_listed_first_may_come_first_or_last(smol):
    nested, first, last = TEXT, "x", "x"
    for _ in range(20):
        nested = closed(["inner"], limit=NUMBER, inner=nested)
        first, last = {"limit": 1, "inner": first}, {"inner": last, "limit": 1}
    assert await smol.accepts(as_tools(f=nested), call(first) + call(last))


async def test_a_model_that_repeats_an_argument_must_still_end_the_call(smol):
    assert not await smol.accepts(as_tools(f=READ), 'f({"path": "a", "limit": 1, "limit": 1, "limit": 1})')


async def test_a_strict_tool_keeps_the_order_of_its_schema(smol):
    assert not await smol.accepts(as_tools(lenient=False, f=READ), call(BACKWARDS))


async def test_an_object_that_cannot_be_freed_is_still_enforced(smol):
    both = {"$ref": "#/$defs/read", "required": ["limit"], "properties": {"offset": {"minimum": 5}}}
    tools = as_tools(f=both | {"$defs": {"read": READ}})
    assert (await smol.grammars.get(tools)).unenforced == ()
    assert await smol.accepts(tools, call({"path": "a", "offset": 5, "limit": 1}))
    assert not await smol.accepts(tools, call({"path": "a", "offset": 4, "limit": 1}))


@pytest.mark.parametrize(("count", "is_free"), [(64, True), (65, False), (300, False)])
async def test_an_object_with_very_many_optional_arguments_keeps_its_order(smol, count, is_free):
    tools = as_tools(f=closed([], **{f"p{index}": NUMBER for index in range(count)}))
    assert await smol.accepts(tools, call({"p1": 1, "p2": 2}))
    assert not await smol.accepts(tools, call({"p1": "1"}))
    assert await smol.accepts(tools, call({"p2": 2, "p1": 1})) == is_free
