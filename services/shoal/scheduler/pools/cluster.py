"""The owner of the cluster's state: its pools, the workers that join them, and the tokenizers."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from shoal.common.errors import SetupError
from shoal.common.settings import SchedulerSettings
from shoal.scheduler.desired_state import ClusterState, NamedBy, PoolState, WorkerModel
from shoal.scheduler.dispatch.admission import RequestIds
from shoal.scheduler.dispatch.dispatcher import Dispatcher
from shoal.scheduler.dispatch.worker_handle import Ask, WorkerHandle
from shoal.scheduler.membership.fleet import REJOIN_SECONDS, Fleet, StateStore
from shoal.scheduler.membership.refused_workers import RefusedWorkers
from shoal.scheduler.pools import assignment
from shoal.scheduler.pools.catalog import CatalogWatcher, catalog_for, served_names
from shoal.scheduler.pools.pool import Pool
from shoal.scheduler.state_file import StateFile
from shoal.telemetry.tracing import Tracing
from shoal.v1.cluster_pb2 import CatalogReport, JoinRequest

log = logging.getLogger(__name__)


class Cluster:
    def __init__(
        self, settings: SchedulerSettings, file: StateFile, tracer: Tracing, on_crash: Callable[[], object]
    ) -> None:
        self._settings, self._file, self.tracing, self._on_crash = settings, file, tracer, on_crash
        self.pools: dict[str, Pool] = {}  # by name, in order; with those that are not served
        self.watchers: list[CatalogWatcher] = []  # the longest connected first
        self.refused = RefusedWorkers()
        self.request_ids = RequestIds()
        self._changed = asyncio.Event()  # set and replaced at each change
        self._pool_listeners: list[Callable[[Pool], None]] = []
        self._written = saved = file.read()  # what the file holds
        self._adopt(saved)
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
        return replace(self._saved, pools=tuple(pool.state for pool in self.pools.values()))

    @property
    def served(self) -> list[Pool]:
        """The pools that are in use, or else the first. The others keep their state, unseen."""
        listed = {self._pool_of(watcher, name) for watcher in self.watchers for name in watcher.listed}
        moved_to = set(self._saved.moved_names.values())
        return [
            pool
            for pool in self.pools.values()
            if (pool in listed or pool.workers or pool.dispatcher.tokenizers.has_early_release)
            or (pool.name in moved_to or pool.retiring or pool.state.named_by is NamedBy.OPERATOR)
        ] or [self.first]

    @property
    def first(self) -> Pool:
        return next(pool for pool in self.pools.values() if not pool.retiring)

    @property
    def is_settling(self) -> bool:
        """Whether workers and tokenizers that outlived the last scheduler may still be about to come back."""
        return time.monotonic() < self._rejoins_until

    async def wait_for_rejoins(self) -> None:
        if self.is_settling:
            await asyncio.sleep(self._rejoins_until - time.monotonic())

    def names(self) -> dict[str, Pool]:
        """Every name that some tokenizer serves a model by, and its pool. The default comes first."""
        served = self.served
        names = self._names(served, None)
        for watcher in self.watchers[1:]:
            for name, pool in self._names(served, watcher).items():
                names.setdefault(name, pool)
        return names

    def for_each_pool(self, listener: Callable[[Pool], None]) -> None:
        """Calls the listener for each pool that there is, and for each that is made later."""
        self._pool_listeners.append(listener)
        for pool in self.pools.values():
            listener(pool)

    def save(self, state: ClusterState) -> None:
        """Saves a change and puts it into effect. If the disk refuses, it raises and nothing changes."""
        self._write(state)
        self._adopt(state)
        self.publish()

    def end_lasting_pause_with(self, resumed: Pool) -> None:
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

    async def until(self, condition: Callable[[], object]) -> None:
        """Waits for a condition on the pools, the catalogs or the tokenizers' reports."""
        while not condition():
            await self._changed.wait()

    async def wait_for_tokenizers(self, seconds: float) -> list[str]:
        """Waits until new requests everywhere follow the present catalogs. Returns the peers that do not."""
        serials = {watcher: watcher.catalog.serial for watcher in self.watchers}

        def behind() -> list[str]:
            return [each.peer for each in self.watchers if each.report.serial < serials.get(each, 0)]

        with suppress(TimeoutError):
            await asyncio.wait_for(self.until(lambda: not behind()), seconds)
        return behind()

    # Workers.

    def admit(self, identity: JoinRequest, address: str, ask: Ask) -> tuple[Pool, WorkerHandle]:
        if any(identity.worker_id in pool.workers for pool in self.pools.values()):
            raise SetupError(f"another worker has the --worker-id {identity.worker_id}")
        name = assignment.pool_for_worker(self.state, identity, self._listed())
        if name not in self.pools:
            self._add_operators_pool(name)
        pool = self.pools[name]
        is_unattended = not (self.watchers or pool.workers or pool.dispatcher.tokenizers.has_early_release)
        if is_unattended and not identity.pool and (sole := assignment.sole_pool(self.state)):
            assignment.check_replacement(sole, identity)
        checkpoint, was_empty = pool.fleet.desired.checkpoint, not pool.workers
        worker = pool.fleet.admit(identity, address, ask)
        self.refused.discard(worker.id)
        has_new_model = pool.fleet.desired.checkpoint != checkpoint and assignment.sole_pool(self.state)
        needs_name = not pool.name or (has_new_model and not (self.watchers or identity.pool))
        if needs_name and identity.model_flag:
            self._rename(pool, identity.model_flag, NamedBy.WORKER)
        if (model := WorkerModel.of(identity)) and (was_empty or not pool.state.model):
            pool.adopt(replace(pool.state, model=model))
        self._settle()
        return pool, worker

    def remove(self, pool: Pool, worker: WorkerHandle) -> None:
        pool.fleet.remove(worker)
        self.publish()

    def is_released(self, pool_flag: str, model_flag: str) -> bool:
        """For a worker that has not loaded its checkpoint yet, and so may not know its pool."""
        if pool := self.pools.get(pool_flag or model_flag):
            return pool.fleet.desired.released
        all_released = all(each.fleet.desired.released for each in self.served)
        return self._saved.new_pools.released or (all_released and not pool_flag)

    # Tokenizers.

    def watch(self, peer: str, report: CatalogReport) -> CatalogWatcher:
        """Finds or makes the pool of each of a tokenizer's --model flags. Raises SetupError."""
        watcher = CatalogWatcher(peer, report)
        listed = list(watcher.listed)
        flags = {each.identity.pool for pool in self.pools.values() for each in pool.workers.values()} - {""}
        before = state = self.state
        for name in listed:
            if saved := state.pool(name):
                state = state.with_pool(replace(saved, named_by=NamedBy.TOKENIZER))
            elif (other := assignment.other_spelling(before, name, listed, flags)) and (
                self.pools[other.name] not in watcher.aliases.values()
            ):
                watcher.aliases[name] = self.pools[other.name]
                if other.named_by is NamedBy.OPERATOR:
                    state = state.with_pool(replace(other, listed_as=name))
            elif retired := state.retired_model(name):
                log.warning("the tokenizer at %s lists a retired pool", peer, extra={"pool": retired.name})
            else:
                assignment.check_room(state)
                state = state.with_pool(PoolState(name, NamedBy.TOKENIZER, state.new_pools))
        self._adopt(state)
        self.watchers.append(watcher)
        own = {pool.name: pool for name in listed if (pool := self._pool_of(watcher, name))}
        self.pools = own | self.pools
        self._settle()
        self._warn_of_moved_names(watcher)
        return watcher

    def report(self, watcher: CatalogWatcher, report: CatalogReport) -> None:
        watcher.report = report
        self._notify()

    def unwatch(self, watcher: CatalogWatcher) -> None:
        self.watchers.remove(watcher)
        if not self.first.fleet.closing:
            self._settle()

    def pool_for_exchange(self, name: str) -> Pool | None:
        """The pool that some tokenizer's catalog gives that name."""
        aliased = (each.aliases[name] for each in self.watchers if name in each.aliases)
        return self.pools.get(name) or next(aliased, None)

    def still_means(self, name: str, pool: Pool) -> bool:
        """Whether an Exchange stays with its pool. A name that is unknown for a moment changes nothing."""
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

    def _pool_of(self, watcher: CatalogWatcher, name: str) -> Pool | None:
        return self.pools.get(name) or watcher.aliases.get(name)

    def _warn_of_moved_names(self, watcher: CatalogWatcher) -> None:
        """A move outlives the flags that it overrode, and may keep a later --model from being served."""
        for model, name in watcher.listed.items():
            pool, moved_to = self._pool_of(watcher, model), self._saved.moved_names.get(name)
            if pool and moved_to not in (None, pool.name):
                message = (
                    "the tokenizer at %s would serve %s as %s, but that name has been moved to the pool %s"
                    " and needs workers there; `shoal admin move-name %s --model %s` moves it"
                )
                log.warning(message, watcher.peer, model, name, moved_to, name, pool.name)

    def _listed(self) -> set[str]:
        return {name for watcher in self.watchers for name in watcher.listed}

    def _names(self, served: list[Pool], viewer: CatalogWatcher | None) -> dict[str, Pool]:
        watchers = sorted(self.watchers, key=lambda each: each is not viewer)
        return served_names(served, watchers, self._saved.moved_names)

    def _add_operators_pool(self, name: str) -> None:
        if not (self.first.name or self.first.fleet.desired.checkpoint):
            self._rename(self.first, name, NamedBy.OPERATOR)
        else:
            self.save(self.state.with_pool(PoolState(name, NamedBy.OPERATOR, self._saved.new_pools)))

    def _rename(self, pool: Pool, name: str, named_by: NamedBy) -> None:
        state = self.state.renamed(pool.name, name, named_by)
        self.pools[name] = self.pools.pop(pool.name)
        self._adopt(state)

    def _settle(self) -> None:
        """Follows up a worker's or a tokenizer's arrival. A full disk must not keep either from serving."""
        listed = self._listed()
        for watcher in self.watchers:
            for name, pool in watcher.aliases.items():
                is_only_a_label = pool.state.named_by is not NamedBy.OPERATOR and pool.name not in listed
                if is_only_a_label and name not in self.pools:
                    self._rename(pool, name, NamedBy.TOKENIZER)
        self._adopt(state := self.state)
        if state != self._written:
            try:
                self._write(state)
            except SetupError as error:
                log.error("%s; the pools' names are saved with the next change", error)
        self.publish()

    def _adopt(self, state: ClusterState) -> None:
        """Makes the pools match the state, and dismisses workers that now belong to another, or to none."""
        earlier, self._saved = self.pools, state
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
                rightful = (self.pools.get(flag) if flag else None) or self.pools.get(pool.name)
                if rightful is not pool and not worker.dismissed.is_set():
                    pool.fleet.dismiss(worker)
        for name in self.pools.keys() - earlier.keys():
            for listener in self._pool_listeners:
                listener(self.pools[name])

    def _make_pool(self, saved: PoolState) -> Pool:
        def write(pool: PoolState) -> None:
            if self.pools.get(pool.name) is not made:
                raise SetupError(f"the pool {pool.name} has been retired")
            self._write(self.state.with_pool(pool))

        def make_fleet(store: StateStore) -> Fleet:
            dispatcher = Dispatcher(self._settings, self.tracing, self.request_ids)
            return Fleet(self._settings, store, dispatcher, self.tracing, self._on_crash)

        made = Pool(saved, self._file.path, write, make_fleet)
        return made

    def _write(self, state: ClusterState) -> None:
        self._file.write(state)
        self._written = state

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
