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

from shoal.checkpoint import hub
from shoal.checkpoint.tokenizer_files import hide_torch_from_transformers, read_chat_template
from shoal.common.settings import TokenizerSettings
from shoal.process.cores import usable_cores
from shoal.process.heap import return_large_blocks
from shoal.process.lifecycle import Lifecycle, in_own_thread, run_service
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
from shoal.tokenizer.requests.encoder import Encoder
from shoal.tokenizer.requests.front_door import FrontDoor
from shoal.tokenizer.requests.scheduler_stream import SchedulerStream
from shoal.tokenizer.text.vocabulary import Vocabulary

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
    scheduler: SchedulerStream | None = None

    def can_serve() -> bool:
        return port.alive and port.ready and scheduler is not None and scheduler.can_serve

    if settings.metrics_listen:
        await serve_metrics(settings.metrics_listen, settings.cluster_key, metrics, port, can_serve)
    chat_template = settings.chat_template and read_chat_template(settings.chat_template)
    folder = await in_own_thread(lambda: hub.fetch(settings.source, weights=False))
    vocabulary = await in_own_thread(lambda: Vocabulary(folder, settings))
    if chat_template:
        vocabulary.tokenizer.chat_template = chat_template
    encoder = Encoder(
        vocabulary, lambda: lifecycle.start_vital_task(port.fail_liveness()), settings.tool_format
    )
    gc.freeze()  # A full collection would walk all of transformers, and stall every stream.
    # A collection also walks every open request. At the default threshold of 10, a burst sets off several.
    gc.set_threshold(*gc.get_threshold()[:2], 100)

    scheduler = SchedulerStream(settings, vocabulary.card.vocabulary, hub.pinned(settings.source, folder))
    record = batch_recorder(metrics, lambda: encoder.batchers)
    for batcher in encoder.batchers:
        batcher.on_batch = record
    name = settings.served_model_name or settings.model
    front_door = FrontDoor(name, encoder, scheduler, tracing, metrics)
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
        while await scheduler.changed.wait():
            scheduler.changed.clear()
            if scheduler.sequence_tokens and not port.ready:
                await port.set_ready(True)
                log.info("serving %s", name)
            await port.set_health(READY, can_serve())

    streaming = lifecycle.start_vital_task(scheduler.run())
    publishing = lifecycle.start_vital_task(publish_health())
    await lifecycle.until_asked_to_stop()
    publishing.cancel()
    await port.set_health(READY, False)
    # A connection outlives this replica's place in a load balancer, so callers are told to reconnect.
    going_away = asyncio.create_task(port.stop(grace=settings.drain_timeout + 60))
    http.hang_up()
    await asyncio.sleep(ARRIVAL_SECONDS)
    await port.set_ready(False)
    await lifecycle.drain(front_door.drain())
    front_door.fail_open_requests()
    await asyncio.gather(port.stop(), http.stop(), going_away)
    streaming.cancel()
