"""The worker's two connections to the scheduler: the Join call that is its lease, and WorkerService."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from copy import deepcopy
from typing import TYPE_CHECKING

import grpc
from opentelemetry.trace import SpanKind

from shoal.common.errors import Code
from shoal.common.settings import WorkerSettings
from shoal.rpc.calls import CallInterceptor, Context
from shoal.rpc.reconnect import Key, stay_connected
from shoal.telemetry import tracing
from shoal.v1 import cluster_pb2, cluster_pb2_grpc
from shoal.v1.cluster_pb2 import JoinRequest
from shoal.worker.control.commands import CommandHandler
from shoal.worker.jobs.registry import Jobs

if TYPE_CHECKING:
    from shoal.v1.cluster_pb2_grpc import SchedulerServiceAsyncStub

log = logging.getLogger(__name__)


class WorkerService(cluster_pb2_grpc.WorkerServiceServicer):
    def __init__(
        self, identity: JoinRequest, jobs: Jobs, control: CommandHandler, interceptor: CallInterceptor
    ) -> None:
        self._identity, self._jobs, self._control, self._interceptor = identity, jobs, control, interceptor
        self._lease = ""
        self._not_joined = asyncio.Event()
        self._not_joined.set()

    async def hold_lease(self, settings: WorkerSettings) -> None:
        async def join(scheduler: "SchedulerServiceAsyncStub", key: Key) -> None:
            if self._jobs.leaving:
                await asyncio.Event().wait()  # A worker that is leaving never joins again.
            desired, request = self._control.desired, deepcopy(self._identity)
            request.lease = self._lease = secrets.token_hex(8)
            request.cluster_checkpoint, request.drained = desired.checkpoint, desired.drained
            request.kv_capacity_tokens = self._jobs.cache_tokens
            request.weights.CopyFrom(self._control.loader.held)
            desired.serial = 0  # The scheduler numbers the desired states from 1 again after each join.
            try:
                async for _ in scheduler.Join(request, metadata=key):
                    self._not_joined.clear()
                    log.info("joined the scheduler at %s as %s", settings.scheduler, request.worker_id)
            finally:
                self._lease = ""
                self._not_joined.set()

        await stay_connected(settings, join)

    async def leave(self) -> None:
        """Returns once the scheduler has moved this worker's requests, or they have ended."""
        self._jobs.leave()
        await self._not_joined.wait()

    async def Work(self, frames: AsyncIterator[cluster_pb2.OrderFrame], context: Context) -> None:  # type: ignore[override]
        await self._interceptor.admit(context)
        first = await anext(frames)
        await self._check_lease(first.items[0].hello, context)
        outbox = self._jobs.connect()

        async def write(reports: list[cluster_pb2.Report]) -> None:
            await context.write(cluster_pb2.ReportFrame(items=reports, stalled=self._control.loader.stalled))

        pump = asyncio.create_task(outbox.pump(write))
        try:
            self._jobs.handle_orders(first.items)
            async for frame in frames:
                self._jobs.handle_orders(frame.items)
        finally:
            pump.cancel()
            self._jobs.disconnect(outbox)

    async def Control(self, command: cluster_pb2.Command, context: Context) -> cluster_pb2.CommandResult:
        await self._interceptor.admit(context)
        await self._check_lease(command.lease, context)
        if not command.traceparent:
            return await self._control.execute(command, context.time_remaining())
        name = f"{self._interceptor.service}/Control"
        attributes = {
            "rpc.system.name": "grpc",
            "rpc.method": name,
            "shoal.worker.id": self._identity.worker_id,
        }
        span = self._interceptor.tracing.start(
            name, {"traceparent": command.traceparent}, kind=SpanKind.SERVER, attributes=attributes
        )
        failure: Code | None = Code.CANCELLED
        try:
            result = await self._control.execute(command, context.time_remaining())
            failure = None if result.success else Code.INTERNAL
            return result
        finally:
            tracing.end(span, failure)

    async def _check_lease(self, lease: str, context: Context) -> None:
        if not lease or lease != self._lease:
            message = f"this is {self._identity.worker_id}, which does not hold that lease; check --advertise"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, message)
