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
from shoal.tokenizer.embedding.pooling_state import PoolingState
from shoal.tokenizer.requests.generation import GenerationState
from shoal.tokenizer.requests.model_choice import ModelChoice
from shoal.tokenizer.requests.validation import MAX_NAME_LENGTH
from shoal.v1 import inference_pb2 as pb

log = logging.getLogger(__name__)

Request = pb.GenerateRequest | pb.EmbedRequest | pb.RerankRequest
RequestState = GenerationState | PoolingState

_LENGTHS = [2**power for power in range(21)]  # histogram buckets, in tokens
_FINISH_REASONS = {
    number: name.removeprefix("FINISH_REASON_").lower() for name, number in pb.FinishReason.items() if number
}


class IncomingRequest(NamedTuple):
    """One of a call's requests."""

    request: Request
    call: IncomingCall  # with a span of this request's own, if the call brings several
    model: ModelChoice
    began: float  # on time.monotonic()


class RequestReporter:
    """The text of a prompt or an answer never goes into a span, a metric or the log.

    A metric's label `model` is the pool, as in the scheduler's metrics. A cluster may have thousands of
    adapters, so only spans and the log name those.
    """

    def __init__(self, metrics: Metrics) -> None:
        histogram, counter = metrics.histogram, metrics.meter.create_counter
        self._duration = histogram("gen_ai.server.request.duration", "From arrival to the answer's end.")
        self._ttft = histogram("gen_ai.server.time_to_first_token", "From arrival to the first token.")
        self._tpot = histogram("gen_ai.server.time_per_output_token", "A request's mean, after the first.")
        self._queued = histogram("shoal.request.queue", "How long a request waited before its prefill.")
        self._moves = counter("shoal.request.moves", description="Requests that went on at another worker.")
        self._prompt_length = histogram("shoal.prompt_length_tokens", "A request's prompt.", _LENGTHS)
        self._answer_length = histogram("shoal.answer_length_tokens", "A finished completion.", _LENGTHS)
        self._completions = counter("shoal.completions", description="Completions, by why they finished.")
        self._tool_calls = counter(
            "shoal.tool_calls", description="Tool calls, by whether a grammar held them."
        )

    def add_pool(self, pool: str, kind: pb.ModelKind.ValueType) -> None:
        """Starts the pool's counters at 0, since Prometheus sees no increase in a series' first sample."""
        self._moves.add(0, {"model": pool})
        if kind != pb.MODEL_KIND_GENERATOR:
            return
        for reason in _FINISH_REASONS.values():
            self._completions.add(0, {"model": pool, "finish_reason": reason})
        for enforced in ("true", "false"):
            self._tool_calls.add(0, {"model": pool, "enforced": enforced})

    def refused(self, arrival: IncomingRequest, error: RequestError) -> None:
        self._end(arrival, error.code, logs.error_fields(error))

    def ended(self, arrival: IncomingRequest, state: RequestState, cause: dict[str, str]) -> None:
        """`cause` is logged if the request failed."""
        usage, times, span = state.usage(), state.diagnostics, arrival.call.span
        fields: dict[str, object] = {
            **(cause if state.failure else {}),
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
        }
        if isinstance(state, GenerationState):
            self._generation_ended(arrival, state, usage)
            fields["completion_tokens"] = usage.completion_tokens
        else:
            self._pooling_ended(arrival, state)
            fields["inputs"] = len(state.plan.inputs)
        if times.moves:
            self._moves.add(times.moves, {"model": arrival.model.pool})
        if span.is_recording():
            span.set_attribute("gen_ai.response.id", state.plan.request_id)
            span.set_attribute("gen_ai.usage.input_tokens", usage.prompt_tokens)
            span.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens)
        self._end(arrival, state.failure, fields | {"workers": ",".join(times.worker_ids)})

    def _generation_ended(
        self, arrival: IncomingRequest, generation: GenerationState, usage: pb.Usage
    ) -> None:
        plan, times = generation.plan, generation.diagnostics
        labels, pool = _labels(arrival), arrival.model.pool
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
                self._completions.add(
                    1, {"model": pool, "finish_reason": _FINISH_REASONS[each.finish_reason]}
                )
                self._answer_length.record(len(each.tokens) - len(plan.output_prefix), labels)
            for enforced, count in each.calls_by_enforced.items():
                self._tool_calls.add(count, {"model": pool, "enforced": str(enforced).lower()})
        if arrival.call.span.is_recording():
            _set_generation_attributes(arrival.call.span, generation, usage)

    def _pooling_ended(self, arrival: IncomingRequest, state: PoolingState) -> None:
        plan, span = state.plan, arrival.call.span
        if not state.failure:
            self._queued.record(state.diagnostics.queue_seconds, labels := _labels(arrival))
            self._prompt_length.record(plan.tokens, labels)
        span.set_attribute("shoal.inputs", len(plan.inputs))
        if not plan.card.is_reranker:
            span.set_attribute("gen_ai.embeddings.dimension.count", plan.dimensions)

    def _end(self, arrival: IncomingRequest, failure: Code | None, fields: Mapping[str, object]) -> None:
        seconds, labels = time.monotonic() - arrival.began, _labels(arrival)
        self._duration.record(seconds, labels | {"error.type": failure.name} if failure else labels)
        model, span = arrival.model, arrival.call.span
        if span.is_recording():
            pool = labels.pop("model")
            span.set_attributes(labels | {"gen_ai.request.model": model.name, "shoal.pool": pool})
            if model.adapter_fingerprint:
                span.set_attribute("shoal.adapter.name", model.adapter_name)
                span.set_attribute("shoal.adapter.fingerprint", model.adapter_fingerprint)
        outcome = {"status": failure.name if failure else "OK", "seconds": round(seconds, 3)}
        names = {"model": model.name} | ({} if model.pool == model.name else {"pool": model.pool})
        ids = tracing.ids(span, arrival.request.request_id[:MAX_NAME_LENGTH])
        extra = {**outcome, **fields, **names, "peer": arrival.call.peer, **ids}
        log.log(logging.ERROR if failure is Code.INTERNAL else logging.INFO, "request", extra=extra)


def _labels(arrival: IncomingRequest) -> dict[str, str]:
    if isinstance(request := arrival.request, pb.GenerateRequest):
        operation = "chat" if request.HasField("chat") else "text_completion"
    else:
        operation = "embeddings" if isinstance(request, pb.EmbedRequest) else "rerank"
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "shoal",
        "gen_ai.request.model": arrival.model.served_name,
        "model": arrival.model.pool,
    }


def _set_generation_attributes(span: Span, generation: GenerationState, usage: pb.Usage) -> None:
    plan, sampling = generation.plan, generation.plan.task.sampling
    reasons = [_FINISH_REASONS[each.finish_reason] for each in generation.completions if each.finish_reason]
    span.set_attributes(
        {
            "gen_ai.request.temperature": sampling.temperature,
            "gen_ai.request.top_p": sampling.top_p,
            "gen_ai.request.seed": sampling.seed,
            "gen_ai.response.finish_reasons": reasons,
            "gen_ai.usage.output_tokens": usage.completion_tokens,
        }
    )
    if plan.max_tokens is not None:
        span.set_attribute("gen_ai.request.max_tokens", plan.max_tokens)
