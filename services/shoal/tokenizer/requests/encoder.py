"""Turns text and chats into token ids, in batches. All but the shortest are encoded off the event loop."""

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from shoal.common.batcher import Batcher, BatchLimits, Round
from shoal.common.errors import RequestError, invalid, too_long
from shoal.tokenizer.chat.reply.spec import ReplySpec
from shoal.tokenizer.chat.template import ChatTemplate, Rendered
from shoal.tokenizer.cost.background import MEDIUM_BYTES, SMALL_BYTES, Background
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.tokenizer.text.windows import WINDOW, TokenLimit, WindowEncoder
from shoal.v1 import inference_pb2 as pb

MAX_INPUT_BYTES = 8 * 2**20
MAX_TOKENIZE_IDS = 2**21

_INLINE_BYTES = 256  # Encoding so short a text takes less time than handing it to a thread.

# Nothing waits for a batch to fill: what arrives while both threads are busy forms the next one.
_SMALL = BatchLimits(max_items=64, max_size=SMALL_BYTES, wait=0, max_concurrent=2, max_pending=20_000)
# Inputs larger than a batch go one at a time, and delay only inputs of their own size class.
_MEDIUM = BatchLimits(max_items=1, max_size=MEDIUM_BYTES, wait=0, max_concurrent=1, max_pending=1_000)
_LARGE = replace(_MEDIUM, max_size=MAX_INPUT_BYTES)


class Encoded(NamedTuple):
    ids: Sequence[int]
    reply: ReplySpec


class _Input(NamedTuple):
    request: pb.GenerateRequest | pb.TokenizeRequest
    size: int  # in bytes
    limit: TokenLimit


class Encoder:
    def __init__(
        self,
        vocabulary: Vocabulary,
        template: ChatTemplate,
        background: Background,
        on_death: Callable[[], object],
    ) -> None:
        self.vocabulary, self.template, self._background = vocabulary, template, background
        self._windows = WindowEncoder(vocabulary.backend)
        self.batchers: list[Batcher[_Input, Encoded]] = [
            Batcher("the tokenizer", self._handle, limits, size=lambda each: each.size, on_death=on_death)
            for limits in (_SMALL, _MEDIUM, _LARGE)
        ]

    async def encode(
        self, request: pb.GenerateRequest | pb.TokenizeRequest, deadline: float | None
    ) -> Encoded:
        """Cancelling this call stops the work at the end of the window that is being encoded."""
        if request.HasField("chat"):
            name, size = "chat", request.chat.ByteSize()
        else:
            name, size = "text", len(request.text.encode())
        if size > MAX_INPUT_BYTES:
            raise invalid(f"{name} has {size:,} bytes, over the limit of {MAX_INPUT_BYTES:,}")
        if isinstance(request, pb.GenerateRequest):
            most = self.vocabulary.card.context_length
            if size > most * self.vocabulary.longest_piece + 2**16:
                raise too_long(f"{name} ({size:,} bytes) is far beyond the context of {most:,} tokens")
            problem = f"{name} ({size:,} bytes) has more tokens than the context of {most:,}"
            limit = TokenLimit(most, problem, too_long)
        else:
            limit = TokenLimit(MAX_TOKENIZE_IDS, f"{name} is over the limit of {MAX_TOKENIZE_IDS:,} tokens")
        batcher = next(each for each in self.batchers if size <= each.limits.max_size)
        try:
            return await anext(batcher.submit(_Input(request, size, limit), deadline))
        finally:
            limit.abandoned = True

    async def _handle(self, items: list[_Input]) -> AsyncGenerator[Round[Encoded], None]:
        # Even a short chat runs a template, which is too slow for the event loop. Several texts are encoded
        # on the library's threads, which a large input may be holding.
        first = items[0]
        if len(items) == 1 and first.size <= _INLINE_BYTES and not first.request.HasField("chat"):
            yield self._encode(items)
        else:
            yield await self._background.run(max(first.size, SMALL_BYTES), lambda: self._encode(items))

    def _encode(self, items: list[_Input]) -> list[Encoded | Exception]:
        results: dict[int, Encoded | Exception] = {}
        texts: dict[bool, dict[int, Rendered]] = {False: {}, True: {}}
        for number, (request, _, limit) in enumerate(items):
            try:
                rendered, specials = self._render(request, limit)
                if not isinstance(rendered.prompt, str):
                    results[number] = Encoded(rendered.prompt, rendered.reply)
                elif len(rendered.prompt) <= WINDOW:
                    texts[specials][number] = rendered
                else:
                    ids = self._windows.encode(rendered.prompt, limit)
                    ids = self._windows.with_special_tokens(ids) if specials else ids
                    results[number] = Encoded(ids, rendered.reply)
            except RequestError as refusal:  # A new error, as the old traceback holds the rendered chat.
                results[number] = RequestError(refusal.code, str(refusal), refusal.reason)
            except Exception as error:
                results[number] = error
        for specials, batch in texts.items():
            prompts = [rendered.prompt for rendered in batch.values()]
            encodings = self.vocabulary.backend.encode_batch_fast(prompts, add_special_tokens=specials)
            for (number, rendered), encoding in zip(batch.items(), encodings, strict=True):
                results[number] = Encoded(encoding.ids, rendered.reply)
        return [results[number] for number in range(len(items))]

    def _render(
        self, request: pb.GenerateRequest | pb.TokenizeRequest, limit: TokenLimit
    ) -> tuple[Rendered, bool]:
        """The prompt, and whether it gets the tokenizer's special tokens."""
        if request.HasField("chat"):
            return self.template.render(request.chat, limit), False
        specials = request.add_special_tokens or not request.HasField("add_special_tokens")
        return Rendered(request.text, self.template.plain_reply), specials
