"""Brings the workers to an update's weights one at a time, and back again if one cannot load them.

A worker frees its weights before it loads others, since both may not fit. So a rollout stops at the first
worker that fails or dies in the load, and a bad update takes out no more than that one worker.
Each stage is saved before it begins, and every step can be repeated, so a restarted scheduler runs it again.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace

from shoal.common.fingerprints import is_known_as
from shoal.common.moves import Move
from shoal.scheduler.control.actions import ControlActions
from shoal.scheduler.control.fanout import Results
from shoal.scheduler.desired_state import Update, UpdateStage, WeightsRef
from shoal.scheduler.dispatch import recalls
from shoal.scheduler.dispatch.worker_handle import WorkerHandle
from shoal.v1.cluster_pb2 import Command, CommandResult

log = logging.getLogger(__name__)

LOAD_SECONDS = 600.0


class Rollout:
    """Carries out the update in the desired state. Other changes wait meanwhile, but workers may join."""

    def __init__(self, actions: ControlActions) -> None:
        self._actions, self._fleet, self._workers = actions, actions.fleet, actions.fleet.workers
        self._progress = actions.progress
        # The caller's timeout may be what stopped the update, so it must not limit the rollback.
        self._rollback_actions = replace(actions, timeout=max(actions.timeout, LOAD_SECONDS))

    async def run(self) -> Results:
        if self._update.stage is UpdateStage.RETURNING:
            return self._describe("the update failed", await self._roll_back())
        results: Results = {}
        async for worker in self._one_at_a_time(lambda _: True):
            if not await self._empty_worker(worker):
                if not worker.leaving:
                    message = f"{worker.id} was lost; if it comes back, it gets the new weights"
                    results[worker.id] = CommandResult(message=message)
                    self._progress.add_result(worker.id, results[worker.id])
            elif (result := await self._swap(worker, self._actions)).success:
                results[worker.id] = result
            elif not worker.leaving:
                return await self.undo(worker.id, result.message)
        # On a released cluster nothing was loaded, so the update can still fail at Resume.
        if any(result.success for result in results.values()) and not self._fleet.desired.released:
            self._end()
        return results

    async def undo(self, worker_id: str, reason: str) -> Results:
        """Rolls the fleet back, because `worker_id` could not load the new weights."""
        new, old = self._fleet.desired.weights, self._update.away_from
        if self._fleet.closing:  # The worker did not fail: this scheduler is closing its connections.
            return {worker_id: CommandResult(message="the scheduler is stopping, and its successor goes on")}
        fields = {"worker_id": worker_id, "new_weights": str(new), "old_weights": str(old)}
        log.error("a worker could not load the new weights, so the fleet returns to the old", extra=fields)
        self._fleet.failed_updates += 1
        self._progress.operation.span.add_event("update stopped", {"shoal.worker.id": worker_id})
        self._save_progress(old, Update(UpdateStage.RETURNING, away_from=new))
        obstacle = await self._roll_back()
        results = self._describe(f"the update stopped at {worker_id}", obstacle)
        status = _weights_status(self._workers[worker_id]) if worker_id in self._workers else "was lost"
        message = f"{worker_id} could not load {new}: {reason}; it {status}{obstacle}"
        return results | {worker_id: CommandResult(message=message)}

    async def _roll_back(self) -> str:
        """Returns what prevented the rollback, worded as the end of a message, or "" if nothing did."""
        old, new = self._fleet.desired.weights, self._update.away_from
        out_of_sync = [worker for worker in self._workers.values() if not worker.in_sync]
        for worker in out_of_sync:
            worker.target_weights = worker.loaded_weights or old
        stage = "going back: restoring the workers that did not swap"
        await self._rollback_actions.reconcile(out_of_sync, stage)
        await self._fleet.wait_for_rejoins()

        obstacle = await self._why_rollback_is_impossible(old, new)
        if obstacle:
            # Only the new weights are left for workers that have none, and for those that join.
            self._save_progress(new, Update(UpdateStage.STOPPED, away_from=old))
            for worker in self._workers.values():
                if not worker.loaded_weights:
                    worker.target_weights = new
                    self._fleet.reconcile(worker)
        else:
            async for worker in self._one_at_a_time(lambda each: each.target_weights == new):
                if await self._empty_worker(worker):
                    result = await self._swap(worker, self._rollback_actions)
                    if not (result.success or worker.leaving):
                        obstacle = f"{worker.id}: {result.message}"
                        break
        self._end()
        if obstacle:
            fields = {"old_weights": str(old), "reason": obstacle}
            log.error("the fleet cannot return, and each worker keeps the weights that it has", extra=fields)
        return obstacle and f"; the fleet cannot return to {old}: {obstacle}"

    async def _why_rollback_is_impossible(self, old: WeightsRef, new: WeightsRef) -> str:
        """Says why the old weights cannot be loaded again, or returns "" if they may be."""
        workers = list(self._workers.values())
        if workers and all(worker.problem and not worker.loaded_weights for worker in workers):
            return workers[0].problem
        if old.fingerprint == new.fingerprint:
            return ""
        swapped = [worker for worker in workers if worker.target_weights == new]
        stage = "going back: checking the old weights"
        checks = await self._rollback_actions.ask(Command(check_saved_weights=old.source), swapped, stage)
        for check in checks.values():
            answered = check.HasField("held")
            if answered and not is_known_as(check.found.fingerprint, old.fingerprint):
                overwritten = f"{old.source or 'the folder of --model'} has been overwritten"
                return overwritten if check.success else check.message
        return ""

    async def _one_at_a_time(self, wanted: Callable[[WorkerHandle], bool]) -> AsyncIterator[WorkerHandle]:
        """Yields each wanted worker once, including those that join meanwhile or rejoin soon afterwards."""
        seen: set[WorkerHandle] = set()
        self._progress.begin_pass("")
        for last_round in (False, True):
            while waiting := [each for each in self._workers.values() if each not in seen and wanted(each)]:
                self._progress.pending = {each.id for each in waiting}
                # Workers with the fewest jobs go first, so that a bad update is found at the least cost.
                seen.add(worker := min(waiting, key=lambda each: (each.serving, len(each.channel.jobs))))
                yield worker
            self._progress.pending = set()
            if not last_round:
                self._set_stage("waiting for any worker that is away")
                await self._fleet.wait_for_rejoins()

    async def _empty_worker(self, worker: WorkerHandle) -> bool:
        """Lets the worker's jobs end, and recalls the slow ones. Returns whether it is still in the fleet."""
        if worker.target_weights != self._fleet.desired.weights:
            worker.updating = True
            self._set_stage(f"waiting for the requests on {worker.id} to end")
            if not self._fleet.desired.paused:
                with suppress(TimeoutError):
                    await asyncio.wait_for(worker.channel.empty.wait(), self._actions.timeout)
            recalls.recall(worker, Move.UPDATE)
        return self._workers.get(worker.id) is worker

    async def _swap(self, worker: WorkerHandle, actions: ControlActions) -> CommandResult:
        worker.target_weights = self._fleet.desired.weights
        self._set_stage(f"loading {worker.target_weights} on {worker.id}")
        result = (await actions.reconcile_within_pass([worker]))[worker.id]
        worker.updating = False
        self._fleet.dispatcher.dispatch()
        return result

    def _set_stage(self, stage: str) -> None:
        is_returning = self._update.stage is UpdateStage.RETURNING
        self._progress.stage = f"going back: {stage}" if is_returning else stage

    def _end(self) -> None:
        """Records the outcome. With no workers there is none, so the update stays open for the next one."""
        weights = self._fleet.desired.weights
        if self._workers:
            mixed = any(worker.target_weights != weights for worker in self._workers.values())
            self._save_progress(weights, replace(self._update, stage=UpdateStage.STOPPED) if mixed else None)

    def _save_progress(self, weights: WeightsRef, update: Update | None) -> None:
        self._fleet.save_progress(replace(self._fleet.desired, weights=weights, update=update))

    def _describe(self, event: str, obstacle: str) -> Results:
        return {
            worker.id: CommandResult(message=f"{event}; {worker.id} {_weights_status(worker)}{obstacle}")
            for worker in self._workers.values()
        }

    @property
    def _update(self) -> Update:
        assert self._fleet.desired.update
        return self._fleet.desired.update


def _weights_status(worker: WorkerHandle) -> str:
    if worker.loaded_weights:
        return f"has the weights {worker.loaded_weights}"
    return f"has no weights, and serves nothing until it can load {worker.target_weights}"
