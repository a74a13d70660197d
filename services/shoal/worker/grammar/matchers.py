"""Compiles a constraint into llguidance's matcher. This runs in the grammar's own process."""

import json
import re

from llguidance import LLMatcher, LLParserLimits

from shoal.runtime.constraints import field_of
from shoal.runtime.errors import invalid
from shoal.v1 import inference_pb2 as pb
from shoal.worker.grammar import budgets
from shoal.worker.grammar.ambiguity import is_ambiguous
from shoal.worker.grammar.lark import Lark
from shoal.worker.grammar.positions import CompiledGrammar, reason_of
from shoal.worker.grammar.vocabulary import Vocabulary

_REWORDINGS = {
    r"oneOf constraints are not supported.*": "oneOf has alternatives that may overlap; try anyOf",
    r"json-schema:///": "",
    r"\s+while processing (.*)": r" (at \1)",
    r"Resource ('.*') is not present in a registry.*": r"$ref leads outside the schema, to \1",
    r"(Pointer '.*' does not exist)": r"$ref: \1",
    r"Unable to determine if regex is empty": "pattern is too complex to combine with other keywords",
    r"lexer precomputation failed.*": "its regular expressions are too large",
}


def compile_constraint(vocabulary: Vocabulary, constraint: pb.Constraint, private: bool) -> CompiledGrammar:
    """`private` is whether only one request will use it. Raises RequestError if it cannot be enforced."""
    try:
        lark = Lark(constraint, vocabulary.nameable)
        return CompiledGrammar(_matcher(vocabulary, lark, private), vocabulary, lark.names_tokens)
    except ValueError as error:
        raise invalid(f"{field_of(constraint)} cannot be enforced: {error}") from None


def _matcher(vocabulary: Vocabulary, lark: Lark, private: bool) -> LLMatcher:
    # Given bare, a grammar that starts with a brace would be read as llguidance's own JSON format.
    source = json.dumps({"grammars": [{"lark_grammar": lark.text}]}, ensure_ascii=False)
    limits = LLParserLimits(
        max_items_in_row=_row_items(lark),
        step_lexer_fuel=budgets.PRIVATE_LEXER_FUEL if private else budgets.SHARED_LEXER_FUEL,
        verbose_errors=False,
    )
    matcher = LLMatcher(vocabulary.llguidance, source, log_level=0, limits=limits)
    matcher.compute_bitmask()  # finds faults that show only now, and does the work for every copy
    if matcher.is_error():
        raise ValueError(_explain(reason_of(matcher), lark))
    if warnings := matcher.get_grammar_warnings():
        raise ValueError(warnings[0])
    return matcher


def _row_items(lark: Lark) -> int:
    if not is_ambiguous(lark.outline):
        return budgets.ROW_ITEMS
    # A row also holds the alternatives that the grammar spells out, which take a few characters each.
    return min(budgets.ROW_ITEMS, budgets.AMBIGUOUS_ROW_ITEMS + len(lark.text) // 4)


def _explain(reason: str, lark: Lark) -> str:
    """llguidance's reason, without its excerpt of the grammar and in the schema's own terms."""
    reason = re.split(r"\n +\d+ \| ", reason)[0]
    for theirs, ours in _REWORDINGS.items():
        reason = re.sub(theirs, ours, reason)
    place = re.match(r"(?:at )?(\d+)\(\d+\): (?:failed to compile JSON schema: )?", reason)
    reason = reason[place.end() :] if place else reason
    reason = reason if len(reason) < 600 else f"{reason[:300]} … {reason[-300:]}"
    if place is None or not lark.has_lines:
        return reason
    line = "".join(lark.text.split("\n")[int(place[1]) - 1 : int(place[1])])
    return f"{reason}, in: {line.partition('%json')[0].strip()[:200]}"
