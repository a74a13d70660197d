"""SchedulerService, which the other services call: streams for each tokenizer, a lease for each worker."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from urllib.parse import unquote

import grpc

from shoal.common.errors import SetupError
from shoal.common.release import FIRST_RELEASE, THIS_RELEASE, release_of
from shoal.common.settings import Settings
from shoal.rpc.calls import CallInterceptor, Context, peer_of
from shoal.rpc.outbox import HEARTBEAT_SECONDS
from shoal.rpc.ports import credentials, open_channel
from shoal.scheduler.control.fanout import timeout_result
from shoal.scheduler.dispatch.dispatcher import Dispatcher
from shoal.scheduler.dispatch.tokenizer_streams import TokenizerStream
from shoal.scheduler.dispatch.worker_handle import WorkerHandle
from shoal.scheduler.pools import arrivals
from shoal.scheduler.pools.catalog import CatalogWatcher
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.scheduler.pools.pool import LivePool
from shoal.v1 import admin_pb2, cluster_pb2_grpc, inference_pb2
from shoal.v1 import cluster_pb2 as pb

log = logging.getLogger(__name__)

DIAL_SECONDS = 10.0
LISTING_SECONDS = 10.0
MISSED_HEARTBEATS = 8


class SchedulerService(cluster_pb2_grpc.SchedulerServiceServicer):
    def __init__(self, settings: Settings, cluster: LiveCluster, interceptor: CallInterceptor) -> None:
        self._settings, self._cluster, self._interceptor = settings, cluster, interceptor

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        await self._interceptor.admit(context)
        released = self._cluster.is_released(request.pool, request.model_flag)
        return pb.DescribeResponse(release=THIS_RELEASE, memory_released=released)

    async def WatchCatalog(self, reports: AsyncIterator[pb.CatalogReport], context: Context) -> None:  # type: ignore[override]
        await self._interceptor.admit(context)
        if (first := await anext(reports, None)) is None:
            return
        try:
            watcher = arrivals.connect_tokenizer(self._cluster, peer_of(context), first)
        except SetupError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        sending = asyncio.create_task(self._send_catalogs(watcher, context))
        try:
            async for report in reports:
                self._cluster.report(watcher, report)
        finally:
            sending.cancel()
            arrivals.disconnect_tokenizer(self._cluster, watcher)

    async def _send_catalogs(self, watcher: CatalogWatcher, context: Context) -> None:
        """Only the latest catalog is sent, so a tokenizer that reads slowly builds up no queue."""
        sent = None

        def has_changed() -> bool:
            return watcher.catalog is not sent

        with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # The reader sees the stream break too.
            while True:
                await context.write(sent := watcher.catalog)
                await self._cluster.until(has_changed)

    async def Exchange(self, frames: AsyncIterator[pb.OrderFrame], context: Context) -> None:  # type: ignore[override]
        await self._interceptor.admit(context)
        if (first := await anext(frames, None)) is None:
            return
        pool, peer = await self._pool_for(first.pool, context), unquote(context.peer())
        await context.write(pb.NoticeFrame())
        dispatcher = pool.dispatcher
        tokenizer = dispatcher.tokenizers.connect(first.items[0].hello, follows_catalog=bool(first.pool))
        if (release := release_of(first.release)) != THIS_RELEASE:
            log.warning(
                "the tokenizer at %s is Shoal %s, not %s", peer, release.version, THIS_RELEASE.version
            )

        def write(notices: list[pb.Notice]) -> Awaitable[None]:
            return context.write(pb.NoticeFrame(items=notices))

        pump = asyncio.create_task(tokenizer.notices.pump(write))
        reading = asyncio.create_task(self._read_orders(dispatcher, tokenizer, first, frames))
        silent = asyncio.create_task(self._until_heartbeats_stop(dispatcher, tokenizer, release))
        outdated = asyncio.create_task(
            self._cluster.until(lambda: not self._cluster.still_means(first.pool, pool))
        )
        try:
            done, _ = await asyncio.wait([reading, silent, outdated], return_when=asyncio.FIRST_COMPLETED)
            if reading.done():
                reading.result()
                return
        finally:
            for task in (pump, reading, silent, outdated):
                task.cancel()
            dispatcher.disconnect(tokenizer)
        if outdated in done:
            await context.abort(grpc.StatusCode.UNAVAILABLE, f"the pool {first.pool} is retired or replaced")
        message = f"holds requests and has been silent for {MISSED_HEARTBEATS} s"
        log.warning("the tokenizer at %s %s; they are cancelled", peer, message)
        await context.abort(grpc.StatusCode.UNAVAILABLE, f"this tokenizer {message}")

    async def _pool_for(self, name: str, context: Context) -> LivePool:
        """A tokenizer's Exchange may overtake the WatchCatalog call that lists its pool."""
        cluster = self._cluster
        if name:
            await cluster.until(lambda: cluster.pool_for_exchange(name), LISTING_SECONDS)
        if (pool := cluster.pool_for_exchange(name) if name else cluster.first) is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the cluster has no pool {name}")
        return pool

    async def _read_orders(
        self,
        dispatcher: Dispatcher,
        tokenizer: TokenizerStream,
        frame: pb.OrderFrame | None,
        frames: AsyncIterator[pb.OrderFrame],
    ) -> None:
        while frame is not None:
            tokenizer.missed_heartbeats = 0
            for order in frame.items:
                if order.HasField("job"):
                    # Copied, because a protobuf submessage keeps its whole frame in memory.
                    dispatcher.submit(pb.Job.FromString(order.job.SerializeToString()), tokenizer)
                elif order.HasField("close"):
                    dispatcher.close(order.close)
                elif order.HasField("end_isolation"):
                    dispatcher.end_isolation(order.end_isolation)
            dispatcher.dispatch()
            frame = await anext(frames, None)

    async def _until_heartbeats_stop(
        self, dispatcher: Dispatcher, tokenizer: TokenizerStream, release: pb.Release
    ) -> None:
        """Pings would not notice a tokenizer whose interpreter hangs, since gRPC's core answers them."""
        if release == FIRST_RELEASE:  # Tokenizers of release 0.1.0 send no heartbeats.
            await asyncio.Event().wait()
        jobs = dispatcher.jobs.values()
        while tokenizer.missed_heartbeats < MISSED_HEARTBEATS or not any(
            each.tokenizer is tokenizer for each in jobs
        ):
            tokenizer.missed_heartbeats += 1
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def Abort(
        self, request: inference_pb2.AbortRequest, context: Context
    ) -> inference_pb2.AbortResponse:
        await self._interceptor.admit(context)
        return inference_pb2.AbortResponse(found=self._cluster.abort(request.request_id))

    async def Join(self, identity: pb.JoinRequest, context: Context) -> None:  # type: ignore[override]
        await self._interceptor.admit(context)
        host = identity.host or unquote(context.peer()).partition(":")[2].rpartition(":")[0]
        address = f"{host}:{identity.port}"
        async with open_channel(address, self._settings) as grpc_channel:
            client = _WorkerConnection(grpc_channel, identity, self._interceptor.key)
            try:
                probe = await client.ask(pb.Command(status=admin_pb2.GetClusterRequest()), DIAL_SECONDS)
                if not probe.success:
                    raise SetupError(f"it cannot call back at {address} (--advertise): {probe.message}")
                is_first = release_of(identity.release) == FIRST_RELEASE
                ask = client.ask_first_release if is_first else client.ask
                pool, worker = arrivals.admit_worker(self._cluster, identity, address, ask)
            except SetupError as error:
                self._cluster.refused.add(identity, address, str(error))
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            try:
                await context.write(pb.JoinResponse())
                await self._run_work_stream(pool.dispatcher, worker, client)
            finally:
                self._cluster.remove(pool, worker)

    async def _run_work_stream(
        self, dispatcher: Dispatcher, worker: WorkerHandle, client: "_WorkerConnection"
    ) -> None:
        """Returns when the worker's stream ends or falls silent, or when a leaving worker has no jobs."""
        call, channel = client.stub.Work(metadata=client.key), worker.channel

        async def close_when_empty() -> None:
            await channel.empty.wait()
            await call.done_writing()

        async def close_when_dismissed() -> None:
            await worker.dismissed.wait()
            await close_when_empty()

        async def cancel_when_heartbeats_stop() -> None:
            """Pings would not notice a worker whose interpreter hangs, since gRPC's core answers them."""
            while channel.missed_heartbeats < MISSED_HEARTBEATS:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                holds_any = any(job.sent for job in channel.jobs.values())
                channel.missed_heartbeats = channel.missed_heartbeats + 1 if holds_any else 0
            log.warning("%s holds requests and has been silent for %d s", worker.id, MISSED_HEARTBEATS)
            call.cancel()

        channel.orders.put(pb.Order(hello=worker.identity.lease))
        tasks = [
            asyncio.create_task(channel.orders.pump(lambda items: call.write(pb.OrderFrame(items=items)))),
            asyncio.create_task(cancel_when_heartbeats_stop()),
            closing := asyncio.create_task(close_when_dismissed()),
        ]
        try:
            async for frame in call:
                for report in frame.items:
                    dispatcher.report(worker, report)
                dispatcher.report_stall(worker, frame.stalled)
                if worker.leaving and tasks[-1] is closing and not worker.dismissed.is_set():
                    tasks.append(asyncio.create_task(close_when_empty()))
        except grpc.aio.AioRpcError as error:
            log.debug("the stream to %s broke: %s", worker.id, error.details())
        except asyncio.CancelledError:
            if channel.missed_heartbeats < MISSED_HEARTBEATS:
                raise
        finally:
            call.cancel()
            for task in tasks:
                task.cancel()


