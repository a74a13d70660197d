"""Which worker a request goes to: the one that has most of its prompt cached, unless that one is busier."""

import time
from bisect import bisect_left
from collections.abc import Iterable
from statistics import fmean

from shoal.scheduler.desired_state import NO_WEIGHTS
from shoal.scheduler.dispatch.scheduled_job import ScheduledJob
from shoal.scheduler.dispatch.worker_handle import WorkerHandle

# A worker's cost is in prompts: having none of this one cached costs 1. Against that are weighed
# its lack of room now, and its share of recent requests. Without the latter, a quiet cluster would
# send everything to whichever worker first saw the common system prompt, and use only its cache.
LOAD_WEIGHT = 0.5
LOAD_SLACK = 4  # sequences: so few cost a step next to nothing
HISTORY_WEIGHT = 0.25
HISTORY_PER_WORKER = 25  # requests


def eligible_workers(job: ScheduledJob, workers: Iterable[WorkerHandle]) -> list[WorkerHandle]:
    """Those that it may go to now, whatever their weights. If there are none, it waits."""
    capable = [worker for worker in workers if worker.serving and worker.capacity >= job.length]
    with_room = [worker for worker in capable if worker.channel.has_room(job) and accepts(worker, job)]
    return with_room or [worker for worker in capable if _would_preempt(worker, job) and accepts(worker, job)]


def workers_with_same_weights(job: ScheduledJob, workers: Iterable[WorkerHandle]) -> list[WorkerHandle]:
    """Those that have the weights which made its last token, even if they take no new request."""
    return [
        worker
        for worker in workers
        if worker.target_weights.fingerprint == job.weights_fingerprint
        and (worker.in_sync or (worker.loaded_weights or NO_WEIGHTS).fingerprint == job.weights_fingerprint)
        and worker.available
        and worker.capacity >= job.length
    ]


def eligible_during_update(job: ScheduledJob, workers: list[WorkerHandle]) -> list[WorkerHandle]:
    """It waits its turn at one of these, since in the queue it would hold up those that can go anywhere."""
    open_now = [worker for worker in workers if worker.in_sync and accepts(worker, job)]
    return [worker for worker in open_now if not worker.updating] or open_now


def choose_worker(job: ScheduledJob, workers: list[WorkerHandle]) -> WorkerHandle:
    """One of its takers. The choice counts towards their history."""
    if len(workers) == 1:
        best = workers[0]
    else:
        per_sequence = LOAD_WEIGHT / (fmean([len(each.channel.jobs) for each in workers]) + LOAD_SLACK)
        per_request = HISTORY_WEIGHT / (fmean([each.recent_requests for each in workers]) + 1)

        def cost(worker: WorkerHandle) -> float:
            load = worker.recent_requests * per_request - worker.channel.free_sequences * per_sequence
            return load - cached_share(job, worker.channel.cached_pages)

        best = min(workers, key=cost)
    fade = 1 - 1 / (HISTORY_PER_WORKER * len(workers))
    for worker in workers:
        worker.recent_requests *= fade
    best.recent_requests += 1
    return best


def emptiest_worker(job: ScheduledJob, workers: Iterable[WorkerHandle]) -> WorkerHandle | None:
    """Where room for it is soonest made."""
    capable = [worker for worker in workers if worker.serving and worker.capacity >= job.length]
    free = [worker for worker in capable if not any(each.isolated for each in worker.channel.jobs.values())]
    return min(free, key=lambda worker: len(worker.channel.jobs), default=None)


def cached_share(job: ScheduledJob, cached: set[int]) -> float:
    """Prefixes are evicted from their ends, so the pages that a worker has are the first ones."""
    pages = job.pages
    if not pages or pages[0] not in cached:
        return 0.0
    return bisect_left(pages, True, key=lambda page: page not in cached) / len(pages)


def accepts(worker: WorkerHandle, job: ScheduledJob) -> bool:
    """Whether the worker may be sent it now, room aside. A request that runs alone has no company."""
    held = next(iter(worker.channel.jobs.values()), None)
    return held is None or not (job.isolated or held.isolated or worker.channel.batcher.full)


def _would_preempt(worker: WorkerHandle, job: ScheduledJob) -> bool:
    counts = worker.channel.sequences_by_priority
    ahead = sum(count for priority, count in counts.items() if priority >= job.priority)
    if ahead >= min(worker.max_running, counts.total()):
        return False
    # One that has aged to this priority is not put aside again.
    now = time.monotonic()
    return not any(
        each.priority < job.priority <= each.aged_priority(now) for each in worker.channel.jobs.values()
    )
