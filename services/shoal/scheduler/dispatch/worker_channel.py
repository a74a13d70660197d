"""The flow of jobs to one worker: the batcher that sends them, the jobs it holds, and the room left."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple

from shoal.common.batcher import Batcher, BatchLimits, ResultStream, Round, StreamMarker
from shoal.common.errors import Code
from shoal.rpc.outbox import Outbox
from shoal.scheduler.dispatch.scheduled_job import ScheduledJob
from shoal.telemetry import tracing
from shoal.telemetry.tracing import Tracing
from shoal.v1.cluster_pb2 import Census, Close, JobStatus, Order, Report, Room

IDLE_SECONDS = 2.0  # A worker that is empty for less time is between two requests, and not idle.


class _Batch(NamedTuple):
    number: int
    jobs: list[ScheduledJob]
    started: asyncio.Event


class WorkerChannel:
    def __init__(
        self, worker_id: str, limits: BatchLimits, tracer: Tracing, on_crash: Callable[[], object]
    ) -> None:
        self.orders: Outbox[Order] = Outbox()
        self.jobs: dict[int, ScheduledJob] = {}
        self.sequences_by_priority: Counter[int] = Counter()
        self.cached_pages: set[int] = set()
        self.slotted_adapters: set[str] = set()  # their fingerprints, as the worker last reported them
        self.jobs_by_adapter: Counter[str] = Counter()
        self.missed_heartbeats = 0  # heartbeat intervals since its last report, while it held jobs
        self.empty = asyncio.Event()
        self.empty.set()
        self.batcher: Batcher[ScheduledJob, None] = Batcher(
            f"the batcher of {worker_id}",
            self._send,
            limits,
            size=lambda job: job.tokens,
            idle=lambda: not (self._room.stepping or self._batches),
            on_death=on_crash,
        )
        # The room that the worker last reported, less the jobs that it has not started.
        self.free_sequences = 0
        self.free_tokens = 0
        self._worker_id, self._tracing = worker_id, tracer
        self.census = Census()  # the worker's latest report of its jobs and its speed
        self._statuses: dict[int, JobStatus] | None = None  # the census by job id, built on first use
        self._room = Room()
        self._unstarted: dict[ScheduledJob, ResultStream[None]] = {}
        self._batches: deque[_Batch] = deque()
        self._batches_sent = 0
        self._empty_since = self._last_idle = -math.inf

    def has_room(self, job: ScheduledJob) -> bool:
        return not self.jobs or (self.free_sequences > 0 and self.free_tokens >= job.tokens)

    def last_idle(self, now: float) -> float:
        """When the worker was last new or idle, which may be now."""
        is_idle = not self.jobs and now - self._empty_since >= IDLE_SECONDS
        return now if is_idle else self._last_idle

    def status(self, job: ScheduledJob) -> JobStatus | None:
        """The job's entry in the latest census, about a second old at most. None if it has none yet."""
        if self._statuses is None:
            self._statuses = {each.id: each for each in self.census.jobs}
        status = self._statuses.get(job.id)
        return status if status and status.attempt == job.proto.attempt else None

    def length_of(self, job: ScheduledJob) -> int:
        """The tokens of one sequence that another worker would have to hold, to continue the job."""
        status = None if job.is_bounded else self.status(job)
        return job.proto.prompt_tokens + status.longest_output + 1 if status else job.length

    def add(self, job: ScheduledJob) -> None:
        now = time.monotonic()
        job.waited = now - job.queued_at
        self._last_idle = self.last_idle(now)
        if not self.has_room(job):
            lower = [each for each in self.jobs.values() if each.priority < job.priority]
            # The worker preempts the latest arrival of the lowest priority.
            if victim := max(lower, key=lambda each: (-each.priority, each.arrival), default=None):
                victim.displaced_at = victim.displaced_at or now
        self._assign(job)

    def replace(self, earlier: ScheduledJob, job: ScheduledJob) -> None:
        """Swaps in a request's next attempt without setting `empty`, which an update may be waiting for."""
        job.waited, job.displaced_at = earlier.waited, earlier.displaced_at
        job.avoided_workers = earlier.avoided_workers
        self._release(earlier, None)
        self._assign(job)

    def remove(self, job: ScheduledJob, failure: Code | None) -> None:
        self._release(job, failure)
        if not self.jobs:
            self.empty.set()
            self._empty_since = time.monotonic()

    def _assign(self, job: ScheduledJob) -> None:
        job.worker_id = self._worker_id
        job.span.set_attribute("shoal.worker.id", self._worker_id)
        job.enter_stage("dispatch")
        self.jobs[job.id] = job
        self.empty.clear()
        self.sequences_by_priority[job.priority] += job.sequences
        if job.adapter:
            self.jobs_by_adapter[job.adapter] += 1
        self._unstarted[job] = self.batcher.submit(job, job.deadline)
        self.free_sequences -= job.sequences
        self.free_tokens -= job.tokens

    def _release(self, job: ScheduledJob, failure: Code | None) -> None:
        del self.jobs[job.id]
        self.sequences_by_priority -= Counter({job.priority: job.sequences})
        if job.adapter:
            self.jobs_by_adapter -= Counter([job.adapter])
        if job.sent:
            self.orders.put(Order(close=Close(id=job.id, code=failure or 0)))
        elif results := self._unstarted.get(job):
            results.cancel()
        self._drop_reservation(job)
        job.worker_id = None

    def report(self, report: Report) -> None:
        room, self.missed_heartbeats = report.room, 0
        if report.pages_gained or report.pages_lost:
            self.cached_pages.difference_update(memoryview(report.pages_lost).cast("Q"))
            self.cached_pages.update(memoryview(report.pages_gained).cast("Q"))
        if report.HasField("slotted"):
            self.slotted_adapters = set(report.slotted.fingerprints)
        if report.HasField("census"):
            self.census, self._statuses = report.census, None
        self.free_sequences += room.sequences - self._room.sequences
        self.free_tokens += room.tokens - self._room.tokens
        self._room = room
        while self._batches and self._batches[0].number <= room.batches_started:
            batch = self._batches.popleft()
            batch.started.set()
            for job in batch.jobs:
                if self._drop_reservation(job):
                    job.enter_stage(None)
        if not room.stepping:
            self.batcher.wake()

    def _drop_reservation(self, job: ScheduledJob) -> bool:
        """Stops counting an unstarted job against the worker's room. Returns whether it was counted."""
        if self._unstarted.pop(job, None) is None:
            return False
        self.free_sequences += job.sequences
        self.free_tokens += job.tokens
        return True

    async def _send(self, jobs: list[ScheduledJob]) -> AsyncGenerator[Round[None], None]:
        """The batcher's handler. A batch counts against max_concurrent until the worker has started it."""
        for job in jobs:
            self.orders.put(Order(job=job.for_worker()))
            job.sent = True
            job.proto.ClearField("task")  # Frees the prompt: a later attempt brings its own copy.
        self._batches_sent += 1
        self.orders.put(Order(batch_end=self._batches_sent))
        self._batches.append(batch := _Batch(self._batches_sent, jobs, asyncio.Event()))
        traced = [job.span for job in jobs if job.span.is_recording()]
        attributes: dict[str, str | int] = {
            "shoal.worker.id": self._worker_id,
            "shoal.batch.requests": len(jobs),
            "shoal.batch.tokens": sum(job.tokens for job in jobs),
        }
        span = self._tracing.start("batch", links=traced, attributes=attributes) if traced else None
        try:
            await batch.started.wait()
        finally:
            if span:
                tracing.end(span, None if batch.started.is_set() else Code.UNAVAILABLE)
        yield [StreamMarker.END] * len(jobs)
