"""One sequence's position in a compiled grammar, and the tokens that may come next."""

from collections.abc import Sequence
from copy import copy

import numpy as np

from shoal.common.errors import RequestError, invalid
from shoal.worker.engine.step import Ints
from shoal.worker.grammar.budgets import failed_midway, too_costly_midway
from shoal.worker.grammar.messages import NO_PREAMBLE, Preamble
from shoal.worker.grammar.sandbox.checks import DocumentChecker
from shoal.worker.grammar.sandbox.matchers import NO_TOKEN_FITS, CompiledGrammar, reason_of
from shoal.worker.grammar.sandbox.reasoning import ReasoningEndWatcher, UndecidedOpening
from shoal.worker.grammar.sandbox.vocabulary import SPECIAL_PREFIX

# llguidance reports every limit with the same stop reason, so only its message tells which one was reached.
_LEXER_LIMIT = "lexer error"
_PARSER_LIMITS = ("Too many items", "Current row has")


class LexerExhaustedError(RequestError):
    """Every copy of a matcher shares one lexer, which stays broken once it has reached a limit."""

    def __init__(self) -> None:
        error = too_costly_midway("its regular expressions have too many states")
        super().__init__(error.code, str(error), error.reason)


class Position:
    """One sequence's state in a grammar. Methods raise RequestError if the grammar cannot go on."""

    def __init__(self, grammar: CompiledGrammar, preamble: Preamble = NO_PREAMBLE) -> None:
        self.length = 0  # how many tokens the sequence has had
        self._grammar, self._vocabulary, self._preamble = grammar, grammar.vocabulary, preamble
        self._matcher = grammar.start.deep_copy()
        self._checker = DocumentChecker(grammar.checks) if grammar.checks else None
        self._forced: list[int] | None = None
        self._reasoning: ReasoningEndWatcher | None = None
        self._undecided: UndecidedOpening | None = None
        if preamble.reasoning_end and preamble.reasoning_start:
            self._undecided = UndecidedOpening(preamble.reasoning_start.encode())
        elif preamble.reasoning_end:
            self._reasoning = ReasoningEndWatcher(self._vocabulary, preamble.reasoning_end.encode())

    def advance(self, tokens: list[int]) -> None:
        self._forced = None if tokens else self._forced
        end, taken = self.length + len(tokens), 0
        try:
            while taken < len(tokens) and self._in_preamble:
                if not self._take_in_preamble(tokens[taken]):
                    raise _bad_prefix(self.length)
                self.length, taken = self.length + 1, taken + 1
            if rest := tokens[taken:]:
                self.length += self._consume(rest)
            if self.length < end:
                raise _bad_prefix(self.length)
        finally:
            self.length = end

    def allowed(self) -> Ints:
        vocabulary = self._vocabulary
        if self._skipping:
            return np.full_like(vocabulary.stops, -1)
        if self._reasoning is not None:
            return self._reasoning.allowed()
        if (undecided := self._undecided) is None:
            return self._mask()
        opening = vocabulary.opening(undecided.marker, undecided.text, self._drops_space)
        return opening | self._mask() if undecided.fits_grammar else opening

    def forced(self) -> list[int]:
        if self._forced is None:
            self._forced = [] if self._in_preamble else self._matcher.compute_ff_tokens()
        return self._forced

    def allowed_ahead(self, guesses: Sequence[int]) -> list[Ints]:
        """The mask after each guess, while they fit. The position does not move."""
        masks: list[Ints] = []
        if not guesses:
            return masks
        lookahead = copy(self)  # A copy, because a matcher cannot roll back out of an error.
        lookahead._matcher, lookahead._reasoning = self._matcher.deep_copy(), copy(self._reasoning)
        lookahead._checker = copy(self._checker)
        try:
            for guess in guesses:
                lookahead.advance([guess])
                masks.append(lookahead.allowed())
        except LexerExhaustedError:
            raise
        except RequestError:
            pass  # If the sequence does get there, its own mask will say why it cannot go on.
        return masks

    @property
    def _skipping(self) -> bool:
        return self.length < self._preamble.skipped_tokens

    @property
    def _drops_space(self) -> bool:
        return self._preamble.leading_space and self.length == 0

    @property
    def _in_preamble(self) -> bool:
        return self._skipping or self._drops_space or bool(self._reasoning or self._undecided)

    def _take_in_preamble(self, token: int) -> bool:
        """Returns whether the token may come here."""
        if self._skipping:
            return True
        if (reasoning := self._reasoning) is not None:
            if not reasoning.ends_with(token):
                return True
            self._reasoning = None
            return _allows(reasoning.allowed(), token)  # The token may not run past the marker.

        text, spelling = self._vocabulary.tokens[token], [token]
        if self._drops_space and text.startswith(b" "):
            text, spelling = text[1:], self._vocabulary.bytewise(text[1:])
            if len(spelling) < len(text):
                return False
        if (undecided := self._undecided) is None:
            return self._consume(spelling) == len(spelling)

        if undecided.text + text.removeprefix(SPECIAL_PREFIX) == undecided.marker:
            text = text.removeprefix(SPECIAL_PREFIX)  # The marker may be a special token, or end with one.
        text, self._undecided = undecided.text + text, None
        if text.startswith(undecided.marker):
            self._matcher = self._grammar.start.deep_copy()  # The old one may have taken part of the marker.
            self._reasoning = ReasoningEndWatcher(self._vocabulary, self._preamble.reasoning_end.encode())
            return self._take_in_preamble(token)
        fits = undecided.fits_grammar and self._consume(spelling) == len(spelling)
        if may_open_reasoning := undecided.marker.startswith(text):
            self._undecided = UndecidedOpening(undecided.marker, text, fits)
        return fits or may_open_reasoning

    def _consume(self, tokens: list[int]) -> int:
        """Gives tokens to the grammar, and returns how many of them fit."""
        taken = self._matcher.try_consume_tokens(tokens)
        if taken < len(tokens):
            self._matcher.compute_bitmask()  # An exhausted lexer refuses tokens, and says why only here.
        self._raise_if_failed()
        return taken

    def _mask(self) -> Ints:
        matcher, vocabulary = self._matcher, self._vocabulary
        mask = np.frombuffer(matcher.compute_bitmask(), dtype=np.int32)[: len(vocabulary.stops)]
        self._raise_if_failed()  # A matcher that has failed allows the stop tokens, as if it had finished.
        if self._grammar.names_tokens:
            named = [stop for stop in vocabulary.stop_ids if _allows(mask, stop) and self._ends_grammar(stop)]
            mask = mask & ~vocabulary.stops | (vocabulary.mask(named) if named else 0)
        else:
            # A negated expression can match the bytes that stand for a hidden token.
            mask = mask & vocabulary.visible
        if self._drops_space:
            mask = mask & ~vocabulary.spaced | self._grammar.spaced_first_tokens
        if matcher.is_accepting():
            mask |= vocabulary.stops
        if self._checker:
            mask = self._validated(self._checker, mask)
        if not mask.any():
            raise failed_midway(NO_TOKEN_FITS)
        return mask

    def _validated(self, checker: DocumentChecker, mask: Ints) -> Ints:
        """Validates finished documents before a token can follow them. Forbids stopping on an invalid one."""
        checker.check(self._matcher)
        stop = next((stop for stop in self._vocabulary.stop_ids if _allows(mask, stop)), None)
        if stop is None or (mismatch := checker.mismatch_on_stopping(self._matcher, stop)) is None:
            return mask
        if not (without_stops := mask & ~self._vocabulary.stops).any():
            raise mismatch
        return without_stops  # More digits may yet make the number valid.

    def _ends_grammar(self, stop: int) -> bool:
        """A grammar may name a stop token, which ends the sequence even if the grammar would go on."""
        ahead = self._matcher.deep_copy()
        return ahead.consume_token(stop) and ahead.is_accepting()

    def _raise_if_failed(self) -> None:
        if not self._matcher.is_error():
            return
        reason = reason_of(self._matcher)
        if reason.startswith(_LEXER_LIMIT):
            raise LexerExhaustedError
        if any(words in reason for words in _PARSER_LIMITS):
            raise too_costly_midway("too many ways to read it are open at once")
        raise failed_midway(reason)


def _allows(mask: Ints, token: int) -> bool:
    return bool(mask[token // 32] >> (token % 32) & 1)


def _bad_prefix(position: int) -> RequestError:
    """A token drawn under its mask always fits, so a token that does not fit came from the caller."""
    return invalid(f"output_prefix breaks the constraint at its token {position}")
