"""A pool's queue: by priority, and first come first served within a priority.

Waiting raises a job's priority (--ageing), so only jobs that arrive soon enough after it can overtake it.
"""

import heapq
import itertools
import time
from collections.abc import Callable, Iterator

from shoal.scheduler.dispatch.scheduled_job import ScheduledJob


class JobHeap:
    """A priority queue from which any job can be discarded. The lowest key comes first."""

    def __init__(self, key: Callable[[ScheduledJob], float]) -> None:
        self._key = key
        self._numbers = itertools.count()
        self._jobs: dict[int, ScheduledJob] = {}
        self._number_of: dict[ScheduledJob, int] = {}
        self._heap: list[tuple[float, float, int]] = []  # Discarded jobs' entries are dropped lazily.

    def add(self, job: ScheduledJob) -> None:
        self._number_of[job] = number = next(self._numbers)
        self._jobs[number] = job
        heapq.heappush(self._heap, (self._key(job), job.arrival, number))

    def discard(self, job: ScheduledJob) -> None:
        if (number := self._number_of.pop(job, None)) is not None:
            del self._jobs[number]
            if len(self._heap) > 2 * len(self._jobs):
                self._heap = [entry for entry in self._heap if entry[2] in self._jobs]
                heapq.heapify(self._heap)

    def first(self) -> ScheduledJob | None:
        while self._heap:
            if job := self._jobs.get(self._heap[0][2]):
                return job
            heapq.heappop(self._heap)
        return None

    def __iter__(self) -> Iterator[ScheduledJob]:
        """Yields the jobs in order, without sorting those that the caller never reaches."""
        if self.first():
            heap = self._heap.copy()
            while heap:
                if job := self._jobs.get(heapq.heappop(heap)[2]):
                    yield job


class JobQueue:
    """Jobs that only some workers can hold (`restricted`) or none (`unplaceable`) wait apart.

    So they block nobody. A worker cannot hold a job that is too long for it, or whose adapter it lacks.
    """

    def __init__(self) -> None:
        self.jobs: dict[ScheduledJob, None] = {}  # all of them, as a set that keeps its order
        self.tokens = 0
        self.by_rank = JobHeap(lambda job: job.rank)
        self.by_priority = JobHeap(lambda job: -job.priority)  # the same jobs, without their ageing
        self.restricted = JobHeap(lambda job: job.rank)
        self.unplaceable: dict[ScheduledJob, float] = {}  # no worker can hold them: since when, oldest first
        self.displaceable = JobHeap(lambda job: -job.rank)  # jobs with no output yet, the last in line first

    def put(self, job: ScheduledJob, *, restricted: bool = False, unplaceable: bool = False) -> None:
        """Adds the job, or moves it to another part of the queue."""
        if unplaceable and job in self.unplaceable:
            return
        self.discard(job)
        self.jobs[job] = None
        self.tokens += job.tokens
        if not job.has_output:
            self.displaceable.add(job)
        if unplaceable:
            self.unplaceable[job] = time.monotonic()
        else:
            for heap in [self.restricted] if restricted else [self.by_rank, self.by_priority]:
                heap.add(job)

    def discard(self, job: ScheduledJob) -> None:
        if job in self.jobs:
            del self.jobs[job]
            self.tokens -= job.tokens
            self.unplaceable.pop(job, None)
            for heap in (self.by_rank, self.by_priority, self.restricted, self.displaceable):
                heap.discard(job)

    def heads(self) -> set[ScheduledJob]:
        return {job for heap in (self.by_rank, self.by_priority, self.restricted) if (job := heap.first())}
