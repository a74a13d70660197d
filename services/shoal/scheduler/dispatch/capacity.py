"""How long a sequence a pool's workers can hold, and the refusal of a job that none of them could run."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from shoal.common.errors import Code, RequestError, too_long
from shoal.scheduler.dispatch.scheduled_job import ScheduledJob
from shoal.scheduler.dispatch.worker_handle import WorkerHandle
from shoal.v1.cluster_pb2 import Capacity


def counted_workers(workers: Iterable[WorkerHandle]) -> list[WorkerHandle]:
    """The available workers. Those that have not sized their caches count only while no other has."""
    available = [worker for worker in workers if worker.available]
    return [worker for worker in available if worker.cache_is_sized] or available


@dataclass(frozen=True)
class PoolCapacity:
    largest: Capacity | None = None  # as tokenizers are told it; None while no worker is available
    smallest: int = 0  # in tokens
    is_exact: bool = False  # Until a worker has sized its cache, these are only upper bounds.

    @classmethod
    def of(cls, workers: Iterable[WorkerHandle]) -> Self:
        if not (counted := counted_workers(workers)):
            return cls()
        roomiest = max(counted, key=lambda worker: worker.capacity)
        largest = Capacity(
            sequence_tokens=roomiest.capacity,
            vocabulary=roomiest.identity.vocabulary,
            models=sorted({worker.identity.model for worker in counted}),
        )
        return cls(largest, min(worker.capacity for worker in counted), roomiest.cache_is_sized)

    def holds(self, job: ScheduledJob) -> bool:
        return self.largest is not None and job.length <= self.largest.sequence_tokens

    def refusal(self, job: ScheduledJob) -> RequestError | None:
        """A job that some worker could once hold gets no error here: it waits for such a worker."""
        if self.largest is None:
            return None
        if job.tokenizer.vocabulary != self.largest.vocabulary:
            message = "the tokenizer and the workers have different vocabularies; give them the same --model"
            return RequestError(Code.UNAVAILABLE, message, reason="MODEL_MISMATCH")
        if job.has_fitted or self.holds(job):
            return None
        prompt, most = job.proto.prompt_tokens, self.largest.sequence_tokens
        rest = "max_tokens" if job.proto.HasField("max_tokens") else "the least output"
        excess = f"prompt ({prompt:,} tokens) and {rest} ({job.length - prompt:,}) exceed"
        if job.has_inputs:
            excess = f"an input ({job.length:,} tokens) exceeds"
        return too_long(
            f"{excess} the {most:,} tokens that a worker can hold (--kv-cache-tokens, --context-length)"
        )
