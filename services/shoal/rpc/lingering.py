"""Keeps a gRPC connection's last call open until its reply has left this machine.

After a GOAWAY, gRPC closes the socket as soon as the last call's status is written, though much of a large
reply may still wait in the kernel. The caller's next frame, such as a window update, then resets the
connection, and the rest of the reply is lost. gRPC has no option for this, so the status is held back.
"""

import asyncio
import fcntl
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from shoal.common.addresses import join_address
from shoal.rpc.calls import Context, drop_tracebacks, peer_of

_LARGE_BYTES = 2**14  # Less than this leaves at once, even on a new connection.
_LONGEST_WAIT_SECONDS = 30.0
_SIOCOUTQNSD = 0x894B  # asks Linux for a socket's bytes that are not sent yet; Python has no name for it


@dataclass
class _Connection:
    """A connection that has running calls."""

    calls: int = 0
    written_bytes: int = 0


class _CountingContext:
    """A call's context, which adds what the call writes to its connection's count."""

    def __init__(self, context: Context, connection: _Connection) -> None:
        self._context, self._connection = context, connection

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def write(self, message: bytes) -> Awaitable[None]:
        self._connection.written_bytes += len(message)
        return self._context.write(message)


class LingeringInterceptor(grpc.aio.ServerInterceptor):
    """Holds the status back, on Linux. The service's methods must read their request, and reply in bytes."""

    def __init__(self, service: str) -> None:
        self._prefix = f"/{service}/"
        self._connections: dict[str, _Connection] = {}  # by the peer's address
        self._descriptors: dict[str, int] = {}  # by the peer's address, as of the last search
        self._searching = asyncio.Lock()

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        handler = await continuation(details)
        if not (handler and handler.request_streaming and details.method.startswith(self._prefix)):
            return handler

        async def serve(requests: object, context: Context) -> None:
            peer = peer_of(context)
            connection = self._connections.setdefault(peer, _Connection())
            counting = _CountingContext(context, connection)
            connection.calls += 1
            try:
                if handler.stream_stream:
                    await handler.stream_stream(requests, counting)
                else:  # gRPC would send a reply that is returned in one piece with the status.
                    await counting.write(await handler.stream_unary(requests, context))
            except asyncio.CancelledError as cancelled:
                drop_tracebacks(cancelled)
                raise
            except grpc.aio.InternalError as error:  # The write found the caller gone before gRPC said so.
                drop_tracebacks(error)
                raise asyncio.CancelledError from None
            finally:
                connection.calls -= 1
                if not connection.calls:
                    del self._connections[peer]
            if not connection.calls and connection.written_bytes > _LARGE_BYTES:
                await self._wait_until_sent(peer)

        return grpc.stream_stream_rpc_method_handler(serve)

    async def _wait_until_sent(self, peer: str) -> None:
        async with self._searching:  # One search serves all the connections that are waiting for it.
            if _unsent_bytes(self._descriptors.get(peer), peer) is None:
                self._descriptors = await asyncio.to_thread(_find_sockets)
        began, descriptor = time.monotonic(), self._descriptors.get(peer)
        # A later call on the connection keeps it open, and would keep its queue from ever being empty.
        while peer not in self._connections and _unsent_bytes(descriptor, peer):
            if (waited := time.monotonic() - began) > _LONGEST_WAIT_SECONDS:
                return
            await asyncio.sleep(0.001 + waited / 10)


def _find_sockets() -> dict[str, int]:
    """This process's connected sockets, by the peer's address. gRPC does not say which is a call's."""
    descriptors = [int(path.name) for path in Path("/proc/self/fd").glob("*")]
    return {peer: descriptor for descriptor in descriptors if (peer := _peer_at(descriptor))}


def _peer_at(descriptor: int) -> str | None:
    """The peer's address, as `peer_of` writes it. None if the descriptor is not a connected IP socket."""
    with suppress(OSError):
        borrowed = socket.socket(fileno=descriptor)
        try:
            if borrowed.family in (socket.AF_INET, socket.AF_INET6):
                host, port, *_ = borrowed.getpeername()
                host = host.removeprefix("::ffff:")  # gRPC listens for IPv4 on an IPv6 socket.
                return join_address(host, port)
        finally:
            borrowed.detach()
    return None


def _unsent_bytes(descriptor: int | None, peer: str) -> int | None:
    """None if the descriptor is not that peer's socket. It may have been closed, and used again."""
    with suppress(OSError):
        if descriptor is not None and _peer_at(descriptor) == peer:
            return int.from_bytes(fcntl.ioctl(descriptor, _SIOCOUTQNSD, bytes(4)), sys.byteorder)
    return None
