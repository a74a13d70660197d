"""The owner of the cluster's state: its pools, the state file, and the catalogs that tokenizers follow."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from shoal.common.errors import SetupError
from shoal.common.settings import SchedulerSettings
from shoal.scheduler.desired_state import ClusterState, NamedBy, PoolState
from shoal.scheduler.dispatch.admission import RequestIds
from shoal.scheduler.dispatch.dispatcher import Dispatcher
from shoal.scheduler.dispatch.worker_handle import WorkerHandle
from shoal.scheduler.membership.fleet import REJOIN_SECONDS, Fleet, StateStore
from shoal.scheduler.membership.refused_workers import RefusedWorkers
from shoal.scheduler.pools.catalog import CatalogWatcher, catalog_for, served_names
from shoal.scheduler.pools.pool import LivePool
from shoal.scheduler.state_file import StateFile
from shoal.telemetry.tracing import Tracing
from shoal.v1.cluster_pb2 import CatalogReport

log = logging.getLogger(__name__)


class LiveCluster:
    """`arrivals.py` changes it as workers and tokenizers connect, and `control/` on admin calls."""

    def __init__(
        self, settings: SchedulerSettings, file: StateFile, tracer: Tracing, on_crash: Callable[[], object]
    ) -> None:
        self._settings, self._file, self.tracing, self._on_crash = settings, file, tracer, on_crash
        self.pools: dict[str, LivePool] = {}  # by name, in order, including those that are not served
        self.watchers: list[CatalogWatcher] = []  # the longest connected first
        self.refused = RefusedWorkers()
        self.request_ids = RequestIds()
        self._changed = asyncio.Event()  # set and replaced at each change
        self._pool_listeners: list[Callable[[LivePool], None]] = []
        self._written = saved = file.read()  # what the file holds
        self.adopt(saved)
        has_served = any(each.desired.checkpoint for each in saved.pools)
        self._rejoins_until = time.monotonic() + REJOIN_SECONDS * has_served
        for pool in saved.pools:
            if pool.desired.weights.source:
                log.info(
                    "%s names the weights %s", file.path, pool.desired.weights, extra={"pool": pool.name}
                )
            if pool.desired.paused:
                what = "the cluster" if len(saved.pools) == 1 else f"the pool {pool.name}"
                log.warning("%s is paused, as %s says; `shoal admin resume` ends that", what, file.path)

    @property
    def state(self) -> ClusterState:
        return replace(self._adopted, pools=tuple(pool.state for pool in self.pools.values()))

    @property
    def served(self) -> list[LivePool]:
        """The pools that are in use, or else the first. An unused pool keeps its state, but is not listed."""
        listed = {self.listed_pool(watcher, name) for watcher in self.watchers for name in watcher.listed}
        moved_to = set(self._adopted.moved_names.values())
        return [
            pool
            for pool in self.pools.values()
            if (pool in listed or pool.workers or pool.dispatcher.tokenizers.has_early_release)
            or (pool.name in moved_to or pool.retiring or pool.state.named_by is NamedBy.OPERATOR)
        ] or [self.first]

    @property
    def first(self) -> LivePool:
        return next(pool for pool in self.pools.values() if not pool.retiring)

    @property
    def expects_rejoins(self) -> bool:
        """Whether workers and tokenizers that outlived the last scheduler may still be about to come back."""
        return time.monotonic() < self._rejoins_until

    async def wait_for_rejoins(self) -> None:
        if self.expects_rejoins:
            await asyncio.sleep(self._rejoins_until - time.monotonic())

    def names(self) -> dict[str, LivePool]:
        """Every name that some tokenizer serves a model by, and its pool. The default comes first."""
        served = self.served
        names = self._names(served, None)
        for watcher in self.watchers[1:]:
            for name, pool in self._names(served, watcher).items():
                names.setdefault(name, pool)
        return names

    def for_each_pool(self, listener: Callable[[LivePool], None]) -> None:
        """Calls the listener for each pool that there is, and for each that is made later."""
        self._pool_listeners.append(listener)
        for pool in self.pools.values():
            listener(pool)

    def save(self, state: ClusterState) -> None:
        """Saves a change and puts it into effect. If the disk refuses, it raises and nothing changes."""
        self._write(state)
        self.adopt(state)
        self.publish()

    def adopt(self, state: ClusterState) -> None:
        """Puts a state into effect without saving it, and dismisses workers whose pool has changed."""
        earlier, self._adopted = self.pools, state
        self.pools = {each.name: earlier.get(each.name) or self._make_pool(each) for each in state.pools}
        for saved in state.pools:
            self.pools[saved.name].adopt(saved)
        for watcher in self.watchers:
            watcher.aliases = {
                name: pool
                for name, pool in watcher.aliases.items()
                if name not in self.pools and pool.name in self.pools
            }
        for pool in earlier.values():
            for worker in pool.workers.values():
                flag = worker.identity.pool or worker.identity.model_flag
                its_pool = (self.pools.get(flag) if flag else None) or self.pools.get(pool.name)
                if its_pool is not pool and not worker.dismissed.is_set():
                    pool.fleet.dismiss(worker)
        for name in self.pools.keys() - earlier.keys():
            for listener in self._pool_listeners:
                listener(self.pools[name])

    def save_if_possible(self) -> None:
        """Saves the state that is in effect. A full disk is only logged, so that serving goes on."""
        self.adopt(state := self.state)
        if state != self._written:
            try:
                self._write(state)
            except SetupError as error:
                log.error("%s; the pools' names are saved with the next change", error)
        self.publish()

    def rename(self, pool: LivePool, name: str, named_by: NamedBy) -> None:
        """Takes effect at once, and is saved with the next change."""
        state = self.state.renamed(pool.name, name, named_by)
        self.pools[name] = self.pools.pop(pool.name)
        self.adopt(state)

    def unpause_new_pools_if_last(self, resumed: LivePool) -> None:
        """A pause of the whole cluster holds for new pools until the last pool in use is resumed."""
        state = self.state
        if state.new_pools.paused and not any(
            each.fleet.desired.paused for each in self.served if each is not resumed
        ):
            self.save(replace(state, new_pools=replace(state.new_pools, paused=False, released=False)))

    def publish(self) -> None:
        """Brings every tokenizer's catalog up to date. Call it after a change that could show there."""
        served = self.served
        for watcher in self.watchers:
            catalog = catalog_for(watcher, served, self._names(served, watcher))
            catalog.serial = watcher.catalog.serial
            if catalog != watcher.catalog or not catalog.serial:
                catalog.serial += 1
                watcher.catalog = catalog
        self._notify()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Waits for a condition on the pools, the catalogs or the tokenizers' reports, at most that long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._changed.wait()

    def remove(self, pool: LivePool, worker: WorkerHandle) -> None:
        pool.fleet.remove(worker)
        self.publish()

    def is_released(self, pool_flag: str, model_flag: str) -> bool:
        """Whether ReleaseMemory holds for a starting worker, whose pool is known only by its flags."""
        if pool := self.pools.get(pool_flag or model_flag):
            return pool.fleet.desired.released
        all_released = all(each.fleet.desired.released for each in self.served)
        return self._adopted.new_pools.released or (all_released and not pool_flag)

    def report(self, watcher: CatalogWatcher, report: CatalogReport) -> None:
        watcher.report = report
        self._notify()

    def listed_pool(self, watcher: CatalogWatcher, model: str) -> LivePool | None:
        """The pool that one of this tokenizer's --model flags means."""
        return self.pools.get(model) or watcher.aliases.get(model)

    def pool_for_exchange(self, name: str) -> LivePool | None:
        """The pool that some tokenizer's catalog gives that name."""
        aliased = (each.aliases[name] for each in self.watchers if name in each.aliases)
        return self.pools.get(name) or next(aliased, None)

    def still_means(self, name: str, pool: LivePool) -> bool:
        """Whether a tokenizer's stream for `name` may stay with `pool`. It may while the name is unknown."""
        meant = self.pool_for_exchange(name) if name else None
        return self.pools.get(pool.name) is pool and meant in (None, pool)

    def abort(self, request_id: str) -> bool:
        """Returns whether the request was found."""
        jobs = list(self.request_ids.jobs.get(request_id, ()))
        for pool in self.pools.values():
            if own := [job for job in jobs if pool.dispatcher.jobs.get(job.id) is job]:
                pool.dispatcher.abort(own)
        return bool(jobs)

    def close(self) -> None:
        for pool in self.pools.values():
            pool.fleet.closing = True

    def _names(self, served: list[LivePool], viewer: CatalogWatcher | None) -> dict[str, LivePool]:
        watchers = sorted(self.watchers, key=lambda each: each is not viewer)
        return served_names(served, watchers, self._adopted.moved_names)

    def _make_pool(self, saved: PoolState) -> LivePool:
        def write(pool: PoolState) -> None:
            if self.pools.get(pool.name) is not made:
                raise SetupError(f"the pool {pool.name} has been retired")
            self._write(self.state.with_pool(pool))

        def make_fleet(store: StateStore) -> Fleet:
            dispatcher = Dispatcher(self._settings, self.tracing, self.request_ids)
            return Fleet(self._settings, store, dispatcher, self.tracing, self._on_crash)

        made = LivePool(saved, self._file.path, write, make_fleet)
        return made

    def _write(self, state: ClusterState) -> None:
        self._file.write(state)
        self._written = state

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
