import pytest

from shoal.v1 import inference_pb2 as pb
from shoal.worker.grammar.sandbox.ambiguity import is_ambiguous
from shoal.worker.grammar.sandbox.lark import Lark


@pytest.mark.parametrize(
    ("grammar", "ambiguous"),
    [
        ('start: s\ns: s s | "a"', True),
        ('start: e\n?e: "1" // a comment\n  | e "+" e', True),
        ('start: e\ne: sum | "1"\nsum: "-"? e ["+"] e ";"{0,2}', True),
        ('start: s\ns: (s | "a")+', True),
        ('root ::= root op root | [0-9]\nop ::= "+" | "*"', True),
        ('start: e\ne: e "+" t | t\nt: "(" e ")" | "1"', False),
        ('start: list\nlist: "a" ("," list)?', False),
        ('start: v\nv: "[" (v ("," v)*)? "]" | "v v" | /v v/ // v: v v', False),
        ('start: s\ns: %json {"enum": ["s: s s"]} s | "a"\nWORD: "s" | "b"', False),
    ],
)
def test_a_rule_that_can_both_begin_and_end_with_itself_is_found(grammar, ambiguous):
    assert is_ambiguous(Lark(pb.Constraint(ebnf=grammar), {}).outline) == ambiguous
