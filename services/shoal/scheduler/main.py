"""Starts and stops the scheduler: its state file, its two gRPC ports and its metrics."""

import asyncio
import logging
from functools import partial
from pathlib import Path

from shoal.common.settings import SchedulerSettings
from shoal.process.lifecycle import Lifecycle, run_service
from shoal.rpc.calls import CallInterceptor
from shoal.rpc.ports import GrpcServer
from shoal.scheduler.control.admin_service import AdminService
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.scheduler.service import SchedulerService
from shoal.scheduler.state_file import StateFile, default_folder
from shoal.telemetry.tracing import Tracing
from shoal.v1.admin_pb2_grpc import add_AdminServiceServicer_to_server
from shoal.v1.cluster_pb2_grpc import add_SchedulerServiceServicer_to_server

log = logging.getLogger(__name__)

ADMIN = "shoal.v1.AdminService"
SERVICE = "shoal.v1.SchedulerService"


def run(settings: SchedulerSettings) -> None:
    run_service("scheduler", settings, partial(serve, settings))


async def serve(settings: SchedulerSettings, lifecycle: Lifecycle, tracing: Tracing) -> None:
    inner = GrpcServer.internal("--scheduler-listen", settings.scheduler_listen, SERVICE, settings)
    admin = GrpcServer.public("--admin-listen", settings.admin_listen, ADMIN, settings)
    ports = (inner, admin)

    def fail_liveness() -> None:
        for port in ports:
            lifecycle.start_vital_task(port.fail_liveness())

    file = StateFile(Path(settings.state_dir) if settings.state_dir else default_folder(inner.number))
    cluster = LiveCluster(settings, file, tracing, fail_liveness)
    if settings.metrics_listen:
        from shoal.rpc.http_server import serve_metrics
        from shoal.scheduler.metrics import measure

        await serve_metrics(settings.metrics_listen, settings.cluster_key, measure(cluster), inner)
    interceptor = CallInterceptor(SERVICE, settings.cluster_key, tracing)
    await inner.start(
        add_SchedulerServiceServicer_to_server, SchedulerService(settings, cluster, interceptor)
    )
    interceptor = CallInterceptor(ADMIN, settings.admin_key, tracing, shows_tracebacks=True)
    await admin.start(add_AdminServiceServicer_to_server, AdminService(cluster, interceptor))
    for port in ports:
        await port.set_ready(True)
    log.info("listening on %s for services and on %s for admin calls", inner.address, admin.address)

    await lifecycle.until_asked_to_stop()
    await inner.set_ready(False)
    cluster.close()
    # No drain is needed: the tokenizers send every unfinished request again to the next scheduler.
    await asyncio.gather(admin.stop(), inner.stop(grace=0))
    file.close()
