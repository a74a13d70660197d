"""AdminService: checks each admin call, and runs it either at once or in the queue of changes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from google.protobuf.duration_pb2 import Duration

from shoal.common.constraints import check_constraint
from shoal.common.errors import Code, RequestError, SetupError, invalid
from shoal.rpc.calls import CallInterceptor, Context, IncomingCall, headers_of
from shoal.scheduler.control import audit
from shoal.scheduler.control.actions import ControlActions
from shoal.scheduler.control.fanout import SerialQueue, SingleFlight, ask_each
from shoal.scheduler.control.operation import TrackedOperation
from shoal.scheduler.control.operation_log import OperationLog
from shoal.scheduler.control.request_listing import RequestListing
from shoal.scheduler.control.rollout import LOAD_SECONDS
from shoal.scheduler.control.updates import Updates
from shoal.scheduler.desired_state import check_limits
from shoal.scheduler.dispatch.worker_handle import WorkerHandle
from shoal.scheduler.membership.fleet import Fleet
from shoal.v1 import admin_pb2 as pb
from shoal.v1 import admin_pb2_grpc
from shoal.v1.cluster_pb2 import Command, CommandResult

Work = Callable[[ControlActions], Awaitable[pb.ControlResponse]]

STATUS_SECONDS = 2.0
QUICK_SECONDS = 30.0
MAX_TIMEOUT_SECONDS = 86_400
MAX_PROFILE_STEPS = 10_000
MAX_UNFINISHED = 2_000
MAX_SOURCE_LENGTH = 4_096
MAX_VERSION_LENGTH = 256


@dataclass(frozen=True)
class _CallPolicy:
    seconds: float  # each worker's time to answer, unless the caller says
    queues: bool
    # Whether the default timeout shrinks to fit the call's deadline, so that the caller learns who timed out.
    fits_deadline: bool = True


_CHANGE = _CallPolicy(QUICK_SECONDS, queues=True)
_LOAD = _CallPolicy(LOAD_SECONDS, queues=True)
_UPDATE = _CallPolicy(LOAD_SECONDS, queues=True, fits_deadline=False)
_UNQUEUED = _CallPolicy(2 * QUICK_SECONDS, queues=False)
_ABORT = _CallPolicy(STATUS_SECONDS, queues=False)


class AdminService(admin_pb2_grpc.AdminServiceServicer):
    def __init__(self, fleet: Fleet, interceptor: CallInterceptor) -> None:
        self._fleet, self._interceptor = fleet, interceptor
        self._changes = SerialQueue()
        self._operations = OperationLog()
        self._updates = Updates(fleet, self._changes, self._operations)
        self._status_calls: SingleFlight[CommandResult] = SingleFlight()
        self._requests = RequestListing(fleet.dispatcher)

    async def GetCluster(self, request: pb.GetClusterRequest, context: Context) -> pb.GetClusterResponse:
        async with self._interceptor.call("GetCluster", context) as call:
            return pb.GetClusterResponse(
                workers=await self._worker_statuses(call),
                queued_requests=len(self._fleet.dispatcher.queue.jobs),
                paused=self._fleet.desired.paused,
                weights_version=self._fleet.desired.weights.version,
                weights_fingerprint=self._fleet.desired.weights.fingerprint,
                batching=self._batching(),
            )

    async def GetOperation(self, request: pb.GetOperationRequest, context: Context) -> pb.ControlResponse:
        async with self._interceptor.call("GetOperation", context):
            return self._operations.get(request.operation_id)

    async def ListOperations(
        self, request: pb.ListOperationsRequest, context: Context
    ) -> pb.ListOperationsResponse:
        async with self._interceptor.call("ListOperations", context):
            return pb.ListOperationsResponse(operations=self._operations.recent(request.limit))

    async def ListRequests(
        self, request: pb.ListRequestsRequest, context: Context
    ) -> pb.ListRequestsResponse:
        async with self._interceptor.call("ListRequests", context):
            return await self._requests.page(request.page_size, request.page_token)

    async def FlushCache(self, request: pb.FlushCacheRequest, context: Context) -> pb.ControlResponse:
        async with self._call("FlushCache", context, request, _CHANGE) as run:
            return await run(lambda actions: actions.broadcast(Command(flush=request)))

    async def UpdateWeights(self, request: pb.UpdateWeightsRequest, context: Context) -> pb.ControlResponse:
        async with self._call("UpdateWeights", context, request, _UPDATE) as run:
            if not 0 < len(request.source) <= MAX_SOURCE_LENGTH:
                raise invalid(
                    "source must be a model hub name, a folder or a .gguf file,"
                    f" of 1 to {MAX_SOURCE_LENGTH:,} characters"
                )
            if len(request.version) > MAX_VERSION_LENGTH:
                raise invalid(f"version is over {MAX_VERSION_LENGTH} characters")
            self._updates.check_releases()
            return await run(lambda actions: self._updates.begin(actions, request.source, request.version))

    async def Pause(self, request: pb.PauseRequest, context: Context) -> pb.ControlResponse:
        async with self._call("Pause", context, request, _CHANGE) as run:
            if request.mode not in pb.PauseMode.values():
                raise invalid(f"mode {request.mode} is not a PauseMode")
            return await run(lambda actions: actions.pause(request.mode))

    async def Resume(self, request: pb.ResumeRequest, context: Context) -> pb.ControlResponse:
        async with self._call("Resume", context, request, _LOAD) as run:
            return await run(self._updates.resume)

    async def ReleaseMemory(self, request: pb.ReleaseMemoryRequest, context: Context) -> pb.ControlResponse:
        async with self._call("ReleaseMemory", context, request, _CHANGE) as run:
            return await run(ControlActions.release_memory)

    async def AbortRequests(self, request: pb.AbortRequestsRequest, context: Context) -> pb.ControlResponse:
        async with self._call("AbortRequests", context, request, _ABORT) as run:
            if bool(request.id_prefix) == request.all:
                raise invalid("give exactly one of: an id_prefix that is not empty; all")
            return await run(lambda actions: actions.abort_requests(request.id_prefix))

    async def Configure(self, request: pb.ConfigureRequest, context: Context) -> pb.ControlResponse:
        async with self._call("Configure", context, request, _CHANGE) as run:
            limits = {
                field.name: _seconds(value) if isinstance(value, Duration) else value
                for field, value in request.batching.ListFields()
            }
            try:
                check_limits(limits)
            except ValueError as error:
                raise invalid(f"batching.{error}") from None
            return await run(lambda actions: actions.configure(limits, request.reset))

    async def PrepareGrammar(self, request: pb.PrepareGrammarRequest, context: Context) -> pb.ControlResponse:
        async with self._call("PrepareGrammar", context, request, _UNQUEUED) as run:
            check_constraint(request.constraint)
            return await run(lambda actions: actions.broadcast(Command(prepare_grammar=request.constraint)))

    async def Profile(self, request: pb.ProfileRequest, context: Context) -> pb.ControlResponse:
        async with self._call("Profile", context, request, _UNQUEUED) as run:
            if not 1 <= request.steps <= MAX_PROFILE_STEPS:
                raise invalid(f"steps ({request.steps}) must be between 1 and {MAX_PROFILE_STEPS:,}")
            return await run(lambda actions: actions.broadcast(Command(profile_steps=request.steps)))

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.ControlResponse:
        async with self._call("Drain", context, request, _CHANGE) as run:
            if not request.worker_ids:
                raise invalid("worker_ids must name at least one worker")
            self._fleet.named(request.worker_ids)
            return await run(lambda actions: actions.drain(request.worker_ids, request.undo))

    @asynccontextmanager
    async def _call(
        self, method: str, context: Context, request: Any, policy: _CallPolicy
    ) -> AsyncIterator[Callable[[Work], Awaitable[pb.ControlResponse]]]:
        """Wraps an admin call so that it is recorded however it ends. Yields the function that runs it."""
        async with self._interceptor.call(method, context) as call:
            caller = audit.caller_of(call.peer, headers_of(context), self._interceptor.key)
            operation = TrackedOperation(method, audit.arguments_of(request), caller, call.span)
            try:
                _check_options(request.options)
                yield lambda work: self._run(work, operation, call, request.options, policy)
            except Exception as error:
                if not (operation.ended or operation in self._operations):
                    self._operations.end(operation, error)
                call.failure_logged = operation.ended
                raise
            finally:
                if not operation.ended:
                    operation.detach_from_call(self._interceptor.tracing)

    async def _run(
        self,
        work: Work,
        operation: TrackedOperation,
        call: IncomingCall,
        options: pb.ControlOptions,
        policy: _CallPolicy,
    ) -> pb.ControlResponse:
        deadline = None if options.no_wait else call.deadline

        async def begin() -> pb.ControlResponse:
            default = _timeout_within(policy.seconds, deadline if policy.fits_deadline else None)
            timeout = _seconds(options.timeout) or default
            operation.begin()
            try:
                return await work(ControlActions(self._fleet, operation, timeout))
            except SetupError as error:
                return pb.ControlResponse(success=False, message=f"{error}; nothing changed")

        if len(self._operations) >= MAX_UNFINISHED and policy is not _ABORT:
            message = f"{MAX_UNFINISHED:,} control calls are unfinished"
            raise RequestError(Code.RESOURCE_EXHAUSTED, message, retry_after=1.0)
        task = self._changes.enqueue(begin, deadline) if policy.queues else asyncio.create_task(begin())
        self._operations.track(operation, task)
        if not options.no_wait:
            await (self._changes.wait(task) if policy.queues else task)
        return self._operations.get(operation.id)

    async def _worker_statuses(self, call: IncomingCall) -> list[pb.WorkerStatus]:
        """What each worker says of itself, and what the scheduler knows of it.

        Concurrent callers share one call to each worker, and each caller waits within its own deadline.
        """

        async def ask(worker: WorkerHandle, traceparent: str) -> CommandResult:
            command = Command(status=pb.GetClusterRequest(), traceparent=traceparent)
            return await self._status_calls.run(worker.id, lambda: worker.ask(command, STATUS_SECONDS))

        workers, timeout = self._fleet.workers, _timeout_within(STATUS_SECONDS, call.deadline)
        results = await ask_each(workers.values(), ask, timeout, self._fleet.tracing, call.span)
        statuses = []
        for worker_id, result in sorted(results.items()):
            if worker := workers.get(worker_id):
                status, identity = result.status, worker.identity
                status.state = worker.state if result.success else pb.WORKER_STATE_UNRESPONSIVE
                status.worker_id, status.address = worker_id, worker.address
                status.hostname = identity.hostname
                status.device, status.kv_capacity_tokens = identity.device, identity.kv_capacity_tokens
                status.problem, status.shoal_version = worker.problem, worker.release.version
                statuses.append(status)
        return statuses + self._fleet.refused.statuses()

    def _batching(self) -> pb.Batching:
        """A per-worker limit is shown only if Configure has set it, or all workers have the same value."""
        fleet = self._fleet
        batching = pb.Batching()
        batching.batch_wait_timeout.FromTimedelta(timedelta(seconds=fleet.batch_limit("batch_wait_timeout")))
        for name in ("max_batch_size", "max_batch_tokens", "max_concurrent_batches"):
            setattr(batching, name, int(fleet.batch_limit(name)))
        for name in ("max_step_tokens", "max_running"):
            values = {fleet.worker_limit(name, worker.identity) for worker in fleet.workers.values()}
            if name in fleet.desired.limits or len(values) == 1:
                setattr(batching, name, int(fleet.desired.limits.get(name) or values.pop()))
        return batching


def _check_options(options: pb.ControlOptions) -> None:
    if options.HasField("timeout") and not 0 < _seconds(options.timeout) <= MAX_TIMEOUT_SECONDS:
        raise invalid(f"options.timeout must be above 0 and at most {MAX_TIMEOUT_SECONDS:,} seconds")


def _seconds(duration: Duration) -> float:
    return duration.ToNanoseconds() / 1e9


def _timeout_within(seconds: float, deadline: float | None) -> float:
    return seconds if deadline is None else max(0.001, min(seconds, 0.8 * (deadline - time.monotonic())))
