"""Reports each request as it ends: its span's attributes, its metrics, and one line of log."""

import logging
import time
from collections.abc import Mapping
from typing import NamedTuple

from opentelemetry.trace import Span

from shoal.common.errors import Code, RequestError
from shoal.rpc.calls import IncomingCall
from shoal.telemetry import logs, tracing
from shoal.telemetry.metrics import Metrics
from shoal.tokenizer.requests.generation import GenerationState
from shoal.tokenizer.requests.validation import MAX_NAME_LENGTH
from shoal.v1 import inference_pb2 as pb

log = logging.getLogger(__name__)

_LENGTHS = [2**power for power in range(21)]  # histogram buckets, in tokens
_FINISH_REASONS = {
    number: name.removeprefix("FINISH_REASON_").lower() for name, number in pb.FinishReason.items() if number
}


class IncomingRequest(NamedTuple):
    """One of a call's requests."""

    request: pb.GenerateRequest
    call: IncomingCall  # with a span of this request's own, if the call brings several
    began: float  # on time.monotonic()


class RequestReporter:
    """The text of a prompt or an answer never goes into a span, a metric or the log."""

    def __init__(self, model: str, metrics: Metrics) -> None:
        self._model = model
        histogram, counter = metrics.histogram, metrics.meter.create_counter
        self._duration = histogram("gen_ai.server.request.duration", "From arrival to the answer's end.")
        self._ttft = histogram("gen_ai.server.time_to_first_token", "From arrival to the first token.")
        self._tpot = histogram("gen_ai.server.time_per_output_token", "A request's mean, after the first.")
        self._queued = histogram("shoal.request.queue", "How long a request waited before its prefill.")
        self._moves = counter("shoal.request.moves", description="Requests that went on at another worker.")
        self._moves.add(0)
        self._prompt_length = histogram("shoal.prompt_length_tokens", "A request's prompt.", _LENGTHS)
        self._answer_length = histogram("shoal.answer_length_tokens", "A finished completion.", _LENGTHS)
        self._completions = counter("shoal.completions", description="Completions, by why they finished.")
        for reason in _FINISH_REASONS.values():  # Prometheus sees no increase in a series' first sample.
            self._completions.add(0, {"finish_reason": reason})
        self._tool_calls = counter(
            "shoal.tool_calls", description="Tool calls, by whether a grammar held them."
        )
        for enforced in ("true", "false"):
            self._tool_calls.add(0, {"enforced": enforced})

    def refused(self, arrival: IncomingRequest, error: RequestError) -> None:
        self._end(arrival, error.code, arrival.request.request_id[:MAX_NAME_LENGTH], logs.error_fields(error))

    def ended(self, arrival: IncomingRequest, generation: GenerationState, cause: dict[str, str]) -> None:
        """`cause` is logged if the request failed."""
        plan, usage, times = generation.plan, generation.usage(), generation.diagnostics
        labels, span = self._labels(arrival.request), arrival.call.span
        if generated := max(len(each.tokens) for each in generation.completions) - len(plan.output_prefix):
            waited = times.queue_seconds + times.grammar_seconds + times.prefill_seconds
            self._ttft.record(generation.arrival - arrival.began + waited, labels)
            self._queued.record(times.queue_seconds, labels)
        if generated > 1:
            self._tpot.record(times.decode_seconds / (generated - 1), labels)
        if generated or not generation.failure:  # A refused request would count again at each of its retries.
            self._prompt_length.record(usage.prompt_tokens, labels)
        for each in generation.completions:
            if each.finish_reason:
                self._completions.add(1, {"finish_reason": _FINISH_REASONS[each.finish_reason]})
                self._answer_length.record(len(each.tokens) - len(plan.output_prefix), labels)
            for enforced, count in each.calls_by_enforced.items():
                self._tool_calls.add(count, {"enforced": str(enforced).lower()})
        if times.moves:
            self._moves.add(times.moves)
        if span.is_recording():
            span.set_attributes(labels)
            _set_span_attributes(span, generation, usage)
        fields: dict[str, object] = {
            **(cause if generation.failure else {}),
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.completion_tokens,
            "workers": ",".join(times.worker_ids),
        }
        self._end(arrival, generation.failure, plan.request_id, fields)

    def _labels(self, request: pb.GenerateRequest) -> dict[str, str]:
        return {
            "gen_ai.operation.name": "chat" if request.HasField("chat") else "text_completion",
            "gen_ai.provider.name": "shoal",
            "gen_ai.request.model": self._model,
        }

    def _end(
        self, arrival: IncomingRequest, failure: Code | None, request_id: str, fields: Mapping[str, object]
    ) -> None:
        seconds, labels = time.monotonic() - arrival.began, self._labels(arrival.request)
        self._duration.record(seconds, labels | {"error.type": failure.name} if failure else labels)
        outcome = {"status": failure.name if failure else "OK", "seconds": round(seconds, 3)}
        extra = {**outcome, **fields, "peer": arrival.call.peer, **tracing.ids(arrival.call.span, request_id)}
        log.log(logging.ERROR if failure is Code.INTERNAL else logging.INFO, "request", extra=extra)


def _set_span_attributes(span: Span, generation: GenerationState, usage: pb.Usage) -> None:
    plan, sampling = generation.plan, generation.plan.task.sampling
    reasons = [_FINISH_REASONS[each.finish_reason] for each in generation.completions if each.finish_reason]
    span.set_attributes(
        {
            "gen_ai.request.temperature": sampling.temperature,
            "gen_ai.request.top_p": sampling.top_p,
            "gen_ai.request.seed": sampling.seed,
            "gen_ai.response.id": plan.request_id,
            "gen_ai.response.finish_reasons": reasons,
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.output_tokens": usage.completion_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        }
    )
    if plan.max_tokens is not None:
        span.set_attribute("gen_ai.request.max_tokens", plan.max_tokens)
