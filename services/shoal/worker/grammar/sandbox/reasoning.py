"""Follows the reasoning that may come before an output's constrained text. No grammar sees that reasoning."""

from typing import NamedTuple

from shoal.worker.engine.step import Ints
from shoal.worker.grammar.sandbox.vocabulary import SPECIAL_PREFIX, GrammarVocabulary


class UndecidedOpening(NamedTuple):
    """An output that is still too short to tell whether it opens with the marker that starts reasoning."""

    marker: bytes
    text: bytes = b""  # so far
    fits_grammar: bool = True


class ReasoningEndWatcher:
    """Watches the visible text for the marker that ends reasoning."""

    def __init__(self, vocabulary: GrammarVocabulary, marker: bytes) -> None:
        self._vocabulary = vocabulary
        self._marker = marker
        self._partial = b""  # the longest suffix of the text that is a prefix of the marker

    def ends_with(self, token: int) -> bool:
        """Takes the next token, and returns whether it completes the marker."""
        text = self._partial + self._vocabulary.tokens[token].removeprefix(SPECIAL_PREFIX)
        if self._marker in text:
            return True
        text = self._partial + self._vocabulary.text(token)
        sizes = range(min(len(text), len(self._marker)), -1, -1)
        self._partial = next(self._marker[:size] for size in sizes if text.endswith(self._marker[:size]))
        return False

    def allowed(self) -> Ints:
        return self._vocabulary.before_marker(self._marker, self._partial)
