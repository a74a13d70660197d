"""Turns text and chats into token ids, in batches, off the event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import NamedTuple

from shoal.runtime.batcher import Batcher, Limits, Round
from shoal.runtime.errors import invalid
from shoal.runtime.heap import trim_heap
from shoal.tokenizer.chat.reply import ReplyForm
from shoal.tokenizer.chat.template import ChatTemplate, Rendered
from shoal.tokenizer.vocabulary import Vocabulary
from shoal.v1 import inference_pb2 as pb

MAX_INPUT_BYTES = 8 * 2**20

# Nothing waits for a batch to fill: what arrives while both threads are busy forms the next one.
_LIMITS = Limits(max_items=64, max_size=2**16, wait=0, max_concurrent=2, max_pending=20_000)
# An input larger than a batch takes a while, and up to 200 bytes of memory for each of its own.
# Those go one at a time, and hold up only each other.
_LARGE_LIMITS = Limits(max_items=1, max_size=MAX_INPUT_BYTES, wait=0, max_concurrent=1, max_pending=1_000)


class Encoded(NamedTuple):
    ids: Sequence[int]
    reply: ReplyForm


class _Input(NamedTuple):
    content: str | pb.Chat
    size: int  # in bytes
    add_special_tokens: bool


class Encoder:
    def __init__(
        self, vocabulary: Vocabulary, template: ChatTemplate, on_death: Callable[[], object]
    ) -> None:
        self._vocabulary, self._template = vocabulary, template
        self.batchers: list[Batcher[_Input, Encoded]] = [
            Batcher("the tokenizer", self._handle, limits, size=lambda each: each.size, on_death=on_death)
            for limits in (_LIMITS, _LARGE_LIMITS)
        ]

    async def encode(
        self, request: pb.GenerateRequest | pb.TokenizeRequest, deadline: float | None
    ) -> Encoded:
        if request.HasField("chat"):
            name, item = "chat", _Input(request.chat, request.chat.ByteSize(), False)
        else:
            specials = request.add_special_tokens or not request.HasField("add_special_tokens")
            name, item = "text", _Input(text := request.text, len(text.encode()), specials)
        if item.size > MAX_INPUT_BYTES:
            raise invalid(f"{name} has {item.size:,} bytes, over the limit of {MAX_INPUT_BYTES:,}")
        context = self._vocabulary.card.context_length
        if (
            isinstance(request, pb.GenerateRequest)
            and item.size > context * self._vocabulary.longest_piece + 2**16
        ):
            raise invalid(f"{name} ({item.size:,} bytes) is far beyond the context of {context:,} tokens")
        return await anext(self.batchers[item.size > _LIMITS.max_size].submit(item, deadline))

    async def _handle(self, items: list[_Input]) -> AsyncGenerator[Round[Encoded], None]:
        results = await asyncio.to_thread(self._encode, items)
        if items[0].size > 2**20:
            await asyncio.to_thread(trim_heap)
        yield results

    def _encode(self, items: list[_Input]) -> list[Encoded | Exception]:
        results: dict[int, Encoded | Exception] = {}
        texts: dict[bool, dict[int, Rendered]] = {False: {}, True: {}}
        for number, (content, _, specials) in enumerate(items):
            try:
                chat = isinstance(content, pb.Chat) and self._template.render(content)
            except Exception as error:
                results[number] = error
                continue
            rendered = chat or Rendered(str(content), self._template.plain_reply)
            if isinstance(rendered.prompt, str):
                texts[specials][number] = rendered
            else:
                results[number] = Encoded(rendered.prompt, rendered.reply)
        for specials, batch in texts.items():
            prompts = [rendered.prompt for rendered in batch.values()]
            encodings = self._vocabulary.backend.encode_batch_fast(prompts, add_special_tokens=specials)
            for (number, rendered), encoding in zip(batch.items(), encodings, strict=True):
                results[number] = Encoded(encoding.ids, rendered.reply)
        return [results[number] for number in range(len(items))]
