"""The futures of a blocking client: each one's attempts, its retries and its outcome."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from shoal.client.calls import Prepared
from shoal.client.errors import ShoalError
from shoal.client.interrupts import shielded
from shoal.client.timers import Timers

R = TypeVar("R")


@dataclass(slots=True)
class _PendingCall:
    """The call behind a future, and its latest attempt."""

    prepared: Prepared[Any]
    send: Callable[[], Any]
    rpc: Any = None


class FutureCalls:
    """The calls that one connection has submitted in one process."""

    def __init__(self) -> None:
        self._pending: dict[Future[Any], _PendingCall] = {}
        # A future's callbacks run here. On gRPC's one thread, a slow one would hold up every call.
        self._callbacks = ThreadPoolExecutor(thread_name_prefix="shoal-client")
        self._timers = Timers()

    def submit(self, prepared: Prepared[R], send: Callable[[], Any]) -> Future[R]:
        """`send` starts one attempt, and returns gRPC's future for it."""
        future: Future[R] = Future()  # Never marked as running early, so that cancel() works.
        self._pending[future] = pending = _PendingCall(prepared, send)
        future.add_done_callback(functools.partial(self._stop_if_cancelled, pending))
        if (outcome := self._attempt(future, pending)) is not None:
            self._settle(future, outcome)
        return future

    def close(self) -> None:
        """Fails every unfinished future with `Cancelled`."""
        self._timers.clear()
        for future, pending in self._pending.copy().items():
            self._settle(future, pending.prepared.cancelled())
        self._callbacks.shutdown(wait=False)

    def _attempt(self, future: Future[Any], pending: _PendingCall) -> Message | ShoalError | None:
        """Starts an attempt and returns None, or returns the outcome if no attempt can start."""
        prepared = pending.prepared
        try:
            if (reply := prepared.aborted_reply()) is not None:
                return reply
            pending.rpc = pending.send()
        except ShoalError as error:
            return error
        pending.rpc.add_done_callback(functools.partial(self._in_pool, self._attempt_ended, future, pending))
        if future.cancelled():  # The future's callback may have cancelled only the previous attempt.
            pending.rpc.cancel()
        return None

    def _attempt_ended(self, future: Future[Any], pending: _PendingCall, rpc: Any) -> None:
        if rpc.code() is grpc.StatusCode.OK:
            self._settle(future, rpc.result())
            return
        error = pending.prepared.failure(rpc)
        if future.done() or (seconds := pending.prepared.pause_after(error)) is None:
            self._settle(future, error)
        else:
            self._timers.call_later(seconds, functools.partial(self._retry, future, pending))

    def _retry(self, future: Future[Any], pending: _PendingCall) -> None:
        if not future.done() and (outcome := self._attempt(future, pending)) is not None:
            self._in_pool(self._settle, future, outcome)

    def _stop_if_cancelled(self, pending: _PendingCall, future: Future[Any]) -> None:
        if future.cancelled():
            self._stop(future, pending)

    @shielded
    def _stop(self, future: Future[Any], pending: _PendingCall) -> None:
        if pending.rpc is not None:
            pending.rpc.cancel()
        self._settle(future, pending.prepared.cancelled())

    def _in_pool(self, function: Callable[..., None], *args: object) -> None:
        try:
            self._callbacks.submit(function, *args)
        except RuntimeError:  # The client, or the interpreter, is shutting down.
            function(*args)

    def _settle(self, future: Future[Any], outcome: Message | ShoalError) -> None:
        pending = self._pending.pop(future, None)  # Only the thread that gets this sets the outcome.
        if pending is None or not future.set_running_or_notify_cancel():
            return
        if isinstance(outcome, ShoalError):
            future.set_exception(outcome)
        else:
            future.set_result(pending.prepared.call.read(outcome))
