"""The scheduler's view of one worker, and the retry loop that brings the worker to its desired state."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Mapping

from shoal.common.fingerprints import short
from shoal.common.release import release_of
from shoal.scheduler.desired_state import NO_WEIGHTS, WeightsRef
from shoal.scheduler.dispatch.scheduled_job import ScheduledJob
from shoal.scheduler.dispatch.worker_channel import WorkerChannel
from shoal.v1 import admin_pb2
from shoal.v1.cluster_pb2 import Command, CommandResult, Desired, JoinRequest

log = logging.getLogger(__name__)

# Sends a command to one worker. A timeout or a broken connection is a failed result, not an exception.
Ask = Callable[[Command, float], Awaitable[CommandResult]]

LONGEST_CHANGE = 3600.0  # seconds; the worker may have to download a checkpoint
FIRST_RETRY_DELAY = 0.25
LONGEST_RETRY_DELAY = 30.0
FETCH_POLL_SECONDS = 1.0  # how often a worker is asked about adapters that it is still fetching

NO_SLOTS = "it has no slots for adapters (--adapter-slots)"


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
        self.capacity = _capacity(identity)  # the most tokens that one sequence can have on this worker
        self.max_running = identity.max_running
        self.target_weights = NO_WEIGHTS  # what it should load; during an update, maybe the old weights
        self.loaded_weights = WeightsRef.of(identity.weights)  # as it last reported; None if it has none
        self.recent_requests = 0.0  # a decaying count of the requests routed to it
        self.catching_up_until = 0.0  # on time.monotonic(); until then it may take over others' streams
        self.drained = identity.drained  # by the Drain call
        self.leaving = False  # after SIGTERM
        self.dismissed = asyncio.Event()  # It no longer belongs to this pool, and must ask to join again.
        self.updating = False  # It takes no new request, because its weights are about to be swapped.
        self.stalled = False  # It is loading weights and makes no progress.
        self.in_sync = False  # It has confirmed the latest desired state. Until then it gets no request.
        self.in_sync_at = 0.0  # when it last did so, on time.monotonic()
        self.problem = ""  # why its last attempt to reach the desired state failed
        self.confirmed: Desired | None = None
        self.adapters: frozenset[str] = frozenset()  # the fingerprints of those that it can serve
        self._adapter_failures: dict[str, str] = {}  # by fingerprint; those still being fetched are not here
        self._on_answer = on_answer
        self._serials = itertools.count(1)
        self._reconciling: asyncio.Task[None] | None = None

    @property
    def available(self) -> bool:
        """Whether the worker takes requests, or soon will.

        A worker that has never loaded weights does not count: the load may kill it each time that it joins.
        """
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

    def has_adapter_of(self, job: ScheduledJob) -> bool:
        return not job.adapter or job.adapter in self.adapters

    def can_hold(self, job: ScheduledJob) -> bool:
        return self.capacity >= job.length and self.has_adapter_of(job)

    def adapter_problem(self, fingerprint: str) -> str:
        """Why the worker cannot get that adapter. Empty if it has the adapter, or may soon have it."""
        return self._adapter_failures.get(fingerprint, "") if self.identity.adapter_slots else NO_SLOTS

    def lose_adapters(self, problems: Mapping[str, str]) -> None:
        """Stops counting on adapters that the worker had confirmed, and has it fetch them again."""
        self.adapters = self.adapters.difference(problems)
        self._adapter_failures.update(problems)
        if self.confirmed and self._reconciling and self._reconciling.done():
            lacking = CommandResult(adapter_problems=problems)
            self._reconciling = asyncio.create_task(self._retry_adapters(self.confirmed, lacking))

    def send(self, desired: Desired, traceparent: str = "") -> "asyncio.Future[CommandResult]":
        """Sends `desired` until the worker confirms it. The future has the first try's result."""
        self.close()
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
        delay = FIRST_RETRY_DELAY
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
            if result.success:
                self.confirmed, self.stalled = desired, False
                self.in_sync_at = self.in_sync_at if self.in_sync else time.monotonic()
                self._record_adapters(desired, result)
            self.in_sync, self.problem = result.success, "" if result.success else result.message
            if not first.done():
                first.set_result(result)
            self._on_answer(self)
            if result.success:
                return await self._retry_adapters(desired, result)
            await asyncio.sleep(delay)
            delay, traceparent = min(2 * delay, LONGEST_RETRY_DELAY), ""

    async def _retry_adapters(self, desired: Desired, last: CommandResult) -> None:
        """A worker that lacks an adapter serves the rest, and tries again whenever it is sent `desired`."""
        delay = FIRST_RETRY_DELAY
        while last.adapter_problems:
            await asyncio.sleep(min(delay, FETCH_POLL_SECONDS) if last.pending_adapters else delay)
            delay = min(2 * delay, LONGEST_RETRY_DELAY)
            if (result := await self.ask(Command(become=desired), LONGEST_CHANGE)).success:
                self._record_adapters(desired, last := result)
                self._on_answer(self)

    def _record_adapters(self, desired: Desired, result: CommandResult) -> None:
        lacking, pending = dict(result.adapter_problems), set(result.pending_adapters)
        failures = {fingerprint: why for fingerprint, why in lacking.items() if fingerprint not in pending}
        for fingerprint in sorted(failures.keys() - self._adapter_failures.keys()):
            fields = {"reason": failures[fingerprint]}
            log.error("%s cannot get the adapter %s", self.id, short(fingerprint), extra=fields)
        self.adapters = frozenset(each.fingerprint for each in desired.adapters).difference(lacking)
        self._adapter_failures = failures


def _capacity(identity: JoinRequest) -> int:
    """Until a worker has sized its cache, its context length is the only known limit."""
    return min(identity.context_length, identity.kv_capacity_tokens or identity.context_length)
