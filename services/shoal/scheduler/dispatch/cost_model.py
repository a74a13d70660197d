"""Estimates of a request's cost to a worker, from the workers' censuses: their reports of jobs and speed."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from shoal.scheduler.dispatch.routing import cached_share
from shoal.scheduler.dispatch.scheduled_job import ScheduledJob
from shoal.scheduler.dispatch.worker_handle import WorkerHandle
from shoal.v1.admin_pb2 import REQUEST_STATE_COMPILING, REQUEST_STATE_RUNNING, REQUEST_STATE_WAITING
from shoal.v1.cluster_pb2 import JobStatus, Rates

GROWTH_TOKENS = 32  # spare room for each moved sequence, so that the target does not preempt it at once


class Candidate(NamedTuple):
    """A request that might move, as its worker's census describes it."""

    job: ScheduledJob
    status: JobStatus

    @property
    def context_tokens(self) -> int:
        return self.job.proto.prompt_tokens + self.status.sequences * self.status.longest_output

    @property
    def lacks_room(self) -> bool:
        """Whether sequences wait for room. Those of a costly grammar would wait on any worker."""
        is_throttled = self.status.costly_grammar and self.status.state == REQUEST_STATE_RUNNING
        return self.status.waiting_sequences > 0 and not is_throttled

    @property
    def is_decoding(self) -> bool:
        status = self.status
        return status.state == REQUEST_STATE_RUNNING and not (
            status.prefill_tokens or status.waiting_sequences
        )

    @property
    def tokens_left(self) -> int:
        """Expected, for each sequence. An answer that may stop at any time is taken to double its length."""
        proto, made = self.job.proto, self.status.longest_output
        expected = max(made, proto.least_tokens - made)
        return min(expected, proto.max_tokens - made) if self.job.is_bounded else expected

    def uncached_tokens(self, worker: WorkerHandle) -> float:
        cached = cached_share(self.job, worker.channel.cached_pages) * self.job.proto.prompt_tokens
        return self.context_tokens - cached


@dataclass(eq=False)
class ProjectedLoad:
    """A worker as it will be after the moves that are planned so far."""

    worker: WorkerHandle
    rates: Rates
    sequences: int
    free_sequences: int
    free_tokens: int
    prefill_seconds: float = 0.0  # the prefill that the worker has yet to do
    last_rank: float = -math.inf  # the highest among the jobs that awaited prefill before this round
    is_compiling: bool = False  # a grammar, which takes an unknown time

    @property
    def token_gap(self) -> float:
        """The seconds between two tokens of a stream."""
        return self.gap_with(0)

    def gap_with(self, more_sequences: int) -> float:
        return (self.sequences + more_sequences + self.rates.fixed_sequences) * self.rates.decode_seconds

    def added_delay(self, more_sequences: int) -> float:
        """How much longer the worker's streams would wait for one token each, summed over the streams."""
        after = (self.sequences + more_sequences) * self.gap_with(more_sequences)
        return after - self.sequences * self.token_gap

    def time_to_prefill(self, request: Candidate) -> float:
        return request.uncached_tokens(self.worker) * self.rates.prefill_seconds

    def count_prefill(self) -> None:
        """Sums the pending prefill. This visits every job of the worker, so call it only where needed."""
        channel = self.worker.channel
        for job in channel.jobs.values():
            if (status := channel.status(job)) is None:
                tokens = job.tokens - cached_share(job, channel.cached_pages) * job.proto.prompt_tokens
            elif status.state == REQUEST_STATE_RUNNING:
                tokens = status.prefill_tokens
            else:
                tokens = Candidate(job, status).uncached_tokens(self.worker)
            self.is_compiling |= status is not None and status.state == REQUEST_STATE_COMPILING
            if tokens:
                self.prefill_seconds += tokens * self.rates.prefill_seconds
                self.last_rank = max(self.last_rank, job.rank)

    def has_room(self, request: Candidate) -> bool:
        if not self.sequences and request.status.state == REQUEST_STATE_WAITING:
            return True  # An empty worker runs at least part of the request, and now none of it runs.
        needed = request.context_tokens + GROWTH_TOKENS * request.status.sequences
        return self.free_sequences >= request.status.sequences and self.free_tokens >= needed

    def take(self, request: Candidate) -> None:
        sequences = request.status.sequences
        self.sequences += sequences
        self.free_sequences -= sequences
        self.free_tokens -= request.context_tokens + GROWTH_TOKENS * sequences
        self.prefill_seconds += self.time_to_prefill(request)


def load_of(worker: WorkerHandle, source: WorkerHandle) -> ProjectedLoad:
    """A worker that has not been measured is taken to be as fast as the source.

    A worker on the same kind of device is never taken to be faster than the source: it was measured under
    a lighter load, with less attention to compute for each token.
    """
    channel, reference = worker.channel, source.channel.census.rates
    rates = Rates()
    rates.CopyFrom(channel.census.rates if channel.census.rates.decode_seconds else reference)
    if same_device(worker, source):
        rates.decode_seconds = max(rates.decode_seconds, reference.decode_seconds)
    rates.prefill_seconds = rates.prefill_seconds or rates.decode_seconds
    sequences = channel.sequences_by_priority.total()
    return ProjectedLoad(worker, rates, sequences, channel.free_sequences, channel.free_tokens)


def same_device(one: WorkerHandle, other: WorkerHandle) -> bool:
    return one.identity.device_kind == other.identity.device_kind
