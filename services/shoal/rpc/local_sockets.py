"""A Unix socket for the frames of two services that share a host.

gRPC passes each message through three threads before the event loop sees it. On a worker's host, that time
is taken from the model, and a plain socket needs a fraction of it.

The socket has a random name in Linux's abstract namespace, which reaches as far as loopback does and leaves
no file behind. Any local user can see that name, so each side accepts only a process of its own user.
"""

import asyncio
import os
import secrets
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Self

from shoal.rpc.ports import MAX_FRAME_BYTES

_LENGTH = struct.Struct("<I")  # precedes each frame
_CREDENTIALS = struct.Struct("iII")  # of SO_PEERCRED: the process, the user and the group


class LocalSocket:
    """One end of a connection that carries serialized frames."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def connect(cls, name: str) -> Self | None:
        """None unless a process of this user listens under that name on this host."""
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)  # A local connection succeeds or fails at once.
        with suppress(OSError):
            connection.connect(_address(name))
            if _is_own_user(connection):
                return cls(*await asyncio.open_unix_connection(sock=connection))
        connection.close()
        return None

    async def write(self, frame: bytes) -> None:
        """Raises ConnectionError once either end has closed."""
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(_LENGTH.pack(len(frame)) + frame)
        await self._writer.drain()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """Ends when either end closes. As gRPC does, it also ends the stream at a frame over the limit."""
        read = self._reader.readexactly
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while (length := _LENGTH.unpack(await read(_LENGTH.size))[0]) <= MAX_FRAME_BYTES:
                yield await read(length)
        self.close()

    def close(self) -> None:
        """Drops what is unsent, since a frozen peer would never take it."""
        self._writer.transport.abort()


class LocalListener:
    """Listens for one `LocalSocket.connect`, under `name`."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(16)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        self._socket.bind(_address(self.name))
        self._socket.listen()

    async def accept(self) -> LocalSocket | None:
        """Takes a connection that this user has already made, if there is one. It waits for none."""
        with suppress(OSError):
            while True:
                connection, _ = self._socket.accept()
                if _is_own_user(connection):
                    return LocalSocket(*await asyncio.open_unix_connection(sock=connection))
                connection.close()
        return None

    def close(self) -> None:
        self._socket.close()


def _address(name: str) -> str:
    """The prefix keeps a peer from naming another program's socket."""
    return f"\0shoal-frames-{name}"


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    user: int = _CREDENTIALS.unpack(credentials)[1]
    return user == os.geteuid()
