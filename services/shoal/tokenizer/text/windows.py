"""Encodes a long text one window at a time, so that memory stays small and the work can stop early.

The `tokenizers` library takes up to 200 bytes for each byte of text, and cannot be interrupted. A cut
changes the tokens near it, so windows overlap, and two are joined only where both give the same tokens.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from shoal.common.errors import Code, RequestError, invalid

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

WINDOW = 2**16  # characters
_LARGEST_WINDOW = 4 * WINDOW
_MARGIN = 512  # characters beside a cut, whose tokens are not trusted

_ONE_PIECE_BYTES = 640 * 2**10  # Encoded without windows if likely to fit. This is about 128,000 tokens.


@dataclass
class TokenLimit:
    """Says when to stop encoding an input: at too many tokens, or once its caller is gone."""

    most: int = 2**31
    problem: str = ""  # the error message for an input with more tokens
    refusal: Callable[[str], RequestError] = invalid
    abandoned: bool = False  # set from the event loop, once nobody waits for the result

    def check(self, tokens: int = 0) -> None:
        if self.abandoned:
            raise RequestError(Code.CANCELLED, "the caller is gone")
        if tokens > self.most:
            raise self.refusal(self.problem)


class WindowEncoder:
    def __init__(self, backend: "Tokenizer") -> None:
        self._backend = backend

    def encode(self, text: str, limit: TokenLimit, before: int = 0) -> "array[int]":
        """The ids of the whole text, with no special token added. `before` tokens count toward the limit."""
        limit.check(before)
        if len(text) <= WINDOW or _suits_one_piece(text, limit.most - before):
            return array("i", self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        ids = array("i")
        for part in self.parts(text):
            ids.extend(part)
            limit.check(before + len(ids))
        return ids

    def parts(self, text: str) -> Iterator[list[int]]:
        """The text's ids in order, with one part for each window's work. A part may be empty."""
        window = self._window(text, 0, WINDOW, "")
        taken = 0  # how many of the window's tokens belong to the window before
        while window.end < len(text):
            if joint := self._following(text, window):
                following, position = joint
                yield window.encoding.ids[taken : window.token_from(position)]
                window, taken = following, following.token_from(position)
            elif (size := 2 * (window.end - window.start)) <= _LARGEST_WINDOW:
                yield []
                window = self._window(text, window.start, size, window.lead)
            else:
                raise invalid(f"the input has a run of over {WINDOW:,} characters that cannot be split")
        yield window.encoding.ids[taken:]

    def encode_batch(self, texts: list[str], limit: TokenLimit, before: int = 0) -> "list[array[int]]":
        """Encodes one text of any length, or several that fit about one window together."""
        if len(texts) <= 1:
            return [self.encode(text, limit, before) for text in texts]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [array("i", encoding.ids) for encoding in encodings]

    def with_special_tokens(self, ids: "array[int]") -> "array[int]":
        """Adds what the tokenizer puts around a text, such as BOS."""
        sample = self._backend.encode("a", add_special_tokens=True)
        own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        return array("i", sample.ids[: own[0]]) + ids + array("i", sample.ids[own[-1] + 1 :])

    def _following(self, text: str, window: "_Window") -> "tuple[_Window, int] | None":
        """The next window and the position from which its tokens count, if the two agree there."""
        last = window.end - _MARGIN
        # Where a word ends can change how it begins, so the comparison starts before the last word.
        first = window.word_start(last - _MARGIN) - _MARGIN
        start = window.word_start(first - _MARGIN)
        # SentencePiece puts a space before each text. A newline takes that space.
        for lead in ("", "\n"):
            following = self._window(text, start, WINDOW, lead)
            if following.tokens(first, last) == window.tokens(first, last):
                return following, first
        return None

    def _window(self, text: str, start: int, size: int, lead: str) -> "_Window":
        part = text[start : start + size]
        [encoding] = self._backend.encode_batch([lead + part], add_special_tokens=False)  # Frees the GIL.
        return _Window(encoding, start, start + len(part), lead)


def _suits_one_piece(text: str, tokens: int) -> bool:
    """Windows take twice the time, so a modest text that is likely to fit its limit is encoded whole."""
    most = min(_ONE_PIECE_BYTES, 6 * tokens)
    return len(text) <= most and len(text.encode()) <= most


@dataclass(frozen=True)
class _Window:
    """The encoding of `lead + text[start:end]`. Positions count characters of the whole text."""

    encoding: "Encoding"
    start: int
    end: int
    lead: str

    def token_from(self, position: int) -> int:
        """The index of the first token that starts at `position` or later."""
        return bisect_left(range(len(self.encoding)), position, key=self._position)

    def word_start(self, position: int) -> int:
        """Where the word at that position starts; or, in a very long word, where the token starts."""
        token = max(0, self.token_from(position + 1) - 1)
        if token >= len(self.encoding):  # The tokenizer has dropped all of this text.
            return position
        starts = map(self._position, (bisect_left(range(token), self._word(token), key=self._word), token))
        return next((start for start in starts if position - start < WINDOW // 4), position)

    def tokens(self, first: int, last: int) -> list[tuple[int, int, bool]]:
        """The id and position of each token that starts in the range, and whether it starts a word."""
        ids, word_of = self.encoding.ids, self._word
        return [
            (ids[token], self._position(token), token == 0 or word_of(token) != word_of(token - 1))
            for token in range(self.token_from(first), self.token_from(last))
        ]

    def _position(self, token: int) -> int:
        offset, _ = cast(tuple[int, int], self.encoding.token_to_chars(token))
        return self.start - len(self.lead) + offset

    def _word(self, token: int) -> int:
        return cast(int, self.encoding.token_to_word(token))
