"""One pool's stream to the scheduler. If it is lost, open jobs are sent again on the next."""

import asyncio
import logging
from typing import TYPE_CHECKING

from shoal.common.errors import Code, RequestError
from shoal.common.moves import Move
from shoal.common.release import THIS_RELEASE
from shoal.common.settings import TokenizerSettings
from shoal.rpc.failures import error_of
from shoal.rpc.outbox import HEARTBEAT_SECONDS, Outbox
from shoal.rpc.reconnect import Key, stay_connected
from shoal.tokenizer.requests.completion import WeightsId
from shoal.tokenizer.requests.open_job import OpenJob
from shoal.v1 import cluster_pb2 as pb

if TYPE_CHECKING:
    from shoal.v1.cluster_pb2_grpc import SchedulerServiceAsyncStub

log = logging.getLogger(__name__)

MAX_WAITING_FOR_SCHEDULER = 10_000


class SchedulerStream:
    """`model` is this tokenizer's for the pool, as `hub.pinned` names it.

    The stream opens only while `catalog_known` is set, since a scheduler learns the pool's name from the
    catalog's stream. It sets `changed` whenever `can_serve` may differ.
    """

    def __init__(
        self,
        settings: TokenizerSettings,
        pool: str,
        vocabulary: str,
        model: str,
        catalog_known: asyncio.Event,
        changed: asyncio.Event,
    ) -> None:
        self.sequence_tokens: int | None = None  # the most that a worker can hold, as last heard
        self._settings, self._pool, self._vocabulary, self._model = settings, pool, vocabulary, model
        self._catalog_known, self._changed = catalog_known, changed
        self._fields = {"pool": pool}  # for the log
        self._capacity = pb.Capacity()
        self._has_workers = False  # whether any worker takes requests, as the scheduler last said
        self._open: dict[int, OpenJob] = {}
        self._wait_timers: dict[int, asyncio.TimerHandle] = {}  # of the jobs that wait for the scheduler
        self._running_alone: set[int] = set()  # jobs suspected of killing workers, until they make a token
        self._orders: Outbox[pb.Order] | None = None
        self._refusal: RequestError | None = None

    @property
    def can_serve(self) -> bool:
        """Whether a new request would find a worker."""
        return self._has_workers and self._capacity.vocabulary == self._vocabulary

    async def run(self) -> None:
        await stay_connected(self._settings, self._exchange)

    def submit(self, job: OpenJob) -> None:
        if self._refusal:
            raise self._refusal
        if len(self._wait_timers) >= MAX_WAITING_FOR_SCHEDULER:
            message = f"{len(self._wait_timers):,} requests are already waiting for the scheduler"
            raise RequestError(Code.RESOURCE_EXHAUSTED, message, "QUEUE_FULL", retry_after=1.0)
        self._open[job.id] = job
        job.send_close = self._close
        self._send(job)

    def refuse_all(self, error: RequestError) -> None:
        """Fails the open jobs, and any that is submitted later."""
        self._refusal = error
        for job in list(self._open.values()):
            job.fail(error)

    def _send(self, job: OpenJob, reason: str = "") -> None:
        if self._orders:
            self._orders.put(pb.Order(job=(attempt := job.next_attempt(reason))))
            if attempt.alone:
                self._running_alone.add(job.id)
            return
        address, wait = self._settings.scheduler, self._settings.scheduler_wait
        message = f"the scheduler at {address} was away for {wait:g} s (--scheduler-wait)"
        error = RequestError(Code.UNAVAILABLE, message, reason="NO_SCHEDULER")
        self._wait_timers[job.id] = asyncio.get_running_loop().call_later(wait, job.fail, error)

    def _close(self, close: pb.Close) -> None:
        if self._orders:
            self._orders.put(pb.Order(close=close))
        if not close.HasField("completion"):
            del self._open[close.id]
            self._running_alone.discard(close.id)
            if timer := self._wait_timers.pop(close.id, None):
                timer.cancel()

    async def _exchange(self, stub: "SchedulerServiceAsyncStub", key: Key) -> None:
        await self._catalog_known.wait()
        call = stub.Exchange(metadata=key)
        orders: Outbox[pb.Order] = Outbox()
        orders.put(pb.Order(hello=self._vocabulary))

        async def write(items: list[pb.Order]) -> None:
            if self._orders:
                await call.write(pb.OrderFrame(items=items))
            else:
                await call.write(pb.OrderFrame(items=items, release=THIS_RELEASE, pool=self._pool))

        pump = asyncio.create_task(orders.pump(write))
        heartbeats = asyncio.create_task(self._send_heartbeats(orders))
        try:
            async for frame in call:
                if not self._orders:  # The first frame shows that the scheduler has accepted the stream.
                    log.info("connected to the scheduler at %s", self._settings.scheduler, extra=self._fields)
                    self._switch_to(orders)
                for notice in frame.items:
                    self._handle_notice(notice)
        finally:
            pump.cancel()
            heartbeats.cancel()
            if self._orders:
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
        self._changed.set()
        while self._wait_timers:
            self._wait_timers.popitem()[1].cancel()
        for job in self._open.values():
            self._send(job, Move.SCHEDULER_LOST.value)

    def _handle_notice(self, notice: pb.Notice) -> None:
        match notice.WhichOneof("kind"):
            case "outputs":
                self._deliver(pb.Outputs.FromString(notice.outputs))
            case "accepted" if job := self._open.get(notice.accepted):
                job.on_accepted()
            case "aborted" if job := self._open.get(notice.aborted):
                job.abort()
            case "failure" if job := self._open.get(notice.failure.id):
                job.fail(error_of(notice.failure))
            case "returned" if job := self._open.get(notice.returned.id):
                if job.on_returned(notice.returned):
                    self._send(job, notice.returned.reason)
            case "capacity":
                self._handle_capacity(notice.capacity)
                self._changed.set()
            case "can_serve":
                self._has_workers = notice.can_serve
                self._changed.set()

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
        changed: dict[int, OpenJob] = {}
        for output in outputs.items:
            if output.id in self._running_alone and output.tokens and self._orders:
                self._running_alone.remove(output.id)
                self._orders.put(pb.Order(end_isolation=output.id))
            if job := self._open.get(output.id):
                try:
                    if outgrown := job.outgrows(output, self.sequence_tokens or 0):
                        output.ClearField("finish_reason")
                    job.receive(output, outputs.worker_id, weights)
                    if outgrown and not job.done:
                        self._send(job, Move.OUTGROWN.value)
                    elif job.needs_new_attempt:
                        changed[output.id] = job
                except Exception as error:  # One request must not end the stream that all of them share.
                    log.exception("a request failed", extra={"trace_id": job.trace_id})
                    job.fail(RequestError(Code.INTERNAL, f"internal error: {type(error).__name__}"))
        for job in changed.values():  # Completions that began calls in one step share the new attempt.
            if job.needs_new_attempt:
                self._send(job)
