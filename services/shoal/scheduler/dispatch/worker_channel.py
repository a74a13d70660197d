"""The way to one worker: its batcher, the requests that it holds, and the room that it has left."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple

from shoal.common.batcher import Batcher, BatchLimits, Mark, ResultStream, Round
from shoal.common.errors import Code
from shoal.rpc.outbox import Outbox
from shoal.scheduler.dispatch.ticket import Ticket
from shoal.telemetry import tracing
from shoal.telemetry.tracing import Tracing
from shoal.v1.cluster_pb2 import Census, Close, JobStatus, Order, Report, Room

IDLE_SECONDS = 2.0  # A worker that is empty for less is only between two requests.


class _Batch(NamedTuple):
    number: int
    tickets: list[Ticket]
    started: asyncio.Event


class Lane:
    def __init__(
        self, worker_id: str, limits: BatchLimits, tracer: Tracing, on_death: Callable[[], object]
    ) -> None:
        self.orders: Outbox[Order] = Outbox()
        self.tickets: dict[int, Ticket] = {}
        self.sequences_by_priority: Counter[int] = Counter()
        self.cached_pages: set[int] = set()
        self.silent_beats = 0  # heartbeats since its last report, while it held requests
        self.empty = asyncio.Event()
        self.empty.set()
        self.batcher: Batcher[Ticket, None] = Batcher(
            f"the batcher of {worker_id}",
            self._send,
            limits,
            size=lambda ticket: ticket.tokens,
            idle=lambda: not (self._room.stepping or self._batches),
            on_death=on_death,
        )
        # What it last reported, less what it has not started.
        self.free_sequences = 0
        self.free_tokens = 0
        self._worker_id, self._tracing = worker_id, tracer
        self.census = Census()  # its last
        self._statuses: dict[int, JobStatus] | None = None  # the census by job, once somebody has asked
        self._room = Room()
        self._unstarted: dict[Ticket, ResultStream[None]] = {}
        self._batches: deque[_Batch] = deque()
        self._sent = 0
        self._empty_since = self._last_idle = -math.inf

    def has_room(self, ticket: Ticket) -> bool:
        return not self.tickets or (self.free_sequences > 0 and self.free_tokens >= ticket.tokens)

    def last_idle(self, now: float) -> float:
        """When the worker was last new or idle, which may be now."""
        is_idle = not self.tickets and now - self._empty_since >= IDLE_SECONDS
        return now if is_idle else self._last_idle

    def status(self, ticket: Ticket) -> JobStatus | None:
        """What the worker last said of it, about a second ago at most. None if it has said nothing yet."""
        if self._statuses is None:
            self._statuses = {each.id: each for each in self.census.jobs}
        status = self._statuses.get(ticket.id)
        return status if status and status.attempt == ticket.job.attempt else None

    def tickets_that_fit(self, capacity: float) -> list[Ticket]:
        """Those that could go on at a worker which holds so many tokens of one sequence."""

        def length(ticket: Ticket) -> int:
            status = None if ticket.is_bounded else self.status(ticket)
            return ticket.job.prompt_tokens + status.longest_output + 1 if status else ticket.length

        return [ticket for ticket in self.tickets.values() if length(ticket) <= capacity]

    def add(self, ticket: Ticket) -> None:
        now = time.monotonic()
        ticket.waited = now - ticket.queued_at
        self._last_idle = self.last_idle(now)
        if not self.has_room(ticket):
            lower = [each for each in self.tickets.values() if each.priority < ticket.priority]
            # The worker preempts the latest of the lowest.
            if loser := max(lower, key=lambda each: (-each.priority, each.arrival), default=None):
                loser.displaced_at = loser.displaced_at or now
        self._take(ticket)

    def replace(self, earlier: Ticket, ticket: Ticket) -> None:
        """A request's next attempt takes the place of the last, and the lane is not empty in between."""
        ticket.waited, ticket.displaced_at, ticket.left = earlier.waited, earlier.displaced_at, earlier.left
        self._release(earlier, None)
        self._take(ticket)

    def remove(self, ticket: Ticket, failure: Code | None) -> None:
        self._release(ticket, failure)
        if not self.tickets:
            self.empty.set()
            self._empty_since = time.monotonic()

    def _take(self, ticket: Ticket) -> None:
        ticket.worker_id = self._worker_id
        ticket.span.set_attribute("shoal.worker.id", self._worker_id)
        ticket.enter("dispatch")
        self.tickets[ticket.id] = ticket
        self.empty.clear()
        self.sequences_by_priority[ticket.priority] += ticket.sequences
        self._unstarted[ticket] = self.batcher.submit(ticket, ticket.deadline)
        self.free_sequences -= ticket.sequences
        self.free_tokens -= ticket.tokens

    def _release(self, ticket: Ticket, failure: Code | None) -> None:
        del self.tickets[ticket.id]
        self.sequences_by_priority -= Counter({ticket.priority: ticket.sequences})
        if ticket.sent:
            self.orders.put(Order(close=Close(id=ticket.id, code=failure or 0)))
        elif results := self._unstarted.get(ticket):
            results.cancel()
        self._discount(ticket)
        ticket.worker_id = None

    def report(self, report: Report) -> None:
        room, self.silent_beats = report.room, 0
        if report.pages_gained or report.pages_lost:
            self.cached_pages.difference_update(memoryview(report.pages_lost).cast("Q"))
            self.cached_pages.update(memoryview(report.pages_gained).cast("Q"))
        if report.HasField("census"):
            self.census, self._statuses = report.census, None
        self.free_sequences += room.sequences - self._room.sequences
        self.free_tokens += room.tokens - self._room.tokens
        self._room = room
        while self._batches and self._batches[0].number <= room.batches_started:
            batch = self._batches.popleft()
            batch.started.set()
            for ticket in batch.tickets:
                if self._discount(ticket):
                    ticket.enter(None)
        if not room.stepping:
            self.batcher.nudge()

    def _discount(self, ticket: Ticket) -> bool:
        if self._unstarted.pop(ticket, None) is None:
            return False
        self.free_sequences += ticket.sequences
        self.free_tokens += ticket.tokens
        return True

    async def _send(self, tickets: list[Ticket]) -> AsyncGenerator[Round[None], None]:
        """A batch keeps its slot until the worker has started it."""
        for ticket in tickets:
            self.orders.put(Order(job=ticket.order()))
            ticket.sent = True
            ticket.job.ClearField("task")  # Another attempt would bring its own.
        self._sent += 1
        self.orders.put(Order(batch_end=self._sent))
        self._batches.append(batch := _Batch(self._sent, tickets, asyncio.Event()))
        traced = [ticket.span for ticket in tickets if ticket.span.is_recording()]
        attributes: dict[str, str | int] = {
            "shoal.worker.id": self._worker_id,
            "shoal.batch.requests": len(tickets),
            "shoal.batch.tokens": sum(ticket.tokens for ticket in tickets),
        }
        span = self._tracing.start("batch", links=traced, attributes=attributes) if traced else None
        try:
            await batch.started.wait()
        finally:
            if span:
                tracing.end(span, None if batch.started.is_set() else Code.UNAVAILABLE)
        yield [Mark.END] * len(tickets)
