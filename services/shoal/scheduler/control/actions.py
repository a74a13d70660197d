"""What each admin call does to the cluster. UpdateWeights is in `updates.py`."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from shoal.common.errors import Code, RequestError, invalid
from shoal.common.moves import Move
from shoal.scheduler.control.fanout import Question, Results, ask_each, merge
from shoal.scheduler.control.operation import Operation
from shoal.scheduler.dispatch.dispatcher import Dispatcher
from shoal.scheduler.dispatch.member import Member
from shoal.scheduler.membership.fleet import Fleet
from shoal.telemetry.tracing import Tracing
from shoal.v1 import admin_pb2
from shoal.v1.admin_pb2 import ControlResponse
from shoal.v1.cluster_pb2 import Command, CommandResult

log = logging.getLogger(__name__)

KEPT = "; the change is kept for those that join"
NOTHING_LEFT = (
    "no worker is left to serve, so requests wait and then fail (--worker-wait); undo a drain or add one"
)
_STATUS = Command(status=admin_pb2.GetClusterRequest())


@dataclass(frozen=True)
class Control:
    """One admin call at work. A change is saved first, and the workers are then brought to it."""

    fleet: Fleet
    dispatcher: Dispatcher
    tracing: Tracing
    operation: Operation
    timeout: float  # for each worker's answer

    async def broadcast(self, command: Command) -> ControlResponse:
        return merge(await self.ask(command))

    async def pause(self, mode: admin_pb2.PauseMode.ValueType) -> ControlResponse:
        self.fleet.save(replace(self.fleet.desired, paused=True))
        for member in self.fleet.members.values():
            if mode == admin_pb2.PAUSE_MODE_REQUEUE:
                self.dispatcher.recall(member, Move.PAUSE)
            elif mode == admin_pb2.PAUSE_MODE_ABORT:
                self.dispatcher.abort(list(member.lane.tickets.values()))
        return merge(await self.converge(), KEPT)

    async def resume(self) -> ControlResponse:
        self.fleet.save(replace(self.fleet.desired, paused=False, released=False))
        return merge(await self.converge(), KEPT)

    async def release_memory(self) -> ControlResponse:
        if not self.fleet.desired.paused:
            raise RequestError(
                Code.FAILED_PRECONDITION, "ReleaseMemory needs a paused cluster; call Pause first"
            )
        self.fleet.save(replace(self.fleet.desired, released=True))
        for member in self.fleet.members.values():
            self.dispatcher.recall(member, Move.PAUSE)
        return merge(await self.converge(), KEPT)

    async def configure(self, limits: Mapping[str, float], reset: bool) -> ControlResponse:
        asked = limits.get("max_step_tokens", 0)
        for member in self.fleet.members.values():
            if member.identity.HasField("most_step_tokens") and asked > member.identity.most_step_tokens:
                raise invalid(
                    f"batching.max_step_tokens ({asked:,}) is over the {member.identity.most_step_tokens:,}"
                    f" that {member.id} set memory aside for; restart it with a higher --max-step-tokens"
                )
        kept = {} if reset else self.fleet.desired.limits
        self.fleet.save(replace(self.fleet.desired, limits={**kept, **limits}))
        return merge(await self.converge(), KEPT)

    async def drain(self, worker_ids: Iterable[str], undo: bool) -> ControlResponse:
        members = self.fleet.named(worker_ids)
        for member in members:
            member.drained = not undo
        if not undo:
            self.dispatcher.drain(members)
        results = await self.converge(members)
        for member in members:
            if not undo and (kept := len(member.lane.tickets)):
                results[member.id].message += f"; it finishes {kept} request(s) that no other worker can hold"
        if not undo and not any(member.present for member in self.fleet.members.values()):
            log.warning(NOTHING_LEFT, extra={"operation_id": self.operation.id})
            results[max(results)].message += f"; {NOTHING_LEFT}"  # the last, so it ends the whole message
        return merge(results)

    async def abort_requests(self, id_prefix: str) -> ControlResponse:
        tickets = [
            each for each in self.dispatcher.tickets.values() if each.job.request_id.startswith(id_prefix)
        ]
        counts = Counter(ticket.worker_id for ticket in tickets)
        self.dispatcher.abort(tickets)
        results = await self.ask(_STATUS)
        for worker_id, result in results.items():
            if result.success:
                result.message = (
                    f"aborted {counts[worker_id]} of its requests, and {counts[None]} in the queue"
                )
        response = merge(results, f"; aborted {counts[None]} in the queue")
        response.success |= not results
        return response

    async def ask(
        self, command: Command, members: Iterable[Member] | None = None, stage: str = "asking the workers"
    ) -> Results:
        async def question(member: Member, traceparent: str) -> CommandResult:
            own = Command(traceparent=traceparent)
            own.MergeFrom(command)
            return await member.ask(own, self.timeout)

        return await self._ask_each(self._begin_pass(stage, members), question)

    async def converge(
        self, members: Iterable[Member] | None = None, stage: str = "applying the change"
    ) -> Results:
        return await self.converge_within_pass(self._begin_pass(stage, members))

    async def converge_within_pass(self, members: list[Member]) -> Results:
        """For a caller that takes the workers one at a time, and keeps the operation's progress itself."""

        async def question(member: Member, traceparent: str) -> CommandResult:
            if self.fleet.members.get(member.id) is not member:
                return CommandResult(message=f"{member.id} left before it answered")
            return await self.fleet.converge(member, traceparent)

        for member in members:
            member.settled = False  # From this instant, so that no request goes to it as it was.
        self.dispatcher.members_changed()
        return await self._ask_each(members, question)

    def _begin_pass(self, stage: str, members: Iterable[Member] | None) -> list[Member]:
        chosen = list(self.fleet.members.values() if members is None else members)
        self.operation.begin_pass(stage, (member.id for member in chosen))
        return chosen

    async def _ask_each(self, members: list[Member], question: Question) -> Results:
        operation = self.operation
        return await ask_each(
            members, question, self.timeout, self.tracing, operation.span, operation.add_result
        )
