"""Keeps a call to the scheduler open, whatever happens to the scheduler."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import grpc

from shoal.common.errors import SetupError
from shoal.common.release import FIRST_RELEASE, THIS_RELEASE
from shoal.common.settings import ModelSettings, WorkerSettings
from shoal.rpc.ports import credentials, open_channel
from shoal.v1 import cluster_pb2_grpc
from shoal.v1.cluster_pb2 import DescribeRequest, DescribeResponse

if TYPE_CHECKING:
    from shoal.v1.cluster_pb2_grpc import SchedulerServiceAsyncStub

log = logging.getLogger(__name__)

Key = tuple[tuple[str, str], ...]

FIRST_DELAY = 0.05
LONGEST_DELAY = 1.0
DESCRIBE_SECONDS = 10.0
_UNREACHABLE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED)


async def stay_connected(
    settings: ModelSettings, call: Callable[["SchedulerServiceAsyncStub", Key], Awaitable[None]]
) -> None:
    """Repeats `call` for ever. Each new reason for failing is logged once."""
    delay, last_logged = FIRST_DELAY, None
    while True:
        began = time.monotonic()
        try:
            # A new channel looks the name up again, and has no backoff of its own to sit out.
            async with open_channel(settings.scheduler, settings) as channel:
                stub, key = cluster_pb2_grpc.SchedulerServiceStub(channel), credentials(settings.cluster_key)
                release = (await _describe(stub, key, DescribeRequest())).release
                if release.protocol < THIS_RELEASE.protocol:
                    raise SetupError(
                        f"the scheduler at {settings.scheduler} is Shoal {release.version}, and this"
                        f" service is {THIS_RELEASE.version}; upgrade the scheduler first"
                    )
                await call(stub, key)
        except grpc.aio.AioRpcError as error:
            if time.monotonic() - began > LONGEST_DELAY:
                delay = FIRST_DELAY
            if (reason := error.details()) != last_logged or delay == FIRST_DELAY:
                if error.code() in _UNREACHABLE:
                    cause = (reason or "").rpartition("last error: ")[2]
                    maybe_tls = cause != reason and re.search("(?i)ssl|tls|closed|reset", cause)
                    hint = "; check that both have the same --cluster-tls flags" if maybe_tls else ""
                    log.info("waiting for the scheduler at %s (%s)%s", settings.scheduler, cause, hint)
                else:
                    log.error("the scheduler at %s refuses: %s; trying again", settings.scheduler, reason)
            last_logged = reason
        except SetupError as error:  # A certificate is being replaced, or the scheduler is.
            if str(error) != last_logged:
                log.error("%s; trying again", error)
            last_logged = str(error)
        await asyncio.sleep(delay)
        delay = min(2 * delay, LONGEST_DELAY)


async def is_memory_released(settings: WorkerSettings) -> bool:
    """Asks the scheduler once. False if it does not answer, since the services may start in any order."""
    try:
        async with open_channel(settings.scheduler, settings) as channel:
            stub = cluster_pb2_grpc.SchedulerServiceStub(channel)
            request = DescribeRequest(pool=settings.pool or "", model_flag=settings.model)
            return (await _describe(stub, credentials(settings.cluster_key), request)).memory_released
    except grpc.aio.AioRpcError:
        return False


async def _describe(
    scheduler: "SchedulerServiceAsyncStub", key: Key, request: DescribeRequest
) -> DescribeResponse:
    try:
        return await scheduler.Describe(request, metadata=key, timeout=DESCRIBE_SECONDS)
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return DescribeResponse(release=FIRST_RELEASE)
        raise
