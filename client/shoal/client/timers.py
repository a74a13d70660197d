"""Runs functions after a delay. One thread serves them all, since thousands of futures may wait at once."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable


class Timers:
    """The thread lives only while a function is waiting to run."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()  # Breaks ties, as functions cannot be compared.
        self._running = False

    def call_later(self, seconds: float, function: Callable[[], object]) -> None:
        with self._changed:
            heapq.heappush(self._due, (time.monotonic() + seconds, next(self._order), function))
            self._changed.notify()
            if not self._running:
                threading.Thread(target=self._run, name="shoal-client-timers", daemon=True).start()
                self._running = True

    def clear(self) -> None:
        with self._changed:
            self._due.clear()
            self._changed.notify()

    def _run(self) -> None:
        while function := self._wait_for_next():
            function()

    def _wait_for_next(self) -> Callable[[], object] | None:
        with self._changed:
            while self._due:
                if (remaining := self._due[0][0] - time.monotonic()) <= 0:
                    return heapq.heappop(self._due)[2]
                self._changed.wait(remaining)
            self._running = False
            return None
