"""The two ends of a stream of frames: from a tokenizer to the scheduler, or from the scheduler to a worker.

A gRPC call opens the stream, proves the key, notices a frozen peer, and ends the stream with its status. The
caller also offers a local socket in the call's metadata. If the other service can reach that socket, it says
so in its own metadata, and every frame after the caller's first travels there. A service on another host, or
of an earlier release, leaves the offer unanswered, and the frames stay on the call.
"""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from shoal.common.settings import Settings
from shoal.rpc.calls import Context, headers_of
from shoal.rpc.local_sockets import LocalListener, LocalSocket
from shoal.rpc.ports import credentials
from shoal.v1.cluster_pb2 import OrderFrame

Reply = TypeVar("Reply", bound=Message)

_LOCAL_SOCKET = "shoal-local-socket"  # the name in both sides' metadata


class OrderStream(Generic[Reply]):
    """The caller's end. It writes orders, and iterating over it gives the other service's frames."""

    def __init__(
        self,
        method: Callable[..., grpc.aio.StreamStreamCall[OrderFrame, Reply]],
        reply: type[Reply],
        settings: Settings,
    ) -> None:
        self._reply = reply
        self._socket: LocalSocket | None = None
        self._route_chosen = asyncio.Event()
        self._listener = _offer(settings)
        offer = ((_LOCAL_SOCKET, self._listener.name),) if self._listener else ()
        self._call = method(metadata=(*credentials(settings.cluster_key), *offer))
        self._call.add_done_callback(lambda _: self._close_sockets())

    async def write(self, frame: OrderFrame) -> None:
        """The first write returns only once the stream is being read, and the route is known."""
        if self._socket:
            await self._socket.write(frame.SerializeToString())
        else:
            await self._call.write(frame)
            await self._route_chosen.wait()

    async def done_writing(self) -> None:
        await self._route_chosen.wait()
        self._close_sockets()
        await self._call.done_writing()

    def cancel(self) -> None:
        self._call.cancel()

    async def __aiter__(self) -> AsyncIterator[Reply]:
        """Raises as the call does, whichever way the frames come."""
        if self._listener:
            if (await self._call.initial_metadata()).get(_LOCAL_SOCKET):
                self._socket = await self._listener.accept()
            self._listener.close()
        self._route_chosen.set()
        if self._socket:
            if self._call.done():  # Its callback may have run before there was a socket to close.
                self._socket.close()
            async for data in self._socket:
                yield self._reply.FromString(data)
        async for frame in self._call:
            yield frame

    def _close_sockets(self) -> None:
        for each in (self._listener, self._socket):
            if each:
                each.close()


async def answer(
    frames: AsyncIterator[OrderFrame], context: Context
) -> tuple[AsyncIterator[OrderFrame], Callable[[Any], Awaitable[None]]]:
    """The other end: the caller's later frames, and a function that writes a frame to it.

    A handler calls this after it has accepted the first frame, and before it writes any.
    """
    name = headers_of(context).get(_LOCAL_SOCKET)
    local = await LocalSocket.connect(name) if name and sys.platform == "linux" else None
    if local is None:
        return frames, context.write
    context.add_done_callback(lambda _: local.close())  # type: ignore[arg-type]
    await context.send_initial_metadata([(_LOCAL_SOCKET, "connected")])
    orders = (OrderFrame.FromString(data) async for data in local)
    return orders, lambda frame: local.write(frame.SerializeToString())


def _offer(settings: Settings) -> LocalListener | None:
    """With --cluster-tls-ca, every frame travels under TLS, as the operator asked."""
    if sys.platform == "linux" and not settings.cluster_tls_ca:
        with suppress(OSError):  # A sandbox may forbid Unix sockets, which costs only speed.
            return LocalListener()
    return None
