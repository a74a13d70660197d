"""MoveName. Everything is made ready first, and then one write of the state moves the name."""

import time
from dataclasses import replace

from shoal.common.errors import Code, RequestError
from shoal.scheduler.control.actions import ControlActions
from shoal.scheduler.control.pool_control import PoolControl
from shoal.scheduler.control.targets import adapter_owner
from shoal.scheduler.control.waiting import (
    check_tokenizers_follow,
    poll_until,
    wait_for_rejoins,
    wait_for_tokenizers,
)
from shoal.scheduler.desired_state import NamedBy, PoolState, RetiredPool
from shoal.scheduler.membership.fleet import REJOIN_SECONDS
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.scheduler.pools.pool import LivePool
from shoal.v1.admin_pb2 import WORKER_STATE_STARTING, WORKER_STATE_UPDATING, ControlResponse

MAX_MOVED_NAMES = 1_000


class NameMoves:
    def __init__(self, cluster: LiveCluster) -> None:
        self._cluster = cluster
        self._latest_calls: dict[str, ControlActions] = {}  # for each name that is being moved

    def check(self, name: str) -> None:
        check_tokenizers_follow(self._cluster)
        if owner := adapter_owner(self._cluster, name):
            raise RequestError(Code.ALREADY_EXISTS, f"name: {name!r} is an adapter of {owner.name}")
        moved = self._cluster.state.moved_names
        if name not in moved and len(moved) >= MAX_MOVED_NAMES:
            raise RequestError(Code.RESOURCE_EXHAUSTED, f"{MAX_MOVED_NAMES:,} names have been moved already")

    def bring_back(self, retired: RetiredPool) -> LivePool:
        """The pool returns as a retiring one, so that it retires again unless the move succeeds."""
        state = self._cluster.state
        desired = state.new_pools.starting_from(retired.checkpoint) if retired.checkpoint else state.new_pools
        is_listed = any(retired.name in watcher.listed for watcher in self._cluster.watchers)
        named_by = NamedBy.TOKENIZER if is_listed else NamedBy.OPERATOR
        pool = PoolState(retired.name, named_by, desired, retiring=True, listed_as=retired.listed_as)
        self._cluster.save(state.with_pool(pool))
        return self._cluster.pools[retired.name]

    async def move(self, control: PoolControl, actions: ControlActions, name: str) -> ControlResponse:
        cluster, pool = self._cluster, control.pool
        self._latest_calls[name] = actions
        try:
            with control.retirement.suspended():
                if obstacle := await self._make_ready(pool, actions, name):
                    return ControlResponse(message=f"{obstacle}; nothing changed")
                if self._latest_calls.get(name) is not actions:
                    return ControlResponse(message=f"a later call moves {name} instead; nothing changed")
                self._check_move(pool, name)
                earlier = cluster.names().get(name)
                state = cluster.state.with_pool(replace(pool.state, retiring=False))
                cluster.save(replace(state, moved_names={**state.moved_names, name: pool.name}))
        finally:
            if self._latest_calls.get(name) is actions:
                del self._latest_calls[name]
        actions.progress.stage = "waiting for the tokenizers to follow"
        if problem := await wait_for_tokenizers(cluster, actions.timeout):
            return ControlResponse(message=problem)
        rest = f"; its running requests end on {earlier.name}" if earlier and earlier is not pool else ""
        return ControlResponse(success=True, message=f"{name} now leads to {pool.name}{rest}")

    async def _make_ready(self, pool: LivePool, actions: ControlActions, name: str) -> str:
        """Returns what keeps a tokenizer from serving the pool, or "" once all of them can."""
        cluster = self._cluster
        await wait_for_rejoins(cluster, actions)
        if pool.retiring:
            await _wait_for_returning_workers(pool, actions.timeout)
        self._check_move(pool, name)

        def unready() -> dict[str, str]:
            """Each tokenizer that has not opened the pool, with its reason if it has failed."""
            local_names = ((watcher, watcher.name_for(pool)) for watcher in cluster.watchers)
            return {
                watcher.peer: watcher.report.problems.get(local_name, "")
                for watcher, local_name in local_names
                if local_name not in watcher.report.open_pools
            }

        actions.progress.stage = f"waiting for the tokenizers to open {pool.name}"
        await cluster.until(lambda: not unready() or any(unready().values()), actions.timeout)
        failed = {peer: why for peer, why in unready().items() if why}
        reasons = failed or dict.fromkeys(unready(), f"it took more than {actions.timeout:.3g} s")
        return "; ".join(
            f"the tokenizer at {peer} cannot open {pool.name}: {why}" for peer, why in reasons.items()
        )

    def _check_move(self, pool: LivePool, name: str) -> None:
        self.check(name)
        if self._cluster.pools.get(pool.name) is not pool:
            raise RequestError(Code.NOT_FOUND, f"the pool {pool.name} has been retired meanwhile")
        if problem := self._why_it_would_not_serve(pool, name):
            raise RequestError(Code.FAILED_PRECONDITION, problem)

    def _why_it_would_not_serve(self, pool: LivePool, name: str) -> str:
        if pool.fleet.desired.paused:
            return f"{pool.name} is paused; resume it first"
        serving = [worker for worker in pool.workers.values() if worker.available and worker.confirmed]
        if not serving:
            return f"{pool.name} has no worker that takes requests; start one, and wait until it is ready"
        vocabulary = serving[0].identity.vocabulary
        if any(each.vocabulary != vocabulary for each in pool.dispatcher.tokenizers.by_number.values()):
            return f"a tokenizer has another vocabulary for {pool.name} than its workers; check their --model"
        earlier = self._cluster.names().get(name)
        if earlier and earlier.kind and pool.kind and earlier.kind is not pool.kind:
            return f"{name} is of the kind {earlier.kind}, and {pool.name} of the kind {pool.kind}"
        return ""


async def _wait_for_returning_workers(pool: LivePool, seconds: float) -> None:
    """A retired pool's workers ask to join every second, and may then have to load their weights again."""
    workers, rejoined_by = pool.workers.values(), time.monotonic() + REJOIN_SECONDS

    def has_outcome() -> bool:
        if any(each.available and each.confirmed for each in workers):
            return True
        is_loading = any(each.state in (WORKER_STATE_STARTING, WORKER_STATE_UPDATING) for each in workers)
        return time.monotonic() >= rejoined_by and not is_loading

    await poll_until(has_outcome, seconds)
