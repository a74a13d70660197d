"""The requests on this worker: from the scheduler's orders to the engine, and from its outputs back."""

import asyncio
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from functools import partial

from shoal.common.errors import Code, RequestError, invalid
from shoal.common.page_hashes import hints
from shoal.rpc.outbox import Outbox
from shoal.telemetry.tracing import Tracing, trace_id
from shoal.v1 import cluster_pb2, inference_pb2
from shoal.worker.engine.guide import MaskRequest
from shoal.worker.engine.load import EngineLoad, RequestProgress
from shoal.worker.engine.sequence import Sequence
from shoal.worker.grammar.guides import Grammar
from shoal.worker.grammar.pool import ProcessPool
from shoal.worker.jobs.engine_thread import EngineReport, EngineThread
from shoal.worker.jobs.job import Job
from shoal.worker.jobs.pooling_job import PoolingJob

log = logging.getLogger(__name__)


class Jobs:
    """Used only on the event loop. Every job is dropped when the scheduler's stream ends."""

    def __init__(
        self,
        worker_id: str,
        thread: EngineThread,
        grammars: ProcessPool,
        takes_grammars: bool,
        tracer: Tracing,
    ) -> None:
        self.grammars, self._takes_grammars = grammars, takes_grammars
        self.load = EngineLoad()
        self.leaving = False
        self.prompt_tokens = self.cached_prompt_tokens = self.pooled_inputs = 0
        self._worker_id, self._thread, self._tracing = worker_id, thread, tracer
        self._keys = itertools.count()
        self._by_id: dict[int, Job] = {}
        self._by_key: dict[int, Job] = {}
        self._outbox: Outbox[cluster_pb2.Report] | None = None
        # Batches received, and started by the engine. The scheduler counts from 0 on each new stream.
        self._batches = self._batches_started = self._batches_of_earlier_streams = 0
        self._slotted: tuple[str, ...] | None = None  # the adapters in slots, as this stream last reported
        self._census_pending = False  # while a census waits for the engine's thread
        thread.on_report = self._on_engine_report
        thread.engine.wake = partial(thread.send, lambda: None)

    @property
    def cache_tokens(self) -> int:
        """The KV cache's size. 0 until the first load."""
        return self._thread.runner.cache_tokens

    @property
    def _capacity(self) -> int:
        return min(self._thread.runner.context_length, self.cache_tokens)

    @property
    def compiling(self) -> int:
        """How many requests wait for their grammars."""
        return sum(1 for job in self._by_id.values() if job.compiling)

    def with_adapter(self, fingerprint: str) -> list[Job]:
        return [job for job in self._by_id.values() if job.adapter == fingerprint]

    def connect(self) -> Outbox[cluster_pb2.Report]:
        self.disconnect(self._outbox)
        self._outbox, self._batches_of_earlier_streams, self._slotted = Outbox(), self._batches, None
        self._thread.report_afresh()
        return self._outbox

    def disconnect(self, outbox: Outbox[cluster_pb2.Report] | None) -> None:
        if outbox is self._outbox:
            self._outbox = None
            for job in list(self._by_id.values()):
                self._drop(job, Code.UNAVAILABLE)

    def leave(self) -> None:
        self.leaving = True
        self._report({})

    def report_lost_adapter(self, fingerprint: str, reason: str) -> None:
        self._report({}, lost_adapters={fingerprint: reason})

    def beat(self) -> None:
        self._report({})
        if self._by_id and not self._census_pending:
            self._census_pending = True
            self._thread.read(self._thread.engine.request_progress, self._send_census)

    def handle_orders(self, orders: Iterable[cluster_pb2.Order]) -> None:
        """A frame's new sequences reach the engine together, so that they share their first step."""
        arrivals: list[Job] = []
        batches = self._batches
        for order in orders:
            match order.WhichOneof("kind"):
                case "job":
                    arrivals.append(self._register(order.job))
                case "close":
                    self._close(order.close)
                case "batch_end":
                    self._batches = self._batches_of_earlier_streams + order.batch_end
        sequences = [
            sequence
            for job in arrivals
            if job.key in self._by_key and not job.compiling
            for sequence in job.sequences(self._capacity)
        ]
        if sequences or batches != self._batches:
            self._thread.send(partial(self._start, sequences, self._batches))

    async def prepare_grammar(self, constraint: inference_pb2.Constraint) -> None:
        """Compiles a grammar ahead of its use."""
        with closing(self._open_grammar(constraint)) as grammar:
            await grammar.compiled()

    def _start(self, sequences: list[Sequence], batches: int) -> None:
        for sequence in sequences:
            self._thread.engine.add(sequence)
        self._thread.batches_started = batches

    def _register(self, order: cluster_pb2.Job) -> Job:
        kind = PoolingJob if order.longest_input else Job
        job = kind(order, next(self._keys), self._worker_id, self._tracing)
        job.span.set_attribute("shoal.weights.format", self._thread.runner.weight_format)
        self._by_id[job.id] = self._by_key[job.key] = job
        if error := self._mismatch(job) or job.refusal(self._capacity):
            self._fail(job, error)
            return job
        if order.HasField("seconds_left"):
            late = RequestError(Code.DEADLINE_EXCEEDED, "the deadline passed")
            job.expiry = asyncio.get_running_loop().call_later(order.seconds_left, self._fail, job, late)
        if job.constrained:
            reserve = partial(self._thread.engine.reserve, job.key, len(job.unfinished), job.known_tokens)
            self._thread.send(reserve)
            job.compiling = asyncio.create_task(self._wait_for_grammar(job))
        return job

    def _mismatch(self, job: Job) -> RequestError | None:
        """The scheduler should send no such job. If it did, the job would end the engine or wait for ever."""
        runner = self._thread.runner
        if isinstance(job, PoolingJob) != bool(runner.pooling):
            does = "embeds or reranks" if runner.pooling else "generates"
            message = f"the workers' model only {does}; give them and the tokenizer the same --model"
            return RequestError(Code.UNAVAILABLE, message, reason="MODEL_MISMATCH")
        if job.adapter and not runner.adapter_slots:
            message = f"{self._worker_id} has no slots for adapters (--adapter-slots)"
            return RequestError(Code.UNAVAILABLE, message, reason="ADAPTER_UNAVAILABLE")
        return None

    def _open_grammar(self, constraint: inference_pb2.Constraint) -> Grammar:
        if not self._takes_grammars:
            raise invalid("constraint: structured output is off, as workers run with --grammar-backend none")
        return Grammar(self.grammars, constraint)

    async def _wait_for_grammar(self, job: Job) -> None:
        began = time.monotonic()
        try:
            with self._tracing.stage("grammar", job.span):
                job.grammar = self._open_grammar(job.task.constraint)
                unenforced = await job.grammar.compiled()
                sequences = job.sequences(self._capacity)
                for sequence in sequences:
                    # Replay a resumed sequence first: the grammar may refuse its tokens, or be slow.
                    if sequence.guidance and sequence.made:
                        replay = MaskRequest(sequence.output_before(len(sequence.tokens)))
                        await asyncio.wrap_future(sequence.guidance.guide.ask(replay))
        except RequestError as error:
            self._fail(job, error)
        except Exception as error:
            log.exception("a grammar failed", extra={"trace_id": trace_id(job.span)})
            self._fail(job, RequestError(Code.INTERNAL, f"the grammar failed: {error!r}"))
        else:
            job.compiling = None
            seconds = time.monotonic() - began
            compiled = cluster_pb2.Output(
                id=job.id, attempt=job.attempt, grammar_seconds=seconds, unenforced=unenforced
            )
            self._report({job.tokenizer_id: [compiled]})
            sequences = [each for each in sequences if each.completion in job.unfinished]
            self._thread.send(partial(self._start, sequences, self._batches))

    def _close(self, close: cluster_pb2.Close) -> None:
        if (job := self._by_id.get(close.id)) is None:
            return
        if not close.HasField("completion"):
            self._drop(job, Code(close.code) if close.code else None)
            return
        self._thread.send(partial(self._thread.engine.drop, job.key, close.completion))
        self._finished(job, close.completion)

    def _finished(self, job: Job, completion: int) -> None:
        job.unfinished.discard(completion)
        if not job.unfinished and job.compiling:
            self._drop(job, None)  # The engine still has room reserved for the job.
        elif not job.unfinished:
            self._forget(job, None)

    def _fail(self, job: Job, error: RequestError) -> None:
        self._report({job.tokenizer_id: [job.failed(error)]})
        self._drop(job, error.code)

    def _drop(self, job: Job, why: Code | None) -> None:
        self._thread.send(partial(self._thread.engine.drop, job.key))
        self._forget(job, why)

    def _forget(self, job: Job, failure: Code | None) -> None:
        del self._by_id[job.id], self._by_key[job.key]
        job.end(failure)

    def _on_engine_report(self, engine_report: EngineReport) -> None:
        self.load, self._batches_started = engine_report.load, engine_report.batches_started
        by_tokenizer: defaultdict[int, list[cluster_pb2.Output]] = defaultdict(list)
        for output in engine_report.outputs:
            if (job := self._by_key.get(output.key)) is None:
                continue
            if output.prefill:
                self.prompt_tokens += (counted := job.counted_prompt_tokens(output.completion))
                self.cached_prompt_tokens += min(counted, output.prefill.cached_tokens)
                self.pooled_inputs += bool(output.vector)
            if output.tokens or not output.error:
                by_tokenizer[job.tokenizer_id].append(job.translate(output))
            if output.error:
                by_tokenizer[job.tokenizer_id].append(job.failed(output.error))
                self._drop(job, output.error.code)
            elif output.finish:
                self._finished(job, output.completion)
        self._report(by_tokenizer, engine_report)

    def _send_census(self, standings: dict[int, RequestProgress]) -> None:
        self._census_pending, rates = False, self._thread.engine.rates
        census = cluster_pb2.Census(
            jobs=[
                job.status(standings.get(key))
                for key, job in self._by_key.items()
                if key in standings or job.compiling
            ],
            rates=cluster_pb2.Rates(
                decode_seconds=rates.decode_seconds,
                fixed_sequences=rates.fixed_sequences,
                prefill_seconds=rates.prefill_seconds,
            ),
        )
        self._report({}, census=census)

    def _report(
        self,
        by_tokenizer: dict[int, list[cluster_pb2.Output]],
        engine_report: EngineReport | None = None,
        census: cluster_pb2.Census | None = None,
        lost_adapters: dict[str, str] | None = None,
    ) -> None:
        if self._outbox is None:
            return
        report = cluster_pb2.Report(
            room=cluster_pb2.Room(
                batches_started=self._batches_started - self._batches_of_earlier_streams,
                sequences=self.load.free_slots,
                tokens=self.load.free_tokens,
                stepping=self.load.stepping,
            ),
            leaving=self.leaving,
            census=census,
            lost_adapters=lost_adapters,
        )
        if self._slotted != self.load.adapters.slotted:
            self._slotted = self.load.adapters.slotted
            report.slotted.CopyFrom(cluster_pb2.SlottedAdapters(fingerprints=self._slotted))
        if engine_report and (engine_report.pages_gained or engine_report.pages_lost):
            report.pages_gained = hints(engine_report.pages_gained)
            report.pages_lost = hints(engine_report.pages_lost)
        for tokenizer_id, items in by_tokenizer.items():
            outputs = cluster_pb2.Outputs(worker_id=self._worker_id, items=items)
            if engine_report:
                outputs.weights_version = engine_report.weights.version
                outputs.weights_fingerprint = engine_report.weights.fingerprint
            report.deliveries.add(origin=tokenizer_id, outputs=outputs.SerializeToString())
        self._outbox.put(report)
