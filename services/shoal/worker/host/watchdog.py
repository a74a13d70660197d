"""Ends a worker process that is stuck, so that its supervisor starts another: no thread can be killed.

Slow work is told from stuck work by whether it still makes progress. The event loop watches the engine's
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

# As multiples of --stall-timeout. A load ends by compiling kernels, and even one may take many seconds.
LOAD_TIMEOUT_FACTOR = 10
SLOW_TIMEOUT_FACTOR = 100  # for work that may wait for a cold disk, or for another worker's compiler


class Watchdog:
    def __init__(self, stall_timeout: float) -> None:
        # Returns a value that changes as work progresses, or None when idle. During start-up: CPU seconds.
        self.progress: Callable[[], object | None] = lambda: int(time.process_time())
        self.on_beat: Callable[[], None] = lambda: None
        self._stall_timeout = stall_timeout
        self._activities = [(1, "a step")]  # each with its multiple of the timeout; the largest counts
        self._stalled_heartbeats = 0
        self._switch = DeadMansSwitch()
        self._switch_lock = threading.Lock()

    @contextmanager
    def allowing(self, activity: str, timeout_factor: int) -> Iterator[None]:
        """Multiplies the stall timeout by `timeout_factor` while the block runs. Any thread may call this."""
        self._activities.append((timeout_factor, activity))
        self._reset_switch()
        try:
            yield
        finally:
            self._stalled_heartbeats = 0
            self._activities.remove((timeout_factor, activity))
            self._reset_switch()

    def allow_exit(self) -> None:
        """Extends the timeout for exit: the event loop ends, and sending the last spans may take a while."""
        self._activities.append((LOAD_TIMEOUT_FACTOR, "exiting"))
        self._reset_switch()

    async def run(self) -> None:
        """Counts heartbeats, not seconds, so a process that was frozen and thawed does not look stuck."""
        last = None
        while self._stalled_heartbeats * HEARTBEAT_SECONDS < self._limit():
            self._reset_switch()
            await asyncio.sleep(HEARTBEAT_SECONDS)
            now = self.progress()
            self._stalled_heartbeats = self._stalled_heartbeats + 1 if now is not None and now == last else 0
            last = now
            self.on_beat()
        die("stopping: %s has made no progress for %s", max(self._activities)[1], self._limit_text())

    def _limit(self) -> float:
        return max(self._activities)[0] * self._stall_timeout

    def _limit_text(self) -> str:
        factor = max(self._activities)[0]
        multiple = f"{factor} times " if factor > 1 else ""
        return f"{self._limit():g} s ({multiple}--stall-timeout)"

    def _reset_switch(self) -> None:
        with self._switch_lock:  # Without it, a thread could overwrite the countdown with a stale limit.
            message = f"stopping: the interpreter hangs from here on, for over {self._limit_text()}"
            record = logging.makeLogRecord({"levelname": "CRITICAL", "msg": message})
            line = "".join(f"{handler.format(record)}\n" for handler in logging.root.handlers[:1])
            self._switch.reset(self._limit() + 2 * HEARTBEAT_SECONDS, line)
