"""Blocking calls, futures and streams, on one channel that any number of threads may share."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import grpc

from shoal.client.calls import Call, Endpoint, Prepared
from shoal.client.errors import ShoalError
from shoal.client.inference import STREAM_PATH
from shoal.client.results import Completion, Generation
from shoal.client.transcript import Transcript
from shoal.v1.inference_pb2 import GenerateChunk

P = ParamSpec("P")
R = TypeVar("R")


class Connection:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._channel: grpc.Channel = endpoint.open(grpc)
        self._pending: dict[Future[Any], Prepared[Any]] = {}
        # A future's callbacks run here. On gRPC's one thread, a slow one would hold up every call.
        self._callbacks = ThreadPoolExecutor(thread_name_prefix="shoal-client")

    def close(self) -> None:
        """Stops every call in flight, and every later one, with `Cancelled`."""
        self._endpoint.closed = True
        self._channel.close()
        for future in self._pending.copy():
            self._settle(future, None)
        self._callbacks.shutdown(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, prepared: Prepared[Any], method: Callable[[grpc.Channel], Any]) -> Any:
        try:
            return prepared.send(method(self._channel))
        except grpc.RpcError as error:
            raise prepared.failure(error) from None
        except ValueError:
            if self._endpoint.closed:  # That is how gRPC refuses a closed channel.
                raise prepared.cancelled() from None
            raise

    def _call(self, prepared: Prepared[R]) -> R:
        call = prepared.call
        return call.read(
            self._send(prepared, lambda it: it.unary_unary(call.path, None, call.reply.FromString))
        )

    def _submit(self, prepared: Prepared[R]) -> Future[R]:
        call = prepared.call
        future: Future[R] = Future()  # It stays pending until it is settled, so that cancel() works.
        try:
            rpc = self._send(
                prepared, lambda it: it.unary_unary(call.path, None, call.reply.FromString).future
            )
        except ShoalError as error:
            future.set_exception(error)
            return future
        self._pending[future] = prepared
        future.add_done_callback(lambda _: rpc.cancel())
        rpc.add_done_callback(functools.partial(self._settle_soon, future))
        return future

    def _settle_soon(self, future: Future[Any], rpc: Any) -> None:
        try:
            self._callbacks.submit(self._settle, future, rpc)
        except RuntimeError:  # The client, or the interpreter, is shutting down.
            self._settle(future, rpc)

    def _settle(self, future: Future[Any], rpc: Any) -> None:
        prepared = self._pending.pop(future, None)  # Whoever takes it out settles it.
        if prepared is None or not future.set_running_or_notify_cancel():
            return
        if rpc is None:
            future.set_exception(prepared.cancelled())
        elif rpc.code() is grpc.StatusCode.OK:
            future.set_result(prepared.call.read(rpc.result()))
        else:
            future.set_exception(prepared.failure(rpc))


class Stream:
    """Yields pieces of completions. Closing it, or dropping it, stops the work."""

    def __init__(self, prepared: Prepared[Generation], rpc: Any) -> None:
        self._prepared = prepared
        self._rpc = rpc  # It cancels itself when it is collected.
        self._transcript = Transcript()

    @property
    def request_id(self) -> str:
        """Empty until the first piece has been read."""
        return self._transcript.request_id

    def result(self) -> Generation:
        """Reads what is left, and returns the whole answer with its usage."""
        for _ in self:
            pass
        return self._transcript.generation()

    def close(self) -> None:
        """Any thread may call it. Reading an unfinished stream then raises `Cancelled`."""
        self._rpc.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Completion:
        try:
            while self._transcript.is_open():
                if piece := self._read():
                    return piece
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def _read(self) -> Completion | None:
        try:
            return self._transcript.add(next(self._rpc))
        except StopIteration:
            self._transcript.end()
        except (grpc.RpcError, ValueError):  # The second comes from a closed channel.
            mine = self._rpc.cancelled() or self._prepared.endpoint.closed
            error = self._prepared.cancelled() if mine else self._prepared.failure(self._rpc)
            self._transcript.fail(error, by_caller=mine)
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Method(Generic[P, R]):
    """A client's method: call it to block, or call its `submit` for a future."""

    def __init__(self, connection: Connection, build: Callable[P, Call[R]]) -> None:
        self._connection = connection
        self._prepare = functools.partial(connection._endpoint.prepare, build)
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
        return self._submit(self._endpoint.prepare(build, *args, **kwargs))

    return submit


def streaming(build: Callable[P, Call[Generation]]) -> Callable[Concatenate[Connection, P], Stream]:
    def stream(self: Connection, /, *args: P.args, **kwargs: P.kwargs) -> Stream:
        """Takes the arguments of `generate`, and gives the answer in pieces, as it is made."""
        prepared = self._endpoint.prepare(build, *args, **kwargs)
        rpc = self._send(prepared, lambda it: it.unary_stream(STREAM_PATH, None, GenerateChunk.FromString))
        return Stream(prepared, rpc)

    return stream
