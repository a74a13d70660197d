"""Starts the tokenizer service, wires its parts together, and drains it at shutdown."""

import asyncio
import gc
import logging
import os
import resource
import sys
from contextlib import suppress
from functools import partial

from aiohttp import web

from shoal.checkpoint.tokenizer.loading import hide_torch_from_transformers
from shoal.common.settings import TokenizerSettings
from shoal.process.cores import usable_cores
from shoal.process.heap import return_large_blocks
from shoal.process.lifecycle import Lifecycle, run_service
from shoal.rpc.calls import CallInterceptor
from shoal.rpc.http_server import HttpServer, probe, scrape, serve_metrics
from shoal.rpc.ports import GrpcServer
from shoal.telemetry.metrics import Metrics, batch_recorder
from shoal.telemetry.tracing import Tracing
from shoal.tokenizer.api.grpc.service import InferenceService
from shoal.tokenizer.api.http.exchange import HttpInterceptor
from shoal.tokenizer.api.http.origins import AllowedOrigins
from shoal.tokenizer.api.http.routes import HttpRoutes
from shoal.tokenizer.api.http.unknown_fields import UnknownFields
from shoal.tokenizer.front_door.door import FrontDoor
from shoal.tokenizer.front_door.reporting import RequestReporter
from shoal.tokenizer.pools.catalog_stream import CatalogStream
from shoal.tokenizer.pools.directory import PoolDirectory
from shoal.tokenizer.pools.served_model import ServedModel

log = logging.getLogger(__name__)

SERVICE = "shoal.v1.InferenceService"
READY = "ready"  # the gRPC health service name that has the same state as HTTP's /ready
ARRIVAL_SECONDS = 0.1  # Calls that were already in transit when a drain began get this long to arrive.


def run(settings: TokenizerSettings) -> None:
    hide_torch_from_transformers()
    os.environ.setdefault("RAYON_NUM_THREADS", str(min(usable_cores(), 8)))
    sys.setswitchinterval(0.001)  # The event loop waits this long for the GIL after each system call.
    return_large_blocks()
    with suppress(ValueError, OSError):  # Each HTTP stream is a socket, and the usual soft limit is 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    run_service("tokenizer", settings, partial(serve, settings))


async def serve(settings: TokenizerSettings, lifecycle: Lifecycle, tracing: Tracing) -> None:
    port = GrpcServer.public("--listen", settings.listen, SERVICE, settings)
    http = HttpServer("--http-listen", settings.http_listen, settings.tls_cert, settings.tls_key)
    metrics = Metrics("tokenizer")
    reporter = RequestReporter(metrics)
    vital = lifecycle.start_vital_task
    directory = PoolDirectory(settings, vital, on_death=lambda: vital(port.fail_liveness()))
    record = batch_recorder(
        metrics, lambda: (batcher for model in directory.models.values() for batcher in model.batchers)
    )

    def watch_pool(pool: str, model: ServedModel) -> None:
        reporter.add_pool(pool, model.kind)
        for batcher in model.batchers:
            batcher.on_batch = record

    def can_serve() -> bool:
        """One pool without workers must not take the others out of a load balancer."""
        models = directory.served_names().values()
        return port.alive and port.ready and any(model.scheduler.can_serve for model in models)

    if settings.metrics_listen:
        await serve_metrics(settings.metrics_listen, settings.cluster_key, metrics, port, can_serve)
    directory.on_open = watch_pool
    catalog = CatalogStream(settings, directory)
    vital(catalog.run())  # First, since the scheduler admits workers by the models that tokenizers list.
    await directory.read_listed()
    gc.freeze()  # A full collection would walk all of transformers, and stall every stream.
    # A collection also walks every open request. At the default threshold of 10, a burst sets off several.
    gc.set_threshold(*gc.get_threshold()[:2], 100)

    front_door = FrontDoor(directory, catalog.abort, tracing, reporter)
    metrics.gauge(
        "shoal.request.held_bytes",
        "The memory that requests hold, of each budget.",
        lambda: {"arriving": front_door.arriving.used, "accepted": front_door.accepted.used},
        "stage",
    )
    interceptor = CallInterceptor(SERVICE, settings.api_key, tracing, on_close=metrics.count_call)
    http_interceptor = HttpInterceptor(interceptor, AllowedOrigins(settings.allowed_origins), front_door)
    unknown_fields = UnknownFields(settings.strict_fields, metrics)
    await http.start(
        [
            web.get("/health", probe(lambda: port.alive and port.ready)),
            web.get("/ready", probe(can_serve)),
            web.get("/metrics", scrape(metrics, settings.api_key)),
            *HttpRoutes(front_door, http_interceptor, unknown_fields).routes(),
        ]
    )
    await port.set_health(READY, False)
    await port.start(InferenceService.register, InferenceService(front_door, interceptor))
    log.info("listening on %s for gRPC and on %s", port.address, http.url)

    async def publish_health() -> None:
        """SERVICE stays healthy once a first worker is seen, so that requests can queue. READY does not."""
        announced: set[str] = set()
        while await directory.health_changed.wait():
            directory.health_changed.clear()
            names = [
                name for name, model in directory.served_names().items() if model.scheduler.sequence_tokens
            ]
            if names and not port.ready:
                await port.set_ready(True)
            for name in names:
                if name not in announced:
                    log.info("serving %s", name)
            announced = set(names)
            await port.set_health(READY, can_serve())

    publishing = vital(publish_health())
    await lifecycle.until_asked_to_stop()
    publishing.cancel()
    await port.set_health(READY, False)
    # A connection outlives this replica's place in a load balancer, so callers are told to reconnect.
    going_away = asyncio.create_task(port.stop(grace=settings.drain_timeout + 60))
    http.hang_up()
    await asyncio.sleep(ARRIVAL_SECONDS)
    await port.set_ready(False)
    await lifecycle.drain(front_door.open_requests.drain())
    front_door.open_requests.fail_all()
    await asyncio.gather(port.stop(), http.stop(), going_away)
