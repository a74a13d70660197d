"""RetireModel. A pool is first saved as retiring, and a task removes it once it is idle."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from shoal.common.errors import Code, RequestError, SetupError
from shoal.scheduler.control.actions import ControlActions
from shoal.scheduler.control.serial_queue import SerialQueue
from shoal.scheduler.control.waiting import check_tokenizers_follow, poll_until, wait_for_rejoins
from shoal.scheduler.desired_state import RetiredPool
from shoal.scheduler.dispatch.scheduled_job import count_requests
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.scheduler.pools.pool import LivePool
from shoal.v1.admin_pb2 import ControlResponse

log = logging.getLogger(__name__)

MAX_RETIRED = 1_000  # Beyond this the oldest are forgotten, so their workers could bring them back.
# A stream whose tokenizer died is gone from the scheduler until its client resumes it at another.
RESUMPTION_SECONDS = 2.0
# A tokenizer closes its stream when its last request on the pool ends. This is the longest wait for that.
CLOSING_SECONDS = 30.0
SAVE_RETRY_SECONDS = 5.0


class Retirement:
    def __init__(self, cluster: LiveCluster, pool: LivePool, changes: SerialQueue) -> None:
        self._cluster, self._pool, self._changes = cluster, pool, changes
        self._task: asyncio.Task[None] | None = None
        self._suspensions = 0
        self._start_if_retiring()

    async def retire(self, actions: ControlActions) -> ControlResponse:
        cluster, pool = self._cluster, self._pool
        await wait_for_rejoins(cluster, actions)
        if not pool.retiring:
            self._check()
            state = cluster.state.with_pool(replace(pool.state, retiring=True))
            moved = {name: target for name, target in state.moved_names.items() if target != pool.name}
            cluster.save(replace(state, moved_names=moved))
            self._start_if_retiring()
        actions.progress.stage = "waiting for the pool's requests to end"
        await cluster.until(lambda: self._is_gone or not pool.retiring, actions.timeout)
        if self._is_gone:
            return ControlResponse(
                success=True, message=f"{pool.name} is retired; its workers can be stopped"
            )
        if not pool.retiring:
            return ControlResponse(
                message=f"a name was moved to {pool.name} meanwhile, so it is served again"
            )
        requests = count_requests(pool.dispatcher.jobs.values())
        paused = ", which cannot end while it is paused" if requests and pool.fleet.desired.paused else ""
        return ControlResponse(
            message=f"{pool.name} takes no new request, but after {actions.timeout:.3g} s it is not retired"
            f" yet, and has {requests} request(s){paused}; it is retired as soon as it is idle, so keep its"
            " workers until then"
        )

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Keeps a retiring pool in the cluster and the catalogs, while a name is being moved to it."""
        self._suspensions += 1
        if self._task:
            self._task.cancel()
            self._task = None
        self._pool.withdrawn = False
        self._cluster.publish()
        try:
            yield
        finally:
            self._suspensions -= 1
            self._start_if_retiring()

    @property
    def _is_gone(self) -> bool:
        return self._cluster.pools.get(self._pool.name) is not self._pool

    def _check(self) -> None:
        """Refuses the last pool, and one that still serves names. A pool without workers serves none."""
        cluster, pool = self._cluster, self._pool
        check_tokenizers_follow(cluster)
        in_use = [each for each in cluster.served if not each.retiring] or [cluster.first]
        if in_use == [pool]:
            raise RequestError(Code.FAILED_PRECONDITION, f"{pool.name} is the cluster's only model")
        names = cluster.names()
        default = next(iter(names), None)
        kept = [
            name for name, each in names.items() if each is pool and (name != pool.name or name == default)
        ]
        if kept and pool.workers:
            raise RequestError(
                Code.FAILED_PRECONDITION,
                f"callers still reach {pool.name} as {', '.join(kept)}; first run `shoal admin move-name"
                f" {kept[0]} --model OTHER_POOL`, or stop the pool's workers to give up its names",
            )

    def _start_if_retiring(self) -> None:
        if self._pool.retiring and not (self._task or self._suspensions or self._is_gone):
            self._task = asyncio.create_task(self._finish())

    async def _finish(self) -> None:
        cluster, dispatcher = self._cluster, self._pool.dispatcher
        await cluster.wait_for_rejoins()  # Tokenizers must first send their streams again.
        await self._until_idle(RESUMPTION_SECONDS, lambda: False)
        self._pool.withdrawn = True
        cluster.publish()
        while True:
            await self._until_idle(CLOSING_SECONDS, lambda: not dispatcher.tokenizers.by_number)
            async with self._changes.turn:
                try:
                    if not dispatcher.jobs:
                        return self._remove_pool()
                except SetupError as error:
                    log.error("%s; trying again to retire %s", error, self._pool.name)
            await asyncio.sleep(SAVE_RETRY_SECONDS)

    async def _until_idle(self, seconds: float, or_else: Callable[[], bool]) -> None:
        """Returns once the pool has had no job for that long, or has none and `or_else` holds."""
        jobs, idle_since = self._pool.dispatcher.jobs, time.monotonic()

        def is_idle() -> bool:
            nonlocal idle_since
            if jobs:
                idle_since = time.monotonic()
                return False
            return or_else() or time.monotonic() - idle_since >= seconds

        await poll_until(is_idle)

    def _remove_pool(self) -> None:
        state, name, desired = self._cluster.state, self._pool.name, self._pool.fleet.desired
        kept = RetiredPool(name, desired.checkpoint, desired.weights.fingerprint, self._pool.state.listed_as)
        retired = (*state.retired, kept)
        pools = tuple(each for each in state.pools if each.name != name)
        self._cluster.save(replace(state, pools=pools, retired=retired[-MAX_RETIRED:]))
        log.info("the pool is retired", extra={"pool": name})
