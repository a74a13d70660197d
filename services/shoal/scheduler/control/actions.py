"""What each admin call does to one pool. The calls on weights, adapters and names have their own files."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from shoal.common.errors import Code, RequestError, invalid
from shoal.common.moves import Move
from shoal.scheduler.control.fanout import Results, WorkerCall, ask_each, merge
from shoal.scheduler.control.operation import PoolProgress
from shoal.scheduler.dispatch import recalls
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
    """Carries out one admin call in one pool. A change is saved, and then the workers are brought to it."""

    fleet: Fleet
    progress: PoolProgress
    timeout: float  # for each worker's answer

    async def broadcast(self, command: Command) -> ControlResponse:
        return merge(await self.ask(command))

    async def pause(self, mode: admin_pb2.PauseMode.ValueType) -> ControlResponse:
        self.fleet.save(replace(self.fleet.desired, paused=True))
        for worker in self.fleet.workers.values():
            if mode == admin_pb2.PAUSE_MODE_REQUEUE:
                recalls.recall(worker, Move.PAUSE)
            elif mode == admin_pb2.PAUSE_MODE_ABORT:
                self.fleet.dispatcher.abort(list(worker.channel.jobs.values()))
        return merge(await self.reconcile(), KEPT_FOR_NEW_WORKERS)

    async def release_memory(self) -> ControlResponse:
        check_paused(self.fleet)
        self.fleet.save(replace(self.fleet.desired, released=True))
        for worker in self.fleet.workers.values():
            recalls.recall(worker, Move.PAUSE)
        return merge(await self.reconcile(), KEPT_FOR_NEW_WORKERS)

    async def configure(self, limits: Mapping[str, float], reset: bool) -> ControlResponse:
        check_step_tokens(self.fleet, limits)
        self.fleet.save(self.fleet.desired.configured(limits, reset))
        return merge(await self.reconcile(), KEPT_FOR_NEW_WORKERS)

    async def drain(self, worker_ids: Iterable[str], undo: bool) -> ControlResponse:
        workers = named_workers(worker_ids, self.fleet.workers)
        for worker in workers:
            worker.drained = not undo
        if not undo:
            recalls.drain(workers, self.fleet.workers.values())
        results = await self.reconcile(workers)
        for worker in workers:
            if not undo and (kept := len(worker.channel.jobs)):
                results[worker.id].message += f"; it finishes {kept} request(s) that no other worker can hold"
        if not undo and not any(worker.available for worker in self.fleet.workers.values()):
            log.warning(NO_WORKER_LEFT, extra={"operation_id": self.progress.operation.id})
            results[max(results)].message += f"; {NO_WORKER_LEFT}"  # The last id ends the merged message.
        return merge(results)

    async def abort_requests(self, id_prefix: str) -> ControlResponse:
        dispatcher = self.fleet.dispatcher
        jobs = [job for job in dispatcher.jobs.values() if job.request_id.startswith(id_prefix)]
        counts = Counter(worker_id for worker_id, _ in {(job.worker_id, job.request_id) for job in jobs})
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
        for worker in workers:
            worker.in_sync = False  # At once, so that no request is routed to the worker in its old state.
        self.fleet.dispatcher.workers_changed()
        return await self._ask_each(workers, self._while_member(self.fleet.reconcile))

    async def send_adapters(self, stage: str) -> Results:
        """As `reconcile`, but requests keep flowing: a job goes only to a worker that has its adapter."""
        return await self._ask_each(
            self._begin_pass(stage, None), self._while_member(self.fleet.send_desired)
        )

    def _while_member(self, send: WorkerCall) -> WorkerCall:
        async def call(worker: WorkerHandle, traceparent: str) -> CommandResult:
            if self.fleet.workers.get(worker.id) is not worker:
                return CommandResult(message=f"{worker.id} left before it answered")
            return await send(worker, traceparent)

        return call

    def _begin_pass(self, stage: str, workers: Iterable[WorkerHandle] | None) -> list[WorkerHandle]:
        chosen = list(self.fleet.workers.values() if workers is None else workers)
        self.progress.begin_pass(stage, (worker.id for worker in chosen))
        return chosen

    async def _ask_each(self, workers: list[WorkerHandle], call: WorkerCall) -> Results:
        span, on_result = self.progress.operation.span, self.progress.add_result
        return await ask_each(workers, call, self.timeout, self.fleet.tracing, span, on_result)


def check_paused(fleet: Fleet) -> None:
    if not fleet.desired.paused:
        raise RequestError(Code.FAILED_PRECONDITION, "ReleaseMemory needs a paused cluster; call Pause first")


def check_step_tokens(fleet: Fleet, limits: Mapping[str, float]) -> None:
    asked = limits.get("max_step_tokens", 0)
    for worker in fleet.workers.values():
        if worker.identity.HasField("most_step_tokens") and asked > worker.identity.most_step_tokens:
            raise invalid(
                f"batching.max_step_tokens ({asked:,}) is over the {worker.identity.most_step_tokens:,}"
                f" that {worker.id} set memory aside for; restart it with a higher --max-step-tokens"
            )


def named_workers(worker_ids: Iterable[str], workers: Mapping[str, WorkerHandle]) -> list[WorkerHandle]:
    if unknown := sorted(set(worker_ids) - workers.keys()):
        known = ", ".join(sorted(workers)) or "none"
        raise RequestError(Code.NOT_FOUND, f"worker_ids: {unknown[0]!r} is not among the workers ({known})")
    return [workers[worker_id] for worker_id in set(worker_ids)]


def all_agree(checks: Results, fingerprints: set[str], source: str) -> bool:
    """Whether every worker found the same usable files. If not, adds that to their messages."""
    if len(fingerprints) == 1 and all(result.success for result in checks.values()):
        return True
    for result in checks.values():
        if result.success and len(fingerprints) > 1:
            result.success = False
            result.message += f", but the workers see different files at {source}"
        result.message += "; nothing changed"
    return False
