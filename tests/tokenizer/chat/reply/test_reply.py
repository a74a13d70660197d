import json
import random
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.common.errors import RequestError
from shoal.tokenizer.chat.reply.spec import ReplySpec
from shoal.tokenizer.chat.tool_formats import HERMES, HERMES_LIST
from shoal.v1 import inference_pb2 as pb
from tests.tokenizer.chat.templates import CITY, DEEPSEEK, LLAMA, QWEN, TOOLS, chat, chat_template, tokenizer
from tests.worker.grammar.walking import Walker, schema

REQUIRED = pb.TOOL_MODE_REQUIRED
NO_THINKING = '{"enable_thinking": false}'
ARGUMENTS = r'{"city": "東京 \"}\" \\ </tool_call> {"}'
WEATHER = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
TIME = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
BARE_WEATHER = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'
BARE_TIME = '{"name": "time", "parameters": {}}'
BOTH = [("weather", ARGUMENTS), ("time", "{}")]


class Read(NamedTuple):
    text: str = ""
    reasoning: str = ""
    calls: list[tuple[str, str]] = []  # noqa: RUF012
    called: bool = False


def form(template, arguments="", **choice) -> ReplySpec:
    request = chat(tools=TOOLS, tool_choice=pb.ToolChoice(**choice), template_arguments=arguments)
    return chat_template(template).render(request).reply


def read_pieces(reply, pieces):
    parser = reply.parser()
    parts = [*map(parser.feed, pieces), parser.feed("", final=True)]
    calls = []
    for piece in (piece for part in parts for piece in part.tool_calls):
        is_first = piece.index == len(calls)
        assert bool(piece.id) == bool(piece.name) == is_first
        calls += [(piece.name, "")] * is_first
        calls[piece.index] = (calls[piece.index][0], calls[piece.index][1] + piece.arguments)
    return Read("".join(p.text for p in parts), "".join(p.reasoning for p in parts), calls, parser.called)


def read(reply, text):
    """Reads `text` whole, by characters and cut at random, which must all agree."""
    whole = read_pieces(reply, [text])
    cuts = sorted(random.Random(text).choices(range(len(text) + 1), k=6))
    assert read_pieces(reply, text) == whole
    assert read_pieces(reply, [text[a:b] for a, b in pairwise([0, *cuts, len(text)])]) == whole
    return whole


@pytest.mark.parametrize("choice", [{}, {"max_calls": 5}], ids=["free", "enforced"])
@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        ("", f"{WEATHER}\n{TIME}", Read("", "", BOTH, True)),
        ("", f"Is 1 < 2? {TIME}\n", Read("Is 1 < 2? ", "", BOTH[1:], True)),
        (QWEN, f"<think>{TIME}</think>\n\n{WEATHER}", Read("", TIME, BOTH[:1], True)),
        (LLAMA, f"<|python_tag|>{BARE_WEATHER}; {BARE_TIME}", Read("", "", BOTH, True)),
        (LLAMA, BARE_TIME, Read("", "", BOTH[1:], True)),
        (LLAMA, f"Like {BARE_TIME}", Read(f"Like {BARE_TIME}")),
        (LLAMA, ' {"name": "Ann"}', Read(' {"name": "Ann"}')),
    ],
)
def test_calls_are_read_however_they_are_split(template, text, expected, choice):
    assert read(form(template, **choice), text) == expected


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name":"time"}</tool_call>',
        '<tool_call> {"arguments": "{}", "name": "time"}',
        '<tool_call>{"type": "function", "name": "time", "parameters": null}\n</tool',
    ],
)
def test_a_model_left_free_may_vary_the_form(text):
    assert read(form(""), text) == Read(calls=[("time", "{}")], called=True)


@pytest.mark.parametrize(
    "text",
    [
        " <tool_ca",
        "<tool_call>\nsorry",
        WEATHER[:60],
        TIME.replace("time", "news"),
        TIME.replace("{}", "{'a': 1}"),
        TIME.replace("{}", "[]"),
        TIME.replace("{}", '{"a": NaN}'),
        TIME.replace("{}", '{"a": "\\ud800"}'),
        TIME.replace("{}", '{}, "city": "Oslo"'),
    ],
)
def test_what_is_not_a_call_stays_text(text):
    assert read(form(""), text) == Read(text)


def form_in(tool_format, **choice) -> ReplySpec:
    reply = form("", **choice)
    return replace(reply, tool_format=tool_format).with_tools(reply.policy)


IN_A_LIST = HERMES_LIST.write_all((name, json.loads(arguments)) for name, arguments in BOTH)
ON_LINES = IN_A_LIST.replace("[{", "[\n{").replace("}, {", "},\n  {").replace("}]", "}\n]")


