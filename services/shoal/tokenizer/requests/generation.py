"""A request in progress. This is the only copy of its output, and any attempt can be rebuilt from it."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shoal.common.errors import Code, RequestError
from shoal.common.moves import MOVE_REASON
from shoal.common.page_hashes import extend_hashes, hints
from shoal.rpc.calls import IncomingCall
from shoal.rpc.failures import error_of
from shoal.telemetry import tracing
from shoal.tokenizer.requests.call_cost import CallCost
from shoal.tokenizer.requests.completion import Completion, Weights
from shoal.tokenizer.requests.logprobs import Scores
from shoal.tokenizer.requests.tool_enforcement import CallEnforcement
from shoal.tokenizer.requests.validation import Plan
from shoal.v1 import inference_pb2 as pb
from shoal.v1.cluster_pb2 import Close, Job, Output, Returned, Task

# After this many workers have died under it without a token in between, a request runs alone.
STRIKES = 2


class Delta(NamedTuple):
    """What a completion has gained, with its log-probabilities as the slices of a `Scores`."""

    completion: pb.Completion
    scores: list[bytearray]


class Generation:
    def __init__(self, plan: Plan, pieces: Sequence[bytes], call: IncomingCall, cost: CallCost) -> None:
        self.id = secrets.randbits(64)
        self.plan = plan
        self.completions = [Completion(index, plan, pieces) for index in range(plan.n)]
        self.close: Callable[[Close], None] = lambda _: None  # set by the link that carries it
        self.over = False
        self.prompt_scores = Scores(plan.task.prompt_logprobs, pieces)
        self._call, self._cost, self._streamed = call, cost, cost.streamed
        hashes: list[bytes] = []
        salt, size = plan.task.cache_salt.encode(), plan.page_size
        extend_hashes(hashes, plan.prompt, salt, len(plan.prompt) // size, size)
        self._pages = hints(hashes)
        self.arrival = time.monotonic()
        self._attempt = 0
        self._accepted = self._started = self._progressed = False
        self._move_reason = ""  # why its last attempt ended
        self._strikes = 0
        self._untaken = self._taken = 0  # bytes of reply; what was taken last may still be on its way
        self._weights = Weights("", "")  # those that made its last token
        self._unfinished = plan.n
        self._error: RequestError | None = None
        self._fresh: dict[int, Completion] = {}  # those with something to take
        self._changed = asyncio.Event()
        self._prompt = pb.Prompt(token_ids=plan.prompt if plan.returns_prompt else None)
        self._diagnostics = pb.Diagnostics(trace_id=tracing.trace_id(call.span))
        self._enforcement = CallEnforcement(plan, self.completions, self._diagnostics, call.span)
        self._worker_id = ""
        self._cached_tokens = 0
        self._decoding_since: float | None = None

    # For the caller.

    async def started(self) -> None:
        """Returns once it has passed every check, the scheduler's and its grammar's included."""
        while not (self._started or self.over):
            await self._change()
        if self._error and not self._started:
            raise self._error

    async def deltas(self) -> list[Delta]:
        """What the completions have gained; empty at the end. A slow reader gets fewer, larger ones.

        None comes before the prompt's scores are whole, since an echo sends them with each completion.
        """
        self._cost.release(self._taken)
        self._taken = 0
        while not (self.over or (self._fresh and self._unscored() >= len(self.plan.prompt))):
            await self._change()
        fresh, self._fresh = self._fresh, {}
        self._taken, self._untaken = self._untaken, 0
        if self._error and not fresh:
            raise self._error
        return [Delta(each.take(), each.scores.take()) for each in fresh.values()]

    async def ended(self) -> None:
        while not self.over:
            await self._change()
        if self._error:
            raise self._error

    def take_all(self) -> list[Delta]:
        return [Delta(each.take(), each.scores.take()) for each in self.completions]

    @property
    def failure(self) -> Code | None:
        return self._error.code if self._error else None

    def usage(self) -> pb.Usage:
        return pb.Usage(
            prompt_tokens=len(self.plan.prompt),
            completion_tokens=sum(len(each.tokens) for each in self.completions)
            - len(self.plan.output_prefix),
            cached_tokens=min(self._cached_tokens, len(self.plan.prompt)),
            decode_passes=sum(each.passes for each in self.completions),
            reasoning_tokens=sum(each.reasoning_tokens for each in self.completions),
        )

    def prompt(self) -> pb.Prompt | None:
        """What was asked for about the input, but for `prompt_scores`."""
        return (
            self._prompt if self.plan.returns_prompt or self.plan.task.HasField("prompt_logprobs") else None
        )

    def diagnostics(self) -> pb.Diagnostics:
        return self._diagnostics

    def abort(self) -> None:
        if not self.over:
            for completion in self.completions:
                if not completion.finish_reason:
                    completion.finish(pb.FINISH_REASON_ABORTED)
                    self._fresh[completion.index] = completion
            self._end(Code.CANCELLED)

    def fail(self, error: RequestError) -> None:
        if not self.over:
            self._error = error
            self._end(error.code)

    # For the link to the scheduler.

    def next_attempt(self, reason: str = "") -> Job:
        """`reason` is the Move that ended the attempt before."""
        plan, now = self.plan, time.monotonic()
        self._move_reason = reason or self._move_reason
        self._attempt += 1
        self._progressed = False
        unfinished = [each for each in self.completions if not each.finish_reason]
        task = Task(prompt=plan.prompt.tobytes())
        task.MergeFrom(plan.task)
        for completion in unfinished:
            task.sequences.add(completion=completion.index, tokens=completion.tokens)
        self._enforcement.prepare(task)
        if self._unscored() < len(plan.prompt):
            self._cost.release(self.prompt_scores.size)
            self.prompt_scores.take()  # From the start again, so that one version scores it all.
        else:
            task.ClearField("prompt_logprobs")
        return Job(
            id=self.id,
            attempt=self._attempt,
            request_id=plan.request_id,
            priority=plan.priority,
            age_seconds=now - self.arrival,
            seconds_left=None if self._call.deadline is None else self._call.deadline - now,
            traceparent=tracing.traceparent(self._call.span),
            resumed=self._accepted,
            alone=self._strikes >= STRIKES,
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
        )

    def accepted(self) -> None:
        self._accepted = True
        if self.plan.reply.constraint is None:
            self._start()

    @property
    def needs_new_attempt(self) -> bool:
        """Whether a grammar must start or be dropped, which the running attempt cannot do."""
        return self._enforcement.changed and not self.over

    def returned(self, returned: Returned) -> bool:
        """Whether to try again."""
        self._move_reason = returned.reason  # An attempt that was sent meanwhile moves for this reason too.
        if returned.attempt != self._attempt:
            return False
        self._strikes += returned.lost and not self._progressed
        if self._strikes > STRIKES:
            message = f"{self._strikes} workers died under this request, the last while it ran alone"
            self.fail(RequestError(Code.INTERNAL, message, reason="KILLS_WORKERS"))
        return not self.over

    def outgrows(self, output: Output, sequence_tokens: int) -> bool:
        """Whether this output ends a completion only because its worker holds fewer tokens than another."""
        return (
            output.finish_reason == pb.FINISH_REASON_LENGTH
            and output.attempt == self._attempt
            and self.plan.max_tokens is None
            and len(self.plan.prompt) + output.offset + len(output.tokens) < sequence_tokens
        )

    def receive(self, output: Output, worker_id: str, weights: Weights) -> None:
        if output.attempt != self._attempt:
            return
        if worker_id != self._worker_id:
            self._moved(worker_id)
        if output.HasField("failure"):
            if not self._enforcement.fall_back(error := error_of(output.failure)):
                self.fail(error)
            return
        self._enforcement.report(output.unenforced)
        self._start()
        if output.preemptions or output.grammar_seconds:
            self._diagnostics.preemptions += output.preemptions
            self._diagnostics.grammar_seconds += output.grammar_seconds
        if scores := output.prompt_scores:
            start, size = self._unscored(), self.prompt_scores.size
            self.prompt_scores.extend(self.plan.prompt[start : start + len(scores)], scores)
            self._prompt.weights_version, self._prompt.weights_fingerprint = weights
            self._hold(self.prompt_scores.size - size, 0)
            if self.over:
                return
        completion = self.completions[output.completion]
        is_open = not (completion.finish_reason or completion.needs_new_attempt)
        if (output.tokens or output.finish_reason) and is_open:
            if output.offset != len(completion.tokens):
                self.fail(RequestError(Code.INTERNAL, "a worker's output was out of order"))
                return
            if self._decoding_since is None:
                self._cached_tokens = output.prefill.cached_tokens
                self._end_waiting(output.prefill.seconds)
            self._progressed, self._strikes, self._weights = True, 0, weights
            self._advance(completion, output)

    def _advance(self, completion: Completion, output: Output) -> None:
        gained = completion.add(output, self._weights)
        if error := self._enforcement.follow(completion):
            self.fail(error)
            return
        self._fresh[completion.index] = completion
        self._untaken += gained
        if self._streamed:
            self._changed.set()
        if completion.finish_reason:
            self._unfinished -= 1
            if not self._unfinished:
                self._end(None)
            elif not output.finish_reason:
                self.close(Close(id=self.id, completion=completion.index))
        self._hold(gained, len(output.tokens))

    def _hold(self, unread: int, tokens: int) -> None:
        try:
            self._cost.hold(unread, tokens)
        except RequestError as error:
            self.fail(error)

    def _unscored(self) -> int:
        """The next position of the prompt to be scored."""
        if not self.plan.task.HasField("prompt_logprobs"):
            return len(self.plan.prompt)
        return max(1, self.plan.task.prompt_logprobs.start) + self.prompt_scores.tokens

    def _moved(self, worker_id: str) -> None:
        if self._worker_id:
            self._diagnostics.moves += 1
            self._call.span.add_event("moved", {"shoal.worker.id": worker_id, MOVE_REASON: self._move_reason})
        self._worker_id = worker_id
        if worker_id not in self._diagnostics.worker_ids:
            self._diagnostics.worker_ids.append(worker_id)

    def _start(self) -> None:
        if not self._started:
            self._started = True
            if self._streamed:
                self._changed.set()

    def _end_waiting(self, prefill_seconds: float) -> float:
        self._decoding_since, times = time.monotonic(), self._diagnostics
        times.prefill_seconds = prefill_seconds
        times.queue_seconds = max(
            0, self._decoding_since - self.arrival - prefill_seconds - times.grammar_seconds
        )
        return self._decoding_since

    def _end(self, failure: Code | None) -> None:
        since = self._decoding_since or self._end_waiting(0)
        self._diagnostics.decode_seconds = time.monotonic() - since
        self.over = True
        self._changed.set()
        self.close(Close(id=self.id, code=failure or 0))

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