class _WorkerConnection:
    def __init__(self, channel: grpc.aio.Channel, identity: pb.JoinRequest, key: str | None) -> None:
        self.stub, self.key = cluster_pb2_grpc.WorkerServiceStub(channel), credentials(key)
        self._identity = identity

    async def ask(self, command: pb.Command, timeout: float) -> pb.CommandResult:
        worker_id, command.lease = self._identity.worker_id, self._identity.lease
        try:
            return await self.stub.Control(command, timeout=timeout, metadata=self.key)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                return timeout_result(worker_id, timeout)
            return pb.CommandResult(message=f"{worker_id} cannot be reached: {error.details()}")
        except (asyncio.CancelledError, grpc.aio.UsageError):
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return pb.CommandResult(message=f"{worker_id} left before it answered")  # The channel closed.

    async def ask_first_release(self, command: pb.Command, timeout: float) -> pb.CommandResult:
        """A 0.1.0 worker reads its weights from three plain fields, and never says which weights it holds."""
        if not command.HasField("become"):
            return await self.ask(command, timeout)
        desired, weights = command.become, command.become.weights
        desired.weights_source = weights.source
        desired.weights_fingerprint = weights.fingerprint
        desired.weights_version = weights.version
        result = await self.ask(command, timeout)
        result.held.CopyFrom(weights if result.success and not desired.released else pb.Weights())
        return result
