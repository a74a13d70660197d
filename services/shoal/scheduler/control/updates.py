"""When weights are rolled out: after UpdateWeights has checked them, at Resume, and after a restart."""

import asyncio
from collections import OrderedDict
from dataclasses import replace

from shoal.common.errors import Code, RequestError
from shoal.common.fingerprints import is_known_as, short
from shoal.common.release import FIRST_RELEASE
from shoal.scheduler.control import audit
from shoal.scheduler.control.actions import KEPT_FOR_NEW_WORKERS, ControlActions, all_agree
from shoal.scheduler.control.fanout import merge
from shoal.scheduler.control.operation import TrackedOperation
from shoal.scheduler.control.operation_log import OperationLog
from shoal.scheduler.control.rollout import LOAD_SECONDS, Rollout
from shoal.scheduler.control.serial_queue import SerialQueue
from shoal.scheduler.desired_state import Update, UpdateStage, WeightsRef
from shoal.scheduler.membership.fleet import Fleet
from shoal.v1.admin_pb2 import ControlResponse, UpdateWeightsRequest
from shoal.v1.cluster_pb2 import Command

REMEMBERED_LABELS = 10_000


class Updates:
    def __init__(self, fleet: Fleet, changes: SerialQueue, operations: OperationLog) -> None:
        self._fleet, self._changes, self._operations = fleet, changes, operations
        self._labels: OrderedDict[str, str] = OrderedDict()  # each version label's latest fingerprint
        self._scheduled: asyncio.Task[None] | None = None
        fleet.on_join = self._continue_later

    def check_releases(self) -> None:
        """A worker of release 0.1.0 does not say which weights it holds, and a rollout depends on that."""
        for worker in sorted(self._fleet.workers.values(), key=lambda each: each.id):
            if worker.release.protocol == FIRST_RELEASE.protocol:
                raise RequestError(
                    Code.FAILED_PRECONDITION,
                    f"{worker.id} runs Shoal {worker.release.version}, which cannot take part in an update of"
                    " the weights; finish the upgrade first",
                )

    async def begin(self, actions: ControlActions, source: str, version: str) -> ControlResponse:
        self.check_releases()
        checks = await actions.ask(Command(check_weights=source), stage="checking the weights")
        self.check_releases()  # A check may take minutes, in which an old worker may have joined.
        if not all_agree(
            checks, {each.found.fingerprint for each in checks.values() if each.success}, source
        ):
            return merge(checks, " to check the weights; nothing changed")
        found, desired = checks[min(checks)].found, self._fleet.desired
        weights = WeightsRef(found.source, found.fingerprint, version or short(found.fingerprint))
        # Weights that were never loaded, as on a released cluster, must not become the rollback's target.
        update = self._rolling_update() or Update(UpdateStage.ROLLING, away_from=desired.weights)
        self._fleet.save(replace(desired, weights=weights, update=update))
        self._fleet.lost_while_loading = None

        remarks = self._label_reuse_warning(desired.weights, weights)
        if unapplied := sorted({each for result in checks.values() for each in result.unapplied}):
            remarks += f"; not applied, as only a new --model changes them: {', '.join(unapplied)}"
        results = await Rollout(actions).run()
        for result in results.values():
            result.message += remarks if result.success else ""
        return merge(results, KEPT_FOR_NEW_WORKERS)

    async def resume(self, actions: ControlActions) -> ControlResponse:
        """An update of a released cluster is first loaded at Resume, so it may fail and roll back here."""
        fleet = self._fleet
        if fleet.desired.released and self._rolling_update() and len(fleet.workers) > 1:
            # One worker goes first, in case the load kills it. The two rounds share the caller's time.
            actions = replace(actions, timeout=actions.timeout / 2)
            fleet.save(replace(fleet.desired, released=False))
            await actions.reconcile([next(iter(fleet.workers.values()))], "trying the weights on one worker")
            fleet.save_progress(replace(fleet.desired, paused=False))
            for worker in fleet.workers.values():
                worker.in_sync = False  # No worker has been told yet that the pause is over.
            if undone := await self._undo_if_failed(actions):
                return undone
        else:
            fleet.save(replace(fleet.desired, paused=False, released=False))
        response = merge(await actions.reconcile(), KEPT_FOR_NEW_WORKERS)
        undone = await self._undo_if_failed(actions)
        self._continue_later()
        return undone or response

    async def _undo_if_failed(self, actions: ControlActions) -> ControlResponse | None:
        """Rolls back if a worker failed to load an update outside a rollout: at Resume, or on joining."""
        fleet, lost = self._fleet, self._fleet.lost_while_loading
        for worker in filter(None, [*fleet.workers.values(), lost]):
            reason = "it was lost while it loaded them" if worker is lost else worker.problem
            if reason and self._rolling_update() and worker.target_weights == fleet.desired.weights:
                return merge(await Rollout(actions).undo(worker.id, reason))
        return None

    def _label_reuse_warning(self, old: WeightsRef, new: WeightsRef) -> str:
        self._labels[old.version] = old.fingerprint
        earlier = self._labels.pop(new.version, new.fingerprint)
        self._labels[new.version] = new.fingerprint
        while len(self._labels) > REMEMBERED_LABELS:
            self._labels.popitem(last=False)
        if is_known_as(new.fingerprint, earlier):
            return ""
        return (
            f"; the label {new.version} was used before for other weights ({short(earlier)}), and only their"
            " fingerprints tell them apart"
        )

    def _rolling_update(self) -> Update | None:
        update = self._fleet.desired.update
        return update if update and update.stage is UpdateStage.ROLLING else None

    def _is_unfinished(self) -> bool:
        return self._fleet.desired.updating and not self._fleet.desired.released

    def _continue_later(self) -> None:
        """Continues an update that no call is waiting on, such as one that the last scheduler began."""
        if self._is_unfinished() and self._scheduled is None:
            self._scheduled = asyncio.create_task(self._continue_in_turn())

    async def _continue_in_turn(self) -> None:
        # Tokenizers must first send their streams again, or a worker that they need would look idle.
        await self._fleet.wait_for_rejoins()
        async with self._changes.turn:
            self._scheduled = None
            if self._is_unfinished():
                await self._continue_update()

    async def _continue_update(self) -> None:
        weights = self._fleet.desired.weights
        pool_name = self._fleet.dispatcher.pool_name
        request = UpdateWeightsRequest(source=weights.source, version=weights.version)
        request.options.model = pool_name
        span = self._fleet.tracing.start("finish update")
        operation = TrackedOperation("FinishUpdate", audit.arguments_of(request), None, span)
        operation.begin()
        actions = ControlActions(self._fleet, operation.in_pool(pool_name), LOAD_SECONDS)
        task = asyncio.create_task(self._finish(actions))
        self._operations.track(operation, task)
        await asyncio.wait([task])

    async def _finish(self, actions: ControlActions) -> ControlResponse:
        return await self._undo_if_failed(actions) or merge(await Rollout(actions).run())
