"""The control calls that are unfinished and those that ended lately, for GetOperation and ListOperations."""

import asyncio
import itertools
import logging
from collections import deque

from shoal.common.errors import Code, RequestError, SetupError, invalid
from shoal.scheduler.control import audit
from shoal.scheduler.control.operation import TrackedOperation
from shoal.v1 import admin_pb2 as pb

log = logging.getLogger(__name__)

HISTORY = 1_000
DEFAULT_LIMIT = 20


class OperationLog:
    """Remembers every call that is unfinished, and the last HISTORY that are finished."""

    def __init__(self) -> None:
        self._unfinished: dict[str, TrackedOperation] = {}
        self._finished: deque[TrackedOperation] = deque(maxlen=HISTORY)  # the latest first
        self._tasks: set[asyncio.Task[pb.ControlResponse]] = set()  # The loop holds tasks only weakly.

    def __len__(self) -> int:
        return len(self._unfinished)

    def __contains__(self, operation: TrackedOperation) -> bool:
        return operation.id in self._unfinished

    def track(self, operation: TrackedOperation, task: asyncio.Task[pb.ControlResponse]) -> None:
        """Adds the operation, and ends it when the task that carries it out ends."""

        def finish(_: object) -> None:
            self._tasks.discard(task)
            outcome = asyncio.CancelledError() if task.cancelled() else task.exception() or task.result()
            if isinstance(outcome, Exception) and not isinstance(outcome, RequestError | SetupError):
                log.error("operation %s failed", operation.id, exc_info=outcome)
            self.end(operation, outcome)

        self._unfinished[operation.id] = operation
        audit.log_arrival(operation.record())
        self._tasks.add(task)
        task.add_done_callback(finish)

    def end(self, operation: TrackedOperation, outcome: pb.ControlResponse | BaseException) -> None:
        """Moves the operation to the history. It need not have been added: a refused call never is."""
        self._unfinished.pop(operation.id, None)
        operation.end(outcome)
        self._finished.appendleft(operation)

    def get(self, operation_id: str) -> pb.ControlResponse:
        finished = (each for each in self._finished if each.id == operation_id)
        if operation := self._unfinished.get(operation_id) or next(finished, None):
            return operation.response
        message = f"operation_id {operation_id[:64]!r} is not among the last {HISTORY:,} of this scheduler"
        raise RequestError(Code.NOT_FOUND, message)

    def recent(self, limit: int) -> list[pb.Operation]:
        """All that are unfinished and the last `limit` to have ended, in the order of arrival."""
        if not 0 <= limit <= HISTORY:
            raise invalid(f"limit ({limit}) must be between 1 and {HISTORY:,}, or 0 for {DEFAULT_LIMIT}")
        latest = itertools.islice(self._finished, limit or DEFAULT_LIMIT)
        records = [each.record() for each in (*latest, *self._unfinished.values())]
        return sorted(records, key=lambda each: each.arrival_time.ToNanoseconds())
