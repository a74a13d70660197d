"""Keeps a call to the scheduler open, whatever happens to the scheduler."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import grpc

from shoal.runtime.errors import SetupError
from shoal.runtime.ports import credentials, open_channel
from shoal.runtime.settings import ModelSettings
from shoal.v1 import cluster_pb2_grpc

if TYPE_CHECKING:
    from shoal.v1.cluster_pb2_grpc import SchedulerServiceAsyncStub

log = logging.getLogger(__name__)

Key = tuple[tuple[str, str], ...]

FIRST_DELAY = 0.05
LONGEST_DELAY = 1.0


async def stay_connected(
    settings: ModelSettings, call: Callable[["SchedulerServiceAsyncStub", Key], Awaitable[None]]
) -> None:
    """Repeats `call` for ever. Each new reason for failing is logged once."""
    delay, complaint = FIRST_DELAY, None
    while True:
        began = time.monotonic()
        try:
            # A new channel looks the name up again, and has no backoff of its own to sit out.
            async with open_channel(settings.scheduler, settings) as channel:
                await call(cluster_pb2_grpc.SchedulerServiceStub(channel), credentials(settings.cluster_key))
        except grpc.aio.AioRpcError as error:
            if time.monotonic() - began > LONGEST_DELAY:
                delay = FIRST_DELAY
            if (reason := error.details()) != complaint or delay == FIRST_DELAY:
                if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                    cause = (reason or "").rpartition("last error: ")[2]
                    shut_out = "last error" in (reason or "") and re.search("(?i)ssl|tls|closed|reset", cause)
                    hint = "; check that both have the same --cluster-tls flags" if shut_out else ""
                    log.info("waiting for the scheduler at %s (%s)%s", settings.scheduler, cause, hint)
                else:
                    log.error("the scheduler at %s refuses: %s; trying again", settings.scheduler, reason)
            complaint = reason
        except SetupError as error:  # A certificate is being replaced.
            log.error("%s; trying again", error)
        await asyncio.sleep(delay)
        delay = min(2 * delay, LONGEST_DELAY)
