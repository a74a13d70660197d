"""The first token of a SentencePiece text, whose leading space the decoder drops: "▁{" is read as "{"."""

from bisect import bisect_left

from llguidance import LLMatcher

from shoal.worker.engine.step import Ints
from shoal.worker.grammar.vocabulary import GrammarVocabulary


def spaced_first_tokens(start: LLMatcher, vocabulary: GrammarVocabulary) -> Ints:
    """The tokens that begin with a space, and whose other bytes can begin the grammar's text.

    llguidance's masks are over whole tokens, so each candidate is tried by itself, spelled byte by byte.
    """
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
