"""Brings the workers to an update's weights one at a time, and back again if one cannot load them.

A worker gives up its weights before it loads others, since both may not fit. So a rollout stops at the first
worker that it costs its weights or its life, and that worker is all that a bad update can take.
Each stage is saved before it begins, and every step can be repeated, so a restarted scheduler just runs it.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace

from shoal.common.fingerprints import is_known_as
from shoal.common.moves import Move
from shoal.scheduler.control.actions import Control
from shoal.scheduler.control.fanout import Results
from shoal.scheduler.desired_state import Stage, Update, Weights
from shoal.scheduler.dispatch.member import Member
from shoal.v1.cluster_pb2 import Command, CommandResult

log = logging.getLogger(__name__)

LOAD_SECONDS = 600.0


class Rollout:
    """Works on the update in the fleet's desired state. Other changes wait meanwhile, but joins do not."""

    def __init__(self, control: Control) -> None:
        self._control, self._fleet, self._members = control, control.fleet, control.fleet.members
        self._operation = control.operation
        # The caller's timeout may be what stopped the update, so it does not limit the way back.
        self._patient = replace(control, timeout=max(control.timeout, LOAD_SECONDS))

    async def run(self) -> Results:
        if self._update.stage is Stage.RETURNING:
            return self._describe("the update failed", await self._return())
        results: Results = {}
        async for member in self._one_at_a_time(lambda _: True):
            if not await self._empty(member):
                if not member.leaving:
                    message = f"{member.id} was lost; if it comes back, it gets the new weights"
                    results[member.id] = CommandResult(message=message)
                    self._operation.add_result(member.id, results[member.id])
            elif (result := await self._swap(member, self._control)).success:
                results[member.id] = result
            elif not member.leaving:
                return await self.undo(member.id, result.message)
        # On a released cluster nothing was loaded, so the update can still fail at Resume.
        if any(result.success for result in results.values()) and not self._fleet.desired.released:
            self._end()
        return results

    async def undo(self, worker_id: str, reason: str) -> Results:
        """Takes the fleet back, because that worker could not load the new weights."""
        new, old = self._fleet.desired.weights, self._update.away_from
        if self._fleet.closing:  # The worker did not fail: the scheduler hung up on it.
            return {worker_id: CommandResult(message="the scheduler is stopping, and its successor goes on")}
        fields = {"worker_id": worker_id, "new_weights": str(new), "old_weights": str(old)}
        log.error("a worker could not load the new weights, so the fleet returns to the old", extra=fields)
        self._fleet.failed_updates += 1
        self._operation.span.add_event("update stopped", {"shoal.worker.id": worker_id})
        self._record(old, Update(Stage.RETURNING, away_from=new))
        obstacle = await self._return()
        results = self._describe(f"the update stopped at {worker_id}", obstacle)
        fate = _what_it_has(self._members[worker_id]) if worker_id in self._members else "was lost"
        message = f"{worker_id} could not load {new}: {reason}; it {fate}{obstacle}"
        return results | {worker_id: CommandResult(message=message)}

    async def _return(self) -> str:
        """Returns what kept the fleet from going back, as the end of a message."""
        old, new = self._fleet.desired.weights, self._update.away_from
        unsettled = [member for member in self._members.values() if not member.settled]
        for member in unsettled:
            member.weights = member.held or old
        await self._patient.converge(unsettled, "going back: restoring the workers that did not swap")
        await self._fleet.wait_for_the_missing()

        obstacle = await self._why_gone(old, new)
        if obstacle:
            # Only the new weights are left for workers that have none, and for those that join.
            self._record(new, Update(Stage.STOPPED, away_from=old))
            for member in self._members.values():
                if not member.held:
                    member.weights = new
                    self._fleet.converge(member)
        else:
            async for member in self._one_at_a_time(lambda each: each.weights == new):
                if await self._empty(member):
                    result = await self._swap(member, self._patient)
                    if not (result.success or member.leaving):
                        obstacle = f"{member.id}: {result.message}"
                        break
        self._end()
        if obstacle:
            fields = {"old_weights": str(old), "reason": obstacle}
            log.error("the fleet cannot return, and each worker keeps the weights that it has", extra=fields)
        return obstacle and f"; the fleet cannot return to {old}: {obstacle}"

    async def _why_gone(self, old: Weights, new: Weights) -> str:
        """Says why, if the old weights cannot be loaded again and only the new ones are left to try."""
        members = list(self._members.values())
        if members and all(member.problem and not member.held for member in members):
            return members[0].problem
        if old.fingerprint == new.fingerprint:
            return ""
        swapped = [member for member in members if member.weights == new]
        stage = "going back: checking the old weights"
        for check in (
            await self._patient.ask(Command(check_saved_weights=old.source), swapped, stage)
        ).values():
            answered = check.HasField("held")
            if answered and not is_known_as(check.found.fingerprint, old.fingerprint):
                overwritten = f"{old.source or 'the folder of --model'} has been overwritten"
                return overwritten if check.success else check.message
        return ""

    async def _one_at_a_time(self, wanted: Callable[[Member], bool]) -> AsyncIterator[Member]:
        """Includes those that join meanwhile, or come back soon after the last."""
        seen: set[Member] = set()
        self._operation.begin_pass("")
        for last_round in (False, True):
            while waiting := [each for each in self._members.values() if each not in seen and wanted(each)]:
                self._operation.pending = {each.id for each in waiting}
                # Those with the least to finish go first, so that a bad update is found at the least cost.
                seen.add(member := min(waiting, key=lambda each: (each.serving, len(each.lane.tickets))))
                yield member
            self._operation.pending = set()
            if not last_round:
                self._show("waiting for any worker that is away")
                await self._fleet.wait_for_the_missing()

    async def _empty(self, member: Member) -> bool:
        """Lets its requests end, and moves those that take too long. Returns whether it is still a member."""
        if member.weights != self._fleet.desired.weights:
            member.updating = True
            self._show(f"waiting for the requests on {member.id} to end")
            if not self._fleet.desired.paused:
                with suppress(TimeoutError):
                    await asyncio.wait_for(member.lane.empty.wait(), self._control.timeout)
            self._control.dispatcher.recall(member, Move.UPDATE)
        return self._members.get(member.id) is member

    async def _swap(self, member: Member, control: Control) -> CommandResult:
        member.weights = self._fleet.desired.weights
        self._show(f"loading {member.weights} on {member.id}")
        result = (await control.converge_within_pass([member]))[member.id]
        member.updating = False
        control.dispatcher.dispatch()
        return result

    def _show(self, stage: str) -> None:
        self._operation.stage = f"going back: {stage}" if self._update.stage is Stage.RETURNING else stage

    def _end(self) -> None:
        """With no worker to show how it went, the update stays open for the next that joins."""
        weights = self._fleet.desired.weights
        if self._members:
            mixed = any(member.weights != weights for member in self._members.values())
            self._record(weights, replace(self._update, stage=Stage.STOPPED) if mixed else None)

    def _record(self, weights: Weights, update: Update | None) -> None:
        self._fleet.record(replace(self._fleet.desired, weights=weights, update=update))

    def _describe(self, event: str, obstacle: str) -> Results:
        return {
            member.id: CommandResult(message=f"{event}; {member.id} {_what_it_has(member)}{obstacle}")
            for member in self._members.values()
        }

    @property
    def _update(self) -> Update:
        assert self._fleet.desired.update
        return self._fleet.desired.update


def _what_it_has(member: Member) -> str:
    if member.held:
        return f"has the weights {member.held}"
    return f"has no weights, and serves nothing until it can load {member.weights}"
