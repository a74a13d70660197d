"""Checks and swaps a worker's weights. Working weights are dropped only for files that passed a check."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from shoal.checkpoint import hub
from shoal.checkpoint.model_card import read_card
from shoal.checkpoint.model_files import open_model
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.process.lifecycle import die, in_own_thread
from shoal.rpc.outbox import HEARTBEAT_SECONDS
from shoal.v1.cluster_pb2 import Weights
from shoal.worker.control.start_up_files import read_start_up_files
from shoal.worker.engine.kv_cache import KvCache
from shoal.worker.host.watchdog import LOAD_TIMEOUT_FACTOR, SLOW_TIMEOUT_FACTOR, Watchdog
from shoal.worker.jobs.engine_thread import EngineThread

T = TypeVar("T")
log = logging.getLogger(__name__)

_STALLED_BEATS = 2
_MAX_READERS = 8  # of one source


class Loader:
    """Lives on the event loop. Files are read on other threads, since a stalled mount hangs its reader."""

    def __init__(
        self,
        settings: WorkerSettings,
        folder: Path,
        vocabulary: str,
        thread: EngineThread,
        watchdog: Watchdog,
    ) -> None:
        self.held = Weights()  # the cluster's weights that are in memory; empty if none are
        self._settings, self._vocabulary = settings, vocabulary
        self._thread, self._watchdog = thread, watchdog
        self._own_source = hub.pinned(settings.source, folder)
        self._start_up_files = read_start_up_files(folder)
        self._in_memory: str | None = thread.runner.fingerprint
        self._readers: dict[asyncio.Future[Any], str] = {}  # with their sources
        self._swap: asyncio.Future[None] | None = None
        self._still_beats = 0

    @property
    def stalled(self) -> bool:
        return self._still_beats >= _STALLED_BEATS

    async def check(self, source: str, newest: bool) -> tuple[Weights, list[str]]:
        """Changes nothing. Returns what is there, and what differs in the files that are not applied."""

        def read() -> tuple[Weights, list[str]]:
            folder = self._fetch(source, newest)
            fingerprint = self._thread.runner.check(folder)
            has_tokenizer = open_model(folder).has_tokenizer()
            if has_tokenizer and read_card(folder, self._settings).vocabulary != self._vocabulary:
                raise SetupError(f"{source} has another vocabulary than the model being served")
            found = Weights(source=source and hub.pinned(source, folder), fingerprint=fingerprint)
            served, new = self._start_up_files, read_start_up_files(folder)
            return found, [name for name, value in new.items() if value != served.get(name)]

        return await self._read(source, read)

    async def load(self, weights: Weights) -> None:
        """Cancelling it abandons the reading of files, but a swap that has begun runs to its end."""
        await self._finish_swap()
        if self._in_memory != weights.fingerprint:
            patience = LOAD_TIMEOUT_FACTOR * self._settings.stall_timeout
            # A download shows no progress here, and has the hub library's own timeouts.
            may_download = hub.is_pinned(weights.source or self._own_source)
            finding = self._read(weights.source, lambda: self._fetch(weights.source))
            folder = await self._watch(finding, math.inf if may_download else patience)
            if self.held.fingerprint:
                # The load would refuse the same files, but a hang on the engine's thread ends the worker.
                verify = partial(self._thread.runner.verify, folder, weights.fingerprint)
                await self._watch(self._read(weights.source, verify), patience)
            log.info("loading weights %s from %s", weights.version, folder)
            await self._begin_swap(weights, partial(self._load_models, folder, weights.fingerprint))
        self.held = weights

    async def release(self) -> None:
        await self._finish_swap()
        await self._begin_swap(Weights(), self._release_models)

    def _load_models(self, folder: Path, fingerprint: str) -> None:
        """Runs on the engine's thread. A draft model stays the same through updates of the served one."""
        if (draft := self._thread.draft) and self._thread.runner.fingerprint is None:
            draft.load_if_released()
        self._thread.runner.load(folder, fingerprint)

    def _release_models(self) -> None:
        if draft := self._thread.draft:
            draft.release()
        self._thread.runner.release()

    async def _begin_swap(self, weights: Weights, change: Callable[[], None]) -> None:
        def on_engine_thread() -> None:
            engine = self._thread.engine
            engine.paused = True  # Until the worker is told again what to be, with weights in memory.
            engine.planner.preempt_beyond(0)
            engine.planner.forget_prefixes()
            engine.planner.adapters.forget()
            # The first load of a worker that joined as released may have to compile kernels, as a start does.
            patience = LOAD_TIMEOUT_FACTOR if self._thread.runner.cache_tokens else SLOW_TIMEOUT_FACTOR
            with self._watchdog.allowing("a load of weights", patience):
                change()
            if (groups := self._thread.runner.cache_groups) != engine.planner.cache.groups:
                engine.planner.use_cache(KvCache(groups, self._thread.runner.state_count))

        async def swap() -> None:
            try:
                await self._thread.call(on_engine_thread)
            except Exception:
                if self._thread.runner.fingerprint:  # The runner refused before it gave anything up.
                    self.held, self._in_memory = before
                raise
            self.held, self._in_memory = weights, weights.fingerprint

        before = self.held, self._in_memory
        self.held, self._in_memory = Weights(), None
        self._swap = _detached(swap())
        await self._watch(asyncio.shield(self._swap))

    async def _finish_swap(self) -> None:
        if self._swap and not self._swap.done():
            await self._watch(asyncio.wait([self._swap]))

    async def _watch(self, work: Awaitable[T], give_up_seconds: float = math.inf) -> T:
        """Waits for a part of a load, and keeps `stalled` up to date."""
        task, last = asyncio.ensure_future(work), self._thread.models_progress()
        try:
            while not (await asyncio.wait([task], timeout=HEARTBEAT_SECONDS))[0]:
                now = self._thread.models_progress()
                last, self._still_beats = now, self._still_beats + 1 if now == last else 0
                if self._still_beats * HEARTBEAT_SECONDS >= give_up_seconds:
                    raise SetupError(f"reading the weights has made no progress for {give_up_seconds:g} s")
            return task.result()
        finally:
            self._still_beats = 0
            task.cancel()

    async def _read(self, source: str, work: Callable[[], T]) -> T:
        """A thread that hangs cannot be stopped, so those that were given up on are counted."""
        if sum(each == source for each in self._readers.values()) >= _MAX_READERS:
            message = f"{_MAX_READERS} earlier reads of {source or self._own_source} have not ended"
            if not self.held.fingerprint and not hub.is_pinned(source or self._own_source):
                die("stopping: %s, and it has no weights to serve with", message)
            raise SetupError(message)
        reader = _detached(in_own_thread(work))
        self._readers[reader] = source
        reader.add_done_callback(self._readers.pop)
        return await asyncio.shield(reader)

    def _fetch(self, source: str, newest: bool = False) -> Path:
        return hub.fetch(source or self._own_source, weights=not self._settings.random_weights, newest=newest)


def _detached(work: Awaitable[T]) -> asyncio.Future[T]:
    """A task that goes on when its waiter gives up. An error that nobody is left to hear is dropped."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task
