"""The deadline of a queued job that no worker can take (--worker-wait)."""

import asyncio
import time
from collections.abc import Callable, Collection

from shoal.common.errors import Code, RequestError
from shoal.scheduler.dispatch.adapter_use import adapter_problems
from shoal.scheduler.dispatch.capacity import PoolCapacity
from shoal.scheduler.dispatch.queue import JobQueue
from shoal.scheduler.dispatch.scheduled_job import ScheduledJob
from shoal.scheduler.dispatch.worker_handle import WorkerHandle


class WorkerWait:
    """Calls `give_up`, which must take the job from the queue. After a pause, every wait begins again."""

    def __init__(self, queue: JobQueue, seconds: float, give_up: Callable[[ScheduledJob], None]) -> None:
        self._queue, self._seconds, self._give_up = queue, seconds, give_up
        self._running_since: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    def pause(self) -> None:
        self._running_since = None

    def run(self) -> None:
        """Ends a pause, and watches the jobs that have become unplaceable since the last call."""
        self._running_since = self._running_since or time.monotonic()
        if self._queue.unplaceable and not self._timer:
            self._expire()

    def _expire(self) -> None:
        """Gives up the jobs that have waited long enough, and sets a timer for the next."""
        self._timer, unplaceable = None, self._queue.unplaceable
        while self._running_since is not None and (job := next(iter(unplaceable), None)):
            if (left := max(unplaceable[job], self._running_since) + self._seconds - time.monotonic()) > 0:
                self._timer = asyncio.get_running_loop().call_later(left, self._expire)
                return
            self._give_up(job)


def no_worker_error(
    job: ScheduledJob, capacity: PoolCapacity, workers: Collection[WorkerHandle], seconds: float
) -> RequestError:
    """Says what kind of worker the job needed, and what is wrong with the pool's."""
    which = f"that can hold {job.length:,} tokens " if capacity.largest else ""
    why = "".join(
        f"; {each.id}: {each.problem or 'its load of weights is getting nowhere'}"
        for each in workers
        if each.problem or each.stalled
    )
    if job.adapter and capacity.largest:
        which += f"with the adapter {job.proto.adapter_name} "
        why += adapter_problems(job, workers)
    message = f"no worker {which}was available for {seconds:g} s (--worker-wait){why}"
    return RequestError(Code.UNAVAILABLE, message, reason="NO_WORKER")
