"""Starts and ends grammars' processes, through the fork server."""

import asyncio
import os
import signal
import socket
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from shoal.process.lifecycle import in_own_thread
from shoal.worker.grammar import budgets, messages

# A command to the fork server is the pid of a fork to end, or FORK with the socket for a new one.
COMMAND = struct.Struct("<i")
FORK = 0

# A process that forks must have no other threads, and these libraries would start some.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


class Exit(NamedTuple):
    status: int  # negative for a signal
    progress: int  # the last value that the process wrote: see `messages.PROGRESS`


class _Server:
    """A connection to one fork server. Calls block, and raise OSError or EOFError if it died or hangs."""

    def __init__(self, arguments: list[str]) -> None:
        self._connection, theirs = socket.socketpair()
        self._connection.settimeout(budgets.MAX_WAIT_SECONDS)
        self._replies = self._connection.makefile("rb")
        with theirs:
            self._pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-P", "-m", "shoal.worker.grammar.fork_server", *arguments],
                os.environ | _ENVIRONMENT,
                file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)],
                setpgroup=0,
                setsigmask=(),
                setsigdef=[signal.SIGPROF],
            )
        self.closed = False

    def reply(self) -> Any:
        return messages.read(self._replies)

    def _call(self, command: int, files: Sequence[int] = ()) -> Any:
        socket.send_fds(self._connection, [COMMAND.pack(command)], files)
        return self.reply()

    def fork(self) -> "Fork":
        ours, theirs = socket.socketpair()
        with ours, theirs:
            return Fork(self._call(FORK, [theirs.fileno()]), ours.dup(), self)

    def end(self, pid: int) -> Exit:
        """Never raises: if the server is lost, all its forks are killed."""
        if not self.closed:
            with suppress(OSError, EOFError):
                return Exit(*self._call(pid))
            self.close()
        return Exit(-signal.SIGKILL, progress=0)

    def close(self) -> None:
        """Kills the server and all its forks."""
        if not self.closed:
            self.closed = True
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies.
                os.killpg(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
            self._replies.close()
            self._connection.close()


class Fork(NamedTuple):
    pid: int
    connection: socket.socket
    server: _Server


class Forks:
    """Starts the fork server for the first fork, and again if it has died. Calls must not be cancelled."""

    def __init__(self, folder: Path, vocab_size: int, stop_ids: Sequence[int]) -> None:
        self._arguments = [str(each) for each in (folder, vocab_size, *stop_ids)]
        self._server: _Server | None = None
        self._calling = asyncio.Lock()

    async def start(self) -> Fork:
        """Raises RequestError if no grammar can work with the model, and OSError or EOFError on a fault."""
        async with self._calling:
            return await in_own_thread(self._start)

    async def end(self, fork: Fork) -> Exit:
        async with self._calling:
            return await in_own_thread(lambda: fork.server.end(fork.pid))

    def _start(self) -> Fork:
        if self._server and not self._server.closed:
            with suppress(OSError, EOFError):
                return self._server.fork()
            self._server.close()
        self._server = server = _Server(self._arguments)
        try:
            if refusal := server.reply():
                raise refusal.error()
            return server.fork()
        except Exception:
            server.close()
            raise
