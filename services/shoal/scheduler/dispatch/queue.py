"""The cluster's one queue: by priority, and first come first served within a priority.

Waiting is worth priority, so a request is overtaken only by those that come soon enough after it.
"""

import heapq
import itertools
import time
from collections.abc import Callable, Iterator

from shoal.scheduler.dispatch.ticket import Ticket


class Line:
    def __init__(self, order: Callable[[Ticket], float]) -> None:
        self._order = order
        self._numbers = itertools.count()
        self._tickets: dict[int, Ticket] = {}
        self._number_of: dict[Ticket, int] = {}
        self._heap: list[tuple[float, float, int]] = []  # may name tickets that have left

    def add(self, ticket: Ticket) -> None:
        self._number_of[ticket] = number = next(self._numbers)
        self._tickets[number] = ticket
        heapq.heappush(self._heap, (self._order(ticket), ticket.arrival, number))

    def discard(self, ticket: Ticket) -> None:
        if (number := self._number_of.pop(ticket, None)) is not None:
            del self._tickets[number]
            if len(self._heap) > 2 * len(self._tickets):
                self._heap = [entry for entry in self._heap if entry[2] in self._tickets]
                heapq.heapify(self._heap)

    def first(self) -> Ticket | None:
        while self._heap:
            if ticket := self._tickets.get(self._heap[0][2]):
                return ticket
            heapq.heappop(self._heap)
        return None

    def __iter__(self) -> Iterator[Ticket]:
        """In order, at little cost for those that are not reached."""
        if self.first():
            heap = self._heap.copy()
            while heap:
                if ticket := self._tickets.get(heapq.heappop(heap)[2]):
                    yield ticket


class Queue:
    """A request that only some workers can hold, or none, waits apart, so that it blocks no other."""

    def __init__(self) -> None:
        self.tokens = 0
        self.main = Line(lambda ticket: ticket.rank)
        self.urgent = Line(lambda ticket: -ticket.priority)  # the same tickets, without their ageing
        self.large = Line(lambda ticket: ticket.rank)
        self.stranded: dict[Ticket, float] = {}  # since when no worker could hold it, the longest first
        self.displaceable = Line(lambda ticket: -ticket.rank)  # those that have made no token, from the back
        self._all: dict[Ticket, None] = {}

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._all)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._all

    def put(self, ticket: Ticket, *, large: bool = False, stranded: bool = False) -> None:
        """Adds it, or moves it to another line."""
        if stranded and ticket in self.stranded:
            return
        self.discard(ticket)
        self._all[ticket] = None
        self.tokens += ticket.tokens
        if not ticket.has_begun:
            self.displaceable.add(ticket)
        if stranded:
            self.stranded[ticket] = time.monotonic()
        else:
            for line in [self.large] if large else [self.main, self.urgent]:
                line.add(ticket)

    def discard(self, ticket: Ticket) -> None:
        if ticket in self._all:
            del self._all[ticket]
            self.tokens -= ticket.tokens
            self.stranded.pop(ticket, None)
            for line in (self.main, self.urgent, self.large, self.displaceable):
                line.discard(ticket)

    def heads(self) -> set[Ticket]:
        return {ticket for line in (self.main, self.urgent, self.large) if (ticket := line.first())}
