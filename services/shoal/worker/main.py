"""The worker service: one replica of the model."""

import asyncio
import gc
import logging
import secrets
import socket
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from shoal.checkpoint import hub
from shoal.checkpoint.model_card import ModelCard, read_card
from shoal.common.addresses import is_wildcard, split_address
from shoal.common.release import THIS_RELEASE
from shoal.common.settings import WorkerSettings
from shoal.process.lifecycle import Lifecycle, in_own_thread, run_service
from shoal.rpc.calls import CallInterceptor
from shoal.rpc.ports import GrpcServer
from shoal.rpc.reconnect import is_memory_released
from shoal.telemetry.tracing import Tracing
from shoal.v1 import cluster_pb2, cluster_pb2_grpc, inference_pb2
from shoal.worker.comparability import answer_settings, device_kind
from shoal.worker.host.gpus import gpu_warning
from shoal.worker.host.threads import prepare_process
from shoal.worker.host.watchdog import SLOW_TIMEOUT_FACTOR, Watchdog

log = logging.getLogger(__name__)

SERVICE = "shoal.v1.WorkerService"


def run(settings: WorkerSettings) -> None:
    prepare_process(settings)
    run_service("worker", settings, partial(serve, settings))


async def serve(settings: WorkerSettings, lifecycle: Lifecycle, tracing: Tracing) -> None:
    watchdog = Watchdog(settings.stall_timeout)
    lifecycle.start_vital_task(watchdog.run())
    starting = ExitStack()
    starting.enter_context(watchdog.allowing("starting", SLOW_TIMEOUT_FACTOR))

    # These load the numerical libraries, which read their thread settings as they are imported.
    from shoal.worker.adapters.copies import AdapterCopies
    from shoal.worker.adapters.swaps import AdapterSwaps
    from shoal.worker.control.commands import CommandHandler
    from shoal.worker.control.loading import Loader
    from shoal.worker.control.profiling import Profiler
    from shoal.worker.doctor.start_up import CheckedStart
    from shoal.worker.engine.strategies import choose_decoding, decoding_flags
    from shoal.worker.grammar.forks import Forks
    from shoal.worker.grammar.pool import ProcessPool
    from shoal.worker.jobs.engine_thread import EngineThread
    from shoal.worker.jobs.registry import Jobs
    from shoal.worker.runner.draft_model import DraftModel
    from shoal.worker.service import WorkerService

    began = time.monotonic()
    port = GrpcServer.internal("--worker-listen", settings.worker_listen, SERVICE, settings)
    if settings.metrics_listen:  # Before the model, so that probes are answered while it loads.
        from shoal.rpc.http_server import serve_metrics
        from shoal.telemetry.metrics import Metrics
        from shoal.worker.metrics import measure

        await serve_metrics(settings.metrics_listen, settings.cluster_key, metrics := Metrics("worker"), port)
    if warning := await in_own_thread(lambda: gpu_warning(settings.device, settings.backend)):
        log.warning("%s", warning)
    folder = await in_own_thread(lambda: hub.fetch(settings.source, weights=not settings.random_weights))
    card = read_card(folder, settings)
    if released := await is_memory_released(settings):
        log.info("the cluster has released its memory, so %s will be loaded at Resume", settings.model)
    else:
        log.info("loading %s (a first start also compiles kernels, which takes a minute)", settings.model)
    draft = None
    if settings.draft_model and not card.pooling:
        draft = await in_own_thread(lambda: DraftModel(settings, folder, card))
    proposer = draft.proposer if draft else None
    decoding = None if card.pooling else choose_decoding(card.blocks, settings, proposer)
    if card.pooling and (unused := decoding_flags(settings)):  # `shoal up` gives every worker the same flags.
        log.warning("%s generates nothing, so it has no use for %s", settings.model, " or ".join(unused))
    start = CheckedStart(settings)
    open_runner = partial(start.open_runner, folder, released, draft)
    thread = EngineThread(open_runner, decoding, settings.stream_delay, draft)
    await asyncio.wrap_future(thread.loaded)
    ended = lifecycle.start_vital_task(asyncio.wrap_future(thread.ended))
    runner = thread.runner

    host, number = split_address(settings.advertise or port.address)
    identity = cluster_pb2.JoinRequest(
        worker_id=settings.worker_id or f"{socket.gethostname()}-{secrets.token_hex(2)}",
        host="" if is_wildcard(host) else host,
        port=number or port.number,
        hostname=socket.gethostname(),
        device=runner.description,
        checkpoint=runner.first_fingerprint,
        vocabulary=card.vocabulary,
        context_length=runner.context_length,
        max_running=runner.max_running,
        max_step_tokens=runner.max_step_tokens,
        most_step_tokens=runner.most_step_tokens,
        release=THIS_RELEASE,
        model=hub.pinned(settings.source, folder),
        answer_settings=answer_settings(settings, runner.description),
        device_kind=device_kind(runner.description),
        pool=settings.pool or "",
        model_flag=settings.model,
        source=_model_source(settings, folder),
        adapter_slots=runner.adapter_slots,
        kind=_model_kind(card),
    )
    grammars = ProcessPool(Forks(folder, card.vocab_size, card.eos_ids), settings.grammar_timeout)
    takes_grammars = settings.grammar_backend != "none" and not card.pooling
    jobs = Jobs(identity.worker_id, thread, grammars, takes_grammars, tracing)
    adapters = AdapterCopies(runner.open_adapter)
    AdapterSwaps(adapters, thread, jobs).start()
    if settings.metrics_listen:
        measure(metrics, jobs, adapters, thread.engine, decoding, runner, start.failed_parts())
    loader = Loader(settings, folder, card.vocabulary, thread, watchdog)
    profiler = Profiler(settings.profile_dir, identity.worker_id, thread, watchdog)
    control = CommandHandler(thread, jobs, loader, adapters, profiler)
    service = WorkerService(identity, jobs, control, CallInterceptor(SERVICE, settings.cluster_key, tracing))
    await port.start(cluster_pb2_grpc.add_WorkerServiceServicer_to_server, service)
    await port.set_ready(True)
    if not released:
        message = "loaded in %.1f s on %s, with a KV cache of %s tokens and %s MB of weights (%s)"
        sizes = f"{runner.cache_tokens:,}", f"{runner.weight_bytes / 1e6:,.0f}"
        log.info(message, time.monotonic() - began, runner.description, *sizes, runner.weight_format)
        if runner.state_count:
            message = "recurrent state has %d slots (%s MB), for snapshots and up to %d running sequences"
            megabytes = f"{runner.state_count * runner.state_bytes / 1e6:,.0f}"
            log.info(message, runner.state_count, megabytes, thread.engine.planner.slots)

    def beat() -> None:
        jobs.beat()
        adapters.remove_unused(jobs.with_adapter)

    watchdog.progress, watchdog.on_beat = thread.progress, beat
    gc.freeze()  # A full collection would walk every library, and stall every stream.
    starting.close()
    lease = lifecycle.start_vital_task(service.hold_lease(settings))

    await lifecycle.until_asked_to_stop()
    await port.set_ready(False)
    await lifecycle.drain(service.leave())
    lease.cancel()
    await port.stop(grace=0)
    thread.stop()
    await asyncio.wait([ended], timeout=settings.drain_timeout)
    watchdog.allow_exit()
    await adapters.close()


def _model_source(settings: WorkerSettings, folder: Path) -> cluster_pb2.ModelSource:
    """A local path is made absolute, since a tokenizer may have another working directory."""
    return cluster_pb2.ModelSource(
        model=str(folder) if hub.local_path(settings.source) else hub.pinned(settings.source, folder),
        block_size=settings.block_size,
        mask_token_id=settings.mask_token_id,
    )


def _model_kind(card: ModelCard) -> inference_pb2.ModelKind.ValueType:
    if card.pooling is None:
        return inference_pb2.MODEL_KIND_GENERATOR
    if card.pooling.is_reranker:
        return inference_pb2.MODEL_KIND_RERANKER
    return inference_pb2.MODEL_KIND_EMBEDDER