@pytest.mark.parametrize("tool_format", [HERMES, HERMES_LIST], ids=["hermes", "listed"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (IN_A_LIST, Read("", "", BOTH, True)),
        (f"Well. {ON_LINES}\n", Read("Well. ", "", BOTH, True)),
        (IN_A_LIST.replace("}]", "}"), Read("", "", BOTH, True)),
        (IN_A_LIST.removesuffix("]</tool_call>"), Read("", "", BOTH, True)),
        (TIME, Read("", "", BOTH[1:], True)),
        ("<tool_call>[]</tool_call>\n", Read()),
        ("<tool_call>[ ]</tool_call>Hi", Read("Hi")),
        ("<tool_call>[1]</tool_call>", Read("<tool_call>[1]</tool_call>")),
    ],
)
def test_a_free_model_may_list_its_calls(tool_format, text, expected):
    assert read(form_in(tool_format), text) == expected


async def test_the_grammar_of_listed_calls(walker_for):
    one, none = HERMES_LIST.write("time", {}), "<tool_call>[]</tool_call>"
    replies = {"Hi", none, one, f"Well. {one}", IN_A_LIST, ON_LINES, TIME, one + one}
    for choice, expected in [
        ({"mode": REQUIRED}, {one, IN_A_LIST, ON_LINES}),
        ({"max_calls": 1, "names": ["time"]}, {"Hi", none, one, f"Well. {one}"}),
    ]:
        reply = form_in(HERMES_LIST, **choice)
        assert {text for text in replies if await walker_for("").accepts(reply.constraint, text)} == expected
    assert read(form_in(HERMES_LIST, mode=REQUIRED), ON_LINES) == Read("", "", BOTH, True)


def test_enforced_arguments_stream_and_a_cut_call_does_not_count():
    parser = form("", mode=REQUIRED).parser()
    (first,) = parser.feed('<tool_call>\n{"name": "weather", "arguments": {"ci').tool_calls
    (second,) = parser.feed("ty", final=True).tool_calls
    assert (first.name, first.arguments, second.arguments) == ("weather", '{"ci', "ty")
    assert not parser.called


FRAGMENTS = [
    *(WEATHER, TIME, BARE_TIME, "<tool_call>", "</tool_call>", "<|python_tag|>", "<think>", "</think>"),
    *('{"name": "time", "arguments": {', '"name"', *'{}"\\<; \na'),
]


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8), st.sampled_from([QWEN, LLAMA]), st.booleans())
def test_any_split_gives_the_same_result_and_loses_nothing(fragments, template, enforced):
    text = "".join(fragments)
    result = read(form(template, **{"max_calls": 9} if enforced else {}), text)
    if not result.calls and "think>" not in text:
        assert result.text + result.reasoning == text


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        (QWEN, "\n<think>a </t b</think>\n\nc </think>", Read("c </think>", "a </t b")),
        (QWEN, " <thing> <think>", Read(" <thing> <think>")),
        (QWEN, "<think>cut </thi", Read("", "cut </thi")),
        (DEEPSEEK, "a</think> b", Read("b", "a")),
        ("", "<think>a</think>", Read("<think>a</think>")),
    ],
)
def test_reasoning_is_split_from_the_answer(template, text, expected):
    assert read(chat_template(template).render(chat()).reply, text) == expected


def test_reasoning_tokens_include_the_markers():
    parser = form(QWEN).parser()
    flags = [parser.feed(token) and parser.reasoning for token in ("<think>", "a", "", "</think>", "\n", "b")]
    assert flags == [True] * 4 + [False] * 2


def test_constrained_text_is_passed_on_untouched():
    reply = form(QWEN, mode=pb.TOOL_MODE_NONE)
    later = reply.with_constraint(pb.Constraint(regex=".*"))
    assert later.constraint == pb.Constraint(regex=".*", after_reasoning=True)
    assert read(later, f"<think>a</think> {TIME}") == Read(f" {TIME}", "a")

    insisting = reply.with_constraint(pb.Constraint(regex=".*", after_reasoning=True))
    assert read(insisting, f"a</think> {TIME}") == Read(f" {TIME}", "a")

    at_once = reply.with_constraint(pb.Constraint(regex=".*", after_reasoning=False))
    assert read(at_once, f"<think>a</think>{TIME}") == Read(f"<think>a</think>{TIME}")


