"""The scheduler's record of a job, which is one attempt at a request. Times are on time.monotonic().

A request to embed or rerank is several jobs, each with a few of its inputs.
"""

import time
from collections.abc import Iterable

from opentelemetry.trace import Span, SpanKind

from shoal.common.errors import Code
from shoal.common.moves import Move
from shoal.scheduler.dispatch.tokenizer_streams import TokenizerStream
from shoal.telemetry import tracing
from shoal.telemetry.tracing import Tracing
from shoal.v1.cluster_pb2 import Job


class ScheduledJob:
    def __init__(self, proto: Job, tokenizer: TokenizerStream, ageing: float, tracer: Tracing) -> None:
        self.proto, self.tokenizer = proto, tokenizer
        self.id, self.priority, self.sequences = proto.id, proto.priority, proto.sequences
        self.request_id, self.adapter = proto.request_id, proto.adapter_fingerprint
        self.has_inputs = proto.longest_input > 0  # Its sequences are inputs to pool, and make no tokens.
        self.queued_at = time.monotonic()
        self.arrival = self.queued_at - proto.age_seconds
        self.deadline = self.queued_at + proto.seconds_left if proto.HasField("seconds_left") else None
        self.tokens = proto.prompt_tokens + proto.output_tokens  # the KV cache that the job needs to start
        self.is_bounded = proto.HasField("max_tokens") or self.has_inputs
        rest = proto.max_tokens if self.is_bounded else proto.longest_output + 1
        # What a worker must be able to hold for one sequence.
        self.length = proto.longest_input or proto.prompt_tokens + rest
        self.pages = memoryview(proto.pages).cast("Q")  # hashes of the prompt's pages, for routing
        proto.ClearField("pages")
        self.rank = self.arrival - self.priority * ageing  # its place in the queue: the lowest goes first
        self.waited = 0.0  # seconds in the queue
        self.displaced_at: float | None = None  # when a higher priority first preempted it at a worker
        self._ageing = ageing
        self.isolated = proto.alone  # It is suspected of killing workers, and gets one to itself.
        self.weights_fingerprint = proto.weights_fingerprint  # of the weights that made its last token
        # A worker of release 0.1.0 names no fingerprint, so the tokens count too.
        self.has_output = bool(self.weights_fingerprint or (proto.resumed and proto.output_tokens))
        self.has_fitted = proto.resumed  # whether a worker has ever been large enough for it
        self.worker_id: str | None = None
        self.sent = False  # whether its batch has gone to the worker
        self.recalled_for: Move | None = None
        self.destination: str | None = None  # the worker that rebalancing chose for its next attempt
        # The workers that rebalancing has taken this request from, or failed to give it to.
        self.avoided_workers: tuple[str, ...] = ()
        self._tracing = tracer
        self.span = tracer.start(
            "schedule",
            {"traceparent": proto.traceparent},
            kind=SpanKind.PRODUCER,
            attributes={"shoal.attempt": proto.attempt, "shoal.priority": proto.priority},
        )
        if proto.adapter_name:
            self.span.set_attribute("shoal.adapter", proto.adapter_name)
        self._stage: Span | None = None

    def aged_priority(self, now: float) -> float:
        """The priority, raised by time spent waiting. It protects the job, but never lets it preempt."""
        waited = self.waited + (0 if self.displaced_at is None else now - self.displaced_at)
        return self.priority + waited / self._ageing

    def enter_stage(self, stage: str | None) -> None:
        """Ends the current stage's span, and starts a span for `stage` unless that is None."""
        if self._stage:
            tracing.end(self._stage)
        self._stage = self._tracing.start(stage, self.span) if stage and self.span.is_recording() else None

    def for_worker(self) -> Job:
        """The message that the worker gets, with its relative times counted from now."""
        proto, now = self.proto, time.monotonic()
        proto.origin, proto.age_seconds = self.tokenizer.number, now - self.arrival
        proto.traceparent = tracing.traceparent(self.span)
        if self.deadline is not None:
            proto.seconds_left = self.deadline - now
        return proto

    def end(self, failure: Code | None) -> None:
        if self.span.is_recording():  # The span of a recalled job has ended already.
            if self._stage:
                tracing.end(self._stage, failure or Code.CANCELLED)
                self._stage = None
            tracing.end(self.span, failure)


def count_requests(jobs: Iterable[ScheduledJob]) -> int:
    return len({job.request_id for job in jobs})
