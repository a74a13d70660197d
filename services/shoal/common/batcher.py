"""Gathers items into batches for a handler, and hands each item its own stream of results."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from enum import Enum
from typing import Generic, Self, TypeVar

from shoal.common.errors import Code, RequestError

Item = TypeVar("Item")
Result = TypeVar("Result")
log = logging.getLogger(__name__)


class StreamMarker(Enum):
    NOTHING = "this item has no result in this round"
    END = "this item's stream is over"


# A handler yields rounds. A round has one entry for each item of the batch, in order.
Round = Sequence[Result | Exception | StreamMarker]


@dataclass(frozen=True)
class BatchLimits:
    max_items: int
    max_size: int  # as the batcher's `size` measures items; a larger item gets a batch to itself
    wait: float  # seconds, from the arrival of the batch's first item
    max_concurrent: int
    max_pending: int  # items that are in no batch yet


@dataclass(frozen=True)
class BatchRecord:
    """A batch that has ended."""

    waits: list[float]  # seconds, for each of its items
    seconds: float
    fullness: float  # the larger of its shares of max_items and max_size


class ResultStream(Generic[Result]):
    """One item's stream. Cancelling the task that reads it cancels the item."""

    def __init__(self, withdraw: Callable[["ResultStream[Result]"], object]) -> None:
        self._withdraw = withdraw
        self._entries: deque[Result] = deque()
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self.ended = False

    def cancel(self) -> None:
        self.put(StreamMarker.END)

    def put(self, entry: Result | Exception | StreamMarker) -> None:
        if self.ended or entry is StreamMarker.NOTHING:
            return
        if isinstance(entry, Exception | StreamMarker):
            self.ended, self._error = True, entry if isinstance(entry, Exception) else None
            self._withdraw(self)
        else:
            self._entries.append(entry)
        self._changed.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        while not self._entries:
            if self.ended:
                raise self._error or StopAsyncIteration
            self._changed.clear()
            try:
                await self._changed.wait()
            except asyncio.CancelledError:
                self.cancel()
                raise
        return self._entries.popleft()


@dataclass(frozen=True, slots=True)
class _Pending(Generic[Item]):
    item: Item
    size: int
    arrival: float
    deadline: float | None


