"""Builds llguidance's matcher for a grammar. A grammar that it refuses raises ValueError with the reason."""

import json
import re
import threading

from llguidance import LLMatcher, LLParserLimits

from shoal.worker.grammar import trial
from shoal.worker.grammar.guides import Grammar, reason_of
from shoal.worker.grammar.lark import Lark
from shoal.worker.grammar.vocabulary import Vocabulary

_QUICK_CHARACTERS = 16_000
_QUICK_OPTIONALS = 500
_QUICK_FORCED_BYTES = 2_000
_QUICK_LIMITS = LLParserLimits(
    initial_lexer_fuel=50_000, max_grammar_size=20_000, max_lexer_states=5_000, verbose_errors=False
)
_LIMITS = LLParserLimits(max_lexer_states=100_000, verbose_errors=False)
_OPTIONAL = re.compile(r"[?*]|\{[0,]")
_OVER_A_LIMIT = re.compile(r"fuel|too (big|many|complex|expensive)|limit", re.IGNORECASE)
_REWORDINGS = {
    r"oneOf constraints are not supported.*": "oneOf has alternatives that may overlap; try anyOf",
    r"json-schema:///": "",
    r"\s+while processing (.*)": r" (at \1)",
    r"Resource ('.*') is not present in a registry.*": r"$ref leads outside the schema, to \1",
    r"(Pointer '.*' does not exist)": r"$ref: \1",
    r"Unable to determine if regex is empty": "pattern is too complex to combine with other keywords",
    r"lexer precomputation failed.*": "its regular expressions are too large",
}


def is_heavy(vocabulary: Vocabulary, lark: Lark) -> bool:
    """Whether building would take more than some milliseconds. Finding out does not."""
    # Fuel does not meter everything: a run of optional parts costs the square of its length.
    if len(lark.text) > _QUICK_CHARACTERS or len(_OPTIONAL.findall(lark.text)) > _QUICK_OPTIONALS:
        return True
    # A matcher keeps its limits for life, so this one is only a probe.
    probe = _matcher(vocabulary, lark, _QUICK_LIMITS)
    if len(probe.compute_ff_bytes()) > _QUICK_FORCED_BYTES:
        return True
    return _OVER_A_LIMIT.search(reason_of(probe).partition("\n")[0]) is not None


def build(vocabulary: Vocabulary, lark: Lark) -> Grammar:
    matcher = _matcher(vocabulary, lark, _LIMITS)
    if matcher.is_error():
        raise ValueError(_explain(reason_of(matcher), lark))
    if warnings := matcher.get_grammar_warnings():
        raise ValueError(warnings[0])
    return Grammar(matcher, vocabulary, lark.names_tokens)


def build_heavy(vocabulary: Vocabulary, lark: Lark, abandoned: threading.Event) -> Grammar:
    if not trial.survives(_source(lark.portable_text), abandoned):
        memory = trial.MAX_MEMORY >> 20
        raise ValueError(f"it is too large: compiling it overflows the stack or {memory} MiB of memory")
    return build(vocabulary, lark)


def _source(lark: str) -> str:
    # Given bare, a grammar that starts with a brace would be read as llguidance's own JSON format.
    return json.dumps({"grammars": [{"lark_grammar": lark}]}, ensure_ascii=False)


def _matcher(vocabulary: Vocabulary, lark: Lark, limits: LLParserLimits) -> LLMatcher:
    matcher = LLMatcher(vocabulary.llguidance, _source(lark.text), log_level=0, limits=limits)
    matcher.compute_bitmask()  # finds faults that show only now, and does the work for every copy
    return matcher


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
