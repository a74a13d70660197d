"""Fills the slots that the engine claims. Only the copy from memory to the slot is on the engine's thread."""

import asyncio
import logging
from functools import partial
from typing import NamedTuple

from shoal.checkpoint.lora_factors import LoraAdapter
from shoal.common.errors import Code, RequestError, SetupError
from shoal.worker.adapters.copies import AdapterCopies
from shoal.worker.jobs.engine_thread import EngineThread
from shoal.worker.jobs.registry import Jobs

log = logging.getLogger(__name__)

READS_AT_ONCE = 4  # Each holds one adapter in the host's memory, until the adapter is in its slot.
READ_SECONDS = 60.0


class _Outcome(NamedTuple):
    was_claimed: bool
    failure: Code | None = None


class AdapterSwaps:
    """Lives on the event loop."""

    def __init__(self, copies: AdapterCopies, thread: EngineThread, jobs: Jobs) -> None:
        self._copies, self._thread, self._jobs = copies, thread, jobs
        self._slots = thread.engine.planner.adapters
        self._reading: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._read_limit = asyncio.Semaphore(READS_AT_ONCE)

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._slots.on_claim = lambda claimed: loop.call_soon_threadsafe(self._begin, claimed)
        self._copies.on_removal = lambda removed: self._thread.send(partial(self._slots.free, removed))

    def _begin(self, fingerprint: str) -> None:
        if fingerprint not in self._reading:
            self._reading.add(fingerprint)
            self._tasks.add(task := asyncio.create_task(self._swap_in(fingerprint)))
            task.add_done_callback(self._tasks.discard)

    async def _swap_in(self, fingerprint: str) -> None:
        async with self._read_limit:
            adapter = await self._read(fingerprint)
            self._reading.remove(fingerprint)  # From here on, a new claim may come too late for this read.
            if isinstance(adapter, str) and fingerprint in self._copies.problems():
                self._jobs.report_lost_adapter(fingerprint, adapter)  # first, so that its jobs can still move
            done = asyncio.Event()
            fill = partial(self._fill, fingerprint, self._copies.name_of(fingerprint), adapter)
            self._thread.read(fill, partial(self._after_fill, fingerprint, done))
            await done.wait()

    def _after_fill(self, fingerprint: str, done: asyncio.Event, outcome: _Outcome) -> None:
        """Runs before the engine's next report, which may end the jobs."""
        done.set()
        if outcome.was_claimed:
            for job in self._jobs.with_adapter(fingerprint):
                job.trace_adapter_wait(outcome.failure)

    async def _read(self, fingerprint: str) -> LoraAdapter | str:
        """Gives the adapter, or why it cannot be had."""
        try:
            return await asyncio.wait_for(self._copies.read(fingerprint), READ_SECONDS)
        except TimeoutError:
            return f"reading it took over {READ_SECONDS:g} s"
        except Exception as error:
            return _reason(error)

    def _fill(self, fingerprint: str, name: str, adapter: LoraAdapter | str) -> _Outcome:
        """Runs on the engine's thread. The claim is gone if the requests have left, or the weights have."""
        if (slot := self._slots.claimed.get(fingerprint)) is None:
            return _Outcome(was_claimed=False)
        if not isinstance(adapter, str):
            try:
                self._thread.runner.load_adapter(slot, adapter)
            except Exception as error:  # Only this slot is spoilt, and no step uses it.
                adapter = _reason(error)
            else:
                self._slots.fill(fingerprint)
                return _Outcome(was_claimed=True)
        message = f"the worker cannot load the adapter {name}: {adapter}"
        log.error("%s", message)
        failure = RequestError(Code.UNAVAILABLE, message, reason="ADAPTER_UNAVAILABLE")
        self._thread.engine.fail_adapter(fingerprint, failure)
        return _Outcome(was_claimed=True, failure=failure.code)


def _reason(error: Exception) -> str:
    if isinstance(error, SetupError):
        return str(error)
    log.error("an adapter could not be swapped in", exc_info=error)
    return f"internal error: {error!r}"
