"""The front door, whatever the transport.

A request is checked, encoded, and made into a Generation. The link sends that to the scheduler as a
job, and feeds it the workers' tokens. The caller reads text from it, whole or in pieces.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from shoal.runtime.calls import Call
from shoal.runtime.errors import Code, RequestError, invalid
from shoal.runtime.tracing import Tracing
from shoal.tokenizer.chat.template import ChatTemplate
from shoal.tokenizer.encoder import Encoded, Encoder
from shoal.tokenizer.generation import Generation
from shoal.tokenizer.link import Link
from shoal.tokenizer.records import Records
from shoal.tokenizer.validation import check_fields, check_ids, make_plan
from shoal.tokenizer.vocabulary import Vocabulary
from shoal.v1 import inference_pb2 as pb

MAX_DETOKENIZE_IDS = 2**21

# A request larger than this is checked and replayed on a thread, so that streams keep their pace.
QUICK_BYTES = 2**12


class Front:
    def __init__(
        self,
        name: str,
        vocabulary: Vocabulary,
        template: ChatTemplate,
        encoder: Encoder,
        link: Link,
        tracer: Tracing,
        records: Records,
    ) -> None:
        self.name, self._vocabulary, self._template = name, vocabulary, template
        self._encoder, self._link, self._tracing = encoder, link, tracer
        self._records = records
        self._expected: dict[str, asyncio.Event] = {}
        self._closing = False
        self._calls = 0
        self._quiet = asyncio.Event()

    @asynccontextmanager
    async def generate(
        self, request: pb.GenerateRequest, call: Call, streamed: bool
    ) -> AsyncIterator[Generation]:
        """Leaving the block, for any reason, stops the work."""
        began = time.monotonic()
        self._calls += 1
        try:
            try:
                with self._expecting(request.request_id) as aborted:
                    generation = await self._prepare(request, call, streamed)
                if aborted.is_set():
                    generation.abort()
                else:
                    self._link.submit(generation)
            except RequestError as error:
                self._records.refused(request, call.span, began, error.code)
                raise
            try:
                yield generation
            finally:
                generation.fail(RequestError(call.interruption(), "the caller is gone"))
                self._records.ended(request, call.span, began, generation)
        finally:
            self._calls -= 1
            if self._closing and not self._calls:
                self._quiet.set()

    async def abort(self, request: pb.AbortRequest) -> bool:
        if not request.request_id:
            raise invalid("request_id is empty")
        if aborted := self._expected.get(request.request_id):
            aborted.set()
            return True
        return await self._link.abort(request)

    async def tokenize(self, request: pb.TokenizeRequest, call: Call) -> pb.TokenizeResponse:
        if not request.WhichOneof("input"):
            raise invalid("input is missing: set text or chat")
        if request.add_special_tokens and not request.HasField("text"):
            raise invalid("add_special_tokens applies only to text input")
        return pb.TokenizeResponse(token_ids=(await self._encode(request, call)).ids)

    async def detokenize(self, request: pb.DetokenizeRequest) -> str:
        if (count := len(request.token_ids)) > MAX_DETOKENIZE_IDS:
            raise invalid(f"token_ids has {count:,}, over the limit of {MAX_DETOKENIZE_IDS:,} entries")

        def decode() -> str:
            check_ids("token_ids", ids := list(request.token_ids), self._vocabulary.card.vocab_size)
            return str(self._vocabulary.backend.decode_batch([ids], skip_special_tokens=False)[0])

        return await asyncio.to_thread(decode)

    def check_model(self, name: str) -> None:
        if name and name != self.name:
            raise RequestError(Code.NOT_FOUND, f"model {name[:200]!r} is not served; {self.name!r} is")

    def describe_model(self) -> pb.GetModelResponse:
        card = self._vocabulary.card
        return pb.GetModelResponse(
            name=self.name,
            context_length=min(card.context_length, self._link.sequence_tokens or card.context_length),
            vocab_size=card.vocab_size,
            block_size=card.block_size,
            bos_token_id=card.bos_id,
            eos_token_ids=card.eos_ids,
        )

    async def close(self) -> None:
        """Takes no more requests, and returns when those that it has are answered."""
        self._closing = True
        if self._calls:
            await self._quiet.wait()

    def cut_off(self) -> None:
        self._link.fail_all(_shutting_down())

    @contextmanager
    def _expecting(self, request_id: str) -> Iterator[asyncio.Event]:
        """Holds an id while its request is being encoded, so that an abort can find it."""
        if request_id in self._expected or self._link.has(request_id):
            raise RequestError(Code.ALREADY_EXISTS, f"request_id {request_id!r} is still running")
        aborted = asyncio.Event()
        if request_id:
            self._expected[request_id] = aborted
        try:
            yield aborted
        finally:
            self._expected.pop(request_id, None)

    async def _prepare(self, request: pb.GenerateRequest, call: Call, streamed: bool) -> Generation:
        if self._closing:
            raise _shutting_down()
        self.check_model(request.model)
        check_fields(request, self._vocabulary.card)
        if request.HasField("tokens"):
            ids, reply = Encoded(request.tokens.ids, self._template.plain_reply)
        else:
            ids, reply = await self._encode(request, call)
        if request.constraint.after_reasoning and not request.HasField("chat"):
            reply = self._template.raw_reply

        def build() -> Generation:
            plan = make_plan(request, ids, reply, self._vocabulary)
            return Generation(plan, self._vocabulary.pieces, call, streamed)

        generation = build() if request.ByteSize() < QUICK_BYTES else await asyncio.to_thread(build)
        if call.deadline is not None and call.deadline <= time.monotonic():
            raise RequestError(Code.DEADLINE_EXCEEDED, "the deadline passed before the request was queued")
        return generation

    async def _encode(self, request: pb.GenerateRequest | pb.TokenizeRequest, call: Call) -> Encoded:
        with self._tracing.stage("encode", call.span):
            return await self._encoder.encode(request, call.deadline)


def _shutting_down() -> RequestError:
    return RequestError(Code.UNAVAILABLE, "this tokenizer is shutting down", reason="SHUTTING_DOWN")
