"""Takes jobs away from a worker that is lost or must be emptied.

The scheduler keeps none of a request's output. So a recalled job goes back to its tokenizer, which sends it
again with the tokens so far. Below, `pool` is all the workers of the pool.
"""

from collections.abc import Container, Iterable

from shoal.common.errors import Code
from shoal.common.moves import MOVE_REASON, Move
from shoal.scheduler.dispatch.capacity import PoolCapacity
from shoal.scheduler.dispatch.scheduled_job import ScheduledJob
from shoal.scheduler.dispatch.worker_handle import WorkerHandle
from shoal.v1.cluster_pb2 import Notice, Returned


def recall(worker: WorkerHandle, reason: Move, jobs: Iterable[ScheduledJob] | None = None) -> None:
    """Recalls the given jobs, or else all of the worker's."""
    lost = reason is Move.WORKER_LOST
    for job in list(worker.channel.jobs.values() if jobs is None else jobs):
        returned = Returned(id=job.id, attempt=job.proto.attempt, lost=lost and job.sent, reason=reason)
        job.tokenizer.notices.put(Notice(returned=returned))
        worker.channel.remove(job, Code.CANCELLED)
        job.recalled_for = reason
        job.span.add_event("worker lost" if lost else "recalled", {MOVE_REASON: reason.value})
        job.end(Code.UNAVAILABLE if lost else None)


def drain(workers: list[WorkerHandle], pool: Iterable[WorkerHandle]) -> None:
    """Recalls the workers' jobs, except those that no other worker can hold, if there are others."""
    others = [each for each in pool if each.available]
    for worker in workers:
        jobs = worker.channel.jobs.values()
        movable = [job for job in jobs if _fits_any(job, worker.channel.length_of(job), others)]
        recall(worker, Move.DRAIN, movable if others else jobs)


def recall_for_lost_adapters(
    worker: WorkerHandle, pool: Iterable[WorkerHandle], fingerprints: Container[str]
) -> None:
    """Recalls those adapters' jobs that another worker can run. The worker fails the rest."""
    others = [each for each in pool if each.available]
    jobs = [job for job in worker.channel.jobs.values() if job.adapter in fingerprints]
    recall(worker, Move.ADAPTER_LOST, [job for job in jobs if _fits_any(job, job.length, others)])


def recall_from_leaving(
    worker: WorkerHandle, pool: Iterable[WorkerHandle], capacity: PoolCapacity, paused: bool
) -> None:
    """Recalls what another worker can hold. A job with no max_tokens may need this worker's capacity."""
    jobs = list(worker.channel.jobs.values())
    if capacity.largest or not paused:  # The last worker of a paused pool would finish nothing.
        most = capacity.largest.sequence_tokens if capacity.largest else 0
        others = [each for each in pool if each.available and each.capacity <= most]
        jobs = [
            job for job in jobs if _fits_any(job, job.length if job.is_bounded else worker.capacity, others)
        ]
    recall(worker, Move.WORKER_LEAVING, jobs)


def _fits_any(job: ScheduledJob, length: int, workers: list[WorkerHandle]) -> bool:
    return any(each.capacity >= length and each.has_adapter_of(job) for each in workers)
