"""Tells a slow step from a stuck one, by whether the model is still getting anywhere."""

import asyncio
import logging
import os
from collections.abc import Callable

from shoal.runtime.outbox import HEARTBEAT_SECONDS

log = logging.getLogger(__name__)


async def watch(
    progress: Callable[[], object | None], beat: Callable[[], None], stall_timeout: float
) -> None:
    """`progress` is None between steps. Beats are counted, not timed: a thawed process is not stuck."""
    last, still = None, 0
    while still * HEARTBEAT_SECONDS < stall_timeout:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        now = progress()
        last, still = now, still + 1 if now is not None and now == last else 0
        beat()
    log.critical("stopping: a step has made no progress for %g s (--stall-timeout)", stall_timeout)
    os._exit(1)  # A thread cannot be stopped. The requests go on elsewhere.
