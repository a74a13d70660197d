"""A compiled grammar, and one sequence's way through it."""

from contextlib import suppress
from copy import copy

import numpy as np
from llguidance import LLMatcher

from shoal.runtime.errors import Code, RequestError, invalid
from shoal.worker.engine.guide import Guide
from shoal.worker.engine.step import Ints
from shoal.worker.grammar.vocabulary import Vocabulary


class Grammar:
    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary, names_tokens: bool) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._names_tokens = names_tokens

    def guide(self, reasoning_end: str = "") -> Guide:
        """With a marker, the output is free until that text has appeared, and may not stop before."""
        return _Guide(self._matcher, self._vocabulary, self._names_tokens, reasoning_end.encode())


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


class _Guide:
    def __init__(self, start: LLMatcher, vocabulary: Vocabulary, names_tokens: bool, marker: bytes) -> None:
        self._start, self._marker = start, marker
        self._vocabulary = vocabulary
        self._names_tokens = names_tokens
        self._asked: list[int] = []
        self._has_masked = False
        self._rewind()

    def _rewind(self) -> None:
        self._matcher = self._start.deep_copy()
        self._reasoning = _Reasoning(self._vocabulary, self._marker) if self._marker else None
        self._seen = 0

    def allowed(self, tokens: list[int]) -> Ints:
        self._move_to(tokens)
        self._has_masked = True
        return self._mask() if self._reasoning is None else self._reasoning.allowed()

    def forced(self, tokens: list[int]) -> list[int]:
        self._move_to(tokens)
        return [] if self._reasoning else self._matcher.compute_ff_tokens()

    def allowed_ahead(self, guesses: list[int]) -> list[Ints]:
        scout, masks = copy(self), []  # A matcher cannot step back out of an error.
        scout._matcher, scout._reasoning = self._matcher.deep_copy(), copy(self._reasoning)
        with suppress(RequestError):
            for guess in guesses:
                masks.append(scout.allowed([*scout._asked, guess]))
        return masks

    def _move_to(self, tokens: list[int]) -> None:
        if tokens[: len(self._asked)] != self._asked:  # A diffusion block was started again.
            self._rewind()
        self._asked = tokens.copy()
        while self._reasoning is not None and self._seen < len(tokens):
            self._seen += 1
            if self._reasoning.ends_with(tokens[self._seen - 1]):
                self._check_nothing_follows_marker(tokens[self._seen - 1], self._reasoning.allowed())
                self._reasoning = None
        if self._reasoning is None:
            self._consume(tokens[self._seen :])

    def _check_nothing_follows_marker(self, token: int, allowed: Ints) -> None:
        if not allowed[token // 32] >> (token % 32) & 1:
            raise self._broken(self._seen - 1)

    def _consume(self, tokens: list[int]) -> None:
        taken = self._matcher.try_consume_tokens(tokens) if tokens else 0
        self._check()
        self._seen += taken
        if taken < len(tokens):
            raise self._broken(self._seen)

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
            raise _failure("no token of this model can go on with the grammar")
        return mask

    def _ends_grammar(self, stop: int) -> bool:
        """A grammar may name a stop token, which ends the sequence even if the grammar would go on."""
        ahead = self._matcher.deep_copy()
        return ahead.consume_token(stop) and ahead.is_accepting()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _failure(reason_of(self._matcher))

    def _broken(self, position: int) -> RequestError:
        if self._has_masked:
            return _failure(f"token {position} of the output does not fit it")
        return invalid(f"output_prefix breaks the constraint at its token {position}")


def _failure(reason: str) -> RequestError:
    return RequestError(Code.INTERNAL, f"the grammar failed midway: {reason[:400]}", reason="GRAMMAR_FAILED")
