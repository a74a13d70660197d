"""The one entry point that the gRPC and HTTP APIs both call.

A request is validated, encoded, and made into a `GenerationState`. The `SchedulerStream` sends that to the
scheduler as a job, and feeds it the workers' tokens. The API reads text from it, whole or in pieces.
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
from shoal.telemetry.metrics import Metrics
from shoal.telemetry.tracing import Tracing
from shoal.tokenizer.cost.budget import ACCEPTED_BYTES, ARRIVING_BYTES, Budget, Reservation
from shoal.tokenizer.requests.call_cost import CallCost
from shoal.tokenizer.requests.encoder import MAX_TOKENIZE_IDS, Encoded, Encoder
from shoal.tokenizer.requests.generation import GenerationState
from shoal.tokenizer.requests.reporting import IncomingRequest, RequestReporter
from shoal.tokenizer.requests.scheduler_stream import SchedulerStream
from shoal.tokenizer.requests.validation import MAX_NAME_LENGTH, check_fields, check_ids, make_plan
from shoal.v1 import inference_pb2 as pb

MAX_DETOKENIZE_BYTES = 16 * 2**20
UPLOAD_SECONDS = 300  # for a whole body or message


class FrontDoor:
    def __init__(
        self, name: str, encoder: Encoder, scheduler: SchedulerStream, tracing: Tracing, metrics: Metrics
    ) -> None:
        self.name, self.vocabulary, self.background = name, encoder.vocabulary, encoder.background
        self._encoder, self._scheduler, self._tracing = encoder, scheduler, tracing
        self._reporter = RequestReporter(name, metrics)
        self.arriving = Budget("requests that are arriving", ARRIVING_BYTES)
        self.accepted = Budget("accepted requests and their replies", ACCEPTED_BYTES)
        self._encoding_ids: dict[str, asyncio.Event] = {}  # An abort sets the event of its request id.
        self._draining = False
        self._open_calls = 0
        self._drained = asyncio.Event()

    @asynccontextmanager
    async def generate(
        self, requests: Sequence[pb.GenerateRequest], call: IncomingCall, streamed: bool, echoed: bool = False
    ) -> AsyncIterator[list[GenerationState]]:
        """No request starts until all are valid. Leaving the block, for any reason, stops the work."""
        began = time.monotonic()
        with self._counting_call(), Reservation(self.accepted) as reservation, ExitStack() as spans:
            calls = [call] * len(requests)
            if len(requests) > 1:
                stages = (spans.enter_context(self._tracing.stage("prompt", call.span)) for _ in requests)
                calls = [replace(call, span=span) for span in stages]
            arrivals = [IncomingRequest(*pair, began) for pair in zip(requests, calls, strict=True)]
            try:
                generations = await self._start(arrivals, CallCost(reservation, streamed, echoed))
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
                _fail_unfinished(generations, call)
                await self._report_ends(zip(arrivals, generations, strict=True), cause)

    async def abort(self, request: pb.AbortRequest) -> bool:
        if not request.request_id:
            raise invalid("request_id is empty")
        if len(request.request_id) > MAX_NAME_LENGTH:
            return False
        aborted = self._encoding_ids.get(request.request_id)
        if aborted and not self._scheduler.has_request(request.request_id):
            aborted.set()
            return True
        return await self._scheduler.abort(request)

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
            check_ids("token_ids", ids := array("i", request.token_ids), self.vocabulary.card.vocab_size)
            if (size := self.vocabulary.text_bytes(ids)) > MAX_DETOKENIZE_BYTES:
                raise invalid(f"token_ids spell {size:,} bytes, over the limit of {MAX_DETOKENIZE_BYTES:,}")
            [text] = self.vocabulary.backend.decode_batch([ids], skip_special_tokens=False)
            return pb.DetokenizeResponse(text=text)

        return await self.background.run(8 * count, decode)  # about the size of the text

    def check_model(self, name: str) -> None:
        if name and name != self.name:
            raise RequestError(Code.NOT_FOUND, f"model {name[:200]!r} is not served; {self.name!r} is")

    @property
    def context_length(self) -> int:
        most = self.vocabulary.card.context_length
        return min(most, self._scheduler.sequence_tokens or most)

    def describe_model(self) -> pb.GetModelResponse:
        card = self.vocabulary.card
        return pb.GetModelResponse(
            name=self.name,
            context_length=self.context_length,
            vocab_size=card.vocab_size,
            block_size=card.block_size,
            bos_token_id=card.bos_id,
            eos_token_ids=card.eos_ids,
        )

    async def drain(self) -> None:
        """Refuses new requests, and returns when the open ones have been answered."""
        self._draining = True
        if self._open_calls:
            await self._drained.wait()

    def fail_open_requests(self) -> None:
        self._scheduler.fail_all(_shutting_down())

    @contextmanager
    def _counting_call(self) -> Iterator[None]:
        self._open_calls += 1
        try:
            yield
        finally:
            self._open_calls -= 1
            if self._draining and not self._open_calls:
                self._drained.set()

    async def _start(self, arrivals: Sequence[IncomingRequest], cost: CallCost) -> list[GenerationState]:
        generations: list[GenerationState] = []
        aborts: list[asyncio.Event] = []
        number = 0
        try:
            with ExitStack() as claims:
                for number, (request, call, _) in enumerate(arrivals):
                    await self._yield_periodically(number)
                    aborts.append(claims.enter_context(self._claiming_id(request.request_id)))
                    generations.append(await self._prepare(request, call, cost))
                for number, generation in enumerate(generations):
                    await self._yield_periodically(number)
                    if aborts[number].is_set():
                        generation.abort()
                    else:
                        self._scheduler.submit(generation)
        except BaseException as error:
            _fail_unfinished(generations, arrivals[0].call)
            if isinstance(error, RequestError):
                self._reporter.refused(arrivals[number], error)
            raise
        return generations

    async def _report_ends(
        self, ended: Iterator[tuple[IncomingRequest, GenerationState]], cause: dict[str, str]
    ) -> None:
        """`cause` has the log fields of the error, if any, that ended the call's unfinished requests."""
        try:
            for number, (arrival, generation) in enumerate(ended):
                self._reporter.ended(arrival, generation, cause)
                await self._yield_periodically(number)
        except asyncio.CancelledError:  # A caller that has its whole answer may hang up during a yield.
            await self._report_ends(ended, cause)
            raise

    async def _yield_periodically(self, number: int) -> None:
        """Thousands of prompts, each of them quick, would together block the event loop for too long."""
        if number % 16 == 15:
            await self.background.yield_to_loop()

    @contextmanager
    def _claiming_id(self, request_id: str) -> Iterator[asyncio.Event]:
        """Claims an id while its request is being encoded, so that an abort can find the request."""
        if request_id in self._encoding_ids or self._scheduler.has_request(request_id):
            raise RequestError(Code.ALREADY_EXISTS, f"request_id {request_id!r} is still running")
        aborted = asyncio.Event()
        if request_id:
            self._encoding_ids[request_id] = aborted
        try:
            yield aborted
        finally:
            self._encoding_ids.pop(request_id, None)

    async def _prepare(
        self, request: pb.GenerateRequest, call: IncomingCall, cost: CallCost
    ) -> GenerationState:
        if self._draining:
            raise _shutting_down()
        self.check_model(request.model)
        check_fields(request, self.vocabulary.card)
        if request.HasField("tokens"):
            ids, reply = Encoded(request.tokens.ids, self._encoder.template.plain_reply)
        else:
            ids, reply = await self._encode(request, call)
        if request.constraint.after_reasoning and not request.HasField("chat"):
            reply = self._encoder.template.raw_reply
        if request.clamp_max_tokens and len(ids) + request.max_tokens > self.context_length:
            request.ClearField("max_tokens")

        def build() -> GenerationState:
            plan = make_plan(request, ids, reply, self.vocabulary)
            return GenerationState(plan, self.vocabulary.pieces, call, cost)

        generation = await self.background.run(request.ByteSize(), build)
        cost.admit(request, generation.plan, self.vocabulary)
        if call.deadline is not None and call.deadline <= time.monotonic():
            raise RequestError(Code.DEADLINE_EXCEEDED, "the deadline passed before the request was queued")
        return generation

    async def _encode(self, request: pb.GenerateRequest | pb.TokenizeRequest, call: IncomingCall) -> Encoded:
        with self._tracing.stage("encode", call.span):
            return await self._encoder.encode(request, call.deadline)


def _fail_unfinished(generations: Sequence[GenerationState], call: IncomingCall) -> None:
    for generation in generations:
        if not generation.done:
            generation.fail(RequestError(call.interruption(), "the caller is gone"))


def _shutting_down() -> RequestError:
    return RequestError(Code.UNAVAILABLE, "this tokenizer is shutting down", reason="SHUTTING_DOWN")
