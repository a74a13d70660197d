"""A worker's grammar processes: which exist, when each may start, and how much memory they take together.

Requests with the same constraint share a process, which stays as a cache when they have gone.
"""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Iterable

from shoal.common.errors import Code, RequestError
from shoal.v1 import inference_pb2 as pb
from shoal.worker.grammar import budgets
from shoal.worker.grammar.forks import Forks
from shoal.worker.grammar.messages import Failed
from shoal.worker.grammar.process import GrammarProcess

MAX_REFUSALS = 128
_QUICK_COMPILES = 2  # at once. They run at the engine's priority.
_TICK_SECONDS = 0.025
_LASTING = (Code.INVALID_ARGUMENT, Code.DEADLINE_EXCEEDED)  # what compiling again would only repeat


class ProcessPool:
    def __init__(self, forks: Forks, compile_seconds: float) -> None:
        self._forks, self._compile_seconds = forks, compile_seconds
        self._shared: OrderedDict[bytes, GrammarProcess] = OrderedDict()  # least recently used first
        self._refusals: OrderedDict[bytes, Failed] = OrderedDict()
        self._unstarted: list[GrammarProcess] = []
        self._running: dict[GrammarProcess, asyncio.Task[None]] = {}
        self._in_quick_lane: set[GrammarProcess] = set()
        self._tick: asyncio.TimerHandle | None = None

    @property
    def count(self) -> int:
        return len(self._running)

    @property
    def memory(self) -> int:
        return sum(each.memory for each in self._running)

    def acquire(
        self,
        constraint: pb.Constraint,
        private: bool = False,
        memory: int = 0,
        abandoned: frozenset[int] = frozenset(),
    ) -> GrammarProcess:
        """Raises a refusal that is remembered.

        `memory` is what a new process is known to need, and `abandoned` the schemas that it must leave out.
        """
        key = _key(constraint)
        if (process := self._shared.get(key)) and process.ended:
            self._end(process)
        if refusal := self._refusals.get(key):
            raise refusal.error()
        if private or process is None or process.ended:
            self._unstarted.append(process := GrammarProcess(key, constraint, private, memory, abandoned))
        if not private:
            self._shared[key] = process
            self._shared.move_to_end(key)
        process.users += 1
        self._review()
        return process

    def release(self, process: GrammarProcess) -> None:
        process.users -= 1
        if not (process.users or (process.compiled and self._shared.get(process.key) is process)):
            self._end(process)

    def clear(self) -> int:
        """Forgets what is cached, and returns how many that was. Requests keep their processes."""
        cached = [each for each in self._shared.values() if each.compiled and not each.ended]
        for process in cached:
            del self._shared[process.key]
            if not process.users:
                process.end()
        count = len(cached) + len(self._refusals)
        self._refusals.clear()
        return count

    async def close(self) -> None:
        for process in [*self._unstarted, *self._running]:
            self._end(process, RequestError(Code.UNAVAILABLE, "the worker is stopping"))
        await asyncio.gather(*self._running.values())
        await self._forks.close()

    def _end(self, process: GrammarProcess, error: RequestError | None = None) -> None:
        if self._shared.get(process.key) is process:
            del self._shared[process.key]
            if process.error and process.error.code in _LASTING:
                self._refusals[process.key] = Failed.of(process.error)
            if len(self._refusals) > MAX_REFUSALS:
                self._refusals.popitem(last=False)
        process.end(error)

    def _review(self) -> None:
        """Starts what may start, and goes on watching while any request has a process."""
        self._unstarted = [each for each in self._unstarted if not each.ended]
        for process in list(self._unstarted):
            quick = not (process.private or process.memory)
            if quick and len(self._in_quick_lane) >= _QUICK_COMPILES:
                continue
            if process.heavy_memory and not self._has_memory_for(process):
                continue
            self._unstarted.remove(process)
            self._running[process] = asyncio.create_task(self._run(process))
            if quick:
                self._in_quick_lane.add(process)
        if not self._tick and (self._unstarted or any(each.users for each in self._running)):
            self._tick = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._watch)

    def _has_memory_for(self, process: GrammarProcess) -> bool:
        used = _heavy_memory(each for each in self._running if each.users or each.ended)
        return used + process.heavy_memory <= budgets.HEAVY_MEMORY

    async def _run(self, process: GrammarProcess) -> None:
        def leave_quick_lane() -> None:
            self._in_quick_lane.discard(process)
            self._review()

        try:
            await process.run(self._forks, self._compile_seconds, leave_quick_lane)
        finally:
            del self._running[process]
            self._end(process)
            leave_quick_lane()

    def _watch(self) -> None:
        self._tick = None
        longest_wait = self._compile_seconds + budgets.MAX_WAIT_SECONDS
        for process in [*self._unstarted, *self._running]:
            process.measure()
            if process.silent_seconds > longest_wait:
                self._end(process, budgets.busy(f"this one has had no turn for {longest_wait:g} s"))
        self._free_memory()
        self._review()

    def _free_memory(self) -> None:
        """Idle processes go first. Then one in use is preempted, and starts again when there is room."""
        live = [each for each in self._running if not each.ended]  # the oldest first
        total, heavy = sum(each.memory for each in live), _heavy_memory(live)
        for process in [each for each in self._shared.values() if not each.users and each in live]:
            if total > budgets.CACHE_MEMORY or (heavy > budgets.HEAVY_MEMORY and process.heavy_memory):
                total, heavy = total - process.memory, heavy - process.heavy_memory
                live.remove(process)
                self._end(process)
        while _heavy_memory(live) > budgets.HEAVY_MEMORY:
            live.remove(victim := _victim([each for each in live if each.heavy_memory]))
            victim.preempt()


def _victim(oldest_first: list[GrammarProcess]) -> GrammarProcess:
    """The newest compile, so that the oldest gets to its end and running streams go on.

    A compiled grammar with most of the memory goes first, since it could hold that for a whole long answer.
    """
    hogs = [each for each in oldest_first if each.compiled and each.heavy_memory > budgets.HEAVY_MEMORY / 2]
    return (hogs or [each for each in oldest_first if not each.compiled] or oldest_first)[-1]


def _heavy_memory(processes: Iterable[GrammarProcess]) -> int:
    return sum(each.heavy_memory for each in processes)


def _key(constraint: pb.Constraint) -> bytes:
    bare = pb.Constraint()
    bare.CopyFrom(constraint)
    bare.ClearField("after_reasoning")
    return hashlib.sha256(bare.SerializeToString()).digest()
