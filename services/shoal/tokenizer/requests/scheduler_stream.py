"""The tokenizer's one stream to the scheduler. If it is lost, open requests are sent again on the next."""

import asyncio
import logging
from typing import TYPE_CHECKING

import grpc

from shoal.common.errors import Code, RequestError
from shoal.common.moves import Move
from shoal.common.release import THIS_RELEASE
from shoal.common.settings import TokenizerSettings
from shoal.rpc.failures import error_of
from shoal.rpc.outbox import HEARTBEAT_SECONDS, Outbox
from shoal.rpc.reconnect import Key, stay_connected
from shoal.tokenizer.requests.completion import WeightsId
from shoal.tokenizer.requests.generation import GenerationState
from shoal.v1 import cluster_pb2 as pb
from shoal.v1.inference_pb2 import AbortRequest

if TYPE_CHECKING:
    from shoal.v1.cluster_pb2_grpc import SchedulerServiceAsyncStub

log = logging.getLogger(__name__)

MAX_WAITING_FOR_SCHEDULER = 10_000
ABORT_SECONDS = 10.0


class SchedulerStream:
    """`model` is this tokenizer's, as `hub.pinned` names it. `changed` is set when `can_serve` may differ."""

    def __init__(self, settings: TokenizerSettings, vocabulary: str, model: str) -> None:
        self.changed = asyncio.Event()
        self.sequence_tokens: int | None = None  # the most that a worker can hold, as last heard
        self._settings, self._vocabulary, self._model = settings, vocabulary, model
        self._capacity = pb.Capacity()
        self._has_workers = False  # whether any worker takes requests, as the scheduler last said
        self._open: dict[int, GenerationState] = {}
        self._by_request_id: dict[str, GenerationState] = {}
        self._wait_timers: dict[int, asyncio.TimerHandle] = {}  # of the jobs that wait for the scheduler
        self._running_alone: set[int] = set()  # jobs suspected of killing workers, until they make a token
        self._orders: Outbox[pb.Order] | None = None
        self._stub_and_key: tuple[SchedulerServiceAsyncStub, Key] | None = None

    @property
    def can_serve(self) -> bool:
        """Whether a new request would find a worker."""
        return self._has_workers and self._capacity.vocabulary == self._vocabulary

    async def run(self) -> None:
        await stay_connected(self._settings, self._exchange)

    def has_request(self, request_id: str) -> bool:
        return request_id in self._by_request_id

    def submit(self, generation: GenerationState) -> None:
        if len(self._wait_timers) >= MAX_WAITING_FOR_SCHEDULER:
            message = f"{len(self._wait_timers):,} requests are already waiting for the scheduler"
            raise RequestError(Code.RESOURCE_EXHAUSTED, message, "QUEUE_FULL", retry_after=1.0)
        self._open[generation.id] = self._by_request_id[generation.plan.request_id] = generation
        generation.send_close = self._close
        self._send(generation)

    async def abort(self, request: AbortRequest) -> bool:
        if generation := self._by_request_id.get(request.request_id):
            generation.abort()
            return True
        if self._stub_and_key:
            stub, key = self._stub_and_key
            try:
                return (await stub.Abort(request, metadata=key, timeout=ABORT_SECONDS)).found
            except grpc.aio.AioRpcError as error:
                log.debug("an abort failed: %s", error.details())
        message = "this replica does not have the request, and the scheduler is away"
        raise RequestError(Code.UNAVAILABLE, message, reason="NO_SCHEDULER")

    def fail_all(self, error: RequestError) -> None:
        for generation in list(self._open.values()):
            generation.fail(error)

    def _send(self, generation: GenerationState, reason: str = "") -> None:
        if self._orders:
            self._orders.put(pb.Order(job=(job := generation.next_attempt(reason))))
            if job.alone:
                self._running_alone.add(job.id)
            return
        address, wait = self._settings.scheduler, self._settings.scheduler_wait
        message = f"the scheduler at {address} was away for {wait:g} s (--scheduler-wait)"
        error = RequestError(Code.UNAVAILABLE, message, reason="NO_SCHEDULER")
        self._wait_timers[generation.id] = asyncio.get_running_loop().call_later(wait, generation.fail, error)

    def _close(self, close: pb.Close) -> None:
        if self._orders:
            self._orders.put(pb.Order(close=close))
        if not close.HasField("completion"):
            del self._by_request_id[self._open.pop(close.id).plan.request_id]
            self._running_alone.discard(close.id)
            if timer := self._wait_timers.pop(close.id, None):
                timer.cancel()

    async def _exchange(self, stub: "SchedulerServiceAsyncStub", key: Key) -> None:
        call = stub.Exchange(metadata=key)
        orders: Outbox[pb.Order] = Outbox()
        orders.put(pb.Order(hello=self._vocabulary))

        async def write(items: list[pb.Order]) -> None:
            await call.write(pb.OrderFrame(items=items, release=None if self._orders else THIS_RELEASE))

        pump = asyncio.create_task(orders.pump(write))
        heartbeats = asyncio.create_task(self._send_heartbeats(orders))
        try:
            async for frame in call:
                if not self._orders:  # The first frame shows that the scheduler has accepted the stream.
                    log.info("connected to the scheduler at %s", self._settings.scheduler)
                    self._stub_and_key = stub, key
                    self._switch_to(orders)
                for notice in frame.items:
                    self._handle_notice(notice)
        finally:
            pump.cancel()
            heartbeats.cancel()
            if self._orders:
                self._stub_and_key = None
                self._switch_to(None)

    async def _send_heartbeats(self, orders: Outbox[pb.Order]) -> None:
        """The scheduler cancels the requests of a tokenizer that falls silent."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._open:
                orders.put(pb.Order(heartbeat=True))

    def _switch_to(self, orders: Outbox[pb.Order] | None) -> None:
        """Sends every open request on a new stream or, given None, starts its wait for the scheduler."""
        self._orders, self._has_workers = orders, False
        self.changed.set()
        while self._wait_timers:
            self._wait_timers.popitem()[1].cancel()
        for generation in self._open.values():
            self._send(generation, Move.SCHEDULER_LOST.value)

    def _handle_notice(self, notice: pb.Notice) -> None:
        match notice.WhichOneof("kind"):
            case "outputs":
                self._deliver(pb.Outputs.FromString(notice.outputs))
            case "accepted" if generation := self._open.get(notice.accepted):
                generation.on_accepted()
            case "aborted" if generation := self._open.get(notice.aborted):
                generation.abort()
            case "failure" if generation := self._open.get(notice.failure.id):
                generation.fail(error_of(notice.failure))
            case "returned" if generation := self._open.get(notice.returned.id):
                if generation.on_returned(notice.returned):
                    self._send(generation, notice.returned.reason)
            case "capacity":
                self._handle_capacity(notice.capacity)
                self.changed.set()
            case "can_serve":
                self._has_workers = notice.can_serve
                self.changed.set()

    def _handle_capacity(self, capacity: pb.Capacity) -> None:
        before, self._capacity = self._capacity, capacity
        if capacity.vocabulary != self._vocabulary:
            message = "the workers have another vocabulary than %s; check --model and --block-size"
            log.error(message, self._settings.model)
            return
        self.sequence_tokens = capacity.sequence_tokens
        models = [each for each in capacity.models if each]  # Workers of release 0.1.0 name none.
        if models and self._model not in models and capacity.models != before.models:
            log.warning(
                "this tokenizer has the model %s, and the workers have %s; the vocabulary is the same, but"
                " answers get this one's name, chat template and sampling defaults (--model)",
                self._model,
                ", ".join(models),
            )

    def _deliver(self, outputs: pb.Outputs) -> None:
        weights = WeightsId(outputs.weights_version, outputs.weights_fingerprint)
        changed: dict[int, GenerationState] = {}
        for output in outputs.items:
            if output.id in self._running_alone and output.tokens and self._orders:
                self._running_alone.remove(output.id)
                self._orders.put(pb.Order(end_isolation=output.id))
            if generation := self._open.get(output.id):
                try:
                    if outgrown := generation.outgrows(output, self.sequence_tokens or 0):
                        output.ClearField("finish_reason")
                    generation.receive(output, outputs.worker_id, weights)
                    if outgrown and not generation.done:
                        self._send(generation, Move.OUTGROWN.value)
                    elif generation.needs_new_attempt:
                        changed[output.id] = generation
                except Exception as error:  # One request must not end the stream that all of them share.
                    log.exception("a request failed", extra={"trace_id": generation.diagnostics.trace_id})
                    generation.fail(RequestError(Code.INTERNAL, f"internal error: {type(error).__name__}"))
        for generation in changed.values():  # Completions that began calls in one step share the new attempt.
            if generation.needs_new_attempt:
                self._send(generation)
