"""The queue in which a pool's control calls take turns, so that no two changes overlap."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from shoal.common.errors import Code, RequestError

T = TypeVar("T")


class SerialQueue:
    """Runs calls one at a time, in the order of arrival."""

    def __init__(self, max_waiting: int = 1_000) -> None:
        self._max_waiting = max_waiting
        self.turn = asyncio.Lock()  # The scheduler's own work takes it directly, and so is never refused.
        self._waiting: set[asyncio.Task[Any]] = set()

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self.turn.locked())

    def check_room(self) -> None:
        if len(self._waiting) >= self._max_waiting:
            message = f"{self._max_waiting:,} control calls are already waiting"
            raise RequestError(Code.RESOURCE_EXHAUSTED, message, retry_after=1.0)

    def enqueue(self, work: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        """Call `check_room` first. Cancelling the task takes the work out of the queue."""

        async def run() -> T:
            async with self.turn:
                self._waiting.discard(task)
                return await work()

        task = asyncio.create_task(run())
        self._waiting.add(task)
        task.add_done_callback(self._waiting.discard)
        return task
