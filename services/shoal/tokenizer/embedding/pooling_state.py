"""A request to embed or rerank in progress. It splits its inputs into jobs, and gathers their vectors.

Only a few of its jobs are in flight at a time, and each queues from the moment that it is made. So a large
request spreads over the workers, and a later request waits only behind those few.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from shoal.common.errors import Code, RequestError
from shoal.rpc.calls import IncomingCall
from shoal.rpc.failures import error_of
from shoal.telemetry import tracing
from shoal.tokenizer.embedding.planning import PoolingPlan
from shoal.tokenizer.requests.attempts import Attempts
from shoal.tokenizer.requests.completion import WeightsId
from shoal.tokenizer.requests.open_job import OpenJob
from shoal.v1 import inference_pb2 as pb
from shoal.v1.cluster_pb2 import Close, Job, Output, Returned, Task

JOB_INPUTS = 32
JOB_TOKENS = 2_048  # A longer input gets a job to itself.
# Jobs in flight: so many for each worker that has answered, and some spare ones to reach further workers.
JOBS_PER_WORKER = 4
SPARE_JOBS = 2
MAX_JOBS = 256
MAX_RESTARTS = 4


class PoolingState:
    """Every vector of the reply comes from one version of the weights. If they change, it starts again."""

    def __init__(self, plan: PoolingPlan, call: IncomingCall, submit: Callable[[OpenJob], None]) -> None:
        self.plan, self.call = plan, call
        self.done = False
        self.arrival = time.monotonic()
        self.diagnostics = pb.Diagnostics(trace_id=tracing.trace_id(call.span))
        self.vectors: dict[int, bytes] = {}  # by input, cut to the plan's dimensions
        self.weights_fingerprint = ""  # of the weights that made them
        self.accepted = False  # whether the scheduler has queued any of the jobs
        self._submit = submit
        self._unsent = deque(range(len(plan.inputs)))
        self._jobs: set[InputsJob] = set()
        self._cached_tokens = self._restarts = 0
        self._running_since: float | None = None
        self._error: RequestError | None = None
        self._ended = asyncio.Event()

    # Called by the front door.

    def send_jobs(self) -> None:
        """Sends only one job until that is accepted, or the request could fill the queue itself."""
        window = SPARE_JOBS + JOBS_PER_WORKER * max(1, len(self.diagnostics.worker_ids))
        most = min(window, MAX_JOBS) if self.accepted else 1
        while self._unsent and len(self._jobs) < most:
            self._jobs.add(job := InputsJob(self, self._take_inputs()))
            self._submit(job)

    async def wait_until_done(self) -> None:
        await self._ended.wait()
        if self._error:
            raise self._error

    @property
    def failure(self) -> Code | None:
        return self._error.code if self._error else None

    def usage(self) -> pb.Usage:
        return pb.Usage(prompt_tokens=self.plan.tokens, cached_tokens=self._cached_tokens)

    def abort(self) -> None:
        """An abort fails the request, since a reply with only some of its vectors would be of no use."""
        self.fail(RequestError(Code.CANCELLED, "the request was aborted", reason="ABORTED"))

    def fail(self, error: RequestError) -> None:
        if not self.done:
            self._error = error
            self._end()

    # Called by this request's jobs.

    def on_accepted(self) -> None:
        self.accepted = True
        self.send_jobs()

    def add_vector(self, output: Output, fingerprint: str, asked_for: str) -> None:
        """`fingerprint` names the weights that made it, and `asked_for` those that its job asked for."""
        if self._running_since is None:
            self._running_since = max(self.arrival, time.monotonic() - output.prefill.seconds)
        if self.vectors and fingerprint != self.weights_fingerprint:
            if asked_for != self.weights_fingerprint:  # Another worker may still have the request's weights.
                self._unsent.append(output.completion)
                return
            self._restart()
        self.weights_fingerprint = fingerprint
        self.vectors[output.completion] = output.vector[: 4 * self.plan.dimensions]
        self._cached_tokens += output.prefill.cached_tokens

    def on_finished(self, job: "InputsJob") -> None:
        self._jobs.discard(job)
        self.send_jobs()  # Before the job closes, so that the scheduler knows the request's id throughout.
        job.close(None)
        if not self._jobs:
            self._end()

    def _take_inputs(self) -> list[int]:
        inputs, unsent = self.plan.inputs, self._unsent
        taken = [unsent.popleft()]
        tokens = inputs[taken[0]].length
        while (
            unsent and len(taken) < JOB_INPUTS and (tokens := tokens + inputs[unsent[0]].length) <= JOB_TOKENS
        ):
            taken.append(unsent.popleft())
        return taken

    def _restart(self) -> None:
        """No worker has the weights of the vectors so far, and vectors of two weights cannot be compared."""
        self._restarts += 1
        self.call.span.add_event("weights changed")
        self._unsent.extend(self.vectors)
        self.vectors.clear()
        self._cached_tokens = 0
        if self._restarts > MAX_RESTARTS:
            message = (
                f"the weights changed {self._restarts} times during this request; send fewer inputs at once"
            )
            self.fail(RequestError(Code.UNAVAILABLE, message, reason="WEIGHTS_CHANGED"))

    def _end(self) -> None:
        self.done, now = True, time.monotonic()
        running_since = self._running_since or now
        self.diagnostics.queue_seconds = running_since - self.arrival
        self.diagnostics.prefill_seconds = now - running_since
        while self._jobs:
            self._jobs.pop().close(self.failure)
        self._ended.set()


class InputsJob:
    """Some of a request's inputs, as an `OpenJob`. Each attempt has those that are still unfinished.

    A finished input does not reset the count of lost workers, since a later input may be what kills them.
    """

    needs_new_attempt = False

    def __init__(self, request: PoolingState, inputs: list[int]) -> None:
        self._request, self._unfinished = request, dict.fromkeys(inputs)
        self._attempts = Attempts(request.call, request.diagnostics)
        self._asked_for = ""  # the fingerprint of the weights that the current attempt asked for
        self.id, self.trace_id, self.done = self._attempts.job_id, request.diagnostics.trace_id, False
        self.send_close: Callable[[Close], None] = lambda _: None

    def next_attempt(self, reason: str = "") -> Job:
        request, plan, task = self._request, self._request.plan, Task()
        for index in self._unfinished:
            tokens, typed, _ = plan.inputs[index]
            task.inputs.add(
                index=index, tokens=tokens, second_text_tokens=typed, skipped_tokens=plan.skipped_tokens
            )
        lengths = [plan.inputs[index].length for index in self._unfinished]
        self._asked_for = request.weights_fingerprint
        self._attempts.accepted = request.accepted  # A full queue must not waste a request that is half done.
        job = Job(
            request_id=plan.request_id,
            priority=plan.priority,
            weights_fingerprint=self._asked_for,
            prompt_tokens=sum(lengths),
            longest_input=max(lengths),
            max_tokens=0,
            sequences=len(lengths),
            task=task.SerializeToString(),
        )
        return self._attempts.begin(job, reason)

    def on_accepted(self) -> None:
        self._request.on_accepted()

    def on_returned(self, returned: Returned) -> bool:
        inputs = ", ".join(map(str, self._unfinished))
        try:
            return self._attempts.on_returned(
                returned, f"the job of {self._request.plan.input_field} {inputs}"
            )
        except RequestError as error:
            self.fail(error)
            return False

    def outgrows(self, output: Output, sequence_tokens: int) -> bool:
        return False

    def receive(self, output: Output, worker_id: str, weights: WeightsId) -> None:
        if output.attempt != self._attempts.number:
            return
        self._attempts.note_worker(worker_id)
        if output.HasField("failure"):
            self.fail(error_of(output.failure))
        elif output.finish_reason and output.completion in self._unfinished:
            if len(output.vector) != 4 * self._request.plan.card.dimensions:
                self.fail(RequestError(Code.INTERNAL, "a worker's vector had the wrong length"))
                return
            del self._unfinished[output.completion]
            self._request.add_vector(output, weights.fingerprint, self._asked_for)
            if not (self._unfinished or self.done):
                self._request.on_finished(self)

    def abort(self) -> None:
        self._request.abort()

    def fail(self, error: RequestError) -> None:
        self._request.fail(error)

    def close(self, failure: Code | None) -> None:
        self.done = True
        self.send_close(Close(id=self.id, code=failure or 0))
