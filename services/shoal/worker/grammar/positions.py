"""A compiled grammar, and one sequence's position in it. This runs in the grammar's own process."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from shoal.runtime.errors import RequestError, invalid
from shoal.worker.engine.step import Ints
from shoal.worker.grammar.budgets import failed_midway, too_costly_midway
from shoal.worker.grammar.vocabulary import Vocabulary

# llguidance's binding tells its limits apart only by these words.
_LEXER_LIMIT = "lexer error"
_PARSER_LIMITS = ("Too many items", "Current row has")


class CompiledGrammar(NamedTuple):
    start: LLMatcher
    vocabulary: Vocabulary
    names_tokens: bool


class LexerExhaustedError(RequestError):
    """Every copy of a matcher shares one lexer, which stays broken once it has reached a limit."""

    def __init__(self) -> None:
        error = too_costly_midway("its regular expressions have too many states")
        super().__init__(error.code, str(error), error.reason)


def reason_of(matcher: LLMatcher) -> str:
    """Why a matcher failed, without the dump of its state that follows."""
    reason = matcher.get_error().partition("<non-verbose/>")[0].strip()
    return reason.replace("NoExtensionBias", "no token of this model can go on with the grammar")


class _Reasoning:
    """Watches the visible text for the marker."""

    def __init__(self, vocabulary: Vocabulary, marker: bytes) -> None:
        self._vocabulary = vocabulary
        self._marker = marker
        self._begun = b""  # the longest end of the text with which the marker starts

    def ends_with(self, token: int) -> bool:
        text = self._begun + self._vocabulary.tokens[token].removeprefix(b"\xff")
        if self._marker in text:
            return True
        text = self._begun + self._vocabulary.text(token)
        sizes = range(min(len(text), len(self._marker)), -1, -1)
        self._begun = next(self._marker[:size] for size in sizes if text.endswith(self._marker[:size]))
        return False

    def allowed(self) -> Ints:
        return self._vocabulary.before_marker(self._marker, self._begun)


class Position:
    """With a marker, the output is free until that text has appeared, and may not stop before.

    Its methods raise RequestError if the grammar cannot go on.
    """

    def __init__(self, grammar: CompiledGrammar, marker: bytes = b"") -> None:
        self.length = 0  # the tokens that it has been given
        self._vocabulary, self._names_tokens = grammar.vocabulary, grammar.names_tokens
        self._matcher = grammar.start.deep_copy()
        self._reasoning = _Reasoning(self._vocabulary, marker) if marker else None
        self._forced: list[int] | None = None

    def advance(self, tokens: list[int]) -> None:
        first, self.length = self.length, self.length + len(tokens)
        self._forced = None if tokens else self._forced
        taken = 0
        while self._reasoning is not None and taken < len(tokens):
            token, taken = tokens[taken], taken + 1
            if self._reasoning.ends_with(token):
                if not self._reasoning.allowed()[token // 32] >> (token % 32) & 1:  # It runs past the marker.
                    raise _misfit(first + taken - 1)
                self._reasoning = None
        if taken < len(tokens):
            taken += self._matcher.try_consume_tokens(tokens[taken:])
            if taken < len(tokens):
                self._matcher.compute_bitmask()  # An exhausted lexer refuses tokens, and says why only here.
            self._check()
        if taken < len(tokens):
            raise _misfit(first + taken)

    def allowed(self) -> Ints:
        return self._mask() if self._reasoning is None else self._reasoning.allowed()

    def forced(self) -> list[int]:
        if self._forced is None:
            self._forced = [] if self._reasoning else self._matcher.compute_ff_tokens()
        return self._forced

    def allowed_ahead(self, guesses: Sequence[int]) -> list[Ints]:
        """The mask after each guess, while they fit. The position does not move."""
        masks: list[Ints] = []
        if not guesses:
            return masks
        scout = copy(self)  # A matcher cannot step back out of an error.
        scout._matcher, scout._reasoning = self._matcher.deep_copy(), copy(self._reasoning)
        try:
            for guess in guesses:
                scout.advance([guess])
                masks.append(scout.allowed())
        except LexerExhaustedError:
            raise
        except RequestError:
            pass  # If the sequence does get there, its own mask will say why it cannot go on.
        return masks

    def _mask(self) -> Ints:
        matcher, vocabulary = self._matcher, self._vocabulary
        mask = np.frombuffer(matcher.compute_bitmask(), dtype=np.int32)[: len(vocabulary.stops)]
        self._check()  # a matcher that has failed allows the stop tokens, as if it had finished
        if self._names_tokens:
            named = [
                t for t in vocabulary.stop_ids if mask[t // 32] >> (t % 32) & 1 and self._ends_grammar(t)
            ]
            mask = mask & ~vocabulary.stops | (vocabulary.mask(named) if named else 0)
        else:
            # A negated expression can match the bytes that stand for a hidden token.
            mask = mask & vocabulary.visible
        if matcher.is_accepting():
            mask |= vocabulary.stops
        if not mask.any():
            raise failed_midway("no token of this model can go on with the grammar")
        return mask

    def _ends_grammar(self, stop: int) -> bool:
        """A grammar may name a stop token, which ends the sequence even if the grammar would go on."""
        ahead = self._matcher.deep_copy()
        return ahead.consume_token(stop) and ahead.is_accepting()

    def _check(self) -> None:
        if not self._matcher.is_error():
            return
        reason = reason_of(self._matcher)
        if reason.startswith(_LEXER_LIMIT):
            raise LexerExhaustedError
        if any(words in reason for words in _PARSER_LIMITS):
            raise too_costly_midway("too many ways to read it are open at once")
        raise failed_midway(reason)


def _misfit(position: int) -> RequestError:
    """Tokens that were drawn under their masks fit, so this one came from the caller."""
    return invalid(f"output_prefix breaks the constraint at its token {position}")
