"""The engine's own thread, and the way to it from the event loop."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from shoal.v1.cluster_pb2 import Weights
from shoal.worker.engine.decoding import Decoding
from shoal.worker.engine.kv_cache import KvCache
from shoal.worker.engine.load import EngineLoad
from shoal.worker.engine.loop import Engine
from shoal.worker.engine.planner import Planner
from shoal.worker.engine.pooling import PoolingEngine, choose_feeding
from shoal.worker.engine.sequence import Output
from shoal.worker.runner.draft_model import DraftModel
from shoal.worker.runner.model_runner import ModelRunner

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class EngineReport:
    """What the thread hands over, at most once per step."""

    outputs: list[Output]
    load: EngineLoad
    weights: Weights
    batches_started: int
    pages_gained: list[bytes]
    pages_lost: list[bytes]


def make_engine(runner: ModelRunner, decoding: Decoding | None = None, stream_delay: float = 0) -> Engine:
    """An embedder or a reranker has no decoding."""
    cache = KvCache(runner.cache_groups, runner.state_count)
    limits = runner.max_running, runner.max_step_tokens, runner.adapter_slots
    if runner.pooling:
        feeding = choose_feeding(runner.pooling, runner.feeds_whole_sequences)
        return PoolingEngine(runner, Planner(cache, feeding, *limits), feeding)
    assert decoding
    return Engine(runner, Planner(cache, decoding, *limits), decoding, stream_delay)


class EngineThread:
    """Work sent here runs between two steps, in order. `runner`, `draft` and `engine` belong to such work."""

    runner: ModelRunner
    engine: Engine

    def __init__(
        self,
        make_runner: Callable[[], ModelRunner],
        decoding: Decoding | None,
        stream_delay: float,
        draft: DraftModel | None = None,
    ) -> None:
        self.draft = draft
        self.on_report: Callable[[EngineReport], None] = lambda _: None  # runs on the event loop
        self.after_step: Callable[[], None] = lambda: None  # runs on this thread
        self.weights = Weights()  # what its outputs are labelled with
        self.batches_started = 0
        self.loaded: Future[None] = Future()
        # Raises what a step raised. The cache cannot be trusted after that, so nothing goes on.
        self.ended: Future[None] = Future()
        self.ended.set_running_or_notify_cancel()
        self._busy = False
        self._tasks_begun = 0  # turns of the engine and pieces of work that it has begun
        self._loop = asyncio.get_running_loop()
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        arguments = make_runner, decoding, stream_delay
        threading.Thread(target=self._run, args=arguments, name="engine", daemon=True).start()

    def send(self, work: Callable[[], object]) -> None:
        self._inbox.put(work)

    def report_afresh(self) -> None:
        """For a scheduler that knows nothing of this worker's room and cache."""
        self.send(lambda: self._publish([], self.engine.load(stepping=True), every_page=True))

    def read(self, reading: Callable[[], T], then: Callable[[T], object]) -> None:
        """Runs `reading` between two steps, and `then` on the event loop. A step in flight goes on."""
        self.send(lambda: self._loop.call_soon_threadsafe(then, reading()))

    def progress(self) -> object | None:
        """A value that keeps changing while the thread gets anywhere; None while it is idle."""
        return (self._tasks_begun, self.models_progress()) if self._busy else None

    def models_progress(self) -> object:
        return self.runner.progress(), self.draft and self.draft.progress()

    def stop(self) -> None:
        self._inbox.put(None)

    async def call(self, work: Callable[[], T]) -> T:
        """Runs `work` with no step in flight. By the time it returns, its effect has been reported."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            self.engine.finish_step()
            self._report()
            try:
                result = work()
            except Exception as error:
                future.set_exception(error)
            else:
                self._report()
                future.set_result(result)

        self.send(run)
        return await asyncio.wrap_future(future)

    def _run(
        self, make_runner: Callable[[], ModelRunner], decoding: Decoding | None, stream_delay: float
    ) -> None:
        waiting = self.loaded
        try:
            self.runner = make_runner()
            self.engine = make_engine(self.runner, decoding, stream_delay)
            self.loaded.set_result(None)
            waiting, busy = self.ended, False
            while self._receive(block=not busy):
                busy = self._watched(lambda: self.engine.run_once(self._publish))
                self._watched(self.after_step)
            self.ended.set_result(None)
        except BaseException as error:
            waiting.set_exception(error)

    def _receive(self, block: bool) -> bool:
        while block or not self._inbox.empty():
            if (work := self._inbox.get()) is None:
                return False
            self._watched(work)
            block = False
        return True

    def _watched(self, work: Callable[[], T]) -> T:
        self._tasks_begun += 1
        self._busy = True
        result = work()
        self._busy = False
        return result

    def _report(self) -> None:
        self._publish(self.engine.take_outputs(), self.engine.load(stepping=True))

    def _publish(self, outputs: list[Output], load: EngineLoad, every_page: bool = False) -> None:
        pages = self.engine.planner.cache.take_changes(every_page)
        report = EngineReport(outputs, load, self.weights, self.batches_started, *pages)
        self._loop.call_soon_threadsafe(self.on_report, report)
