"""AdminService: checks each admin call, and chooses its pools and its work."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from google.protobuf.duration_pb2 import Duration

from shoal.common.constraints import check_constraint
from shoal.common.errors import SetupError, invalid
from shoal.rpc.calls import CallInterceptor, Context, headers_of
from shoal.scheduler.control import audit, targets
from shoal.scheduler.control.actions import ControlActions, check_paused, check_step_tokens, named_workers
from shoal.scheduler.control.cluster_status import STATUS_SECONDS, ClusterStatus
from shoal.scheduler.control.control_call import CallPolicy, ControlCall, Work, seconds_of, timeout_within
from shoal.scheduler.control.name_moves import NameMoves
from shoal.scheduler.control.operation import TrackedOperation
from shoal.scheduler.control.operation_log import OperationLog
from shoal.scheduler.control.pool_control import PoolControl, PoolControls
from shoal.scheduler.control.request_listing import RequestListing
from shoal.scheduler.control.rollout import LOAD_SECONDS
from shoal.scheduler.desired_state import check_limits
from shoal.scheduler.pools.assignment import check_name
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.v1 import admin_pb2 as pb
from shoal.v1 import admin_pb2_grpc
from shoal.v1.cluster_pb2 import Command

QUICK_SECONDS = 30.0
MAX_TIMEOUT_SECONDS = 86_400
MAX_PROFILE_STEPS = 10_000
MAX_SOURCE_LENGTH = 4_096
MAX_VERSION_LENGTH = 256

_CHANGE = CallPolicy(QUICK_SECONDS, queues=True)
_LOAD = CallPolicy(LOAD_SECONDS, queues=True)
_UPDATE = CallPolicy(LOAD_SECONDS, queues=True, fits_deadline=False)
_UNQUEUED = CallPolicy(2 * QUICK_SECONDS, queues=False)
_ABORT = CallPolicy(STATUS_SECONDS, queues=False, is_bounded=False)
# A name must be able to leave a pool whose calls are stuck, and a retiring pool must still take a Resume.
_CHANGE_OF_MODEL = CallPolicy(LOAD_SECONDS, queues=False)


class AdminService(admin_pb2_grpc.AdminServiceServicer):
    def __init__(self, cluster: LiveCluster, interceptor: CallInterceptor) -> None:
        self._cluster, self._interceptor = cluster, interceptor
        self._operations = OperationLog()
        self._controls = PoolControls(cluster, self._operations)
        self._name_moves = NameMoves(cluster)
        self._status = ClusterStatus(cluster)
        self._requests = RequestListing()

    async def GetCluster(self, request: pb.GetClusterRequest, context: Context) -> pb.GetClusterResponse:
        async with self._interceptor.call("GetCluster", context) as call:
            return await self._status.get(
                request.model, timeout_within(STATUS_SECONDS, call.deadline), call.span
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
            cluster = self._cluster
            pools = [targets.pool_named(cluster, request.model)] if request.model else cluster.pools.values()
            dispatchers = [pool.dispatcher for pool in pools]
            return await self._requests.page(dispatchers, request.page_size, request.page_token)

    async def FlushCache(self, request: pb.FlushCacheRequest, context: Context) -> pb.ControlResponse:
        async with self._call("FlushCache", context, request, _CHANGE) as call:
            return await call.run(call.chosen_pools(), _broadcast(Command(flush=request)))

    async def UpdateWeights(self, request: pb.UpdateWeightsRequest, context: Context) -> pb.ControlResponse:
        async with self._call("UpdateWeights", context, request, _UPDATE) as call:
            _check_source(request.source, "a model hub name, a folder or a .gguf file")
            if len(request.version) > MAX_VERSION_LENGTH:
                raise invalid(f"version is over {MAX_VERSION_LENGTH} characters")
            pool = targets.one_pool(self._cluster, request.options.model)
            updates = self._controls[pool].updates
            updates.check_releases()
            return await call.run(
                [pool], lambda _, actions: updates.begin(actions, request.source, request.version)
            )

    async def Pause(self, request: pb.PauseRequest, context: Context) -> pb.ControlResponse:
        async with self._call("Pause", context, request, _CHANGE) as call:
            if request.mode not in pb.PauseMode.values():
                raise invalid(f"mode {request.mode} is not a PauseMode")
            return await call.run_cluster_wide(
                lambda desired: replace(desired, paused=True), lambda _, actions: actions.pause(request.mode)
            )

    async def Resume(self, request: pb.ResumeRequest, context: Context) -> pb.ControlResponse:
        async def resume(control: PoolControl, actions: ControlActions) -> pb.ControlResponse:
            if request.options.model:
                self._cluster.unpause_new_pools_if_last(control.pool)
            return await control.updates.resume(actions)

        async with self._call("Resume", context, request, _LOAD) as call:
            return await call.run_cluster_wide(
                lambda desired: replace(desired, paused=False, released=False), resume
            )

    async def ReleaseMemory(self, request: pb.ReleaseMemoryRequest, context: Context) -> pb.ControlResponse:
        async with self._call("ReleaseMemory", context, request, _CHANGE) as call:
            # Only an idle pool is checked now, since a busy one may have a Pause ahead in its queue.
            call.check_all_first(lambda each: check_paused(each.pool.fleet) if each.changes.is_idle else None)
            return await call.run_cluster_wide(
                lambda desired: replace(desired, released=desired.paused),
                lambda _, actions: actions.release_memory(),
            )

    async def AbortRequests(self, request: pb.AbortRequestsRequest, context: Context) -> pb.ControlResponse:
        async with self._call("AbortRequests", context, request, _ABORT) as call:
            if bool(request.id_prefix) == request.all:
                raise invalid("give exactly one of: an id_prefix that is not empty; all")
            return await call.run(
                call.chosen_pools(), lambda _, actions: actions.abort_requests(request.id_prefix)
            )

    async def Configure(self, request: pb.ConfigureRequest, context: Context) -> pb.ControlResponse:
        async with self._call("Configure", context, request, _CHANGE) as call:
            limits = {
                field.name: seconds_of(value) if isinstance(value, Duration) else value
                for field, value in request.batching.ListFields()
            }
            try:
                check_limits(limits)
            except ValueError as error:
                raise invalid(f"batching.{error}") from None
            call.check_all_first(lambda each: check_step_tokens(each.pool.fleet, limits))
            return await call.run_cluster_wide(
                lambda desired: desired.configured(limits, request.reset),
                lambda _, actions: actions.configure(limits, request.reset),
            )

    async def PrepareGrammar(self, request: pb.PrepareGrammarRequest, context: Context) -> pb.ControlResponse:
        async with self._call("PrepareGrammar", context, request, _UNQUEUED) as call:
            check_constraint(request.constraint)
            pools = targets.generating_pools(self._cluster, request.options.model)
            return await call.run(pools, _broadcast(Command(prepare_grammar=request.constraint)))

    async def Profile(self, request: pb.ProfileRequest, context: Context) -> pb.ControlResponse:
        async with self._call("Profile", context, request, _UNQUEUED) as call:
            if not 1 <= request.steps <= MAX_PROFILE_STEPS:
                raise invalid(f"steps ({request.steps}) must be between 1 and {MAX_PROFILE_STEPS:,}")
            return await call.run(call.chosen_pools(), _broadcast(Command(profile_steps=request.steps)))

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.ControlResponse:
        async with self._call("Drain", context, request, _CHANGE) as call:
            if not request.worker_ids:
                raise invalid("worker_ids must name at least one worker")
            pools = call.chosen_pools()
            named_workers(
                request.worker_ids, {each.id: each for pool in pools for each in pool.workers.values()}
            )
            ids = {pool: own for pool in pools if (own := pool.workers.keys() & set(request.worker_ids))}
            return await call.run(
                list(ids), lambda control, actions: actions.drain(ids[control.pool], request.undo)
            )

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Context) -> pb.ControlResponse:
        async with self._call("LoadAdapter", context, request, _LOAD) as call:
            _check_source(request.source, "a model hub name or a folder")
            _check_name(request.name)
            pool = targets.one_generating_pool(self._cluster, request.options.model)
            adapters = self._controls[pool].adapters
            return await call.run(
                [pool], lambda _, actions: adapters.load(actions, request.source, request.name)
            )

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: Context) -> pb.ControlResponse:
        async with self._call("UnloadAdapter", context, request, _CHANGE) as call:
            _check_name(request.name)
            pool = targets.pool_with_adapter(self._cluster, request.options.model, request.name)
            return await call.run(
                [pool], lambda control, actions: control.adapters.unload(actions, request.name)
            )

    async def MoveName(self, request: pb.MoveNameRequest, context: Context) -> pb.ControlResponse:
        async with self._call("MoveName", context, request, _CHANGE_OF_MODEL) as call:
            _check_name(request.name)
            if not (model := request.options.model):
                raise invalid("model must name the pool that the name moves to")
            self._name_moves.check(request.name)
            retired = self._cluster.state.retired_pool(model)
            try:
                pool = (
                    self._name_moves.bring_back(retired)
                    if retired
                    else targets.pool_named(self._cluster, model)
                )
            except SetupError as error:
                return call.finish(pb.ControlResponse(message=f"{error}; nothing changed"))
            return await call.run(
                [pool], lambda control, actions: self._name_moves.move(control, actions, request.name)
            )

    async def RetireModel(self, request: pb.RetireModelRequest, context: Context) -> pb.ControlResponse:
        async with self._call("RetireModel", context, request, _CHANGE_OF_MODEL) as call:
            if not (model := request.options.model):
                raise invalid("model must name the pool to retire")
            # A retired pool's name may now be served by another pool, which a repeated call must not retire.
            if self._cluster.state.retired_pool(model):
                return call.finish(pb.ControlResponse(success=True, message=f"{model} is retired already"))
            pool = targets.pool_named(self._cluster, model)
            return await call.run([pool], lambda control, actions: control.retirement.retire(actions))

    @asynccontextmanager
    async def _call(
        self, method: str, context: Context, request: Any, policy: CallPolicy
    ) -> AsyncIterator[ControlCall]:
        """Wraps an admin call so that it is recorded however it ends."""
        async with self._interceptor.call(method, context) as call:
            caller = audit.caller_of(call.peer, headers_of(context), self._interceptor.key)
            operation = TrackedOperation(method, audit.arguments_of(request), caller, call.span)
            options = request.options
            deadline = None if options.no_wait else call.deadline
            try:
                _check_options(options)
                yield ControlCall(
                    self._cluster, self._controls, self._operations, operation, options, policy, deadline
                )
            except Exception as error:
                if not (operation.ended or operation in self._operations):
                    self._operations.end(operation, error)
                call.failure_logged = operation.ended
                raise
            finally:
                if not operation.ended:
                    operation.detach_from_call(self._interceptor.tracing)


def _broadcast(command: Command) -> Work:
    return lambda _, actions: actions.broadcast(command)


def _check_options(options: pb.ControlOptions) -> None:
    if options.HasField("timeout") and not 0 < seconds_of(options.timeout) <= MAX_TIMEOUT_SECONDS:
        raise invalid(f"options.timeout must be above 0 and at most {MAX_TIMEOUT_SECONDS:,} seconds")


def _check_source(source: str, kinds: str) -> None:
    if not 0 < len(source) <= MAX_SOURCE_LENGTH:
        raise invalid(f"source must be {kinds}, of 1 to {MAX_SOURCE_LENGTH:,} characters")


def _check_name(name: str) -> None:
    try:
        check_name(name)
    except ValueError as error:
        raise invalid(f"name {error}") from None
