"""Whether a new job may enter its pool's queue: the queue's bounds, and the request ids that are taken."""

from shoal.common.errors import Code, RequestError
from shoal.common.settings import SchedulerSettings
from shoal.scheduler.dispatch.queue import JobQueue
from shoal.scheduler.dispatch.scheduled_job import ScheduledJob

RETRY_AFTER_SECONDS = 1.0


class RequestIds:
    """The jobs of each request id. All pools share one, so that an id names one request in the cluster."""

    def __init__(self) -> None:
        self.jobs: dict[str, list[ScheduledJob]] = {}

    def add(self, job: ScheduledJob) -> None:
        self.jobs.setdefault(job.request_id, []).append(job)

    def remove(self, job: ScheduledJob) -> None:
        self.jobs[job.request_id].remove(job)
        if not self.jobs[job.request_id]:
            del self.jobs[job.request_id]

    def is_taken(self, job: ScheduledJob) -> bool:
        """Jobs of inputs from one tokenizer share an id. That tokenizer has checked it against its own."""
        others = self.jobs.get(job.request_id, ())
        return any(not (job.has_inputs and each.tokenizer is job.tokenizer) for each in others)


class QueueBounds:
    def __init__(self, queue: JobQueue, settings: SchedulerSettings) -> None:
        self._queue, self._settings = queue, settings

    def is_full(self, job: ScheduledJob, less_requests: int = 0, less_tokens: int = 0) -> bool:
        """An empty queue takes any job, even one that is over --max-queue-tokens by itself."""
        over_tokens = self._queue.tokens - less_tokens + job.tokens > self._settings.max_queue_tokens
        return len(self._queue.jobs) - less_requests >= (1 if over_tokens else self._settings.max_queue)

    def victims_for(self, job: ScheduledJob) -> list[ScheduledJob]:
        """Jobs of lower priority at the back of the queue, but only if dropping them makes enough room."""
        victims, tokens = [], 0
        for each in self._queue.displaceable:
            if each.priority >= job.priority or each.rank <= job.rank:
                break
            victims.append(each)
            tokens += each.tokens
            if not self.is_full(job, len(victims), tokens):
                return victims
        return []

    def error(self, consequence: str = "") -> RequestError:
        message = (
            f"the queue is full, with {len(self._queue.jobs):,} requests of {self._queue.tokens:,} tokens"
            f" (--max-queue, --max-queue-tokens){consequence}"
        )
        return RequestError(Code.RESOURCE_EXHAUSTED, message, "QUEUE_FULL", RETRY_AFTER_SECONDS)
