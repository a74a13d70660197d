"""Encodes the texts of Embed and Rerank, in batches, off the event loop.

A request sends its texts a slice at a time. So a large request takes turns with the others, which may share
its batches, and it stops soon after its caller leaves.
"""

import asyncio
from array import array
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from shoal.common.batcher import Batcher, BatchLimits, Round
from shoal.common.errors import RequestError, invalid
from shoal.tokenizer.embedding.layout import InputLayout
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.tokenizer.text.windows import WINDOW, TokenLimit, WindowEncoder

SLICE_CHARACTERS = 2**15
_TEXT_CHARACTERS = 64  # Each text costs about as much as this many more characters would.
_INLINE_CHARACTERS = 2**10  # Less than this is quicker to encode than to hand to a thread.

_SLICES = BatchLimits(max_items=64, max_size=SLICE_CHARACTERS, wait=0, max_concurrent=2, max_pending=20_000)
_LONG_TEXTS = replace(_SLICES, max_items=1, max_concurrent=1, max_pending=1_000)


class TextTokens(NamedTuple):
    """A text's tokens, without special tokens."""

    ids: Sequence[int]
    is_whole: bool = True  # A text that is far over the limit is encoded only until that is certain.


class _Slice(NamedTuple):
    texts: list[str]
    size: int


class _LongText(NamedTuple):
    text: str
    name: str
    limit: TokenLimit  # It sets no limit here, and only tells the thread when the caller has left.


class InputEncoder:
    def __init__(self, vocabulary: Vocabulary, layout: InputLayout, on_death: Callable[[], object]) -> None:
        self.layout = layout
        self._backend, self._windows = vocabulary.backend, WindowEncoder(vocabulary.backend)
        self._enough_tokens = vocabulary.card.context_length
        self._slices: Batcher[_Slice, list[TextTokens]] = Batcher(
            "the tokenizer", self._encode_slices, _SLICES, size=lambda each: each.size, on_death=on_death
        )
        self._long_texts: Batcher[_LongText, TextTokens] = Batcher(
            "the tokenizer", self._encode_long_text, _LONG_TEXTS, on_death=on_death
        )
        self.batchers = (self._slices, self._long_texts)

    async def encode(
        self, texts: Iterable[str], name: Callable[[int], str], deadline: float | None
    ) -> AsyncIterator[list[TextTokens]]:
        """Yields the texts' tokens in order, some at a time. `name` gives a text's field, for an error."""
        done = 0
        for part in _sliced(texts):
            if len(part.texts[0]) <= WINDOW:
                yield await anext(self._slices.submit(part, deadline))
            else:
                long_text = _LongText(part.texts[0], name(done), TokenLimit())
                try:
                    encoded = await anext(self._long_texts.submit(long_text, deadline))
                finally:
                    long_text.limit.abandoned = True
                yield [encoded]
            done += len(part.texts)

    async def _encode_slices(self, slices: list[_Slice]) -> AsyncGenerator[Round[list[TextTokens]], None]:
        def encode() -> list[list[TextTokens]]:
            texts = [text for each in slices for text in each.texts]
            encodings = iter(self._backend.encode_batch_fast(texts, add_special_tokens=False))
            return [[TextTokens(next(encodings).ids) for _ in each.texts] for each in slices]

        is_quick = sum(each.size for each in slices) < _INLINE_CHARACTERS
        yield encode() if is_quick else await asyncio.to_thread(encode)

    async def _encode_long_text(self, items: list[_LongText]) -> AsyncGenerator[Round[TextTokens], None]:
        [(text, name, limit)] = items

        def encode() -> TextTokens:
            ids = array("i")
            try:
                for part in self._windows.parts(text):
                    limit.check()
                    if len(ids) > self._enough_tokens and not self.layout.keeps_end:
                        return TextTokens(ids, is_whole=False)
                    ids.extend(part)
            except RequestError as error:
                raise invalid(f"{name} cannot be encoded: {error}") from None
            return TextTokens(ids)

        yield [await asyncio.to_thread(encode)]


def _sliced(texts: Iterable[str]) -> Iterator[_Slice]:
    """A text that is larger than a slice gets one to itself."""
    gathered: list[str] = []
    size = 0
    for text in texts:
        cost = len(text) + _TEXT_CHARACTERS
        if gathered and size + cost > SLICE_CHARACTERS:
            yield _Slice(gathered, size)
            gathered, size = [], 0
        gathered.append(text)
        size += cost
    if gathered:
        yield _Slice(gathered, size)
