"""The adapters that a pool's jobs may name, and when each was last in use."""

import time
from collections import Counter
from collections.abc import Collection, Iterable

from shoal.common.errors import Code, RequestError
from shoal.common.fingerprints import short
from shoal.scheduler.dispatch.scheduled_job import ScheduledJob
from shoal.scheduler.dispatch.worker_handle import WorkerHandle


class AdapterUse:
    def __init__(self) -> None:
        self._last_used: dict[str, float] = {}  # by fingerprint, on time.monotonic()
        self._jobs: Counter[str] = Counter()
        self._availability: dict[str, object] = {}  # of each adapter that has jobs, at the last `changed`

    def allow(self, fingerprints: Iterable[str]) -> None:
        """Sets the pool's adapters. One that is new counts as having just been used."""
        now = time.monotonic()
        self._last_used = {each: self._last_used.get(each, now) for each in fingerprints}

    def touch(self, fingerprint: str) -> None:
        if fingerprint in self._last_used:
            self._last_used[fingerprint] = time.monotonic()

    def add(self, job: ScheduledJob) -> None:
        if job.adapter:
            self._jobs[job.adapter] += 1

    def remove(self, job: ScheduledJob) -> None:
        if job.adapter:
            self.touch(job.adapter)
            self._jobs[job.adapter] -= 1
            if not self._jobs[job.adapter]:
                del self._jobs[job.adapter]

    def unused_seconds(self, fingerprint: str) -> float:
        return 0.0 if fingerprint in self._jobs else time.monotonic() - self._last_used[fingerprint]

    def changed(self, workers: Collection[WorkerHandle]) -> set[str]:
        """The adapters in use that other workers can serve, or fail to get, than at the last call."""
        before, self._availability = self._availability, {}
        for adapter in self._jobs:
            self._availability[adapter] = [
                (each.id, each.available, adapter in each.adapters, each.adapter_problem(adapter))
                for each in workers
            ]
        return {adapter for adapter, now in self._availability.items() if now != before.get(adapter)}

    def why_it_cannot_run(self, job: ScheduledJob, workers: Collection[WorkerHandle]) -> RequestError | None:
        """A request that has begun waits for a worker with its adapter, since one may be about to rejoin."""
        if not job.adapter:
            return None
        if job.adapter not in self._last_used:
            message = f"{_title(job)} has been unloaded or replaced; send a new request, without pinned_model"
            return RequestError(Code.NOT_FOUND, message)
        if workers and not job.proto.resumed and all(each.adapter_problem(job.adapter) for each in workers):
            message = f"no worker can get {_title(job)}{adapter_problems(job, workers)}"
            return RequestError(Code.UNAVAILABLE, message, reason="ADAPTER_UNAVAILABLE")
        return None


def adapter_problems(job: ScheduledJob, workers: Iterable[WorkerHandle]) -> str:
    """Why each worker lacks the job's adapter, worded as the end of a message."""
    return "".join(
        f"; {each.id}: {each.adapter_problem(job.adapter) or 'it is still fetching the adapter'}"
        for each in workers
        if not each.has_adapter_of(job)
    )


def _title(job: ScheduledJob) -> str:
    return f"the adapter {job.proto.adapter_name} ({short(job.adapter)})"