@pytest.mark.parametrize(
    ("template", "choice", "constraint", "message"),
    [
        ("", {}, pb.Constraint(regex="a"), "cannot be told apart"),
        (LLAMA, {}, schema({"properties": {"parameters": {}}}), "cannot be told apart"),
        ("", {"max_calls": 0}, pb.Constraint(regex="a", after_reasoning=True), "after_reasoning needs"),
    ],
)
def test_a_constraint_that_cannot_hold_is_refused(template, choice, constraint, message):
    with pytest.raises(RequestError, match=message):
        form(template, **choice).with_constraint(constraint)


def test_the_special_tokens_that_matter_are_shown():
    assert form(QWEN).visible_tokens == {"<think>", "</think>"}
    assert form(LLAMA).visible_tokens == {"<|python_tag|>"}
    named = pb.Constraint(ebnf='start: <file_sep> "a"')
    assert chat_template().plain_reply.with_constraint(named).visible_tokens == {"<file_sep>"}


@pytest.fixture(scope="module")
def walker_for(tmp_path_factory):
    @cache
    def make(template):
        folder = tmp_path_factory.mktemp("tokenizer")
        tokenizer(template).save_pretrained(folder)
        return Walker(folder)

    return make


@pytest.mark.parametrize("template", ["", QWEN, LLAMA], ids=["smol", "qwen", "llama"])
class TestTheGrammarOfAToolChoice:
    async def test_whatever_stops_is_the_calls_asked_for(self, walker_for, template):
        walker, reply = walker_for(template), form(template, NO_THINKING, mode=REQUIRED, max_calls=2)
        seen = set()
        for output in await walker.outputs(reply.constraint, count=24):
            result = read(reply, walker.tokenizer.decode(output, skip_special_tokens=False))
            assert (result.text, result.called) == ("", True)
            seen |= {len(result.calls), *(name for name, _ in result.calls)}
            for name, arguments in result.calls:
                expected = CITY | {"additionalProperties": False} if name == "weather" else {"const": {}}
                jsonschema.validate(json.loads(arguments), expected)
        assert seen == {1, 2, "weather", "time"}

    async def test_only_what_the_choice_allows_can_be_written(self, walker_for, template):
        weather, time = (BARE_WEATHER, f"<|python_tag|>{BARE_TIME}") if template == LLAMA else (WEATHER, TIME)
        two = f"{time}\n{weather}"
        if not template:
            weather, time = (HERMES_LIST.write(name, json.loads(arguments)) for name, arguments in BOTH)
            two = IN_A_LIST
        replies = {"text": "{ 1 < 2", "weather": weather, "time": time, "two": two}
        replies["invalid"] = weather.replace("city", "town")
        for choice, expected in [
            ({"mode": pb.TOOL_MODE_NONE}, {"text"}),
            ({"mode": REQUIRED}, {"weather", "time", "two"}),
            ({"names": ["time"]}, {"text", "time"}),
            ({"max_calls": 1}, {"text", "weather", "time"}),
        ]:
            grammar = form(template, NO_THINKING, **choice).constraint
            accepted = {k for k, text in replies.items() if await walker_for(template).accepts(grammar, text)}
            assert accepted == expected, choice


async def test_with_a_schema_the_reply_is_a_call_or_a_document(walker_for):
    reply, document = form_in(HERMES).with_constraint(schema({"type": "string"})), json.dumps(TIME)
    for text, good in [(TIME, True), (document, True), ("Hello", False), (document + TIME, False)]:
        assert await walker_for("").accepts(reply.constraint, text) == good
    assert read(reply, document) == Read(document)
    assert read(reply, TIME).called


TYPED = BARE_WEATHER.replace('{"name"', '{"type": "function", "name"')
PERSON = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


async def test_llamas_typed_call_is_a_call_under_the_grammar(walker_for):
    reply = form(LLAMA, max_calls=1)
    assert read(reply, TYPED) == Read(calls=BOTH[:1], called=True)
    for text, good in [(TYPED, True), (TYPED.replace("city", "town"), False), ('{"type": "function"}', True)]:
        assert await walker_for(LLAMA).accepts(reply.constraint, text) == good


@pytest.mark.parametrize(
    "answer", [PERSON, {"$defs": {"p": PERSON}, "$ref": "#/$defs/p"}, {"type": "object"}]
)
async def test_a_bare_call_and_a_document_are_never_taken_for_each_other(walker_for, answer):
    walker, reply = walker_for(LLAMA), form(LLAMA).with_constraint(schema(answer))
    documents = ['{"name": "Ann"}', '{\n  "name": "weather"\n}', '{"name":"weather","of":{"city":1}}']
    for text in documents:
        assert await walker.accepts(reply.constraint, text)
        assert read(reply, text) == Read(text)
    for text in (BARE_WEATHER, TYPED, f"<|python_tag|>{BARE_WEATHER}"):
        assert await walker.accepts(reply.constraint, text)
        assert read(reply, text) == Read(calls=BOTH[:1], called=True)
    assert not await walker.accepts(reply.constraint, BARE_WEATHER.replace("city", "town"))

    for output in await walker.outputs(reply.constraint, count=40):
        result = read(reply, walker.tokenizer.decode(output, skip_special_tokens=False))
        assert result.called != bool(result.text)
        for name, arguments in result.calls:
            jsonschema.validate(json.loads(arguments), CITY if name == "weather" else {"const": {}})
        if result.text:
            jsonschema.validate(json.loads(result.text), answer)


