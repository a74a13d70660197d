"""The tokenizer service: the cluster's front door."""

import asyncio
import gc
import logging
import os
import sys
from functools import partial

from shoal.runtime import hub
from shoal.runtime.calls import Door
from shoal.runtime.cores import usable_cores
from shoal.runtime.lifecycle import Life, in_own_thread, run_service
from shoal.runtime.ports import Port
from shoal.runtime.settings import TokenizerSettings
from shoal.runtime.tracing import Tracing
from shoal.tokenizer.chat.template import ChatTemplate
from shoal.tokenizer.encoder import Encoder
from shoal.tokenizer.front import Front
from shoal.tokenizer.link import Link
from shoal.tokenizer.service import InferenceService
from shoal.tokenizer.vocabulary import Vocabulary
from shoal.v1 import inference_pb2_grpc

log = logging.getLogger(__name__)

SERVICE = "shoal.v1.InferenceService"


def run(settings: TokenizerSettings) -> None:
    # transformers imports torch wherever it is installed, which costs 200 MB and seconds.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("RAYON_NUM_THREADS", str(min(usable_cores(), 8)))
    run_service("tokenizer", settings, partial(serve, settings))


async def serve(settings: TokenizerSettings, life: Life, tracing: Tracing) -> None:
    port = Port.public("--listen", settings.listen, SERVICE, settings)
    vocabulary = await in_own_thread(lambda: Vocabulary(hub.fetch(settings.model, weights=False)))
    template = ChatTemplate(vocabulary.tokenizer)
    gc.freeze()  # A full collection would walk all of transformers, and stall every stream.

    first_worker = asyncio.Event()
    link = Link(settings, vocabulary.card.vocabulary, first_worker.set)
    encoder = Encoder(vocabulary, template, on_death=lambda: life.depend_on(port.fail_liveness()))
    name = settings.served_model_name or settings.model
    front = Front(name, vocabulary, template, encoder, link, tracing)
    service = InferenceService(front, Door(SERVICE, settings.api_key, tracing))
    await port.start(inference_pb2_grpc.add_InferenceServiceServicer_to_server, service)
    log.info("listening on %s", port.address)

    async def announce() -> None:
        await first_worker.wait()
        await port.set_ready(True)
        log.info("serving %s", name)

    linked, announcing = life.depend_on(link.run()), life.depend_on(announce())
    await life.until_asked_to_stop()
    announcing.cancel()
    await port.set_ready(False)
    await life.drain(front.close())
    front.cut_off()
    await port.stop()
    linked.cancel()
