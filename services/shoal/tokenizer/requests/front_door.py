"""The front door, whatever the transport.

A request is checked, encoded, and made into a Generation. The link sends that to the scheduler as a
job, and feeds it the workers' tokens. The caller reads text from it, whole or in pieces.
"""

import asyncio
import time
from array import array
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace

from shoal.common.errors import Code, RequestError, invalid
from shoal.rpc.calls import IncomingCall
from shoal.telemetry import logs
from shoal.telemetry.tracing import Tracing
from shoal.tokenizer.chat.template import ChatTemplate
from shoal.tokenizer.cost.background import Background
from shoal.tokenizer.cost.budget import ACCEPTED_BYTES, ARRIVING_BYTES, Budget, Share
from shoal.tokenizer.requests.call_cost import CallCost
from shoal.tokenizer.requests.encoder import MAX_TOKENIZE_IDS, Encoded, Encoder
from shoal.tokenizer.requests.generation import Generation
from shoal.tokenizer.requests.reporting import Records
from shoal.tokenizer.requests.scheduler_stream import Link
from shoal.tokenizer.requests.validation import MAX_NAME_LENGTH, check_fields, check_ids, make_plan
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.v1 import inference_pb2 as pb

MAX_DETOKENIZE_BYTES = 16 * 2**20
UPLOAD_SECONDS = 300  # for a whole body or message