async def test_a_blank_line_may_part_the_reasoning_from_a_call_or_a_document(walker_for):
    reply = form(QWEN).with_constraint(schema(CITY))
    for text, expected in [(TIME, Read("", "a", BOTH[1:], True)), (ARGUMENTS, Read(ARGUMENTS, "a"))]:
        whole = f"<think>a</think>\n\n{text}"
        assert await walker_for(QWEN).accepts(reply.constraint, whole, reply.reasoning_end)
        assert read(reply, whole) == expected


async def test_beside_bare_calls_only_a_document_is_checked_against_the_answers_schema(walker_for):
    tags = {"properties": {"name": {"type": "string"}, "tags": {"uniqueItems": True}}, "required": ["name"]}
    walker, grammar = walker_for(LLAMA), form(LLAMA).with_constraint(schema(tags)).constraint
    for text in (BARE_WEATHER, '{"name": "time", "tags": [1, 2]}'):
        assert await walker.accepts(grammar, text)
    with pytest.raises(RequestError, match="uniqueItems"):
        await walker.accepts(grammar, '{"name": "time", "tags": [1, 1]}')


def test_a_model_that_never_thinks_has_its_document_as_text():
    reply = chat_template(QWEN).render(chat()).reply.with_constraint(schema({}))
    assert reply.reasoning_start == "<think>"
    assert read(reply, '{"a": "</think>"}') == Read('{"a": "</think>"}')
    assert read(reply, "<think>a</think>{}") == Read("{}", "a")
    assert not chat_template(DEEPSEEK).render(chat()).reply.with_constraint(schema({})).reasoning_start


def options_of(grammar):
    schemas = [json.loads(line.partition("%json ")[2]) for line in grammar.split("\n") if "%json " in line]
    return [each["x-guidance"] for each in schemas]


def test_a_caller_cannot_make_a_strict_schema_lenient():
    lenient = CITY | {"x-guidance": {"lenient": True, "tool": "other"}}
    tools = [pb.Tool(name=name, parameters=json.dumps(lenient), strict=name == "a") for name in "ab"]
    reply = chat_template().render(chat(tools=tools)).reply.with_constraint(schema(lenient))
    expected = [{}, {"tool": "a", "lenient": False}, {"tool": "b", "lenient": True}]
    assert options_of(reply.constraint.ebnf) == expected


def test_the_largest_lenient_schemas_give_way_to_the_size_limit():
    def tools(*strict):
        sizes = {"a": 200_000, "b": 300_000, "c": 100_000}
        return [
            pb.Tool(name=name, parameters=json.dumps(CITY | {"title": "x" * size}), strict=name in strict)
            for name, size in sizes.items()
        ]

    def left_out(unenforced):
        return [sentence.split()[3] for sentence in unenforced]

    assert left_out(chat_template().render(chat(tools=tools())).reply.constraint_on_demand()[1]) == ["b"]
    assert left_out(chat_template().render(chat(tools=tools("b"))).reply.unenforced) == ["a"]
    with pytest.raises(RequestError, match=r"the grammar for chat\.tools has"):
        chat_template().render(chat(tools=tools(*"abc")))


async def test_a_call_may_follow_the_reasoning(walker_for):
    reply = form(QWEN, mode=REQUIRED)
    assert reply.constraint.after_reasoning
    assert await walker_for(QWEN).accepts(
        reply.constraint, f"<think>a</think>\n\n{TIME}", reply.reasoning_end
    )


async def test_a_strict_tool_that_cannot_be_enforced_is_named(walker_for):
    tool = pb.Tool(name="tag", parameters='{"properties": {"tags": {"$ref": "other.json"}}}', strict=True)
    reply = chat_template().render(chat(tools=[*TOOLS, tool], tool_choice=pb.ToolChoice(mode=REQUIRED))).reply
    with pytest.raises(RequestError, match=r"chat\.tools cannot be enforced: .*other.json.*tag"):
        await walker_for("").grammars.get(reply.constraint)
