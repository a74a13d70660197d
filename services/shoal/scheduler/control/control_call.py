"""Runs one admin call in each of its pools: at once, or in that pool's queue of changes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from google.protobuf.duration_pb2 import Duration

from shoal.common.errors import Code, RequestError, SetupError
from shoal.scheduler.control.actions import ControlActions
from shoal.scheduler.control.fanout import merge_pools
from shoal.scheduler.control.operation import PoolProgress, TrackedOperation
from shoal.scheduler.control.operation_log import OperationLog
from shoal.scheduler.control.pool_control import PoolControl, PoolControls
from shoal.scheduler.control.targets import every_pool
from shoal.scheduler.desired_state import DesiredState
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.scheduler.pools.pool import LivePool
from shoal.v1 import admin_pb2 as pb

Work = Callable[[PoolControl, ControlActions], Awaitable[pb.ControlResponse]]

MAX_UNFINISHED = 2_000


@dataclass(frozen=True)
class CallPolicy:
    seconds: float  # each worker's time to answer, unless the caller says
    queues: bool  # whether it waits for its turn behind the pool's other changes
    # Whether the default timeout shrinks to fit the call's deadline, so that the caller learns who timed out.
    fits_deadline: bool = True
    is_bounded: bool = True  # whether MAX_UNFINISHED applies


@dataclass(frozen=True)
class ControlCall:
    cluster: LiveCluster
    controls: PoolControls
    operations: OperationLog
    operation: TrackedOperation
    options: pb.ControlOptions
    policy: CallPolicy
    deadline: float | None  # on time.monotonic(); None under no_wait

    def chosen_pools(self) -> list[LivePool]:
        """The pool that the call names, or else those in use and those with requests or calls left."""
        chosen = every_pool(self.cluster, self.options.model)
        if self.options.model:
            return chosen
        return [
            pool
            for pool in self.cluster.pools.values()
            if pool in chosen or pool.dispatcher.jobs or not self.controls[pool].changes.is_idle
        ]

    def check_all_first(self, check: Callable[[PoolControl], None]) -> None:
        """Checks several pools in advance, so that none changes if another would refuse in its turn."""
        pools = self.chosen_pools()
        for pool in pools if len(pools) > 1 else ():
            try:
                check(self.controls[pool])
            except RequestError as error:
                raise RequestError(error.code, f"{pool.name}: {error}") from None

    async def run(self, pools: Sequence[LivePool], work: Work) -> pb.ControlResponse:
        self._check_room(pools)
        return await self._wait(*self._start(pools, work))

    async def run_cluster_wide(
        self, change: Callable[[DesiredState], DesiredState], work: Work
    ) -> pb.ControlResponse:
        """As `run`. If the call names no model, `change` also applies to unused pools and to later ones."""
        pools = self.chosen_pools()
        if self.options.model:
            return await self.run(pools, work)
        self._check_room(pools)
        try:
            undo = self._change_absent_pools(change, pools)
        except SetupError as error:
            return self.finish(pb.ControlResponse(message=f"{error}; nothing changed"))
        task, parts = self._start(pools, work)
        task.add_done_callback(lambda _: (task.cancelled() or task.exception()) and undo())
        return await self._wait(task, parts)

    def finish(self, response: pb.ControlResponse) -> pb.ControlResponse:
        """Ends a call that has nothing to do in any pool."""
        self.operation.begin()
        self.operations.end(self.operation, response)
        return self.operation.response

    def _change_absent_pools(
        self, change: Callable[[DesiredState], DesiredState], present: list[LivePool]
    ) -> Callable[[], None]:
        """Applies the change to unused and future pools at once. Returns an undo, in case the call fails."""
        cluster, before = self.cluster, self.cluster.state
        absent = {pool.name: pool.fleet.desired for pool in cluster.pools.values() if pool not in present}
        pools = (
            replace(each, desired=change(each.desired)) if each.name in absent else each
            for each in before.pools
        )
        after = replace(before, pools=tuple(pools), new_pools=change(before.new_pools))
        if after != before:
            cluster.save(after)

        def undo() -> None:
            if (
                after == before
                or cluster.state.new_pools is not after.new_pools
                or cluster.first.fleet.closing
            ):
                return  # A later call has changed the state again, or the scheduler is stopping.
            state = replace(cluster.state, new_pools=before.new_pools)
            for name, desired in absent.items():
                if (
                    (pool := state.pool(name))
                    and pool == after.pool(name)
                    and not cluster.pools[name].workers
                ):
                    state = state.with_pool(replace(pool, desired=desired))
            with suppress(SetupError):
                cluster.save(state)

        return undo

    def _check_room(self, pools: Sequence[LivePool]) -> None:
        if len(self.operations) >= MAX_UNFINISHED and self.policy.is_bounded:
            message = f"{MAX_UNFINISHED:,} control calls are unfinished"
            raise RequestError(Code.RESOURCE_EXHAUSTED, message, retry_after=1.0)
        for pool in pools if self.policy.queues else ():
            self.controls[pool].changes.check_room()

    def _start(
        self, pools: Sequence[LivePool], work: Work
    ) -> tuple[asyncio.Task[pb.ControlResponse], list[asyncio.Task[pb.ControlResponse]]]:
        """Returns the task of the whole call, and that of each pool's part."""
        parts = {}
        for pool in pools:
            control = self.controls[pool]
            part = partial(self._run_part, work, control, self.operation.in_pool(pool.name))
            parts[pool.name] = (
                control.changes.enqueue(part) if self.policy.queues else asyncio.create_task(part())
            )
        task = asyncio.create_task(_merge_parts(parts))
        self.operations.track(self.operation, task)
        return task, list(parts.values())

    async def _wait(
        self, task: asyncio.Task[pb.ControlResponse], parts: list[asyncio.Task[pb.ControlResponse]]
    ) -> pb.ControlResponse:
        """A caller that hangs up takes its call out of the queues, unless it has begun in some pool."""
        if not self.options.no_wait:
            try:
                await asyncio.shield(task)
            except asyncio.CancelledError:
                if not (self.policy.queues and self.operation.has_begun):
                    for part in parts:
                        part.cancel()
                raise
        return self.operations.get(self.operation.id)

    async def _run_part(self, work: Work, control: PoolControl, progress: PoolProgress) -> pb.ControlResponse:
        is_late = self.deadline is not None and self.deadline <= time.monotonic()
        if is_late and self.policy.queues and not self.operation.has_begun:
            raise RequestError(Code.DEADLINE_EXCEEDED, "the deadline passed behind other control calls")
        deadline = self.deadline if self.policy.fits_deadline and not is_late else None
        timeout = seconds_of(self.options.timeout) or timeout_within(self.policy.seconds, deadline)
        self.operation.begin()
        return await work(control, ControlActions(control.pool.fleet, progress, timeout))


async def _merge_parts(parts: dict[str, asyncio.Task[pb.ControlResponse]]) -> pb.ControlResponse:
    """A pool that refuses the call is a failure among the results, unless every pool refuses it."""
    await asyncio.wait(parts.values())
    outcomes: dict[str, pb.ControlResponse | Exception] = {}
    for pool_name, part in parts.items():
        try:
            outcomes[pool_name] = part.result()
        except (RequestError, SetupError) as error:
            outcomes[pool_name] = error
    first, *others = outcomes.values()
    if all(isinstance(each, RequestError) for each in outcomes.values()) and isinstance(first, RequestError):
        raise first
    if others:
        return merge_pools(outcomes)
    return pb.ControlResponse(message=f"{first}; nothing changed") if isinstance(first, Exception) else first


def seconds_of(duration: Duration) -> float:
    return duration.ToNanoseconds() / 1e9


def timeout_within(seconds: float, deadline: float | None) -> float:
    """Leaves a fifth of the time before the deadline, in which to report who did not answer."""
    return seconds if deadline is None else max(0.001, min(seconds, 0.8 * (deadline - time.monotonic())))
