"""Starts the other ranks, calls them, and ends the worker when one is lost.

Calls are pickles, over socket pairs that only parent and child hold. There is no port for them.
"""

import atexit
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, TypeVar

from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.process.lifecycle import die
from shoal.worker.parallel import follower, heartbeat
from shoal.worker.parallel.process_group import join_group

T = TypeVar("T")


class RankChannel:
    """Calls one thread of every other rank. A call is a method of `Shard`, and its arguments."""

    def __init__(self, ranks: "Ranks") -> None:
        self.connections: list[Connection] = []
        self._ranks, self._asking = ranks, threading.Lock()

    def tell(self, method: Callable[..., object], *arguments: object, answered: bool = False) -> None:
        """Unless the call is answered, a rank where it fails ends the worker."""
        message = pickle.dumps(follower.RankCall(method, arguments, answered))
        for connection in self.connections:
            connection.send_bytes(message)

    def ask(self, own: Callable[[], T], method: Callable[..., T], *arguments: object) -> list[T]:
        """Runs `own` while the others run the method. Waits for all, and then raises any rank's failure."""
        with self._asking:
            with self._ranks.together():
                self.tell(method, *arguments, answered=True)
            try:
                first = own()
            finally:
                with self._ranks.together():
                    answers = [self._answer(rank) for rank in range(1, len(self.connections) + 1)]
        for rank, answer in enumerate(answers, 1):
            if isinstance(answer, SetupError):
                raise SetupError(f"rank {rank}: {answer}")
        return [first, *answers]

    def _answer(self, rank: int) -> Any:
        if not self.connections[rank - 1].poll(follower.LONGEST_WAIT):
            self._ranks.end(f"rank {rank} has not answered for {follower.LONGEST_WAIT:g} s")
        return self.connections[rank - 1].recv()


class Ranks:
    """Makes this process rank 0, for the rest of its life."""

    def __init__(
        self, rank_settings: Sequence[WorkerSettings], on_lost_rank: Callable[[str], None] | None = None
    ) -> None:
        """`on_lost_rank` is told the reason once the other ranks are gone, just before the process ends."""
        self.rank_settings, self._on_lost_rank = rank_settings, on_lost_rank
        self.steps = RankChannel(self)
        self.checks = RankChannel(self)  # Checkpoints are checked while steps run.
        self._processes: list[subprocess.Popen[bytes]] = []
        self._rendezvous = tempfile.TemporaryFile()  # noqa: SIM115  NCCL goes on using it.
        self._joined, self._ending = threading.Event(), threading.Lock()
        spawned: Future[None] = Future()
        threading.Thread(target=self._monitor, args=(spawned,), name="ranks", daemon=True).start()
        spawned.result()
        atexit.register(self._kill)
        with self.together():
            join_group(self._rendezvous.fileno(), 0, rank_settings[0], follower.LONGEST_WAIT)
        self._joined.set()

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work that no rank can leave halfway without leaving the others waiting."""
        try:
            yield
        except SetupError as error:
            self.end(str(error))
        except Exception as error:
            time.sleep(heartbeat.BEAT_SECONDS)  # If a rank has died, the monitor has the better reason.
            self.end("rank 0 is out of step with the others", error)

    def end(self, reason: str, error: Exception | None = None) -> NoReturn:
        self._kill()
        if self._on_lost_rank:
            self._on_lost_rank(reason)
        # It cannot drain: the engine's thread may be stuck in a collective.
        die("stopping: %s", reason, error=error)

    def _kill(self) -> None:
        self._ending.acquire()  # Never released: the first reason is the cause, and later callers block.
        for process in self._processes:
            process.kill()
        deadline = time.monotonic() + heartbeat.BEAT_SECONDS
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())

    def _monitor(self, spawned: Future[None]) -> None:
        """Starts and watches the ranks. Linux kills them when the thread that started them ends."""
        try:
            peers = [self._spawn(rank) for rank in range(1, len(self.rank_settings))]
        except OSError as error:
            spawned.set_exception(SetupError(f"cannot start the ranks: {error}"))
            return
        spawned.set_result(None)
        seconds = self.rank_settings[0].stall_timeout
        peer, frozen = heartbeat.watch(peers, seconds, self._joined)
        if frozen:
            self.end(f"rank {peer.rank} has been frozen for {seconds:g} s (--stall-timeout)")
        self.end(f"rank {peer.rank} {_describe_exit(self._processes[peer.rank - 1])}")

    def _spawn(self, rank: int) -> heartbeat.Peer:
        (steps, far_steps), (checks, far_checks), (beats, far_beats) = Pipe(), Pipe(), socket.socketpair()
        steps.send(self.rank_settings[rank])
        with far_steps, far_checks, far_beats:
            files = [each.fileno() for each in (far_steps, far_checks, far_beats, self._rendezvous)]
            command = [sys.executable, "-P", "-m", follower.MODULE, *map(str, (rank, os.getpid(), *files))]
            self._processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=files))
        self.steps.connections.append(steps)
        self.checks.connections.append(checks)
        return heartbeat.Peer(rank, self._processes[-1].pid, beats)


def _describe_exit(process: subprocess.Popen[bytes]) -> str:
    try:
        code = process.wait(heartbeat.BEAT_SECONDS / 2)
    except subprocess.TimeoutExpired:  # Freeing a GPU takes a while.
        return "has died"
    return f"exited with status {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"
