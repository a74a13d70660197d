import json
import re

import pytest

from shoal.common.errors import Code, RequestError
from shoal.v1 import inference_pb2 as pb
from tests.worker.grammar.walking import STOP, allowed_ids


def tag(*structures, triggers):
    listed = [{"begin": begin, "schema": {"type": kind}, "end": end} for begin, kind, end in structures]
    value = {"type": "structural_tag", "structures": listed, "triggers": triggers}
    return pb.Constraint(structural_tag=json.dumps(value))


@pytest.mark.parametrize("pattern", [r"[0-9]{3}/[a-z]{2}", r"^(yes|no)$", "a\nb+", r"<\|im_end\|>[魚🐟]{2}"])
async def test_a_regex_matches_the_whole_visible_text(smol, pattern):
    for text in await smol.texts(pb.Constraint(regex=pattern)):
        assert re.fullmatch(pattern, text)


async def test_every_choice_and_nothing_else_can_be_written(smol):
    choices = ["a", "a b", "", 'say "hi"\n', "🐟", "<|im_start|>", "%json {"]
    constraint = pb.Constraint(choices=pb.Choices(texts=choices))
    assert set(await smol.texts(constraint, count=150)) == set(choices)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= "caf\\u00e9" [\\x41-\\x43] "\\U0001F41F"', "caféB🐟", "caféD🐟"),
        ('root ::= "a" . "b"', "a\nb", "ab"),
        ('root ::= word "s"\nword ::= [a-z]+', "boss", "boat"),
        ("root ::= [^a-c/]{2,3} [+-] [a&&b^]", "de-&", "d/-&"),
        ('root ::= list\nlist ::= "[" (list ("," list)*)? "]"', "[[],[[]]]", "[[]"),
        ('# start: "x"\r\nroot ::= start (\r\n "b" | ) # c\r\nstart ::= | "a"\r\n', "ab", "ba"),
        ('\ufeffroot ::= a-b a_b A-b\na-b ::= "1"\na_b ::= "2"\nA-b ::= "3"', "123", "111"),
        ('start: "::=" NUMBER // not %json\r\nNUMBER: /[0-9]+/\r\n', "::=12", "::="),
        ('start: "%json {" /\\[stop=/', "%json {[stop=", "%json {"),
    ],
)
async def test_gbnf_and_lark(smol, grammar, good, bad):
    assert await smol.accepts(pb.Constraint(ebnf=grammar), good)
    assert not await smol.accepts(pb.Constraint(ebnf=grammar), bad)


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        (pb.Constraint(regex="(a"), "unclosed group"),
        (pb.Constraint(regex=r"(a)\1"), "backreferences"),
        (pb.Constraint(ebnf='answer ::= "a"'), "needs a rule named root"),
        (pb.Constraint(ebnf="root ::= other"), "other, which is not defined"),
        (pb.Constraint(ebnf='root ::= "a"\nroot ::= "b"'), "defined twice"),
        (pb.Constraint(ebnf='root ::= "a"\nb ::= "b'), "line 2"),
        (pb.Constraint(ebnf='root ::= "\\q"'), "\\q is not an escape"),
        (pb.Constraint(ebnf="start: a\na: %json {\n}\nb: c d (\n"), "in: b: c d ("),
        (pb.Constraint(ebnf="start: missing"), "missing"),
        (pb.Constraint(ebnf="start: a\na[max_tokens=2]: /abcdefgh/"), "max_tokens"),
        (pb.Constraint(ebnf='start: a\na[capture, stop="b"]: /a*/'), "stop"),
        (pb.Constraint(ebnf='%llguidance {"allow_invalid_utf8": true}\nstart: /./'), "allow_invalid_utf8"),
        (pb.Constraint(ebnf='{"grammars": [{"json_schema": {}}]}'), "constraint.ebnf cannot be enforced"),
    ],
)
async def test_a_broken_grammar_is_refused_with_the_reason(smol, constraint, reason):
    with pytest.raises(RequestError, match=re.escape(reason)) as refusal:
        await smol.grammars.get(constraint)
    assert refusal.value.code == Code.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("text", "good"),
    [
        ("", True),
        ("free < text", True),
        ('a <f=n>1</f> b <f=s>"</f>"</f>@@true c', True),
        ("a <f", False),
        ("a <fx", False),
        ("<f=n>1", False),
        ('<f=n>"1"</f>', False),
        ("<f=n>1</f> @@", False),
    ],
)
async def test_a_trigger_must_be_followed_by_one_of_its_structures(smol, text, good):
    structures = ("<f=n>", "integer", "</f>"), ("<f=s>", "string", "</f>"), ("@@", "boolean", "")
    assert await smol.accepts(tag(*structures, triggers=["<f", "@@"]), text) == good


@pytest.mark.parametrize(("begin", "end"), [("<tool_call>", "</tool_call>"), ("<|python_tag|>", "</think>")])
async def test_a_trigger_works_as_one_token_or_spelled_out(marked, begin, end):
    grammar = await marked.grammars.get(tag((begin, "null", end), triggers=[begin]))
    (token,) = marked.encode(begin)
    assert token in allowed_ids(grammar, marked.encode("so"))
    for opening in ([token], marked.encode(begin[:3]) + marked.encode(begin[3:])):
        assert allowed_ids(grammar, opening) == marked.encode("null")
        assert STOP in allowed_ids(grammar, opening + marked.encode("null" + end))
