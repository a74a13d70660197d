"""A worker's grammar processes: which exist, when each may start, and how much memory they take together.

Requests with the same constraint share a process, which stays cached after they end.
"""

import asyncio
import hashlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from copy import deepcopy

from shoal.common.errors import Code, RequestError
from shoal.v1 import inference_pb2 as pb
from shoal.worker.grammar import budgets
from shoal.worker.grammar.forks import Forks
from shoal.worker.grammar.messages import Failed
from shoal.worker.grammar.process import GrammarProcess

MAX_REFUSALS = 128
_MAX_QUICK_COMPILES = 2  # how many may run at once, since they have the same priority as the engine
_TICK_SECONDS = 0.025
_CACHED_CODES = (Code.INVALID_ARGUMENT, Code.DEADLINE_EXCEEDED)  # Compiling again would only repeat these.


class Inbox:
    """Carries work from any thread to the event loop, waking the loop once for all of a step's questions."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._work: deque[Callable[[], None]] = deque()
        self._woken = False

    def put(self, work: Callable[[], None]) -> None:
        self._work.append(work)
        if not self._woken:
            self._woken = True
            self._loop.call_soon_threadsafe(self._drain)

    def _drain(self) -> None:
        self._woken = False
        while self._work:
            self._work.popleft()()


class ProcessPool:
    """Create and use this on the event loop. Nothing is loaded or started until the first constraint."""

    def __init__(self, forks: Forks, compile_seconds: float) -> None:
        self.inbox = Inbox()
        self._forks, self._compile_seconds = forks, compile_seconds
        self._shared: OrderedDict[bytes, GrammarProcess] = OrderedDict()  # least recently used first
        self._refusals: OrderedDict[bytes, Failed] = OrderedDict()
        self._waiting: list[GrammarProcess] = []
        self._running: dict[GrammarProcess, asyncio.Task[None]] = {}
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
        """The constraint's process, which the caller must `release`. Raises its cached refusal, if any.

        `memory` is what a new process is known to need, and `abandoned` the schemas that it must leave out.
        """
        key = _key(constraint)
        if (process := self._shared.get(key)) and process.ended:
            self._end(process)
        if refusal := self._refusals.get(key):
            raise refusal.error()
        if private or process is None or process.ended:
            self._waiting.append(process := GrammarProcess(key, constraint, private, memory, abandoned))
        if not private:
            self._shared[key] = process
            self._shared.move_to_end(key)
        process.users += 1
        self._start_waiting()
        return process

    def release(self, process: GrammarProcess) -> None:
        process.users -= 1
        if not (process.users or (process.compiled and self._shared.get(process.key) is process)):
            self._end(process)

    def clear(self) -> int:
        """Empties the cache, and returns how many entries it had. Requests keep their processes."""
        cached = [each for each in self._shared.values() if each.compiled and not each.ended]
        for process in cached:
            del self._shared[process.key]
            if not process.users:
                process.end()
        count = len(cached) + len(self._refusals)
        self._refusals.clear()
        return count

    def _end(self, process: GrammarProcess, error: RequestError | None = None) -> None:
        if self._shared.get(process.key) is process:
            del self._shared[process.key]
            if process.error and process.error.code in _CACHED_CODES:
                self._refusals[process.key] = Failed.of(process.error)
            if len(self._refusals) > MAX_REFUSALS:
                self._refusals.popitem(last=False)
        process.end(error)

    def _start_waiting(self) -> None:
        """Starts the waiting processes that fit, and keeps `_watch` running while any process is in use."""
        self._waiting = [each for each in self._waiting if not each.ended]
        quick_compiles = sum(each.in_quick_compile for each in self._running)
        for process in list(self._waiting):
            if process.in_quick_compile and quick_compiles >= _MAX_QUICK_COMPILES:
                continue
            if process.excess_memory and not self._has_memory_for(process):
                continue
            self._waiting.remove(process)
            self._running[process] = asyncio.create_task(self._run(process))
            quick_compiles += process.in_quick_compile
        if not self._tick and (self._waiting or any(each.users for each in self._running)):
            self._tick = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._watch)

    def _has_memory_for(self, process: GrammarProcess) -> bool:
        used = _excess_memory(each for each in self._running if each.users or each.ended)
        return used + process.excess_memory <= budgets.EXCESS_MEMORY

    async def _run(self, process: GrammarProcess) -> None:
        try:
            await process.run(self._forks, self._compile_seconds, free_slot=self._start_waiting)
        finally:
            del self._running[process]
            self._end(process)
            self._start_waiting()

    def _watch(self) -> None:
        self._tick = None
        longest_wait = self._compile_seconds + budgets.MAX_WAIT_SECONDS
        for process in [*self._waiting, *self._running]:
            process.measure()
            if process.silent_seconds > longest_wait:
                self._end(process, budgets.busy(f"this one has had no turn for {longest_wait:g} s"))
        self._free_memory()
        self._start_waiting()

    def _free_memory(self) -> None:
        """Ends idle processes first. Then preempts those in use, which start again when there is room."""
        live = [each for each in self._running if not each.ended]  # the oldest first
        total, excess = sum(each.memory for each in live), _excess_memory(live)
        for process in [each for each in self._shared.values() if not each.users and each in live]:
            if total > budgets.CACHE_MEMORY or (excess > budgets.EXCESS_MEMORY and process.excess_memory):
                total, excess = total - process.memory, excess - process.excess_memory
                live.remove(process)
                self._end(process)
        while _excess_memory(live) > budgets.EXCESS_MEMORY:
            live.remove(victim := _choose_to_preempt([each for each in live if each.excess_memory]))
            victim.preempt()


def _choose_to_preempt(oldest_first: list[GrammarProcess]) -> GrammarProcess:
    """The process to preempt: the newest compile, so that the oldest finishes and running streams go on.

    A compiled grammar with most of the memory goes first, since it could hold that for a whole long answer.
    """
    largest = [
        each for each in oldest_first if each.compiled and each.excess_memory > budgets.EXCESS_MEMORY / 2
    ]
    return (largest or [each for each in oldest_first if not each.compiled] or oldest_first)[-1]


def _excess_memory(processes: Iterable[GrammarProcess]) -> int:
    return sum(each.excess_memory for each in processes)


def _key(constraint: pb.Constraint) -> bytes:
    bare = deepcopy(constraint)
    bare.ClearField("after_reasoning")
    return hashlib.sha256(bare.SerializeToString()).digest()
