"""Which worker a request goes to: one with its prompt cached and its adapter in a slot, if not busier."""

import time
from bisect import bisect_left
from collections.abc import Iterable
from statistics import fmean

from shoal.scheduler.desired_state import NO_WEIGHTS
from shoal.scheduler.dispatch.scheduled_job import ScheduledJob
from shoal.scheduler.dispatch.worker_handle import WorkerHandle

# The unit of a worker's cost is the prompt: having none of it cached costs 1. Against that are weighed
# the worker's lack of room and its share of recent requests. Without the latter, a quiet cluster would
# send everything to whichever worker first saw the common system prompt, and use only its cache.
LOAD_WEIGHT = 0.5
LOAD_SLACK = 4  # so few sequences add almost nothing to a step's time
HISTORY_WEIGHT = 0.25
HISTORY_PER_WORKER = 25  # requests
# Reading an adapter into a slot, which also evicts another's; and first waiting for a slot to come free.
SLOT_LOAD_COST = 0.5
SLOT_WAIT_COST = 1.5


def eligible_workers(job: ScheduledJob, workers: Iterable[WorkerHandle]) -> list[WorkerHandle]:
    """The workers that could take the job now, whatever their weights: with room, or else by preempting."""
    capable = [worker for worker in workers if worker.serving and worker.can_hold(job)]
    with_room = [worker for worker in capable if worker.channel.has_room(job) and accepts(worker, job)]
    return with_room or [worker for worker in capable if _would_preempt(worker, job) and accepts(worker, job)]


def workers_with_same_weights(job: ScheduledJob, workers: Iterable[WorkerHandle]) -> list[WorkerHandle]:
    """The workers with the weights that made the job's last token, even if they take no new request."""
    return [
        worker
        for worker in workers
        if worker.target_weights.fingerprint == job.weights_fingerprint
        and (worker.in_sync or (worker.loaded_weights or NO_WEIGHTS).fingerprint == job.weights_fingerprint)
        and worker.available
        and worker.can_hold(job)
    ]


def eligible_during_update(job: ScheduledJob, workers: list[WorkerHandle]) -> list[WorkerHandle]:
    """Room is ignored: left in the queue, the job would hold up others that can go to any worker."""
    open_now = [worker for worker in workers if worker.in_sync and accepts(worker, job)]
    return [worker for worker in open_now if not worker.updating] or open_now


def choose_worker(job: ScheduledJob, workers: list[WorkerHandle]) -> WorkerHandle:
    """Picks the worker with the lowest cost, and counts the job in that worker's `recent_requests`."""
    if len(workers) == 1:
        best = workers[0]
    else:
        per_sequence = LOAD_WEIGHT / (fmean([len(each.channel.jobs) for each in workers]) + LOAD_SLACK)
        per_request = HISTORY_WEIGHT / (fmean([each.recent_requests for each in workers]) + 1)

        def cost(worker: WorkerHandle) -> float:
            load = worker.recent_requests * per_request - worker.channel.free_sequences * per_sequence
            return load + _slot_cost(job, worker) - cached_share(job, worker.channel.cached_pages)

        best = min(workers, key=cost)
    fade = 1 - 1 / (HISTORY_PER_WORKER * len(workers))
    for worker in workers:
        worker.recent_requests *= fade
    best.recent_requests += 1
    return best


def emptiest_worker(job: ScheduledJob, workers: Iterable[WorkerHandle]) -> WorkerHandle | None:
    """The worker with the fewest jobs among those that could hold this one, where room comes soonest."""
    capable = [worker for worker in workers if worker.serving and worker.can_hold(job)]
    free = [worker for worker in capable if not any(each.isolated for each in worker.channel.jobs.values())]
    return min(free, key=lambda worker: len(worker.channel.jobs), default=None)


def cached_share(job: ScheduledJob, cached: set[int]) -> float:
    """The share of the prompt that is cached. Prefixes are evicted from the end, so bisection finds it."""
    pages = job.pages
    if not pages or pages[0] not in cached:
        return 0.0
    return bisect_left(pages, True, key=lambda page: page not in cached) / len(pages)


def accepts(worker: WorkerHandle, job: ScheduledJob) -> bool:
    """Whether the worker may be sent the job now, room aside. An isolated job shares no worker."""
    other = next(iter(worker.channel.jobs.values()), None)  # An isolated job would be the only one.
    return other is None or not (job.isolated or other.isolated or worker.channel.batcher.full)


def _slot_cost(job: ScheduledJob, worker: WorkerHandle) -> float:
    """An adapter that one of the worker's jobs uses is in a slot or about to be, reported or not."""
    in_use = worker.channel.jobs_by_adapter
    if not job.adapter or job.adapter in in_use or job.adapter in worker.channel.slotted_adapters:
        return 0.0
    return SLOT_LOAD_COST if len(in_use) < worker.identity.adapter_slots else SLOT_WAIT_COST


def _would_preempt(worker: WorkerHandle, job: ScheduledJob) -> bool:
    counts = worker.channel.sequences_by_priority
    ahead = sum(count for priority, count in counts.items() if priority >= job.priority)
    if ahead >= min(worker.max_running, counts.total()):
        return False
    # A job that has aged up to this priority is not preempted again.
    now = time.monotonic()
    return not any(
        each.priority < job.priority <= each.aged_priority(now) for each in worker.channel.jobs.values()
    )
