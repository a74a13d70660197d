"""How many requests may be in flight, and whose turn is next."""

import asyncio
import heapq
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_GROWTH = 0.25  # slots gained for each answer, so about one request in five is refused by a full cluster


class AdaptiveSemaphore:
    """A semaphore whose limit shrinks to what the cluster takes, and grows back with each answer.

    A refused request is thus sent again as soon as another ends, and before any later one.
    """

    def __init__(self, most: int) -> None:
        self._most, self._limit = most, float(most)
        self._waiting: list[tuple[int, asyncio.Event]] = []
        self.taken = 0

    @asynccontextmanager
    async def take(self, index: int) -> AsyncIterator[None]:
        """The lowest index goes first. A cancelled waiter's slot is lost, so cancel all waiters or none."""
        heapq.heappush(self._waiting, (index, turn := asyncio.Event()))
        self._admit()
        await turn.wait()
        try:
            yield
        finally:
            self.taken -= 1
            self._admit()

    def refused(self) -> None:
        self._limit = max(1, self.taken - 1)

    def answered(self) -> None:
        self._limit = min(self._most, self._limit + _GROWTH)

    def _admit(self) -> None:
        while self._waiting and self.taken + 1 <= self._limit:
            self.taken += 1
            heapq.heappop(self._waiting)[1].set()
