"""A tool's schema is enforced in the notations that are not JSON."""

import json
import random

import jsonschema
import numpy as np
import pytest

from scripts.check_chat_template import read_reply
from shoal.common.errors import RequestError
from shoal.tokenizer.chat.tool_formats import TOOL_FORMATS
from shoal.v1 import inference_pb2 as pb
from shoal.worker.grammar.sandbox.matchers import compile_constraint
from shoal.worker.grammar.sandbox.positions import Position
from tests.tokenizer.chat.format_templates import check_of
from tests.tokenizer.chat.templates import chat

FORMATS = ["qwen-xml", "glm", "gemma4", "lfm2"]
TREE = {"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}
PAIR = {"type": "array", "prefixItems": [{"type": "integer"}, {"const": "a"}], "minItems": 1, "maxItems": 3}
SIZE = {"type": "object", "properties": {"w": {"type": "integer"}}, "required": ["w"]}
# A schema, values that it allows, and values that it does not.
CASES = [
    ({"type": "integer", "minimum": 3}, [3, 40], [2, 3.5, "many"]),
    ({"type": "string", "enum": ["a", "a b"]}, ["a", "a b"], ["b", "a "]),
    ({"type": "string", "pattern": "^a+$|b", "maxLength": 3}, ["aa", "xbx"], ["ax", "aaaa"]),
    ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29"]),
    ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, [True, None], [1, "no"]),
    (PAIR, [[1], [1, "a", {}]], [[], ["a"], [1, "b"], [1, "a", 1, 1]]),
    (SIZE | {"additionalProperties": {"type": "null"}}, [{"w": 1, "h": None}], [{}, {"w": 1, "h": 1}]),
    ({"allOf": [SIZE, {"properties": {"w": {"maximum": 5}}}]}, [{"w": 5}], [{"w": 6}]),
    ({"$ref": "#/$defs/tree"}, [{"children": [{"children": []}]}], [{"children": [{"children": 1}]}]),
]


def reply_for(name, properties, required=(), strict=False):
    parameters = {"properties": properties, "required": list(required), "$defs": {"tree": TREE}}
    tool = pb.Tool(name="f", parameters=json.dumps(parameters), strict=strict)
    choice = {"mode": pb.TOOL_MODE_REQUIRED, "max_calls": 1}
    request = chat(tools=[tool], tool_choice=choice, template_arguments='{"enable_thinking": false}')
    return check_of(name).template.render(request).reply


def accepts(name, reply, arguments, markup_is_special=True):
    return check_of(name, markup_is_special).accepts(reply, TOOL_FORMATS[name].write("f", arguments))


@pytest.mark.parametrize("name", FORMATS)
def test_the_grammar_allows_only_what_the_schema_does(name):
    for schema, good, bad in CASES:
        reply = reply_for(name, {"x": schema}, ["x"])  # The tool is not strict, so only the grammar acts.
        assert [value for value in good + bad if accepts(name, reply, {"x": value})] == good, schema


@pytest.mark.parametrize("name", FORMATS)
def test_arguments_come_in_any_order_but_each_once_and_the_required_always(name):
    reply = reply_for(name, {key: {"type": "integer"} for key in "abc"}, ["b"])
    tried = ["b", "ab", "cba", "", "ac", "bd"]
    assert [keys for keys in tried if accepts(name, reply, dict.fromkeys(keys, 1))] == ["b", "ab", "cba"]
    text = TOOL_FORMATS[name].write("f", {"b": 1, "Q": 1})
    assert not check_of(name).accepts(reply, text.replace("Q", "b"))


@pytest.mark.parametrize("name", FORMATS[:3])
def test_what_the_grammar_leaves_out_is_reported_or_if_strict_checked(name):
    properties = {"x": {"type": "string", "format": "ipv4"}}
    grammar = compile_constraint(check_of(name).vocabulary, reply_for(name, properties).constraint, False)
    assert grammar.unenforced == ('tool "f": format at #/properties/x',)
    strict = reply_for(name, properties, strict=True)
    assert accepts(name, strict, {"x": "10.0.0.1"})
    with pytest.raises(RequestError, match='the call to tool "f" breaks format at #/properties/x'):
        accepts(name, strict, {"x": "ten"})


def test_a_required_name_that_the_notation_cannot_write_is_refused_only_if_strict():
    properties = {"a>b": {"type": "string"}}
    assert accepts("qwen-xml", reply_for("qwen-xml", properties, properties), {})
    with pytest.raises(RequestError, match=r'chat\.tools cannot be enforced: .*can write no value.*tool "f"'):
        accepts("qwen-xml", reply_for("qwen-xml", properties, properties, strict=True), {})


def walk(check, grammar, chance, limit=400):
    """The text of a seeded random walk that favours punctuation, or None if it does not stop."""
    position, tokens = Position(grammar), []
    closers = {*check.encode("\"']}),\n"), *check.tokenizer.get_added_vocab().values()}
    while len(tokens) < limit:
        allowed = np.flatnonzero(np.unpackbits(position.allowed().view(np.uint8), bitorder="little")).tolist()
        if check.tokenizer.eos_token_id in allowed:
            return check.tokenizer.decode(tokens)
        closing = sorted(closers.intersection(allowed))
        tokens.append(chance.choice(closing if closing and chance.random() < 0.4 else allowed))
        position.advance(tokens[-1:])
    return None


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_the_grammar_lets_stop_is_read_as_a_valid_call(name):
    properties = {f"x{index}": schema for index, (schema, _, _) in enumerate(CASES)} | {"any": {}}
    reply, check = reply_for(name, properties, ["any"]), check_of(name)
    grammar = compile_constraint(check.vocabulary, reply.constraint, private=False)
    texts = list(filter(None, (walk(check, grammar, random.Random(seed)) for seed in range(12))))
    assert texts
    for text in texts:
        rest, _, ((_, arguments),) = read_reply(reply, [text])
        assert not rest.strip()
        jsonschema.validate(
            arguments, {"properties": properties, "required": ["any"], "$defs": {"tree": TREE}}
        )