class Batcher(Generic[Item, Result]):
    """Batches keep the order of arrival, and are formed only while fewer than max_concurrent are running.

    While `idle()` is true a batch does not wait to fill; call `wake()` when it turns true.
    """

    def __init__(
        self,
        name: str,
        handler: Callable[[list[Item]], AsyncGenerator[Round[Result], None]],
        limits: BatchLimits,
        *,
        size: Callable[[Item], int] = lambda _: 1,
        idle: Callable[[], bool] = lambda: False,
        on_death: Callable[[], object] = lambda: None,
    ) -> None:
        self._name, self._handler, self._size, self._idle = name, handler, size, idle
        self._on_death = on_death
        self.on_batch: Callable[[BatchRecord], None] | None = None
        self._pending: dict[ResultStream[Result], _Pending[Item]] = {}
        self._pending_size = 0
        self._running: dict[asyncio.Task[None], float] = {}
        self._changed = asyncio.Event()
        self.limits = limits
        self._task = asyncio.create_task(self._form_batches())
        self._task.add_done_callback(self._on_loop_done)

    @property
    def limits(self) -> BatchLimits:
        return self._limits

    @limits.setter
    def limits(self, limits: BatchLimits) -> None:
        """New limits apply at once, even to the batch that is filling."""
        if min(limits.max_items, limits.max_size, limits.max_concurrent, limits.max_pending) < 1:
            raise ValueError(f"every limit must be at least 1: {limits}")
        if not limits.wait >= 0:
            raise ValueError(f"the wait cannot be negative: {limits}")
        if limits.max_items > limits.max_pending:
            message = "%s can never fill a batch of %d, since only %d items may wait for one"
            log.warning(message, self._name, limits.max_items, limits.max_pending)
        self._limits = limits
        self.wake()

    @property
    def alive(self) -> bool:
        return not self._task.done()

    @property
    def waiting(self) -> int:
        return len(self._pending)

    @property
    def full(self) -> bool:
        return len(self._pending) >= self._limits.max_pending

    def running_ages(self) -> list[float]:
        """Seconds since each running batch began, the oldest first."""
        return [time.monotonic() - began for began in self._running.values()]

    def submit(self, item: Item, deadline: float | None = None) -> ResultStream[Result]:
        """Never raises: whatever goes wrong arrives in the stream. `deadline` is on time.monotonic()."""
        results: ResultStream[Result] = ResultStream(self._withdraw)
        try:
            if not self.alive:
                raise self._stopped_error()
            if self.full:
                raise RequestError(Code.RESOURCE_EXHAUSTED, f"{self._name} is overloaded", retry_after=1.0)
            self._pending[results] = pending = _Pending(item, self._size(item), time.monotonic(), deadline)
            self._pending_size += pending.size
            self.wake()
        except Exception as error:
            results.put(error)
        return results

    def wake(self) -> None:
        if self._pending:
            self._changed.set()

    def close(self) -> None:
        """Fails every item that is waiting or running."""
        for task in (self._task, *self._running):
            task.cancel()

    def _withdraw(self, results: ResultStream[Result]) -> None:
        if pending := self._pending.pop(results, None):
            self._pending_size -= pending.size

    async def _form_batches(self) -> None:
        while True:
            delay = self._delay()
            if delay is not None and delay <= 0:
                self._dispatch()
                continue
            self._changed.clear()
            timer = None if delay is None else asyncio.get_running_loop().call_later(delay, self.wake)
            await self._changed.wait()
            if timer:
                timer.cancel()

    def _delay(self) -> float | None:
        """How long until the next batch is due; None if that takes a new item or a free slot."""
        limits = self._limits
        if not self._pending or len(self._running) >= limits.max_concurrent:
            return None
        if len(self._pending) >= limits.max_items or self._pending_size >= limits.max_size or self._idle():
            return 0
        return next(iter(self._pending.values())).arrival + limits.wait - time.monotonic()

    def _dispatch(self) -> None:
        batch: dict[ResultStream[Result], Item] = {}
        expired, size, now = [], 0, time.monotonic()
        for results, pending in self._pending.items():
            if pending.deadline is not None and pending.deadline <= now:
                expired.append(results)
            elif batch and (
                len(batch) >= self._limits.max_items or size + pending.size > self._limits.max_size
            ):
                break
            else:
                batch[results] = pending.item
                size += pending.size
        for results in expired:
            results.put(RequestError(Code.DEADLINE_EXCEEDED, f"the deadline passed in {self._name}"))
        if not batch:
            return
        task = asyncio.create_task(self._run(batch))
        self._running[task] = now
        task.add_done_callback(lambda _: self._on_batch_done(task, list(batch)))
        if record := self.on_batch:
            waits = [now - self._pending[results].arrival for results in batch]
            fullness = min(1, max(len(batch) / self._limits.max_items, size / self._limits.max_size))
            task.add_done_callback(lambda _: record(BatchRecord(waits, time.monotonic() - now, fullness)))
        for results in batch:
            self._withdraw(results)

    async def _run(self, batch: dict[ResultStream[Result], Item]) -> None:
        streams = [results for results in batch if not results.ended]  # Some are cancelled by now.
        if not streams:
            return
        async with aclosing(self._handler([batch[results] for results in streams])) as rounds:
            async for entries in rounds:
                if len(entries) != len(streams):
                    raise ValueError(f"{self._name} got {len(entries)} results for {len(streams)} items")
                for results, entry in zip(streams, entries, strict=True):
                    results.put(entry)
                if all(results.ended for results in streams):
                    return

    def _on_batch_done(self, task: asyncio.Task[None], streams: list[ResultStream[Result]]) -> None:
        del self._running[task]
        error = self._stopped_error() if task.cancelled() else task.exception()
        for results in streams:
            results.put(error if isinstance(error, Exception) else StreamMarker.END)
        self.wake()

    def _on_loop_done(self, task: asyncio.Task[None]) -> None:
        for results in list(self._pending):
            results.put(self._stopped_error())
        if not task.cancelled():
            log.critical("%s died", self._name, exc_info=task.exception())
            self._on_death()

    def _stopped_error(self) -> RequestError:
        return RequestError(Code.UNAVAILABLE, f"{self._name} has stopped")
