"""Ends a worker that is stuck, so that its supervisor starts another. A thread cannot be stopped.

Slow work is told from stuck work by whether it still gets anywhere. The event loop watches the engine's
thread in that way, and a native thread, which needs no GIL, watches the event loop.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shoal.process.lifecycle import die
from shoal.rpc.outbox import HEARTBEAT_SECONDS
from shoal.worker.host.dead_mans_switch import DeadMansSwitch

# As multiples of --stall-timeout. A load ends by compiling and capturing graphs, which shows no progress.
LOAD_PATIENCE = 10
SLOW_PATIENCE = 100  # for work that may wait for a cold disk, or for another worker's compiler


class Watchdog:
    def __init__(self, stall_timeout: float) -> None:
        # A value that changes while work gets anywhere, or None without work. At first, CPU seconds used.
        self.progress: Callable[[], object | None] = lambda: int(time.process_time())
        self.on_beat: Callable[[], None] = lambda: None
        self._stall_timeout = stall_timeout
        self._activities = [(1, "a step")]  # each with its patience; the most patient one counts
        self._still_beats = 0
        self._switch = DeadMansSwitch()
        self._winding = threading.Lock()

    @contextmanager
    def allowing(self, activity: str, patience: int) -> Iterator[None]:
        """Inside, the worker may stand still for `patience` times as long. Any thread may call it."""
        self._activities.append((patience, activity))
        self._wind_up()
        try:
            yield
        finally:
            self._still_beats = 0
            self._activities.remove((patience, activity))
            self._wind_up()

    def allow_exit(self) -> None:
        """The event loop is about to end, and what follows may take a while to send the last spans."""
        self._activities.append((LOAD_PATIENCE, "exiting"))
        self._wind_up()

    async def run(self) -> None:
        """Beats are counted, not timed, so a process that was frozen and thawed is not stuck."""
        last = None
        while self._still_beats * HEARTBEAT_SECONDS < self._limit():
            self._wind_up()
            await asyncio.sleep(HEARTBEAT_SECONDS)
            now = self.progress()
            last, self._still_beats = now, self._still_beats + 1 if now is not None and now == last else 0
            self.on_beat()
        die("stopping: %s has made no progress for %s", max(self._activities)[1], self._limit_text())

    def _limit(self) -> float:
        return max(self._activities)[0] * self._stall_timeout

    def _limit_text(self) -> str:
        patience = max(self._activities)[0]
        return f"{self._limit():g} s ({f'{patience} times ' * (patience > 1)}--stall-timeout)"

    def _wind_up(self) -> None:
        with self._winding:  # Or a limit that one thread read earlier could replace another's.
            message = f"stopping: the interpreter hangs from here on, for over {self._limit_text()}"
            record = logging.makeLogRecord({"levelname": "CRITICAL", "msg": message})
            line = "".join(f"{handler.format(record)}\n" for handler in logging.root.handlers[:1])
            self._switch.wind_up(self._limit() + 2 * HEARTBEAT_SECONDS, line)
