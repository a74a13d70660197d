"""What each admin call does to the cluster."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from opentelemetry.trace import Span

from shoal.runtime.errors import Code, RequestError
from shoal.runtime.tracing import Tracing
from shoal.scheduler.desired import Weights
from shoal.scheduler.dispatcher import Dispatcher
from shoal.scheduler.fanout import Results, Watching, ask_each, merge
from shoal.scheduler.fleet import Fleet, default_version
from shoal.scheduler.member import Member
from shoal.v1 import admin_pb2
from shoal.v1.admin_pb2 import ControlResponse
from shoal.v1.cluster_pb2 import Command, CommandResult

STATUS_SECONDS = 2.0

_KEPT = "; the change is kept for those that join"
_STATUS = Command(status=admin_pb2.GetClusterRequest())


@dataclass(frozen=True)
class Control:
    """One admin call at work. A change is saved first, and the workers are then brought to it."""

    fleet: Fleet
    dispatcher: Dispatcher
    tracing: Tracing
    span: Span
    timeout: float  # for each worker's answer

    async def broadcast(self, command: Command) -> ControlResponse:
        return merge(await self._ask(command))

    async def statuses(self, rounds: Watching[CommandResult]) -> list[admin_pb2.WorkerStatus]:
        """Callers share each worker's answer, and each waits for it only as long as it has."""

        async def question(member: Member, traceparent: str) -> CommandResult:
            command = Command(status=_STATUS.status, traceparent=traceparent)
            return await rounds.watch(member.id, lambda: member.ask(command, STATUS_SECONDS))

        results = await ask_each(self.fleet.members.values(), question, self.timeout, self.tracing, self.span)
        statuses = []
        for worker_id, result in sorted(results.items()):
            if member := self.fleet.members.get(worker_id):
                status, identity = result.status, member.identity
                status.state = member.state if result.success else admin_pb2.WORKER_STATE_UNRESPONSIVE
                status.worker_id, status.address, status.hostname = (
                    worker_id,
                    member.address,
                    identity.hostname,
                )
                status.device, status.kv_capacity_tokens = identity.device, identity.kv_capacity_tokens
                statuses.append(status)
        return statuses

    async def update_weights(self, source: str, version: str) -> ControlResponse:
        checks = await self._ask(Command(check_weights=source))
        fingerprints = {result.fingerprint for result in checks.values() if result.success}
        if len(fingerprints) != 1 or not all(result.success for result in checks.values()):
            for result in checks.values():
                if result.success and len(fingerprints) > 1:
                    result.success = False
                    result.message += f", but the workers see different files at {source}"
                result.message += "; nothing changed"
            return merge(checks, " to check the weights; nothing changed")

        fingerprint = fingerprints.pop()
        weights = Weights(source, fingerprint, version or default_version(fingerprint))
        self.fleet.save(replace(self.fleet.desired, weights=weights))
        return merge(await self.roll(list(self.fleet.members.values())), _KEPT)

    async def roll(self, waiting: list[Member], wary: bool = False) -> Results:
        """Swaps one at a time. Once one has failed, no more are given up for files that have changed."""
        weights = self.fleet.desired.weights
        results: Results = {}
        while waiting:  # Those with the least to finish go first, so that the new weights are soon in use.
            waiting.remove(member := min(waiting, key=lambda each: (each.serving, len(each.lane.tickets))))
            if wary and member.serving:
                check = await self._ask(Command(check_weights=weights.source), [member])
                if check[member.id].fingerprint != weights.fingerprint:
                    message = (
                        f"{member.id} serves {member.weights.version} until {weights.source} is as it was"
                    )
                    results[member.id] = CommandResult(message=message)
                    continue
            results |= await self._swap(member, weights)
            wary |= not all(result.success for result in results.values())
        return results

    async def _swap(self, member: Member, weights: Weights) -> Results:
        member.updating = True
        try:
            if member.weights != weights:
                if not self.fleet.desired.paused:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(member.lane.empty.wait(), self.timeout)
                self.dispatcher.recall(member)
            if self.fleet.members.get(member.id) is not member:
                lost = CommandResult(
                    message=f"{member.id} was lost; if it comes back, it gets the new weights"
                )
                return {} if member.leaving else {member.id: lost}
            member.weights = weights
            return await self._converge([member])
        finally:
            member.updating = False
            self.dispatcher.dispatch()

    async def pause(self, mode: admin_pb2.PauseMode.ValueType) -> ControlResponse:
        self.fleet.save(replace(self.fleet.desired, paused=True))
        for member in self.fleet.members.values():
            if mode == admin_pb2.PAUSE_MODE_REQUEUE:
                self.dispatcher.recall(member)
            elif mode == admin_pb2.PAUSE_MODE_ABORT:
                self.dispatcher.abort(list(member.lane.tickets.values()))
        return merge(await self._converge(), _KEPT)

    async def resume(self) -> ControlResponse:
        self.fleet.save(replace(self.fleet.desired, paused=False, released=False))
        return merge(await self._converge(), _KEPT)

    async def release_memory(self) -> ControlResponse:
        if not self.fleet.desired.paused:
            raise RequestError(
                Code.FAILED_PRECONDITION, "ReleaseMemory needs a paused cluster; call Pause first"
            )
        self.fleet.save(replace(self.fleet.desired, released=True))
        for member in self.fleet.members.values():
            self.dispatcher.recall(member)
        return merge(await self._converge(), _KEPT)

    async def configure(self, limits: Mapping[str, float], reset: bool) -> ControlResponse:
        kept = {} if reset else self.fleet.desired.limits
        self.fleet.save(replace(self.fleet.desired, limits={**kept, **limits}))
        return merge(await self._converge(), _KEPT)

    async def drain(self, worker_ids: Iterable[str], undo: bool) -> ControlResponse:
        members = self.fleet.named(worker_ids)
        for member in members:
            member.drained = not undo
            if not undo:
                self.dispatcher.recall(member)
        return merge(await self._converge(members))

    async def abort_requests(self, id_prefix: str) -> ControlResponse:
        tickets = [
            each for each in self.dispatcher.tickets.values() if each.job.request_id.startswith(id_prefix)
        ]
        counts = Counter(ticket.worker_id for ticket in tickets)
        self.dispatcher.abort(tickets)
        results = await self._ask(_STATUS)
        for worker_id, result in results.items():
            if result.success:
                result.message = (
                    f"aborted {counts[worker_id]} of its requests, and {counts[None]} in the queue"
                )
        response = merge(results, f"; aborted {counts[None]} in the queue")
        response.success |= not results
        return response

    async def _ask(self, command: Command, members: Iterable[Member] | None = None) -> Results:
        async def question(member: Member, traceparent: str) -> CommandResult:
            own = Command(traceparent=traceparent)
            own.MergeFrom(command)
            return await member.ask(own, self.timeout)

        chosen = self.fleet.members.values() if members is None else members
        return await ask_each(chosen, question, self.timeout, self.tracing, self.span)

    async def _converge(self, members: Iterable[Member] | None = None) -> Results:
        async def question(member: Member, traceparent: str) -> CommandResult:
            if self.fleet.members.get(member.id) is not member:
                return CommandResult(message=f"{member.id} left before it answered")
            return await self.fleet.converge(member, traceparent)

        chosen = list(self.fleet.members.values() if members is None else members)
        for member in chosen:
            member.settled = False  # From this instant, so that no request goes to it as it was.
        self.dispatcher.members_changed()
        return await ask_each(chosen, question, self.timeout, self.tracing, self.span)
