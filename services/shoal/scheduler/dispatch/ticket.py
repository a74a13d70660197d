"""The scheduler's record of one attempt at a request."""

import time

from opentelemetry.trace import Span, SpanKind

from shoal.common.errors import Code
from shoal.common.moves import Move
from shoal.scheduler.dispatch.tokenizer_streams import Origin
from shoal.telemetry import tracing
from shoal.telemetry.tracing import Tracing
from shoal.v1.cluster_pb2 import Job


class Ticket:
    def __init__(self, job: Job, origin: Origin, ageing: float, tracer: Tracing) -> None:
        self.job, self.origin = job, origin
        self.id, self.priority, self.sequences = job.id, job.priority, job.sequences
        self.queued_at = time.monotonic()
        self.arrival = self.queued_at - job.age_seconds
        self.deadline = self.queued_at + job.seconds_left if job.HasField("seconds_left") else None
        self.tokens = job.prompt_tokens + job.output_tokens  # the KV cache that it needs to start
        self.is_bounded = job.HasField("max_tokens")
        rest = job.max_tokens if self.is_bounded else job.longest_output + 1
        self.length = job.prompt_tokens + rest  # what a worker must be able to hold for one sequence
        self.pages = memoryview(job.pages).cast("Q")
        job.ClearField("pages")
        self.rank = self.arrival - self.priority * ageing  # the lowest goes first
        self.waited = 0.0  # in the queue
        self.displaced_at: float | None = None  # when a higher priority first took its place at a worker
        self._ageing = ageing
        self.alone = job.alone
        self.weights = job.weights_fingerprint  # of those that made its last token, if it has made one
        # A worker of release 0.1.0 names no fingerprint, so the tokens count too.
        self.has_begun = bool(self.weights or (job.resumed and job.output_tokens))
        self.has_fitted = job.resumed  # some worker's cache
        self.worker_id: str | None = None
        self.sent = False
        self.recalled_for: Move | None = None
        self.destination: str | None = None  # the worker that rebalancing chose for its next attempt
        # The workers that rebalancing has taken it from, or failed to give it to.
        self.left: tuple[str, ...] = ()
        self._tracing = tracer
        self.span = tracer.start(
            "schedule",
            {"traceparent": job.traceparent},
            kind=SpanKind.PRODUCER,
            attributes={"shoal.attempt": job.attempt, "shoal.priority": job.priority},
        )
        self._stage: Span | None = None
        self._open = True

    def standing(self, now: float) -> float:
        """Its priority, raised by its waiting. This protects it from others, and never lets it preempt."""
        waited = self.waited + (0 if self.displaced_at is None else now - self.displaced_at)
        return self.priority + waited / self._ageing

    def enter(self, stage: str | None) -> None:
        """Ends the span of the stage that it was in, and starts the next one's."""
        if self._stage:
            tracing.end(self._stage)
        self._stage = self._tracing.start(stage, self.span) if stage and self.span.is_recording() else None

    def order(self) -> Job:
        """The job as its worker gets it."""
        job, now = self.job, time.monotonic()
        job.origin, job.age_seconds = self.origin.number, now - self.arrival
        job.traceparent = tracing.traceparent(self.span)
        if self.deadline is not None:
            job.seconds_left = self.deadline - now
        return job

    def end(self, failure: Code | None) -> None:
        if self._open:
            self._open = False
            if self._stage:
                tracing.end(self._stage, failure or Code.CANCELLED)
                self._stage = None
            tracing.end(self.span, failure)
