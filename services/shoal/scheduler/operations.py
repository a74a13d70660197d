"""The outcomes of recent admin calls, for GetOperation."""

import asyncio
import logging
import secrets
from collections import OrderedDict

from shoal.runtime.errors import Code, RequestError, SetupError
from shoal.v1.admin_pb2 import ControlResponse

log = logging.getLogger(__name__)

HISTORY = 1_000


class Operations:
    """Remembers every call that is unfinished, and the last HISTORY that are finished."""

    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[ControlResponse]] = {}
        self._finished: OrderedDict[str, ControlResponse] = OrderedDict()

    def __len__(self) -> int:
        return len(self._running)

    def track(self, task: asyncio.Task[ControlResponse]) -> str:
        operation_id = secrets.token_hex(8)
        self._running[operation_id] = task
        task.add_done_callback(lambda _: self._finish(operation_id))
        return operation_id

    def get(self, operation_id: str) -> ControlResponse:
        if operation_id in self._running:
            return ControlResponse(operation_id=operation_id, done=False)
        if operation_id in self._finished:
            return self._finished[operation_id]
        message = f"operation_id {operation_id[:64]!r} is not among the last {HISTORY:,} of this scheduler"
        raise RequestError(Code.NOT_FOUND, message)

    def _finish(self, operation_id: str) -> None:
        task = self._running.pop(operation_id)
        if task.cancelled():
            response = ControlResponse(message="cancelled before it began")
        elif error := task.exception():
            if not isinstance(error, RequestError | SetupError):
                log.error("operation %s failed", operation_id, exc_info=error)
            response = ControlResponse(message=str(error))
        else:
            response = task.result()
        response.operation_id, response.done = operation_id, True
        self._finished[operation_id] = response
        if len(self._finished) > HISTORY:
            self._finished.popitem(last=False)
