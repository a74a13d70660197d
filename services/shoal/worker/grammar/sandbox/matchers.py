"""Compiles a constraint into llguidance's matcher."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from llguidance import LLMatcher, LLParserLimits

from shoal.common.constraints import field_of
from shoal.common.errors import invalid
from shoal.v1 import inference_pb2 as pb
from shoal.worker.engine.step import Ints
from shoal.worker.grammar import budgets
from shoal.worker.grammar.messages import EVERY_SCHEMA
from shoal.worker.grammar.sandbox.ambiguity import is_ambiguous
from shoal.worker.grammar.sandbox.lark import Lark, before_schema
from shoal.worker.grammar.sandbox.vocabulary import GrammarVocabulary
from shoal.worker.grammar.schemas.embedded import DocumentCheck

_REWORDINGS = {
    r"json-schema:///": "",
    r"\s+while processing (.*)": r" (at \1)",
    r"Unable to determine if regex is empty": "pattern is too complex to combine with other keywords",
    r"lexer precomputation failed.*": "its regular expressions are too large",
}
_MOST_UNENFORCED = 16
NO_TOKEN_FITS = "no token of this model can go on with the grammar"


@dataclass(frozen=True)
class CompiledGrammar:
    start: LLMatcher
    vocabulary: GrammarVocabulary
    names_tokens: bool
    checks: Mapping[str, DocumentCheck]  # for the documents that it captures, by the capture's name
    unenforced: tuple[str, ...]

    @cached_property
    def spaced_first_tokens(self) -> Ints:
        """The tokens that may come first where the decoder drops a leading space, and so reads "▁{" as "{".

        llguidance's masks are over whole tokens, so each candidate is tried by itself, spelled byte by byte.
        """
        start, vocabulary = self.start.deep_copy(), self.vocabulary
        candidates = sorted((vocabulary.tokens[token][1:], token) for token in vocabulary.starting_with(b" "))
        allowed, at = [], 0
        while at < len(candidates):
            text, token = candidates[at]
            fitting = start.validate_tokens(vocabulary.bytewise(text))
            if fitting == len(text):
                allowed.append(token)
                at += 1
            else:  # Every other text that begins with the refused bytes is refused too, and sorts next.
                at = bisect_left(candidates, (text[: fitting + 1] + b"\xff",), at + 1)
        return vocabulary.mask(allowed)


def compile_constraint(
    vocabulary: GrammarVocabulary,
    constraint: pb.Constraint,
    private: bool,
    abandoned: frozenset[int] = frozenset(),
    on_schema: Callable[[int], None] = lambda number: None,
) -> CompiledGrammar:
    """`private` is whether only one request will use the grammar. Raises RequestError if it is refused.

    A lenient schema may be so costly that it kills the process. So `on_schema` gets each one's number before
    work on it begins, and those that killed an earlier process are passed back as `abandoned`.
    """
    try:
        lark = Lark(constraint, vocabulary.special_ids)
        lenient = [] if EVERY_SCHEMA in abandoned else [each for each in lark.schemas if each.lenient]
        for number, schema in enumerate(lenient, start=1):
            if number not in abandoned:
                on_schema(number)
                schema.loosen_until_it_compiles()
        if lenient:
            on_schema(EVERY_SCHEMA)
        return _compile_loosening(vocabulary, lark, private)
    except ValueError as error:
        raise invalid(f"{field_of(constraint)} cannot be enforced: {error}") from None


def reason_of(matcher: LLMatcher) -> str:
    """Why a matcher failed, without the dump of its state that follows."""
    reason = matcher.get_error().partition("<non-verbose/>")[0].strip()
    return reason.replace("NoExtensionBias", NO_TOKEN_FITS)


def _compile_loosening(vocabulary: GrammarVocabulary, lark: Lark, private: bool) -> CompiledGrammar:
    """Compiles, simplifying schemas as far as needed. Most grammars succeed at the first try."""
    strict = [schema for schema in lark.schemas if not schema.lenient]
    if strict:
        with suppress(ValueError):
            return _compile(vocabulary, lark, private)
    # Schemas that compile alone can be too much together. Then the largest lenient ones are abandoned.
    lenient = [schema for schema in lark.schemas if schema.lenient]
    if all(schema.loosen_until_it_compiles() for schema in strict):
        lenient.sort(key=lambda schema: -len(schema.directive))
        count = 0
        while count < len(lenient):
            with suppress(ValueError):
                return _compile(vocabulary, lark, private)
            count = 2 * count or 1
            for schema in lenient[:count]:
                schema.abandon()
    return _compile(vocabulary, lark, private)


def _compile(vocabulary: GrammarVocabulary, lark: Lark, private: bool) -> CompiledGrammar:
    text, checks = lark.write()
    # Given bare, a grammar that starts with a brace would be read as llguidance's own JSON format.
    source = json.dumps({"grammars": [{"lark_grammar": text}]}, ensure_ascii=False)
    limits = LLParserLimits(
        max_items_in_row=_row_items(lark, text),
        step_lexer_fuel=budgets.PRIVATE_LEXER_FUEL if private else budgets.SHARED_LEXER_FUEL,
        verbose_errors=False,
    )
    matcher = LLMatcher(vocabulary.llguidance, source, log_level=0, limits=limits)
    matcher.compute_bitmask()  # The first mask reveals further errors, and every copy reuses its work.
    if matcher.is_error():
        raise ValueError(_explain(reason_of(matcher), lark, text))
    if warnings := matcher.get_grammar_warnings():
        raise ValueError(warnings[0])
    return CompiledGrammar(matcher, vocabulary, lark.names_tokens, checks, _unenforced(lark))


def _unenforced(lark: Lark) -> tuple[str, ...]:
    """What the grammar leaves out of its schemas. The list goes with every reply, so it is capped."""
    sentences = list(dict.fromkeys(sentence for schema in lark.schemas for sentence in schema.unenforced))
    if len(sentences) > _MOST_UNENFORCED:
        sentences[_MOST_UNENFORCED - 1 :] = [f"and {len(sentences) - _MOST_UNENFORCED + 1} more"]
    return tuple(sentences)


def _row_items(lark: Lark, text: str) -> int:
    if not is_ambiguous(lark.outline):
        return budgets.ROW_ITEMS
    # A row also holds the alternatives that the grammar spells out, which take a few characters each.
    return min(budgets.ROW_ITEMS, budgets.AMBIGUOUS_ROW_ITEMS + len(text) // 4)


def _explain(reason: str, lark: Lark, text: str) -> str:
    """llguidance's reason, without its excerpt of the grammar and in the schema's own terms."""
    reason = re.split(r"\n +\d+ \| ", reason)[0]
    for theirs, ours in _REWORDINGS.items():
        reason = re.sub(theirs, ours, reason)
    place = re.match(r"(?:at )?(\d+)\(\d+\): (?:failed to compile JSON schema: )?", reason)
    reason = reason[place.end() :] if place else reason
    if failed := next((schema for schema in lark.schemas if schema.fails_alone), None):
        reason = failed.with_callers_paths(reason)
    reason = reason if len(reason) < 600 else f"{reason[:300]} … {reason[-300:]}"
    if place is None or not lark.has_lines:
        return reason
    line = "".join(text.split("\n")[int(place[1]) - 1 : int(place[1])])
    return f"{reason}, in: {before_schema(line)[:200]}"
