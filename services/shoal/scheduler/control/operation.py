"""One control call from its arrival to its end: who asked, how far it has come, and how it went."""

import asyncio
import secrets
import time
from collections.abc import Iterable, Mapping

from opentelemetry.trace import Span

from shoal.common.errors import Code, RequestError, SetupError
from shoal.scheduler.control import audit
from shoal.scheduler.control.fanout import SEPARATOR
from shoal.telemetry import tracing
from shoal.telemetry.tracing import Tracing
from shoal.v1 import admin_pb2 as pb
from shoal.v1.cluster_pb2 import CommandResult


class PoolProgress:
    """How far an operation has come in one pool."""

    def __init__(self, operation: "TrackedOperation", pool_name: str) -> None:
        self.operation, self.pool_name = operation, pool_name
        self.stage = ""  # a description of the current step, for people
        self.pending: set[str] = set()  # the workers that the current pass has yet to finish
        self.results: dict[str, pb.WorkerResult] = {}

    def begin_pass(self, stage: str, worker_ids: Iterable[str] = ()) -> None:
        """Resets the progress. An operation such as an update makes several passes over the workers."""
        self.stage, self.pending, self.results = stage, set(worker_ids), {}

    def add_result(self, worker_id: str, result: CommandResult | pb.WorkerResult) -> None:
        self.pending.discard(worker_id)
        may_quote_grammar = self.operation.has_grammar and not result.success
        message = audit.WITHHELD if may_quote_grammar else audit.redact(result.message)
        self.results[worker_id] = pb.WorkerResult(
            worker_id=worker_id, success=result.success, message=message
        )


class TrackedOperation:
    """An operation is traced on its call's span, and on a span of its own once it outlasts the call."""

    def __init__(
        self, method: str, arguments: Mapping[str, str], caller: pb.Caller | None, span: Span
    ) -> None:
        self.id = secrets.token_hex(8)
        self.span = span
        # What the caller gets, or would have got. Unlike the record, it is not redacted.
        self.response = pb.ControlResponse(operation_id=self.id, done=False)
        self.ended = False
        self._progress: list[PoolProgress] = []  # one for each pool that it is for
        self._arrival = time.monotonic()
        self._began: float | None = None
        self._ends_span = caller is None  # The span of a call is ended with that call.
        self.has_grammar = "constraint" in arguments  # Errors may then quote the grammar.
        self._record = pb.Operation(
            operation_id=self.id,
            method=method,
            arguments=arguments,
            caller=caller,
            state=pb.OPERATION_STATE_WAITING,
            trace_id=tracing.trace_id(span),
        )
        self._record.arrival_time.GetCurrentTime()
        audit.trace_arrival(self._record, span)

    @property
    def has_begun(self) -> bool:
        return self._began is not None

    def begin(self) -> None:
        """Marks the end of the wait behind other calls, in the first pool where it ends."""
        if self._began is None:
            self._began, self._record.state = time.monotonic(), pb.OPERATION_STATE_RUNNING

    def in_pool(self, pool_name: str) -> PoolProgress:
        self._progress.append(progress := PoolProgress(self, pool_name))
        self._trace_pools()
        return progress

    def detach_from_call(self, tracer: Tracing) -> None:
        """Moves to a span of its own, as the call is ending first: under no_wait, or its caller has left."""
        self.span, self._ends_span = tracer.start(self._record.method, self.span, at=self._arrival), True
        audit.trace_arrival(self._record, self.span)
        self._trace_pools()

    def end(self, outcome: pb.ControlResponse | BaseException) -> None:
        failure: Code | None
        self._progress = self._progress if isinstance(outcome, BaseException) else []
        if isinstance(outcome, BaseException):
            state, failure, message = self._explain(outcome)
            self.response = pb.ControlResponse(message=audit.truncate(str(outcome)) or audit.redact(message))
        else:
            self.response = outcome
            state = pb.OPERATION_STATE_SUCCEEDED if outcome.success else pb.OPERATION_STATE_FAILED
            failure = None if outcome.success else Code.INTERNAL
            joined = SEPARATOR.join(result.message for result in outcome.results)
            message = outcome.message.removeprefix(joined).removeprefix(SEPARATOR)
            self._progress.append(final := PoolProgress(self, ""))
            for result in outcome.results:
                final.add_result(result.worker_id, result)
        for progress in self._progress:
            progress.stage, progress.pending = "", set()
        self._record, self._progress = self.record(), []
        self._record.state, self._record.message = state, audit.redact(message)
        self.response.operation_id, self.response.done = self.id, True
        self.ended = True
        audit.log_outcome(self._record)
        audit.trace_outcome(self._record, self.span)
        if self._ends_span:
            tracing.end(self.span, failure)
        elif failure and state == pb.OPERATION_STATE_FAILED:
            # A worker's failure is a result, so the call's own status is OK and would not mark its span.
            tracing.mark_failed(self.span, failure)

    def record(self) -> pb.Operation:
        """The operation as ListOperations shows it now."""
        if self.ended:
            return self._record
        now = time.monotonic()
        results = {worker_id: result for each in self._progress for worker_id, result in each.results.items()}
        stages = [
            f"{each.pool_name}: {each.stage}" if len(self._progress) > 1 else each.stage
            for each in self._progress
            if each.stage
        ]
        record = pb.Operation(
            stage=audit.truncate(SEPARATOR.join(stages)),
            results=[result for _, result in sorted(results.items())],
            pending_worker_ids=sorted(worker_id for each in self._progress for worker_id in each.pending),
            seconds=now - self._arrival,
            waited_seconds=(now if self._began is None else self._began) - self._arrival,
        )
        record.MergeFrom(self._record)
        return record

    def _trace_pools(self) -> None:
        self.span.set_attribute("shoal.operation.pools", [each.pool_name for each in self._progress])

    def _explain(self, error: BaseException) -> tuple[pb.OperationState.ValueType, Code, str]:
        if isinstance(error, asyncio.CancelledError):
            cause = "its caller left, or the scheduler stopped,"
            if self._began is None:
                return pb.OPERATION_STATE_ABANDONED, Code.CANCELLED, f"{cause} before its turn"
            return pb.OPERATION_STATE_FAILED, Code.CANCELLED, f"{cause} before its end"
        if isinstance(error, RequestError):
            if error.code is Code.DEADLINE_EXCEEDED:
                return pb.OPERATION_STATE_ABANDONED, error.code, str(error)
            quotes = self.has_grammar and error.code is Code.INVALID_ARGUMENT
            return pb.OPERATION_STATE_REFUSED, error.code, audit.WITHHELD if quotes else str(error)
        message = str(error) if isinstance(error, SetupError) else f"internal error: {type(error).__name__}"
        return pb.OPERATION_STATE_FAILED, Code.INTERNAL, message
