"""A request in progress. Its state is the only copy of the output, from which each attempt is built."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shoal.common.errors import Code, RequestError
from shoal.common.page_hashes import extend_hashes, hints, salt_for
from shoal.rpc.calls import IncomingCall
from shoal.rpc.failures import error_of
from shoal.telemetry import tracing
from shoal.tokenizer.requests.attempts import Attempts
from shoal.tokenizer.requests.call_cost import CallCost
from shoal.tokenizer.requests.completion import CompletionState, WeightsId
from shoal.tokenizer.requests.logprobs import LogprobBuffer
from shoal.tokenizer.requests.model_choice import ModelChoice
from shoal.tokenizer.requests.tool_enforcement import ToolEnforcement
from shoal.tokenizer.requests.validation import RequestPlan
from shoal.v1 import inference_pb2 as pb
from shoal.v1.cluster_pb2 import Close, Job, Output, Returned, Task


class Delta(NamedTuple):
    """What a completion has gained, with its log-probabilities as the slices of a `LogprobBuffer`."""

    completion: pb.Completion
    scores: list[bytearray]


class GenerationState:
    def __init__(
        self,
        plan: RequestPlan,
        model: ModelChoice,
        pieces: Sequence[bytes],
        call: IncomingCall,
        cost: CallCost,
    ) -> None:
        self.plan, self.model = plan, model
        self.completions = [CompletionState(index, plan, pieces) for index in range(plan.n)]
        self.send_close: Callable[[Close], None] = lambda _: None  # The scheduler stream sets this.
        self.done = False
        self.prompt_scores = LogprobBuffer(plan.task.prompt_logprobs, pieces)
        self._cost, self._streamed = cost, cost.streamed
        hashes: list[bytes] = []
        salt, size = salt_for(plan.task.cache_salt, model.adapter_fingerprint), plan.page_size
        extend_hashes(hashes, plan.prompt, salt, len(plan.prompt) // size, size)
        self._pages = hints(hashes)
        self.trace_id = tracing.trace_id(call.span)
        self.diagnostics = pb.Diagnostics(trace_id=self.trace_id)
        self._attempts = Attempts(call, self.diagnostics)
        self.id, self.arrival = self._attempts.job_id, self._attempts.arrival
        self._started = False
        self._untaken_bytes = self._taken_bytes = 0  # The reply last taken may not have been sent yet.
        self._weights = WeightsId("", "")  # the weights that made the last token
        self._unfinished = plan.n
        self._error: RequestError | None = None
        self._updated: dict[int, CompletionState] = {}  # by index, the completions that have output to take
        self._changed = asyncio.Event()
        self._prompt = pb.Prompt(token_ids=plan.prompt if plan.returns_prompt else None)
        self._enforcement = ToolEnforcement(plan, self.completions, self.diagnostics, call.span)
        self._cached_tokens = 0
        self._decoding_since: float | None = None

    # Methods for the APIs.

    async def wait_until_started(self) -> None:
        """Returns once the request has passed every check, including the scheduler's and the grammar's."""
        while not (self._started or self.done):
            await self._wait_for_change()
        if self._error and not self._started:
            raise self._error

    async def deltas(self) -> list[Delta]:
        """Waits for new output, and returns [] at the end. A slow reader gets fewer, larger deltas.

        Deltas wait until the whole prompt is scored, since an echo sends its scores with each completion.
        """
        self._cost.release(self._taken_bytes)
        self._taken_bytes = 0
        while not (self.done or (self._updated and self._next_to_score() >= len(self.plan.prompt))):
            await self._wait_for_change()
        updated, self._updated = self._updated, {}
        self._taken_bytes, self._untaken_bytes = self._untaken_bytes, 0
        if self._error and not updated:
            raise self._error
        return [Delta(each.take(), each.scores.take()) for each in updated.values()]

    async def wait_until_done(self) -> None:
        while not self.done:
            await self._wait_for_change()
        if self._error:
            raise self._error

    def take_all(self) -> list[Delta]:
        return [Delta(each.take(), each.scores.take()) for each in self.completions]

    @property
    def failure(self) -> Code | None:
        return self._error.code if self._error else None

    def usage(self) -> pb.Usage:
        tokens = passes = reasoning_tokens = 0
        for completion in self.completions:
            tokens += len(completion.tokens)
            passes += completion.passes
            reasoning_tokens += completion.reasoning_tokens
        return pb.Usage(
            prompt_tokens=len(self.plan.prompt),
            completion_tokens=tokens - len(self.plan.output_prefix),
            cached_tokens=self._cached_tokens,
            decode_passes=passes,
            reasoning_tokens=reasoning_tokens,
        )

    def prompt(self) -> pb.Prompt | None:
        """What the caller asked to know about the prompt, apart from `prompt_scores`."""
        wanted = self.plan.returns_prompt or self.plan.task.HasField("prompt_logprobs")
        return self._prompt if wanted else None

    def abort(self) -> None:
        if not self.done:
            for completion in self.completions:
                if not completion.finish_reason:
                    completion.finish(pb.FINISH_REASON_ABORTED)
                    self._updated[completion.index] = completion
            self._end(Code.CANCELLED)

    def fail(self, error: RequestError) -> None:
        if not self.done:
            self._error = error
            self._end(error.code)

    # Methods for the scheduler stream, to which this is an `OpenJob`.

    def next_attempt(self, reason: str = "") -> Job:
        """Builds the job that continues from the output so far. `reason` is the last attempt's `Move`."""
        plan = self.plan
        unfinished = [each for each in self.completions if not each.finish_reason]
        task = Task(prompt=plan.prompt.tobytes())
        task.MergeFrom(plan.task)
        for completion in unfinished:
            task.sequences.add(completion=completion.index, tokens=completion.tokens)
        self._enforcement.prepare(task)
        if self._next_to_score() < len(plan.prompt):
            self._cost.release(self.prompt_scores.size)
            self.prompt_scores.take()  # Scoring restarts, so that one version of weights scores it all.
        else:
            task.ClearField("prompt_logprobs")
        job = Job(
            request_id=plan.request_id,
            priority=plan.priority,
            weights_fingerprint=self._weights.fingerprint,
            prompt_tokens=len(plan.prompt),
            max_tokens=plan.max_tokens,
            sequences=len(unfinished),
            output_tokens=sum(len(each.tokens) for each in unfinished),
            finished_tokens=sum(len(each.tokens) for each in self.completions if each.finish_reason),
            least_tokens=plan.task.min_tokens if plan.stop_ids else plan.max_tokens or 0,
            longest_output=max(len(each.tokens) for each in unfinished),
            task=task.SerializeToString(),
            pages=self._pages,
            adapter_fingerprint=self.model.adapter_fingerprint,
            adapter_name=self.model.adapter_name,
        )
        return self._attempts.begin(job, reason)

    def on_accepted(self) -> None:
        self._attempts.accepted = True
        if self.plan.reply.constraint is None:
            self._set_started()

    @property
    def needs_new_attempt(self) -> bool:
        """Whether a grammar must start or be dropped, which the running attempt cannot do."""
        return self._enforcement.changed and not self.done

    def on_returned(self, returned: Returned) -> bool:
        """Handles a job that the scheduler gave back. Returns whether to send a new attempt."""
        try:
            return self._attempts.on_returned(returned) and not self.done
        except RequestError as error:
            self.fail(error)
            return False

    def outgrows(self, output: Output, sequence_tokens: int) -> bool:
        """Whether this output ends a completion at its worker's limit, while another worker holds more."""
        return (
            output.finish_reason == pb.FINISH_REASON_LENGTH
            and output.attempt == self._attempts.number
            and self.plan.max_tokens is None
            and len(self.plan.prompt) + output.offset + len(output.tokens) < sequence_tokens
        )

    def receive(self, output: Output, worker_id: str, weights: WeightsId) -> None:
        if output.attempt != self._attempts.number:
            return
        self._attempts.note_worker(worker_id)
        if output.HasField("failure"):
            if not self._enforcement.fall_back(error := error_of(output.failure)):
                self.fail(error)
            return
        self._enforcement.report(output.unenforced)
        self._set_started()
        if output.preemptions or output.grammar_seconds:
            self.diagnostics.preemptions += output.preemptions
            self.diagnostics.grammar_seconds += output.grammar_seconds
        if scores := output.prompt_scores:
            start, size = self._next_to_score(), self.prompt_scores.size
            self.prompt_scores.extend(self.plan.prompt[start : start + len(scores)], scores)
            self._prompt.weights_version, self._prompt.weights_fingerprint = weights
            self._count_unread(self.prompt_scores.size - size, 0)
            if self.done:
                return
        completion = self.completions[output.completion]
        is_open = not (completion.finish_reason or completion.needs_new_attempt)
        if (output.tokens or output.finish_reason) and is_open:
            if output.offset != len(completion.tokens):
                self.fail(RequestError(Code.INTERNAL, "a worker's output was out of order"))
                return
            if self._decoding_since is None:
                self._cached_tokens = min(output.prefill.cached_tokens, len(self.plan.prompt))
                self._end_waiting(output.prefill.seconds)
            self._attempts.note_progress()
            self._weights = weights
            self._advance(completion, output)

    def _advance(self, completion: CompletionState, output: Output) -> None:
        gained = completion.add(output, self._weights)
        if error := self._enforcement.after_tokens(completion):
            self.fail(error)
            return
        self._updated[completion.index] = completion
        self._untaken_bytes += gained
        if self._streamed:
            self._changed.set()
        if completion.finish_reason:
            self._unfinished -= 1
            if not self._unfinished:
                self._end(None)
            elif not output.finish_reason:
                self.send_close(Close(id=self.id, completion=completion.index))
        self._count_unread(gained, len(output.tokens))

    def _count_unread(self, unread: int, tokens: int) -> None:
        try:
            self._cost.hold(unread, tokens)
        except RequestError as error:
            self.fail(error)

    def _next_to_score(self) -> int:
        """The next position of the prompt to be scored."""
        if not self.plan.task.HasField("prompt_logprobs"):
            return len(self.plan.prompt)
        return max(1, self.plan.task.prompt_logprobs.start) + self.prompt_scores.tokens

    def _set_started(self) -> None:
        if not self._started:
            self._started = True
            if self._streamed:
                self._changed.set()

    def _end_waiting(self, prefill_seconds: float) -> float:
        self._decoding_since, times = time.monotonic(), self.diagnostics
        times.prefill_seconds = prefill_seconds
        times.queue_seconds = max(
            0, self._decoding_since - self.arrival - prefill_seconds - times.grammar_seconds
        )
        return self._decoding_since

    def _end(self, failure: Code | None) -> None:
        since = self._decoding_since or self._end_waiting(0)
        self.diagnostics.decode_seconds = time.monotonic() - since
        self.done = True
        self._changed.set()
        self.send_close(Close(id=self.id, code=failure or 0))

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
