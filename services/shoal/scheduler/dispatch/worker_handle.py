"""A worker as the scheduler knows it, and the means of bringing it to the state that it should have."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable

from shoal.common.release import release_of
from shoal.scheduler.desired_state import NO_WEIGHTS, WeightsRef
from shoal.scheduler.dispatch.worker_channel import WorkerChannel
from shoal.v1 import admin_pb2
from shoal.v1.cluster_pb2 import Command, CommandResult, Desired, JoinRequest

log = logging.getLogger(__name__)

# Sends a command with a timeout. Silence and broken connections are results too.
Ask = Callable[[Command, float], Awaitable[CommandResult]]

LONGEST_CHANGE = 3600.0  # It may have to download a checkpoint.
LONGEST_RETRY_DELAY = 30.0


class WorkerHandle:
    def __init__(
        self,
        identity: JoinRequest,
        address: str,
        channel: WorkerChannel,
        ask: Ask,
        on_answer: Callable[["WorkerHandle"], None],
    ) -> None:
        self.identity, self.address, self.channel, self.ask = identity, address, channel, ask
        self.id, self.release = identity.worker_id, release_of(identity.release)
        self.capacity = _capacity(identity)  # for one sequence
        self.max_running = identity.max_running
        self.target_weights = NO_WEIGHTS  # those that it should have, which in an update lag the cluster's
        self.loaded_weights = WeightsRef.of(identity.weights)  # those that it can serve with, as it last said
        self.recent_requests = 0.0  # a fading count of the requests routed to it
        self.catching_up_until = 0.0  # on time.monotonic(); until then it may take over others' streams
        self.drained = identity.drained
        self.leaving = False
        self.updating = False  # it takes no new request, as its weights are about to be swapped
        self.stalled = False  # its load of weights is getting nowhere
        self.in_sync = False  # it has confirmed all that was asked of it
        self.in_sync_at = 0.0  # when it last did so, on time.monotonic()
        self.problem = ""  # why its last try at that failed
        self.confirmed: Desired | None = None
        self._on_answer = on_answer
        self._serials = itertools.count(1)
        self._reconciling: asyncio.Task[None] | None = None

    @property
    def available(self) -> bool:
        """It takes requests, or soon will. A newcomer's first load may yet kill it, as often as it joins."""
        has_worked = bool(self.confirmed or self.loaded_weights)
        return has_worked and not (self.drained or self.leaving or self.problem or self.stalled)

    @property
    def cache_is_sized(self) -> bool:
        """A worker that joins a released cluster sizes its cache only at Resume."""
        return self.identity.kv_capacity_tokens > 0

    @property
    def serving(self) -> bool:
        return self.in_sync and self.available and not self.updating

    @property
    def state(self) -> admin_pb2.WorkerState.ValueType:
        if self.leaving:
            return admin_pb2.WORKER_STATE_DRAINING
        if self.problem:
            return admin_pb2.WORKER_STATE_FAILED
        if self.confirmed is None:
            return admin_pb2.WORKER_STATE_STARTING
        if self.updating or self.confirmed.weights.fingerprint != self.target_weights.fingerprint:
            return admin_pb2.WORKER_STATE_UPDATING
        if self.drained:
            return (
                admin_pb2.WORKER_STATE_DRAINED if self.confirmed.drained else admin_pb2.WORKER_STATE_DRAINING
            )
        if self.confirmed.released:
            return admin_pb2.WORKER_STATE_RELEASED
        return admin_pb2.WORKER_STATE_PAUSED if self.confirmed.paused else admin_pb2.WORKER_STATE_READY

    def reconcile(self, desired: Desired, traceparent: str = "") -> "asyncio.Future[CommandResult]":
        """Returns the first try's result. It gets no request until a try has worked."""
        self.close()
        self.in_sync = False
        desired.serial = next(self._serials)
        first: asyncio.Future[CommandResult] = asyncio.get_running_loop().create_future()
        self._reconciling = asyncio.create_task(self._retry_until_confirmed(desired, traceparent, first))

        def ended(_: object) -> None:
            if not first.done():
                first.set_result(CommandResult(message=f"{self.id} left before it answered"))

        self._reconciling.add_done_callback(ended)
        return first

    def close(self) -> None:
        if self._reconciling:
            self._reconciling.cancel()

    async def _retry_until_confirmed(
        self, desired: Desired, traceparent: str, first: "asyncio.Future[CommandResult]"
    ) -> None:
        delay = 0.25
        while True:
            result = await self.ask(Command(become=desired, traceparent=traceparent), LONGEST_CHANGE)
            if not result.success and result.message != self.problem:
                log.error(
                    "%s cannot serve with the weights %s: %s", self.id, self.target_weights, result.message
                )
            if result.HasField("held"):
                self.loaded_weights = WeightsRef.of(result.held)
            if result.kv_capacity_tokens:
                self.identity.kv_capacity_tokens = result.kv_capacity_tokens
                self.capacity = _capacity(self.identity)
            self.in_sync, self.problem = result.success, "" if result.success else result.message
            if result.success:
                self.confirmed, self.stalled, self.in_sync_at = desired, False, time.monotonic()
            if not first.done():
                first.set_result(result)
            self._on_answer(self)
            if result.success:
                return
            await asyncio.sleep(delay)
            delay, traceparent = min(2 * delay, LONGEST_RETRY_DELAY), ""


def _capacity(identity: JoinRequest) -> int:
    """Until a worker has sized its cache, all that is known is its context."""
    return min(identity.context_length, identity.kv_capacity_tokens or identity.context_length)
