"""Sends calls with asyncio, as coroutines, tasks and streams."""

import asyncio
import functools
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar
from weakref import WeakSet

import grpc

from shoal.client import forks
from shoal.client.calls import Call, Endpoint, Prepared
from shoal.client.errors import Cancelled, ShoalError
from shoal.client.inference import stream_method
from shoal.client.results import Completion, Generation
from shoal.client.resumption import Resumption
from shoal.client.transcript import Transcript
from shoal.v1.inference_pb2 import GenerateChunk, GenerateRequest

P = ParamSpec("P")
R = TypeVar("R")


def _task_is_cancelled() -> bool:
    """gRPC raises CancelledError for a cancelled call too, which must not end the caller's task."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class AsyncConnection:
    """A channel belongs to an event loop, so it is opened on first use, in the loop that uses it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._opened: tuple[asyncio.AbstractEventLoop, grpc.aio.Channel] | None = None
        self._rpcs: WeakSet[Any] = WeakSet()  # Also holds the pauses between attempts, to cancel those too.
        self._pid = os.getpid()

    async def close(self) -> None:
        """Stops every call in flight, and every later one, with `Cancelled`."""
        channel = self._current_channel()
        self._endpoint.closed = True
        self._opened = None
        for rpc in list(self._rpcs):
            rpc.cancel()
        if channel:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _current_channel(self) -> grpc.aio.Channel | None:
        if self._pid != os.getpid():
            forks.abandon(self._opened)
            self._pid, self._opened = os.getpid(), None
        if self._opened is None or self._opened[0].is_closed():
            self._rpcs.clear()
            return None
        if self._opened[0] is not asyncio.get_running_loop():
            raise RuntimeError("this client is in use on another event loop; make one client for each loop")
        return self._opened[1]

    def _send(
        self,
        prepared: Prepared[Any],
        method: Callable[[grpc.aio.Channel], Any],
        request: GenerateRequest | None = None,
    ) -> Any:
        if self._endpoint.closed:
            raise prepared.cancelled()
        if not (channel := self._current_channel()):
            loop = asyncio.get_running_loop()
            channel = self._endpoint.open(grpc.aio)
            self._opened = loop, channel
        rpc = prepared.send(method(channel), request)
        self._rpcs.add(rpc)
        return rpc

    def _start_pause(self, seconds: float) -> asyncio.Task[None]:
        pause = asyncio.create_task(asyncio.sleep(seconds))
        self._rpcs.add(pause)
        return pause

    async def _call(self, prepared: Prepared[R]) -> R:
        try:
            return prepared.call.read(await self._reply(prepared))
        except asyncio.CancelledError:
            if _task_is_cancelled():
                raise
            raise prepared.cancelled() from None

    async def _reply(self, prepared: Prepared[Any]) -> Any:
        while (reply := prepared.aborted_reply()) is None:
            try:
                return await self._send(prepared, prepared.call.unary_method)
            except grpc.aio.AioRpcError as failed:
                error = prepared.failure(failed)
                if (seconds := prepared.pause_after(error)) is None:
                    raise error from None
            await self._start_pause(seconds)
        return reply


class AsyncStream(AsyncIterator[Completion], AbstractAsyncContextManager["AsyncStream"]):
    """Yields pieces of completions. Closing it, dropping it, or cancelling its reader stops the work."""

    def __init__(self, connection: AsyncConnection, prepared: Prepared[Generation], rpc: Any) -> None:
        self._connection, self._prepared = connection, prepared
        self._rpc = rpc
        self._loop = asyncio.get_running_loop()
        self._transcript = Transcript()
        self._resumption = Resumption(prepared, self._transcript) if prepared.endpoint.retries else None
        self._pause: asyncio.Task[None] | None = None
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

    async def result(self) -> Generation:
        """Reads what is left, and returns the whole answer with its usage."""
        async for _ in self:
            pass
        return self._transcript.generation()

    async def close(self) -> None:
        """Reading an unfinished stream then raises `Cancelled`."""
        self._closed = True
        self._rpc.cancel()
        if self._pause:
            self._pause.cancel()

    aclose = close  # The name that contextlib.aclosing calls.

    async def __anext__(self) -> Completion:
        try:
            while self._transcript.is_open():
                try:
                    if piece := await self._read():
                        return piece
                except asyncio.CancelledError:
                    if _task_is_cancelled():
                        raise
                    self._transcript.fail(self._prepared.cancelled(), by_caller=True)
        except BaseException:
            await self.close()
            raise
        raise StopAsyncIteration

    async def _read(self) -> Completion | None:
        resumption = self._resumption
        try:
            chunk = (resumption and resumption.local_chunk()) or await self._rpc.read()
            if isinstance(chunk, GenerateChunk):
                return (resumption or self._transcript).add(chunk)
            self._transcript.end()
            return None
        except grpc.aio.AioRpcError as failed:
            error = self._prepared.failure(failed)
        closed = self._prepared.endpoint.closed
        if resumption and not closed and (seconds := resumption.pause_after(error)) is not None:
            await self._resume(resumption, seconds)
        else:
            self._transcript.fail(error, by_caller=closed)
        return None

    async def _resume(self, resumption: Resumption, seconds: float) -> None:
        if not self._closed:
            self._pause = self._connection._start_pause(seconds)
            await self._pause
        try:
            if self._closed:
                raise self._prepared.cancelled()
            if (request := resumption.next_request()) is not None:
                self._rpc = self._connection._send(self._prepared, stream_method, request)
        except ShoalError as error:
            self._transcript.fail(error, by_caller=isinstance(error, Cancelled))

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __del__(self) -> None:
        if self._pid == os.getpid() and not self._rpc.done() and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._rpc.cancel)


class AsyncMethod(Generic[P, R]):
    """A client's method: await its call, or call its `submit` for a task."""

    def __init__(self, connection: AsyncConnection, build: Callable[P, Call[R]]) -> None:
        self._connection = connection
        self._prepare = functools.partial(Prepared, connection._endpoint, build)
        functools.update_wrapper(self, build)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        return self._connection._call(self._prepare(*args, **kwargs))

    def submit(self, *args: P.args, **kwargs: P.kwargs) -> asyncio.Task[R]:
        """Cancelling the task stops the work."""
        return asyncio.get_running_loop().create_task(self(*args, **kwargs))


def unary(build: Callable[P, Call[R]]) -> functools.cached_property[AsyncMethod[P, R]]:
    method = functools.cached_property(lambda connection: AsyncMethod(connection, build))
    method.__doc__ = build.__doc__
    return method


def submitting(build: Callable[P, Call[R]]) -> Callable[Concatenate[AsyncConnection, P], asyncio.Task[R]]:
    def submit(self: AsyncConnection, /, *args: P.args, **kwargs: P.kwargs) -> asyncio.Task[R]:
        """Takes the arguments of `generate`, and returns a task. Cancelling it stops the work."""
        return AsyncMethod(self, build).submit(*args, **kwargs)

    return submit


def streaming(build: Callable[P, Call[Generation]]) -> Callable[Concatenate[AsyncConnection, P], AsyncStream]:
    def stream(self: AsyncConnection, /, *args: P.args, **kwargs: P.kwargs) -> AsyncStream:
        """Takes the arguments of `generate`, and gives the answer in pieces, as it is made."""
        prepared = Prepared(self._endpoint, build, *args, **kwargs)
        return AsyncStream(self, prepared, self._send(prepared, stream_method))

    return stream
