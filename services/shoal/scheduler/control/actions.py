"""What each admin call does to the cluster. UpdateWeights and Resume are in `updates.py`."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from shoal.common.errors import Code, RequestError, invalid
from shoal.common.moves import Move
from shoal.scheduler.control.fanout import Results, WorkerCall, ask_each, merge
from shoal.scheduler.control.operation import TrackedOperation
from shoal.scheduler.dispatch.worker_handle import WorkerHandle
from shoal.scheduler.membership.fleet import Fleet
from shoal.v1 import admin_pb2
from shoal.v1.admin_pb2 import ControlResponse
from shoal.v1.cluster_pb2 import Command, CommandResult

log = logging.getLogger(__name__)

KEPT_FOR_NEW_WORKERS = "; the change is kept for those that join"
NO_WORKER_LEFT = (
    "no worker is left to serve, so requests wait and then fail (--worker-wait); undo a drain or add one"
)


@dataclass(frozen=True)
class ControlActions:
    """Carries out one admin call. A change is saved first, and the workers are then brought to it."""

    fleet: Fleet
    operation: TrackedOperation
    timeout: float  # for each worker's answer

    async def broadcast(self, command: Command) -> ControlResponse:
        return merge(await self.ask(command))

    async def pause(self, mode: admin_pb2.PauseMode.ValueType) -> ControlResponse:
        self.fleet.save(replace(self.fleet.desired, paused=True))
        for worker in self.fleet.workers.values():
            if mode == admin_pb2.PAUSE_MODE_REQUEUE:
                self.fleet.dispatcher.recall(worker, Move.PAUSE)
            elif mode == admin_pb2.PAUSE_MODE_ABORT:
                self.fleet.dispatcher.abort(list(worker.channel.jobs.values()))
        return merge(await self.reconcile(), KEPT_FOR_NEW_WORKERS)

    async def release_memory(self) -> ControlResponse:
        if not self.fleet.desired.paused:
            raise RequestError(
                Code.FAILED_PRECONDITION, "ReleaseMemory needs a paused cluster; call Pause first"
            )
        self.fleet.save(replace(self.fleet.desired, released=True))
        for worker in self.fleet.workers.values():
            self.fleet.dispatcher.recall(worker, Move.PAUSE)
        return merge(await self.reconcile(), KEPT_FOR_NEW_WORKERS)

    async def configure(self, limits: Mapping[str, float], reset: bool) -> ControlResponse:
        asked = limits.get("max_step_tokens", 0)
        for worker in self.fleet.workers.values():
            if worker.identity.HasField("most_step_tokens") and asked > worker.identity.most_step_tokens:
                raise invalid(
                    f"batching.max_step_tokens ({asked:,}) is over the {worker.identity.most_step_tokens:,}"
                    f" that {worker.id} set memory aside for; restart it with a higher --max-step-tokens"
                )
        kept = {} if reset else self.fleet.desired.limits
        self.fleet.save(replace(self.fleet.desired, limits={**kept, **limits}))
        return merge(await self.reconcile(), KEPT_FOR_NEW_WORKERS)

    async def drain(self, worker_ids: Iterable[str], undo: bool) -> ControlResponse:
        workers = self.fleet.named(worker_ids)
        for worker in workers:
            worker.drained = not undo
        if not undo:
            self.fleet.dispatcher.drain(workers)
        results = await self.reconcile(workers)
        for worker in workers:
            if not undo and (kept := len(worker.channel.jobs)):
                results[worker.id].message += f"; it finishes {kept} request(s) that no other worker can hold"
        if not undo and not any(worker.available for worker in self.fleet.workers.values()):
            log.warning(NO_WORKER_LEFT, extra={"operation_id": self.operation.id})
            results[max(results)].message += f"; {NO_WORKER_LEFT}"  # The last id ends the merged message.
        return merge(results)

    async def abort_requests(self, id_prefix: str) -> ControlResponse:
        dispatcher = self.fleet.dispatcher
        jobs = [job for job in dispatcher.jobs.values() if job.proto.request_id.startswith(id_prefix)]
        counts = Counter(job.worker_id for job in jobs)
        queued = f"{counts[None]} in the queue"
        dispatcher.abort(jobs)
        results = await self.ask(Command(status=admin_pb2.GetClusterRequest()))
        for worker_id, result in results.items():
            if result.success:
                result.message = f"aborted {counts[worker_id]} of its requests, and {queued}"
        response = merge(results, f"; aborted {queued}")
        response.success |= not results
        return response

    async def ask(
        self,
        command: Command,
        workers: Iterable[WorkerHandle] | None = None,
        stage: str = "asking the workers",
    ) -> Results:
        async def call(worker: WorkerHandle, traceparent: str) -> CommandResult:
            own = Command(traceparent=traceparent)
            own.MergeFrom(command)
            return await worker.ask(own, self.timeout)

        return await self._ask_each(self._begin_pass(stage, workers), call)

    async def reconcile(
        self, workers: Iterable[WorkerHandle] | None = None, stage: str = "applying the change"
    ) -> Results:
        return await self.reconcile_within_pass(self._begin_pass(stage, workers))

    async def reconcile_within_pass(self, workers: list[WorkerHandle]) -> Results:
        """As `reconcile`, for a caller that takes the workers one at a time and records progress itself."""

        async def call(worker: WorkerHandle, traceparent: str) -> CommandResult:
            if self.fleet.workers.get(worker.id) is not worker:
                return CommandResult(message=f"{worker.id} left before it answered")
            return await self.fleet.reconcile(worker, traceparent)

        for worker in workers:
            worker.in_sync = False  # At once, so that no request is routed to the worker in its old state.
        self.fleet.dispatcher.workers_changed()
        return await self._ask_each(workers, call)

    def _begin_pass(self, stage: str, workers: Iterable[WorkerHandle] | None) -> list[WorkerHandle]:
        chosen = list(self.fleet.workers.values() if workers is None else workers)
        self.operation.begin_pass(stage, (worker.id for worker in chosen))
        return chosen

    async def _ask_each(self, workers: list[WorkerHandle], call: WorkerCall) -> Results:
        span, on_result = self.operation.span, self.operation.add_result
        return await ask_each(workers, call, self.timeout, self.fleet.tracing, span, on_result)
