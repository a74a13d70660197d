"""Who may join, and what each member should be."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from shoal.common.batcher import BatchLimits, BatchRecord
from shoal.common.errors import Code, RequestError, SetupError
from shoal.common.fingerprints import is_known_as, short
from shoal.common.moves import Move
from shoal.common.release import THIS_RELEASE
from shoal.common.settings import SchedulerSettings
from shoal.scheduler.desired_state import DesiredState, StateFile, Weights
from shoal.scheduler.dispatch.dispatcher import Dispatcher
from shoal.scheduler.dispatch.member import Ask, Member
from shoal.scheduler.dispatch.worker_channel import Lane
from shoal.scheduler.membership.refusals import Refusals
from shoal.telemetry.tracing import Tracing
from shoal.v1.cluster_pb2 import CommandResult, Desired, JoinRequest

log = logging.getLogger(__name__)

# How long workers get to come back, after the scheduler has started or has lost sight of them.
REJOIN_SECONDS = 5.0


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
        self.on_batch: Callable[[BatchRecord], None] | None = None
        self.on_join: Callable[[], None] = lambda: None
        self.members = dispatcher.members
        self.refusals = Refusals()
        self.closing = False
        self.failed_updates = 0
        self.lost_in_load: Member | None = None  # the last that was lost before it had loaded its weights
        self.desired = file.read()
        dispatcher.paused = self.desired.paused
        self._kept_until = time.monotonic() + REJOIN_SECONDS * bool(self.desired.checkpoint)
        self._missing_until = self._kept_until
        if self.desired.update:
            dispatcher.expect_workers(REJOIN_SECONDS)
        if self.desired.weights.source:
            log.info("%s names the weights %s", file.path, self.desired.weights)
        if self.desired.paused:
            log.warning("the cluster is paused, as %s says; `shoal admin resume` ends that", file.path)

    def save(self, desired: DesiredState) -> None:
        """The commit point of every change. If the disk refuses, it raises and nothing changes."""
        self._file.write(desired)
        self.desired = desired
        self._dispatcher.paused = desired.paused

    def record(self, desired: DesiredState) -> None:
        """For a later stage of a change that was saved. The fleet must reach it even if the disk refuses."""
        try:
            self.save(desired)
        except SetupError as error:
            log.error("%s; after a restart, the scheduler would repeat a stage of this update", error)
            self.desired, self._dispatcher.paused = desired, desired.paused

    async def wait_for_the_missing(self) -> None:
        """Returns when workers that were only cut off, or that outlived the last scheduler, would be back."""
        if (seconds := self._missing_until - time.monotonic()) > 0:
            await asyncio.sleep(seconds)

    def admit(self, identity: JoinRequest, address: str, ask: Ask) -> Member:
        if identity.worker_id in self.members:
            raise SetupError(f"another worker has the --worker-id {identity.worker_id}")
        self._check_model(identity)
        lane = Lane(identity.worker_id, self._batch_limits(identity), self._tracing, self._on_death)
        lane.batcher.on_batch = self.on_batch
        member = Member(identity, address, lane, ask, self._answered)
        member.weights = self._weights_for(member)
        asked = self.desired.limits.get("max_step_tokens", 0)
        if asked > (limit := self.worker_limit("max_step_tokens", identity)):
            log.warning("%s has memory for a max_step_tokens of %d, not %d", member.id, limit, asked)
        self.members[member.id] = member
        self.refusals.discard(member.id)
        self.converge(member)
        self._dispatcher.members_changed()
        log.info("%s joined from %s; workers: %d", member.id, address, len(self.members))
        if member.release != THIS_RELEASE:
            log.warning("%s is Shoal %s, not %s", member.id, member.release.version, THIS_RELEASE.version)
        self.on_join()
        return member

    def remove(self, member: Member) -> None:
        self._dispatcher.recall(member, Move.SCHEDULER_LOST if self.closing else Move.WORKER_LOST)
        del self.members[member.id]
        # A worker of another model that took over the empty cluster would drop its weights and requests.
        if self.desired.weights.source or self._dispatcher.tickets:
            self._kept_until = time.monotonic() + REJOIN_SECONDS
        if not member.leaving:
            self._missing_until = time.monotonic() + REJOIN_SECONDS
            if not (member.settled or member.held or self.desired.released):
                self.lost_in_load = member
        if self.desired.update and not self.members:
            self._dispatcher.expect_workers(REJOIN_SECONDS)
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
            weights=member.weights.message(),
            paused=self.desired.paused,
            released=self.desired.released,
            drained=member.drained,
            max_running=member.max_running,
            max_step_tokens=self.worker_limit("max_step_tokens", member.identity),
        )
        return member.become(desired, traceparent)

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
        limit = int(self.desired.limits.get(name, getattr(identity, name)))
        if name == "max_step_tokens" and identity.HasField("most_step_tokens"):
            return min(limit, identity.most_step_tokens)
        return limit

    def _weights_for(self, newcomer: Member) -> Weights:
        """Until an update has ended well, only the update takes working weights from a worker."""
        desired, held = self.desired, newcomer.held
        if held and desired.update and newcomer.identity.cluster_checkpoint == desired.checkpoint:
            return held
        if held and held != desired.weights:
            why = "names no update, so it goes back to" if not desired.weights.source else "names"
            log.warning(
                "%s has the weights %s, but %s %s %s",
                newcomer.id,
                held,
                self._file.path,
                why,
                desired.weights,
            )
        return desired.weights

    def _answered(self, member: Member) -> None:
        """In an update, a worker that fails to swap goes on with what it has, rather than trying again."""
        fallback = member.held or self.desired.weights
        if member.problem and self.desired.update and member.weights != fallback:
            member.weights = fallback
            self.converge(member)
        self._dispatcher.members_changed()

    def _batch_limits(self, identity: JoinRequest) -> BatchLimits:
        return BatchLimits(
            max_items=int(self.batch_limit("max_batch_size")),
            max_size=int(self.batch_limit("max_batch_tokens")),
            wait=self.batch_limit("batch_wait_timeout"),
            max_concurrent=int(self.batch_limit("max_concurrent_batches")),
            max_pending=self.worker_limit("max_running", identity),
        )

    def _check_model(self, identity: JoinRequest) -> None:
        """A worker belongs if it started from the cluster's checkpoint, or from its current weights."""
        desired = self.desired
        known = [desired.checkpoint, desired.weights.fingerprint]
        known += [desired.update.away_from.fingerprint] if desired.update else []
        was_member = desired.checkpoint and identity.cluster_checkpoint == desired.checkpoint
        if not (was_member or any(is_known_as(identity.checkpoint, each) for each in known)):
            if self.members or time.monotonic() < self._kept_until:
                raise SetupError(
                    f"this worker's checkpoint ({short(identity.checkpoint)}) is not the one that the others"
                    f" started from ({short(desired.checkpoint)}); check --model and --revision"
                )
            if desired.weights.source:
                log.warning("the weights %s lapse, as the workers have a new --model", desired.weights)
            weights = Weights("", identity.checkpoint, short(identity.checkpoint))
            self.save(replace(desired, checkpoint=identity.checkpoint, weights=weights, update=None))
        if any(member.identity.vocabulary != identity.vocabulary for member in self.members.values()):
            raise SetupError("this worker's vocabulary is not the others'; check --model")
