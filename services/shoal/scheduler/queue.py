"""The cluster's one queue: by priority, and first come first served within a priority.

Waiting is worth priority, so a request is overtaken only by those that come soon enough after it.
"""

import heapq
import itertools
from collections.abc import Iterator

from shoal.scheduler.ticket import Ticket


class Queue:
    def __init__(self) -> None:
        self.tokens = 0
        self._numbers = itertools.count()
        self._tickets: dict[int, Ticket] = {}  # by number, so in the order of their joining
        self._number_of: dict[Ticket, int] = {}
        self._heap: list[tuple[float, float, int]] = []  # may name tickets that have left

    def __len__(self) -> int:
        return len(self._tickets)

    def __iter__(self) -> Iterator[Ticket]:
        """The longest queued first."""
        return iter(self._tickets.values())

    def add(self, ticket: Ticket) -> None:
        self._number_of[ticket] = number = next(self._numbers)
        self._tickets[number] = ticket
        self.tokens += ticket.tokens
        heapq.heappush(self._heap, (ticket.rank, ticket.arrival, number))

    def discard(self, ticket: Ticket) -> None:
        if (number := self._number_of.pop(ticket, None)) is None:
            return
        del self._tickets[number]
        self.tokens -= ticket.tokens
        if len(self._heap) > 2 * len(self._tickets):
            self._heap = [entry for entry in self._heap if entry[2] in self._tickets]
            heapq.heapify(self._heap)

    def first(self) -> Ticket | None:
        while self._heap:
            if ticket := self._tickets.get(self._heap[0][2]):
                return ticket
            heapq.heappop(self._heap)
        return None
