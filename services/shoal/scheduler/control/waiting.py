"""How a control call waits for the workers and the tokenizers to catch up with a change."""

import asyncio
import math
import time
from collections.abc import Callable

from shoal.common.errors import Code, RequestError
from shoal.scheduler.control.actions import ControlActions
from shoal.scheduler.pools.cluster import LiveCluster

POLL_SECONDS = 0.1
FOLLOW_SECONDS = 30.0  # the longest wait for the tokenizers


async def poll_until(condition: Callable[[], object], seconds: float = math.inf) -> None:
    """Waits, at most that long, for a condition on workers or jobs.

    They change with every request, so their changes do not wake `LiveCluster.until`.
    """
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(POLL_SECONDS)


async def wait_for_rejoins(cluster: LiveCluster, actions: ControlActions) -> None:
    actions.progress.stage = "waiting for any worker or tokenizer that is away"
    await cluster.wait_for_rejoins()


async def wait_for_tokenizers(cluster: LiveCluster, timeout: float) -> str:
    """Waits until every tokenizer follows its present catalog. Returns the problem to report, or ""."""
    serials = {watcher: watcher.catalog.serial for watcher in cluster.watchers}
    seconds = min(timeout, FOLLOW_SECONDS)

    def behind() -> str:
        return ", ".join(each.peer for each in cluster.watchers if each.report.serial < serials.get(each, 0))

    await cluster.until(lambda: not behind(), seconds)
    if peers := behind():
        return f"the change is saved, but the tokenizer at {peers} did not follow within {seconds:.3g} s"
    return ""


def check_tokenizers_follow(cluster: LiveCluster) -> None:
    """A tokenizer of release 0.1.0 takes no catalog, so waiting for it to follow one would be in vain."""
    if any(pool.dispatcher.tokenizers.has_early_release for pool in cluster.pools.values()):
        message = (
            "a tokenizer of an earlier release is connected, and would not follow; finish the upgrade first"
        )
        raise RequestError(Code.FAILED_PRECONDITION, message)
