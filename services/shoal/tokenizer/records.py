"""What is left of a request when it ends: its span's attributes, its metrics, and one line of log."""

import logging
import time

from opentelemetry.trace import Span

from shoal.runtime import tracing
from shoal.runtime.errors import Code
from shoal.runtime.metrics import Metrics
from shoal.tokenizer.generation import Generation
from shoal.tokenizer.validation import MAX_NAME_LENGTH
from shoal.v1 import inference_pb2 as pb

log = logging.getLogger(__name__)


class Records:
    """No text of a prompt or an answer goes into any of them, nor an error's message, which may quote it."""

    def __init__(self, model: str, metrics: Metrics) -> None:
        self._model = model
        histogram, counter = metrics.histogram, metrics.meter.create_counter
        self._duration = histogram("gen_ai.server.request.duration", "From arrival to the answer's end.")
        self._first = histogram("gen_ai.server.time_to_first_token", "From arrival to the first token.")
        self._pace = histogram("gen_ai.server.time_per_output_token", "A request's mean, after the first.")
        self._queued = histogram("shoal.request.queue", "How long a request waited before its prefill.")
        self._moves = counter("shoal.request.moves", description="Requests that went on at another worker.")
        self._moves.add(0)

    def refused(self, request: pb.GenerateRequest, span: Span, began: float, failure: Code) -> None:
        self._end(self._labels(request), span, began, failure, request.request_id[:MAX_NAME_LENGTH], {})

    def ended(self, request: pb.GenerateRequest, span: Span, began: float, generation: Generation) -> None:
        plan, usage, times = generation.plan, generation.usage(), generation.diagnostics()
        labels = self._labels(request)
        if made := max(len(each.tokens) for each in generation.completions) - len(plan.output_prefix):
            waited = times.queue_seconds + times.grammar_seconds + times.prefill_seconds
            self._first.record(generation.arrival - began + waited, labels)
            self._queued.record(times.queue_seconds, labels)
        if made > 1:
            self._pace.record(times.decode_seconds / (made - 1), labels)
        if times.moves:
            self._moves.add(times.moves)
        if span.is_recording():
            span.set_attributes(labels)
            _describe(span, generation, usage)
        fields: dict[str, object] = {
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.completion_tokens,
            "workers": ",".join(times.worker_ids),
        }
        self._end(labels, span, began, generation.failure, plan.request_id, fields)

    def _labels(self, request: pb.GenerateRequest) -> dict[str, str]:
        return {
            "gen_ai.operation.name": "chat" if request.HasField("chat") else "text_completion",
            "gen_ai.provider.name": "shoal",
            "gen_ai.request.model": self._model,
        }

    def _end(
        self,
        labels: dict[str, str],
        span: Span,
        began: float,
        failure: Code | None,
        request_id: str,
        fields: dict[str, object],
    ) -> None:
        seconds = time.monotonic() - began
        self._duration.record(seconds, labels | {"error.type": failure.name} if failure else labels)
        outcome = {"status": failure.name if failure else "OK", "seconds": round(seconds, 3)}
        level = logging.ERROR if failure is Code.INTERNAL else logging.INFO
        log.log(level, "request", extra=outcome | fields | tracing.ids(span, request_id))


def _describe(span: Span, generation: Generation, usage: pb.Usage) -> None:
    plan, sampling = generation.plan, generation.plan.task.sampling
    reasons = [
        pb.FinishReason.Name(each.finish_reason).removeprefix("FINISH_REASON_").lower()
        for each in generation.completions
        if each.finish_reason
    ]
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
