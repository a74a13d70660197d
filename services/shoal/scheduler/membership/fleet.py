"""One pool's workers: which may join, and the state that each of them should have."""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from shoal.common.batcher import BatchLimits, BatchRecord
from shoal.common.errors import SetupError
from shoal.common.fingerprints import short
from shoal.common.moves import Move
from shoal.common.release import THIS_RELEASE
from shoal.common.settings import SchedulerSettings
from shoal.scheduler.desired_state import DesiredState, WeightsRef
from shoal.scheduler.dispatch import recalls
from shoal.scheduler.dispatch.dispatcher import Dispatcher
from shoal.scheduler.dispatch.worker_channel import WorkerChannel
from shoal.scheduler.dispatch.worker_handle import Ask, WorkerHandle
from shoal.telemetry.tracing import Tracing
from shoal.v1.cluster_pb2 import CommandResult, Desired, JoinRequest

log = logging.getLogger(__name__)

# How long workers get to come back, after the scheduler has started or has lost sight of them.
REJOIN_SECONDS = 5.0


class StateStore(Protocol):
    """Where a pool's desired state is saved."""

    @property
    def path(self) -> Path: ...

    def read(self) -> DesiredState: ...

    def write(self, desired: DesiredState) -> None: ...


class Fleet:
    def __init__(
        self,
        settings: SchedulerSettings,
        store: StateStore,
        dispatcher: Dispatcher,
        tracer: Tracing,
        on_crash: Callable[[], object],
    ) -> None:
        self._settings, self._store, self.tracing, self._on_crash = settings, store, tracer, on_crash
        self.dispatcher = dispatcher
        self.on_batch: Callable[[BatchRecord], None] | None = None
        self.on_join: Callable[[], None] = lambda: None
        self.workers = dispatcher.workers
        self.closing = False  # The scheduler itself is stopping.
        self.failed_updates = 0
        self.lost_while_loading: WorkerHandle | None = None  # the last to be lost while loading weights
        self.adopt(store.read())
        self._refuses_other_models_until = time.monotonic() + REJOIN_SECONDS * bool(self.desired.checkpoint)
        self._rejoins_until = self._refuses_other_models_until
        if self.desired.update:
            dispatcher.expect_workers(REJOIN_SECONDS)

    def save(self, desired: DesiredState) -> None:
        """The commit point of every change. If the disk refuses, it raises and nothing changes."""
        self._store.write(desired)
        self.adopt(desired)

    def save_progress(self, desired: DesiredState) -> None:
        """Saves a later stage of a saved change. Unlike `save`, it takes effect even if the disk refuses."""
        try:
            self.save(desired)
        except SetupError as error:
            log.error("%s; after a restart, the scheduler would repeat a stage of this update", error)
            self.adopt(desired)

    def adopt(self, desired: DesiredState) -> None:
        """Puts a state into effect without saving it or telling the workers."""
        self.desired = desired
        self.dispatcher.paused = desired.paused
        self.dispatcher.adapters.allow(each.fingerprint for each in desired.adapters)

    async def wait_for_rejoins(self) -> None:
        """Waits until workers that were only cut off, or outlived the last scheduler, would have rejoined."""
        if (seconds := self._rejoins_until - time.monotonic()) > 0:
            await asyncio.sleep(seconds)

    def admit(self, identity: JoinRequest, address: str, ask: Ask) -> WorkerHandle:
        self._check_model(identity)
        limits = self._batch_limits(identity)
        channel = WorkerChannel(identity.worker_id, limits, self.tracing, self._on_crash)
        channel.batcher.on_batch = self.on_batch
        worker = WorkerHandle(identity, address, channel, ask, self._on_answer)
        worker.target_weights = self._weights_for(worker)
        asked = self.desired.limits.get("max_step_tokens", 0)
        if asked > (limit := self.worker_limit("max_step_tokens", identity)):
            log.warning("%s has memory for a max_step_tokens of %d, not %d", worker.id, limit, asked)
        self.workers[worker.id] = worker
        self.reconcile(worker)
        self.dispatcher.workers_changed()
        log.info(
            "%s joined from %s; workers: %d", worker.id, address, len(self.workers), extra=self._log_fields
        )
        if worker.release != THIS_RELEASE:
            log.warning("%s is Shoal %s, not %s", worker.id, worker.release.version, THIS_RELEASE.version)
        self.on_join()
        return worker

    def remove(self, worker: WorkerHandle) -> None:
        recalls.recall(worker, Move.SCHEDULER_LOST if self.closing else Move.WORKER_LOST)
        del self.workers[worker.id]
        # Keep other models out for a while: the pool would lose its weights, adapters and requests to them.
        if self.desired.weights.source or self.desired.adapters or self.dispatcher.jobs:
            self._refuses_other_models_until = time.monotonic() + REJOIN_SECONDS
        if not worker.leaving:
            self._rejoins_until = time.monotonic() + REJOIN_SECONDS
            if not (worker.in_sync or worker.loaded_weights or self.desired.released):
                self.lost_while_loading = worker
        if self.desired.update and not self.workers:
            self.dispatcher.expect_workers(REJOIN_SECONDS)
        worker.close()
        worker.channel.batcher.close()
        self.dispatcher.workers_changed()
        if not self.closing:
            level, verb = (logging.INFO, "left") if worker.leaving else (logging.WARNING, "was lost")
            log.log(level, "%s %s; workers: %d", worker.id, verb, len(self.workers), extra=self._log_fields)

    def dismiss(self, worker: WorkerHandle) -> None:
        """Ends the lease of a worker that belongs to another pool, or to none. It then asks to join again."""
        worker.leaving = True
        recalls.recall(worker, Move.WORKER_LEAVING)
        worker.dismissed.set()
        self.dispatcher.workers_changed()

    def reconcile(self, worker: WorkerHandle, traceparent: str = "") -> "asyncio.Future[CommandResult]":
        """As `send_desired`, and the worker gets no request until it has confirmed."""
        worker.in_sync = False
        return self.send_desired(worker, traceparent)

    def send_desired(self, worker: WorkerHandle, traceparent: str = "") -> "asyncio.Future[CommandResult]":
        """Sends the worker its part of the desired state. The future has the first try's result."""
        worker.max_running = self.worker_limit("max_running", worker.identity)
        if (limits := self._batch_limits(worker.identity)) != worker.channel.batcher.limits:
            worker.channel.batcher.limits = limits
        desired = Desired(
            checkpoint=self.desired.checkpoint,
            weights=worker.target_weights.message(),
            paused=self.desired.paused,
            released=self.desired.released,
            drained=worker.drained,
            max_running=worker.max_running,
            max_step_tokens=self.worker_limit("max_step_tokens", worker.identity),
        )
        if worker.identity.adapter_slots:
            # Of two sources of the same adapter, the one loaded later is likelier to still exist.
            latest = {each.fingerprint: each for each in self.desired.adapters}
            desired.adapters.extend(each.message() for each in latest.values())
        return worker.send(desired, traceparent)

    def batch_limit(self, name: str) -> float:
        return self.desired.limits.get(name, getattr(self._settings, name))

    def worker_limit(self, name: str, identity: JoinRequest) -> int:
        limit = int(self.desired.limits.get(name, getattr(identity, name)))
        if name == "max_step_tokens" and identity.HasField("most_step_tokens"):
            return min(limit, identity.most_step_tokens)
        return limit

    @property
    def _log_fields(self) -> dict[str, str]:
        return {"pool": name} if (name := self.dispatcher.pool_name) else {}

    def _weights_for(self, newcomer: WorkerHandle) -> WeightsRef:
        """During an update, a rejoining worker keeps its loaded weights until the rollout reaches it."""
        desired, loaded = self.desired, newcomer.loaded_weights
        if loaded and desired.update and newcomer.identity.cluster_checkpoint == desired.checkpoint:
            return loaded
        if loaded and loaded != desired.weights:
            why = "names no update, so it goes back to" if not desired.weights.source else "names"
            message = "%s has the weights %s, but %s %s %s"
            log.warning(message, newcomer.id, loaded, self._store.path, why, desired.weights)
        return desired.weights

    def _on_answer(self, worker: WorkerHandle) -> None:
        """In an update, a worker that fails to swap goes on with what it has, rather than trying again."""
        fallback = worker.loaded_weights or self.desired.weights
        if worker.problem and self.desired.update and worker.target_weights != fallback:
            worker.target_weights = fallback
            self.reconcile(worker)
        self.dispatcher.workers_changed()

    def _batch_limits(self, identity: JoinRequest) -> BatchLimits:
        return BatchLimits(
            max_items=int(self.batch_limit("max_batch_size")),
            max_size=int(self.batch_limit("max_batch_tokens")),
            wait=self.batch_limit("batch_wait_timeout"),
            max_concurrent=int(self.batch_limit("max_concurrent_batches")),
            max_pending=self.worker_limit("max_running", identity),
        )

    def _check_model(self, identity: JoinRequest) -> None:
        """Refuses a worker that started from neither the pool's checkpoint nor its current weights.

        An empty pool instead adopts the new checkpoint, once its earlier workers have had time to rejoin.
        """
        desired = self.desired
        if not desired.knows(identity):
            if self.workers or time.monotonic() < self._refuses_other_models_until:
                raise SetupError(
                    f"this worker's checkpoint ({short(identity.checkpoint)}) is not the one that the others"
                    f" started from ({short(desired.checkpoint)}); check --model and --revision, or give it a"
                    " --pool of its own to serve it beside theirs"
                )
            if desired.weights.source:
                log.warning("the weights %s lapse, as the workers have a new --model", desired.weights)
            if names := ", ".join(desired.named_adapters):
                log.warning(
                    "the adapters lapse, as the workers have a new --model", extra={"adapters": names}
                )
            self.save(desired.starting_from(identity.checkpoint))
        if any(worker.identity.vocabulary != identity.vocabulary for worker in self.workers.values()):
            raise SetupError("this worker's vocabulary is not the others'; check --model")
