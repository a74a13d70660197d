"""One attempt at a request on this worker: its translation to and from the engine, and its spans."""

import asyncio
import time
from array import array
from dataclasses import fields

from opentelemetry.trace import Span, SpanKind

from shoal.common.errors import Code, RequestError
from shoal.common.page_hashes import salt_for
from shoal.rpc.failures import failure_of
from shoal.telemetry import tracing
from shoal.telemetry.tracing import Tracing
from shoal.v1 import cluster_pb2, inference_pb2
from shoal.v1.admin_pb2 import REQUEST_STATE_COMPILING, REQUEST_STATE_RUNNING, REQUEST_STATE_WAITING
from shoal.worker.engine.guide import Guide
from shoal.worker.engine.load import RequestProgress
from shoal.worker.engine.sequence import Finish, Output, Prefill, Request, Sequence
from shoal.worker.engine.step import Sampling, Scoring
from shoal.worker.grammar.guides import Grammar, TurnEnd
from shoal.worker.grammar.messages import Preamble

_REASONS = {
    None: inference_pb2.FINISH_REASON_UNSPECIFIED,
    Finish.STOP: inference_pb2.FINISH_REASON_STOP,
    Finish.LENGTH: inference_pb2.FINISH_REASON_LENGTH,
}


class Job:
    _SPAN_NAME = "generate"

    def __init__(self, order: cluster_pb2.Job, key: int, worker_id: str, tracer: Tracing) -> None:
        self.key = key  # The engine's id for the job. A later attempt has the same `id`, and another key.
        self.id, self.attempt, self.tokenizer_id = order.id, order.attempt, order.origin
        self.task = cluster_pb2.Task.FromString(order.task)
        self.unfinished = {progress.completion for progress in self.task.sequences}
        self.adapter = order.adapter_fingerprint
        self.compiling: asyncio.Task[None] | None = None  # while the job waits for its grammar
        self.grammar: Grammar | None = None
        self.expiry: asyncio.TimerHandle | None = None
        self._output_lengths = {progress.completion: len(progress.tokens) for progress in self.task.sequences}
        self._finished_before = order.finished_tokens
        self._max_tokens = order.max_tokens if order.HasField("max_tokens") else None
        self._received = time.monotonic()
        self._priority, self._arrival = order.priority, self._received - order.age_seconds
        self._salt = salt_for(self.task.cache_salt, self.adapter)
        self._tracing = tracer
        self._prefill: Prefill | None = None
        self._guesses = self._accepted_guesses = 0
        self.span = tracer.start(
            self._SPAN_NAME,
            {"traceparent": order.traceparent},
            kind=SpanKind.CONSUMER,
            attributes={"shoal.worker.id": worker_id, "shoal.attempt": order.attempt},
        )
        if self.adapter:
            self.span.set_attribute("shoal.adapter.name", order.adapter_name)
            self.span.set_attribute("shoal.adapter.fingerprint", self.adapter)

    @property
    def prompt_length(self) -> int:
        return len(self.task.prompt) // 4  # The prompt travels as packed 32-bit ids.

    @property
    def known_tokens(self) -> int:
        """How many tokens of KV cache the job needs to start."""
        return self.prompt_length + sum(len(progress.tokens) for progress in self.task.sequences)

    @property
    def constrained(self) -> bool:
        """Whether any of its sequences needs the grammar."""
        return any(_preamble(self.task, progress) is not None for progress in self.task.sequences)

    def refusal(self, capacity: int) -> RequestError | None:
        """Why the job cannot run where a sequence holds so many tokens. The scheduler checks a prompt."""
        return None

    def counted_prompt_tokens(self, completion: int) -> int:
        """What the metrics count at that completion's prefill. They count each prompt once."""
        counts = completion == self.task.sequences[0].completion and not self.task.prompt_counted
        return self.prompt_length if counts else 0

    def sequences(self, capacity: int) -> list[Sequence]:
        """`capacity` is the most tokens that one sequence can hold here."""
        task, prompt = self.task, array("i", self.task.prompt)
        room = capacity - len(prompt)
        scoring = Scoring(task.logprobs.top, task.logprobs.as_sampled) if task.HasField("logprobs") else None
        request = Request(
            key=self.key,
            prompt=prompt,
            max_tokens=room if self._max_tokens is None else min(room, self._max_tokens),
            sampling=_sampling(task.sampling),
            priority=self._priority,
            arrival=self._arrival,
            stop_ids=tuple(task.stop_ids),
            min_tokens=task.min_tokens,
            scoring=scoring,
            salt=self._salt,
            adapter=self.adapter,
            filling={field.name: value for field, value in task.diffusion.ListFields()},
        )
        prompt_scoring = Scoring(task.prompt_logprobs.top) if task.HasField("prompt_logprobs") else None
        return [
            Sequence(
                request,
                progress.completion,
                progress.tokens,
                guide=self._guide(progress),
                prompt_scoring=None if number else prompt_scoring,
                score_from=task.prompt_logprobs.start,
            )
            for number, progress in enumerate(task.sequences)
            if progress.completion in self.unfinished
        ]

    def _guide(self, progress: cluster_pb2.Progress) -> Guide | None:
        task = self.task
        if self.grammar is None or (preamble := _preamble(task, progress)) is None:
            return None
        turn_end = TurnEnd(task.turn_end, tuple(task.stop_ids)) if task.HasField("turn_end") else None
        return self.grammar.guide(preamble, turn_end)

    def status(self, standing: RequestProgress | None) -> cluster_pb2.JobStatus:
        """The job's entry in a census. `standing` is None while the job waits for its grammar."""
        status = cluster_pb2.JobStatus(
            id=self.id,
            attempt=self.attempt,
            state=REQUEST_STATE_COMPILING,
            sequences=len(self.unfinished),
            output_tokens=self._finished_before + sum(self._output_lengths.values()),
            longest_output=max(self._output_lengths[completion] for completion in self.unfinished),
            costly_grammar=self.grammar is not None and self.grammar.slow_to_move,
        )
        if standing:
            status.state = REQUEST_STATE_RUNNING if standing.running_sequences else REQUEST_STATE_WAITING
            status.waiting_sequences = standing.waiting_sequences
            status.prefill_tokens = standing.prefill_tokens
        return status

    def translate(self, output: Output) -> cluster_pb2.Output:
        self._output_lengths[output.completion] += len(output.tokens)
        self._guesses += output.guesses
        self._accepted_guesses += output.accepted_guesses
        message = cluster_pb2.Output(
            id=self.id,
            attempt=self.attempt,
            completion=output.completion,
            offset=output.offset,
            tokens=output.tokens,
            finish_reason=_REASONS[output.finish],
            passes=output.passes,
        )
        if output.scores or output.prompt_scores:
            message.scores.extend(cluster_pb2.Score(**each._asdict()) for each in output.scores)
            message.prompt_scores.extend(cluster_pb2.Score(**each._asdict()) for each in output.prompt_scores)
        if prefill := output.prefill:
            self._prefill = self._prefill or prefill
            message.prefill.seconds = prefill.ended - prefill.began
            message.prefill.cached_tokens = prefill.cached_tokens
        if output.preemptions:
            message.preemptions = output.preemptions
            self.span.add_event("preempted", {"shoal.completion": output.completion})
        return message

    def failed(self, error: RequestError) -> cluster_pb2.Output:
        return cluster_pb2.Output(id=self.id, attempt=self.attempt, failure=failure_of(self.id, error))

    def trace_adapter_wait(self, failure: Code | None) -> None:
        """Its adapter has just been read into a slot, or has failed to be."""
        if self._prefill is None and self.span.is_recording():
            tracing.end(self._tracing.start("adapter", self.span, at=self._received), failure)

    def end(self, failure: Code | None) -> None:
        for waiting in (self.compiling, self.expiry):
            if waiting:
                waiting.cancel()
        if self.grammar:
            self.grammar.close()
        if self._prefill and self.span.is_recording():
            self._trace_stages(self._prefill, failure)
        tracing.end(self.span, failure)

    def _trace_stages(self, prefill: Prefill, failure: Code | None) -> None:
        tracing.end(self._start_prefill_span(prefill), at=prefill.ended)
        guesses = {"shoal.guesses": self._guesses, "shoal.accepted_guesses": self._accepted_guesses}
        tracing.end(self._tracing.start("decode", self.span, attributes=guesses, at=prefill.ended), failure)

    def _start_prefill_span(self, prefill: Prefill) -> Span:
        cached = {"gen_ai.usage.cache_read.input_tokens": prefill.cached_tokens}
        return self._tracing.start("prefill", self.span, attributes=cached, at=prefill.began)


def _preamble(task: cluster_pb2.Task, progress: cluster_pb2.Progress) -> Preamble | None:
    """What comes before the sequence's constrained text. None if the whole sequence is free."""
    if not task.HasField("constraint"):
        return None
    if not task.constraint_on_demand:
        return Preamble(task.reasoning_end, task.reasoning_start, task.leading_space)
    if not progress.HasField("constraint_from"):
        return None
    # Any reasoning is among the skipped tokens.
    return Preamble(leading_space=task.leading_space, skipped_tokens=progress.constraint_from)


def _sampling(sampling: inference_pb2.Sampling) -> Sampling:
    values = {field.name: getattr(sampling, field.name) for field in fields(Sampling)}
    values["logit_bias"] = tuple(sorted(sampling.logit_bias.items()))
    return Sampling(**values)
