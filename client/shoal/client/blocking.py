"""Blocking calls, futures and streams, on one channel that any number of threads may share."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import grpc

from shoal.client import forks
from shoal.client.calls import Call, Endpoint, Prepared
from shoal.client.errors import Cancelled, ShoalError
from shoal.client.futures import FutureCalls
from shoal.client.inference import stream_method
from shoal.client.interrupts import can_be_interrupted, shielded, wait_for
from shoal.client.results import Completion, Generation
from shoal.client.resumption import Resumption
from shoal.client.transcript import Transcript
from shoal.v1.inference_pb2 import GenerateRequest

P = ParamSpec("P")
R = TypeVar("R")


class _ProcessState:
    """The parts of a connection that do not survive a fork: sockets, threads and locks."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.channel: grpc.Channel = endpoint.open(grpc)
        self.futures = FutureCalls()
        self.closing = threading.Condition()  # Wakes the threads that pause between two attempts.


class Connection:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._by_process = {os.getpid(): _ProcessState(endpoint)}

    @shielded
    def close(self) -> None:
        """Stops every call in flight, and every later one, with `Cancelled`."""
        self._endpoint.closed = True
        if not (state := self._by_process.get(os.getpid())):
            return
        state.channel.close()
        self._wake_pauses()
        state.futures.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _state(self) -> _ProcessState:
        """The state of this process. A forked child makes its own on first use."""
        if state := self._by_process.get(pid := os.getpid()):
            return state
        forks.abandon(self._by_process)
        return self._by_process.setdefault(pid, _ProcessState(self._endpoint))

    @shielded
    def _send(
        self,
        prepared: Prepared[Any],
        method: Callable[[grpc.Channel], Any],
        request: GenerateRequest | None = None,
    ) -> Any:
        """Sends one attempt. Returns its reply or, for a future or a stream, gRPC's call in progress."""
        if self._endpoint.closed:
            raise prepared.cancelled()
        channel, marker, sent = self._state.channel, object(), None
        forks.calls_in_flight.add(marker)
        try:
            sent = prepared.send(method(channel), request)
            return sent
        except grpc.RpcError as error:
            raise prepared.failure(error) from None
        except ValueError:
            if self._endpoint.closed:  # gRPC raises ValueError on a closed channel.
                raise prepared.cancelled() from None
            raise
        finally:
            ended = functools.partial(forks.calls_in_flight.discard, marker)
            if not (isinstance(sent, grpc.Call) and sent.add_callback(ended)):
                ended()

    @shielded
    def _pause(self, seconds: float, is_cancelled: Callable[[], bool] = lambda: False) -> None:
        with (closing := self._state.closing):
            closing.wait_for(lambda: self._endpoint.closed or is_cancelled(), seconds)

    def _wake_pauses(self) -> None:
        with (closing := self._state.closing):
            closing.notify_all()

    def _call(self, prepared: Prepared[R]) -> R:
        while (reply := prepared.aborted_reply()) is None:
            try:
                reply = self._send_and_wait(prepared)
                break
            except ShoalError as error:
                if (seconds := prepared.pause_after(error)) is None:
                    raise
            self._pause(seconds)
        return prepared.call.read(reply)

    def _send_and_wait(self, prepared: Prepared[Any]) -> Any:
        if not can_be_interrupted():
            return self._send(prepared, prepared.call.unary_method)
        # Only a future of gRPC's can be sent by one thread and cancelled by another.
        ended: SimpleQueue[None] = SimpleQueue()
        rpc = self._send(prepared, prepared.call.future_method)
        try:
            if shielded(rpc.add_callback)(functools.partial(ended.put, None)):
                wait_for(ended)
        except BaseException:
            shielded(rpc.cancel)()
            raise
        if rpc.code() is not grpc.StatusCode.OK:
            raise prepared.failure(rpc)
        return rpc.result()

    @shielded
    def _submit(self, prepared: Prepared[R]) -> Future[R]:
        send = functools.partial(self._send, prepared, prepared.call.future_method)
        return self._state.futures.submit(prepared, send)


