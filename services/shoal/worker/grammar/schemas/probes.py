"""Asks llguidance about one schema by itself. Bytes are the tokens, so no answer depends on the model."""

import json

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shoal.worker.grammar.schemas.nodes import Json

_BYTES = LLTokenizer("byte")


def matcher_for(schema: Json) -> LLMatcher:
    return _matcher(f"start: %json {json.dumps(schema, ensure_ascii=False)}")


def compiles(schema: Json) -> bool:
    return _is_sound(matcher_for(schema))


def lark_compiles(grammar: str) -> bool:
    return _is_sound(_matcher(grammar))


def _matcher(grammar: str) -> LLMatcher:
    matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # The first mask reveals further errors.
    return matcher


def _is_sound(matcher: LLMatcher) -> bool:
    return not (matcher.is_error() or matcher.get_grammar_warnings())


def accepts(start: LLMatcher, value: object) -> bool:
    matcher, tokens = start.deep_copy(), list(json.dumps(value, ensure_ascii=False).encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
