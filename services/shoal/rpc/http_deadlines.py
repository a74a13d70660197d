"""Deadlines for HTTP connections, so that no peer can hold a file descriptor by doing nothing.

aiohttp has one timeout, for the time between requests, which must be long to suit load balancers.
"""

import asyncio
import fcntl
import math
import resource
import socket
import sys
import termios
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import cast

from aiohttp import web

_QUIET_SECONDS = 1.0
_SO_NWRITE = 0x1024  # of macOS; Python has no name for it


@dataclass(frozen=True)
class Deadlines:
    """In seconds."""

    headers: float  # for a request's headers: from the connection, or else from their first byte
    idle: float  # from the end of a response to the first byte of the next request
    write: float  # for the peer to take some of a response that is waiting for it
    age: float = math.inf  # from the connection, after which its next response is its last


def has_compressed_rest(request: web.Request) -> bool:
    """Whether some of a compressed body is still to come. The connection is then closed after the reply."""
    return "Content-Encoding" in request.headers and not request.content.is_eof()


class Connections:
    """Enforces the deadlines of one port's connections. One periodic sweep is cheaper than many timers."""

    def __init__(self, deadlines: Deadlines) -> None:
        self.deadlines = deadlines
        self._open: set[_WatchedProtocol] = set()

    def watch(self, protocol: asyncio.Protocol) -> asyncio.Protocol:
        return _WatchedProtocol(protocol, self.deadlines, self._open)

    @web.middleware
    async def middleware(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        connection = request.transport and request.transport.get_protocol()
        if not isinstance(connection, _WatchedProtocol):  # The peer has left already.
            return await handler(request)
        connection.request_began()
        try:
            return await handler(request)
        finally:
            connection.request_ended()
            # aiohttp would read the rest of a refused body, and so inflate it without limit.
            if has_compressed_rest(request):
                await connection.discard_input()
                request.content.set_exception(web.RequestPayloadError("the body was not wanted"))

    async def close_if_old(self, request: web.Request, response: web.StreamResponse) -> None:
        """Announces the close in a response's headers. Closing unannounced could lose the next request."""
        connection = request.transport and request.transport.get_protocol()
        if isinstance(connection, _WatchedProtocol) and time.monotonic() > connection.old_at:
            response.force_close()
            response.headers["Connection"] = "close"  # aiohttp has chosen its own headers by now.

    async def enforce(self) -> None:
        """Closes the connections that are overdue, until it is cancelled."""
        interval = min(1.0, self.deadlines.headers / 4, self.deadlines.write / 4)
        while True:
            await asyncio.sleep(interval)
            now, descriptors = time.monotonic(), resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            # When file descriptors run short, idle connections are closed to leave room for busy ones.
            crowded = 0 < descriptors < 2 * len(self._open)
            for connection in list(self._open):
                connection.note_progress()
                if connection.deadline < now or (crowded and connection.unused_since < now - interval):
                    connection.transport.abort()  # `close` would wait for the peer to read.


class _WatchedProtocol(asyncio.Protocol):
    """Passes everything on to aiohttp's protocol, and notes what the connection is waiting for."""

    def __init__(
        self, inner: asyncio.Protocol, deadlines: Deadlines, watched: set["_WatchedProtocol"]
    ) -> None:
        self._inner, self._deadlines, self._watched = inner, deadlines, watched
        self.unused_since = time.monotonic()  # infinite while a request is being answered
        self._read_by = self.unused_since + deadlines.headers
        self.old_at = self.unused_since + deadlines.age
        self._write_by = math.inf
        self._unsent = 0  # bytes, when they were last counted
        self._discarding = self._sending = False

    @property
    def deadline(self) -> float:
        return min(self._read_by, self._write_by)

    def request_began(self) -> None:
        self.unused_since = self._read_by = math.inf

    def request_ended(self) -> None:
        self.unused_since = time.monotonic()
        self._read_by = self.unused_since + self._deadlines.idle

    def note_progress(self) -> None:
        """Extends the write deadline if the peer has read anything. `resume_writing` may take minutes."""
        if self._write_by < math.inf:
            before, self._unsent = self._unsent, _unsent_bytes(self.transport)
            if self._unsent < before:
                self._write_by = time.monotonic() + self._deadlines.write

    async def discard_input(self) -> None:
        """Returns once the peer has stopped sending. Closing before that could destroy the reply."""
        if self.transport.is_closing():
            return
        self._discarding = self._sending = True
        self.transport.resume_reading()
        while self._sending:  # The deadline for headers ends a peer that never stops.
            self._sending = False
            await asyncio.sleep(_QUIET_SECONDS)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._watched.add(self)
        self._inner.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._watched.discard(self)
        self._inner.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        if self.unused_since < math.inf:
            self._read_by = min(self._read_by, time.monotonic() + self._deadlines.headers)
        if self._discarding:
            self._sending = True
        else:
            self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._write_by = time.monotonic() + self._deadlines.write
        self._unsent = 0
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._write_by = math.inf
        self._inner.resume_writing()


def _unsent_bytes(transport: asyncio.Transport) -> int:
    """Bytes that the peer has not taken: in the event loop's buffer, and in the kernel's much larger one."""
    connection = transport.get_extra_info("socket")
    if connection is None or connection.fileno() < 0:  # It is closed, and about to be reported lost.
        return 0
    if sys.platform == "darwin":
        queued: int = connection.getsockopt(socket.SOL_SOCKET, _SO_NWRITE)
    else:
        queued = int.from_bytes(fcntl.ioctl(connection.fileno(), termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return transport.get_write_buffer_size() + queued