class Stream(Iterator[Completion], AbstractContextManager["Stream"]):
    """Yields pieces of completions. Closing it, or dropping it, stops the work."""

    def __init__(self, connection: Connection, prepared: Prepared[Generation]) -> None:
        self._connection, self._prepared = connection, prepared
        self._rpc = connection._send(prepared, stream_method)  # gRPC cancels it when it is garbage-collected.
        self._transcript = Transcript()
        self._resumption = Resumption(prepared, self._transcript) if prepared.endpoint.retries else None
        self._closed = False
        self._pid = os.getpid()

    @property
    def request_id(self) -> str:
        """Empty until the first piece has been read."""
        return self._transcript.request_id

    @property
    def pinned_model(self) -> str:
        """Give it with `output_prefix` to go on with the same model and adapter. Empty as `request_id` is."""
        return self._transcript.pinned_model

    def result(self) -> Generation:
        """Reads what is left, and returns the whole answer with its usage."""
        for _ in self:
            pass
        return self._transcript.generation()

    @shielded
    def close(self) -> None:
        """Any thread may call it. Reading an unfinished stream then raises `Cancelled`."""
        if self._pid != os.getpid():  # The call belongs to the parent process, and goes on there.
            return
        self._closed = True
        self._rpc.cancel()
        if self._resumption:
            self._connection._wake_pauses()

    def __next__(self) -> Completion:
        try:
            while self._transcript.is_open():
                if piece := self._read():
                    return piece
        except BaseException:
            self.close()
            raise
        raise StopIteration

    @shielded
    def _read(self) -> Completion | None:
        if self._pid != os.getpid():
            raise ShoalError(
                "a stream cannot be read on both sides of a fork; start a new one in this process"
            )
        resumption = self._resumption
        try:
            if resumption:
                return resumption.add(resumption.local_chunk() or next(self._rpc))
            return self._transcript.add(next(self._rpc))
        except StopIteration:
            self._transcript.end()
            return None
        except (grpc.RpcError, ValueError) as failed:  # A closed channel raises ValueError.
            failed.__traceback__ = None  # A traceback would keep a dropped stream and its next call alive.
        if self._rpc.cancelled() or self._prepared.endpoint.closed:
            self._transcript.fail(self._prepared.cancelled(), by_caller=True)
            return None
        error = self._prepared.failure(self._rpc)
        if resumption and (seconds := resumption.pause_after(error)) is not None:
            self._resume(resumption, seconds)
        else:
            self._transcript.fail(error, by_caller=False)
        return None

    def _resume(self, resumption: Resumption, seconds: float) -> None:
        self._connection._pause(seconds, lambda: self._closed)
        try:
            if not self._closed and (request := resumption.next_request()) is not None:
                self._rpc = self._connection._send(self._prepared, stream_method, request)
        except ShoalError as error:
            self._transcript.fail(error, by_caller=isinstance(error, Cancelled))
            return
        if self._closed:  # Checked after sending, as `close` may have cancelled the attempt before.
            self._rpc.cancel()
            self._transcript.fail(self._prepared.cancelled(), by_caller=True)

    def __exit__(self, *exception: object) -> None:
        self.close()


class Method(Generic[P, R]):
    """A client's method: call it to block, or call its `submit` for a future."""

    def __init__(self, connection: Connection, build: Callable[P, Call[R]]) -> None:
        self._connection = connection
        self._prepare = functools.partial(Prepared, connection._endpoint, build)
        functools.update_wrapper(self, build)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._connection._call(self._prepare(*args, **kwargs))

    def submit(self, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Cancelling the future stops the work."""
        return self._connection._submit(self._prepare(*args, **kwargs))


def unary(build: Callable[P, Call[R]]) -> functools.cached_property[Method[P, R]]:
    method = functools.cached_property(lambda connection: Method(connection, build))
    method.__doc__ = build.__doc__
    return method


def submitting(build: Callable[P, Call[R]]) -> Callable[Concatenate[Connection, P], Future[R]]:
    def submit(self: Connection, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Takes the arguments of `generate`, and returns a future. Cancelling it stops the work."""
        return self._submit(Prepared(self._endpoint, build, *args, **kwargs))

    return submit


def streaming(build: Callable[P, Call[Generation]]) -> Callable[Concatenate[Connection, P], Stream]:
    def stream(self: Connection, /, *args: P.args, **kwargs: P.kwargs) -> Stream:
        """Takes the arguments of `generate`, and gives the answer in pieces, as it is made."""
        return Stream(self, Prepared(self._endpoint, build, *args, **kwargs))

    return stream