class Front:
    def __init__(
        self,
        name: str,
        vocabulary: Vocabulary,
        template: ChatTemplate,
        encoder: Encoder,
        background: Background,
        link: Link,
        tracer: Tracing,
        records: Records,
    ) -> None:
        self.name, self._vocabulary, self._template = name, vocabulary, template
        self._encoder, self._link, self._tracing = encoder, link, tracer
        self._records = records
        self.background = background
        self.arriving = Budget("requests that are arriving", ARRIVING_BYTES)
        self.accepted = Budget("accepted requests and their replies", ACCEPTED_BYTES)
        self._expected: dict[str, asyncio.Event] = {}
        self._closing = False
        self._calls = 0
        self._quiet = asyncio.Event()

    @asynccontextmanager
    async def generate(
        self, requests: Sequence[pb.GenerateRequest], call: IncomingCall, streamed: bool, echoed: bool = False
    ) -> AsyncIterator[list[Generation]]:
        """No request starts until all have passed. Leaving the block, for any reason, stops the work."""
        began = time.monotonic()
        with self._counting_call(), Share(self.accepted) as share, ExitStack() as spans:
            calls = [call]
            if len(requests) > 1:
                stages = (spans.enter_context(self._tracing.stage("prompt", call.span)) for _ in requests)
                calls = [replace(call, span=span) for span in stages]
            try:
                generations = await self._start(requests, calls, CallCost(share, streamed, echoed), began)
            except RequestError:
                call.failure_logged = True
                raise
            cause: dict[str, str] = {}
            try:
                yield generations
            except RequestError as error:
                cause, call.failure_logged = logs.error_fields(error), True
                raise
            finally:
                _stop(generations, call)
                await self._record_ends(zip(requests, calls, generations, strict=True), began, cause)

    async def abort(self, request: pb.AbortRequest) -> bool:
        if not request.request_id:
            raise invalid("request_id is empty")
        if len(request.request_id) > MAX_NAME_LENGTH:
            return False
        if (aborted := self._expected.get(request.request_id)) and not self._link.has(request.request_id):
            aborted.set()
            return True
        return await self._link.abort(request)

    async def tokenize(self, request: pb.TokenizeRequest, call: IncomingCall) -> Sequence[int]:
        if not request.WhichOneof("input"):
            raise invalid("input is missing: set text or chat")
        if request.add_special_tokens and not request.HasField("text"):
            raise invalid("add_special_tokens applies only to text input")
        return (await self._encode(request, call)).ids

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        if (count := len(request.token_ids)) > MAX_TOKENIZE_IDS:
            raise invalid(f"token_ids has {count:,}, over the limit of {MAX_TOKENIZE_IDS:,} entries")

        def decode() -> pb.DetokenizeResponse:
            check_ids("token_ids", ids := array("i", request.token_ids), self._vocabulary.card.vocab_size)
            if (size := self._vocabulary.text_bytes(ids)) > MAX_DETOKENIZE_BYTES:
                raise invalid(f"token_ids spell {size:,} bytes, over the limit of {MAX_DETOKENIZE_BYTES:,}")
            [text] = self._vocabulary.backend.decode_batch([ids], skip_special_tokens=False)
            return pb.DetokenizeResponse(text=text)

        return await self.background.run(8 * count, decode)  # about the size of the text

    def check_model(self, name: str) -> None:
        if name and name != self.name:
            raise RequestError(Code.NOT_FOUND, f"model {name[:200]!r} is not served; {self.name!r} is")

    @property
    def context_length(self) -> int:
        most = self._vocabulary.card.context_length
        return min(most, self._link.sequence_tokens or most)

    def describe_model(self) -> pb.GetModelResponse:
        card = self._vocabulary.card
        return pb.GetModelResponse(
            name=self.name,
            context_length=self.context_length,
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
    def _counting_call(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if self._closing and not self._calls:
                self._quiet.set()

    async def _start(
        self,
        requests: Sequence[pb.GenerateRequest],
        calls: Sequence[IncomingCall],
        cost: CallCost,
        began: float,
    ) -> list[Generation]:
        generations: list[Generation] = []
        aborts: list[asyncio.Event] = []
        number = 0
        try:
            with ExitStack() as expected:
                for number, request in enumerate(requests):
                    await self._pause_in_list(number)
                    aborts.append(expected.enter_context(self._expecting(request.request_id)))
                    generations.append(await self._prepare(request, calls[number], cost))
                for number, generation in enumerate(generations):
                    await self._pause_in_list(number)
                    if aborts[number].is_set():
                        generation.abort()
                    else:
                        self._link.submit(generation)
        except BaseException as error:
            _stop(generations, calls[0])
            if isinstance(error, RequestError):
                self._records.refused(requests[number], calls[number], began, error)
            raise
        return generations

    async def _record_ends(
        self,
        ended: Iterator[tuple[pb.GenerateRequest, IncomingCall, Generation]],
        began: float,
        cause: dict[str, str],
    ) -> None:
        """`cause` has the log fields of the error that ended the call, and so its unfinished requests."""
        try:
            for number, (request, call, generation) in enumerate(ended):
                self._records.ended(request, call, began, generation, cause)
                await self._pause_in_list(number)
        except asyncio.CancelledError:  # A caller that has its whole answer may hang up during a pause.
            await self._record_ends(ended, began, cause)
            raise

    async def _pause_in_list(self, number: int) -> None:
        """Thousands of prompts, each of them quick, would together hold the event loop for too long."""
        if number % 16 == 15:
            await self.background.pause()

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

    async def _prepare(self, request: pb.GenerateRequest, call: IncomingCall, cost: CallCost) -> Generation:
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
        if request.clamp_max_tokens and len(ids) + request.max_tokens > self.context_length:
            request.ClearField("max_tokens")

        def build() -> Generation:
            plan = make_plan(request, ids, reply, self._vocabulary)
            return Generation(plan, self._vocabulary.pieces, call, cost)

        generation = await self.background.run(request.ByteSize(), build)
        cost.admit(request, generation.plan, self._vocabulary)
        if call.deadline is not None and call.deadline <= time.monotonic():
            raise RequestError(Code.DEADLINE_EXCEEDED, "the deadline passed before the request was queued")
        return generation

    async def _encode(self, request: pb.GenerateRequest | pb.TokenizeRequest, call: IncomingCall) -> Encoded:
        with self._tracing.stage("encode", call.span):
            return await self._encoder.encode(request, call.deadline)


def _stop(generations: Sequence[Generation], call: IncomingCall) -> None:
    for generation in generations:
        if not generation.over:
            generation.fail(RequestError(call.interruption(), "the caller is gone"))


def _shutting_down() -> RequestError:
    return RequestError(Code.UNAVAILABLE, "this tokenizer is shutting down", reason="SHUTTING_DOWN")
