"""Who may join, and what each member should be."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from shoal.runtime.batcher import Limits, Record
from shoal.runtime.errors import Code, RequestError, SetupError
from shoal.runtime.settings import SchedulerSettings
from shoal.runtime.tracing import Tracing
from shoal.scheduler.desired import DesiredState, StateFile, Weights
from shoal.scheduler.dispatcher import Dispatcher
from shoal.scheduler.lane import Lane
from shoal.scheduler.member import Ask, Member
from shoal.v1.cluster_pb2 import CommandResult, Desired, JoinRequest

log = logging.getLogger(__name__)

# A cluster counts as empty only when its own workers have had this long to come back.
REJOIN_SECONDS = 5.0


def default_version(fingerprint: str) -> str:
    return fingerprint[:12]


class Fleet:
    def __init__(
        self,
        settings: SchedulerSettings,
        file: StateFile,
        dispatcher: Dispatcher,
        tracer: Tracing,
        on_death: Callable[[], object],
    ) -> None:
        self._settings, self._file, self._dispatcher, self._tracing = settings, file, dispatcher, tracer
        self._on_death = on_death
        self.on_batch: Callable[[Record], None] | None = None
        self.members = dispatcher.members
        self.closing = False
        self.desired = file.read()
        dispatcher.paused = self.desired.paused
        self._kept_until = time.monotonic() + REJOIN_SECONDS * bool(self.desired.checkpoint)
        if self.desired.weights.source:
            log.info("%s names the weights %s", file.path, self.desired.weights.version)
        if self.desired.paused:
            log.warning("the cluster is paused, as %s says; `shoal admin resume` ends that", file.path)

    def save(self, desired: DesiredState) -> None:
        """The commit point of every change. If the disk refuses, it raises and nothing changes."""
        self._file.write(desired)
        self.desired = desired
        self._dispatcher.paused = desired.paused

    def admit(self, identity: JoinRequest, address: str, ask: Ask) -> Member:
        if identity.worker_id in self.members:
            raise SetupError(f"another worker has the --worker-id {identity.worker_id}")
        self._check_model(identity)
        lane = Lane(identity.worker_id, self._batch_limits(identity), self._tracing, self._on_death)
        lane.batcher.on_batch = self.on_batch
        member = Member(identity, address, lane, ask, self._dispatcher.members_changed)
        member.weights = self.desired.weights
        self.members[member.id] = member
        self.converge(member)
        self._dispatcher.members_changed()
        log.info("%s joined from %s; workers: %d", member.id, address, len(self.members))
        return member

    def remove(self, member: Member) -> None:
        self._dispatcher.recall(member, lost=not self.closing)
        del self.members[member.id]
        if self.desired.weights.source or self._dispatcher.tickets:  # A stranger could spoil these.
            self._kept_until = time.monotonic() + REJOIN_SECONDS
        member.close()
        member.lane.batcher.close()
        self._dispatcher.members_changed()
        if not self.closing:
            level, verb = (logging.INFO, "left") if member.leaving else (logging.WARNING, "was lost")
            log.log(level, "%s %s; workers: %d", member.id, verb, len(self.members))

    def converge(self, member: Member, traceparent: str = "") -> "asyncio.Future[CommandResult]":
        member.max_running = self.worker_limit("max_running", member.identity)
        if (limits := self._batch_limits(member.identity)) != member.lane.batcher.limits:
            member.lane.batcher.limits = limits
        desired = Desired(
            checkpoint=self.desired.checkpoint,
            weights_source=member.weights.source,
            weights_fingerprint=member.weights.fingerprint,
            weights_version=member.weights.version,
            paused=self.desired.paused,
            released=self.desired.released,
            drained=member.drained,
            max_running=member.max_running,
            max_step_tokens=self.worker_limit("max_step_tokens", member.identity),
        )
        return member.become(desired, traceparent)

    def behind(self) -> list[Member]:
        return [member for member in self.members.values() if member.weights != self.desired.weights]

    def named(self, worker_ids: Iterable[str]) -> list[Member]:
        if unknown := sorted(set(worker_ids) - self.members.keys()):
            known = ", ".join(sorted(self.members)) or "none"
            raise RequestError(
                Code.NOT_FOUND, f"worker_ids: {unknown[0]!r} is not among the workers ({known})"
            )
        return [self.members[worker_id] for worker_id in set(worker_ids)]

    def batch_limit(self, name: str) -> float:
        return self.desired.limits.get(name, getattr(self._settings, name))

    def worker_limit(self, name: str, identity: JoinRequest) -> int:
        return int(self.desired.limits.get(name, getattr(identity, name)))

    def _batch_limits(self, identity: JoinRequest) -> Limits:
        return Limits(
            max_items=int(self.batch_limit("max_batch_size")),
            max_size=int(self.batch_limit("max_batch_tokens")),
            wait=self.batch_limit("batch_wait_timeout"),
            max_concurrent=int(self.batch_limit("max_concurrent_batches")),
            max_pending=self.worker_limit("max_running", identity),
        )

    def _check_model(self, identity: JoinRequest) -> None:
        """A worker belongs if it started from the cluster's checkpoint, or from its current weights."""
        desired = self.desired
        belongs = desired.checkpoint in {identity.checkpoint, identity.cluster_checkpoint} - {""}
        if not belongs and identity.checkpoint != desired.weights.fingerprint:
            if self.members or time.monotonic() < self._kept_until:
                raise SetupError(
                    f"this worker's checkpoint ({default_version(identity.checkpoint)}) is not the one that"
                    f" the others started from ({default_version(desired.checkpoint)}); check --model"
                )
            if desired.weights.source:
                log.warning(
                    "the weights %s lapse, as the workers have a new --model", desired.weights.version
                )
            weights = Weights("", identity.checkpoint, default_version(identity.checkpoint))
            self.save(replace(desired, checkpoint=identity.checkpoint, weights=weights))
        if any(member.identity.vocabulary != identity.vocabulary for member in self.members.values()):
            raise SetupError("this worker's vocabulary is not the others'; check --model")
