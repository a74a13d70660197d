"""A job of inputs for an embedder or a reranker. Each input is one of its sequences."""

from array import array

from shoal.common.errors import Code, RequestError, invalid, too_long
from shoal.telemetry import tracing
from shoal.telemetry.tracing import Tracing
from shoal.v1 import cluster_pb2
from shoal.v1.inference_pb2 import FINISH_REASON_STOP
from shoal.worker.engine.sequence import Output, Prefill, Request, Sequence
from shoal.worker.jobs.job import Job


class PoolingJob(Job):
    _SPAN_NAME = "pool"

    def __init__(self, order: cluster_pb2.Job, key: int, worker_id: str, tracer: Tracing) -> None:
        super().__init__(order, key, worker_id, tracer)
        self._lengths = {each.index: len(each.tokens) // 4 for each in self.task.inputs}
        self.unfinished, self._output_lengths = set(self._lengths), dict.fromkeys(self._lengths, 0)
        self.span.set_attribute("shoal.inputs", len(self._lengths))

    def refusal(self, capacity: int) -> RequestError | None:
        """The engine could never finish such an input."""
        for index, length in self._lengths.items():
            if not length:
                return invalid(f"input {index} has no tokens")
            if length > capacity:
                return too_long(f"input {index} has {length:,} tokens, and a worker holds {capacity:,}")
        return None

    def counted_prompt_tokens(self, completion: int) -> int:
        return self._lengths[completion]

    def sequences(self, capacity: int) -> list[Sequence]:
        return [
            Sequence(
                Request(
                    self.key,
                    array("i", each.tokens),
                    max_tokens=0,
                    priority=self._priority,
                    arrival=self._arrival,
                    salt=self._salt,
                    adapter=self.adapter,
                    second_text_tokens=each.second_text_tokens,
                    skipped_tokens=each.skipped_tokens,
                ),
                each.index,
            )
            for each in self.task.inputs
            if each.index in self.unfinished
        ]

    def translate(self, output: Output) -> cluster_pb2.Output:
        assert output.prefill
        began, ended, cached_tokens = output.prefill
        so_far = self._prefill or Prefill(began, ended, 0)
        self._prefill = Prefill(so_far.began, ended, so_far.cached_tokens + cached_tokens)
        message = cluster_pb2.Output(
            id=self.id,
            attempt=self.attempt,
            completion=output.completion,
            finish_reason=FINISH_REASON_STOP,
            vector=output.vector,
            preemptions=output.preemptions,
        )
        message.prefill.seconds, message.prefill.cached_tokens = ended - began, cached_tokens
        return message

    def _trace_stages(self, prefill: Prefill, failure: Code | None) -> None:
        tracing.end(self._start_prefill_span(prefill), at=prefill.ended)
