"""The scheduler service: the queue, routing, membership and control."""

import asyncio
import logging
from functools import partial
from pathlib import Path

from shoal.common.settings import SchedulerSettings
from shoal.process.lifecycle import Lifecycle, run_service
from shoal.rpc.calls import CallInterceptor
from shoal.rpc.ports import GrpcServer
from shoal.scheduler.control.admin_service import AdminService
from shoal.scheduler.desired_state import StateFile, default_folder
from shoal.scheduler.dispatch.dispatcher import Dispatcher
from shoal.scheduler.membership.fleet import Fleet
from shoal.scheduler.service import SchedulerService
from shoal.telemetry.tracing import Tracing
from shoal.v1 import admin_pb2_grpc, cluster_pb2_grpc

log = logging.getLogger(__name__)

ADMIN = "shoal.v1.AdminService"
SERVICE = "shoal.v1.SchedulerService"


def run(settings: SchedulerSettings) -> None:
    run_service("scheduler", settings, partial(serve, settings))


async def serve(settings: SchedulerSettings, lifecycle: Lifecycle, tracing: Tracing) -> None:
    internal = GrpcServer.inner("--scheduler-listen", settings.scheduler_listen, SERVICE, settings)
    admin = GrpcServer.public("--admin-listen", settings.admin_listen, ADMIN, settings)
    ports = (internal, admin)

    def fail_liveness() -> None:
        for port in ports:
            lifecycle.depend_on(port.fail_liveness())

    file = StateFile(Path(settings.state_dir) if settings.state_dir else default_folder(internal.number))
    dispatcher = Dispatcher(settings, tracing)
    fleet = Fleet(settings, file, dispatcher, tracing, fail_liveness)
    if settings.metrics_listen:
        from shoal.rpc.http_server import serve_metrics
        from shoal.scheduler.metrics import measure

        await serve_metrics(
            settings.metrics_listen, settings.cluster_key, measure(dispatcher, fleet), internal
        )
    await internal.start(
        cluster_pb2_grpc.add_SchedulerServiceServicer_to_server,
        SchedulerService(
            settings, fleet, dispatcher, CallInterceptor(SERVICE, settings.cluster_key, tracing)
        ),
    )
    await admin.start(
        admin_pb2_grpc.add_AdminServiceServicer_to_server,
        AdminService(
            fleet, dispatcher, CallInterceptor(ADMIN, settings.admin_key, tracing, shows_tracebacks=True)
        ),
    )
    for port in ports:
        await port.set_ready(True)
    log.info("listening on %s for services and on %s for admin calls", internal.address, admin.address)

    await lifecycle.until_asked_to_stop()
    await internal.set_ready(False)
    fleet.closing = True
    # It holds nothing that the tokenizers cannot send to its successor, so a quick exit is the best drain.
    await asyncio.gather(admin.stop(), internal.stop(grace=0))
    file.close()
