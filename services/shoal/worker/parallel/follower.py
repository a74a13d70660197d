"""The process of a rank other than 0. It runs the calls that rank 0 sends, and decides nothing."""

import ctypes
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.telemetry import logs
from shoal.worker.parallel import heartbeat

log = logging.getLogger(__name__)

MODULE = "shoal.worker.parallel"
# For a live rank to catch up with the others while they start, load or compile. Steps have --stall-timeout.
LONGEST_WAIT = 600.0
_PR_SET_PDEATHSIG = 1


class RankCall(NamedTuple):
    method: Callable[..., Any]  # of the rank's Shard, or the class itself to make one
    arguments: tuple[object, ...]
    answered: bool


class Follower:
    def __init__(self, rank: int, settings: WorkerSettings) -> None:
        self._rank, self._settings = rank, settings
        self._shard: object = None

    def serve(self, connection: Connection) -> NoReturn:
        """Between calls it waits on the socket, where no collective's timeout runs and no CPU is used."""
        try:
            while True:
                call = connection.recv()
                if call.answered:
                    connection.send(self._answer(call))
                else:
                    self._run(call)
        except SetupError as error:
            log.critical("stopping: %s", error)
        except Exception:
            time.sleep(2 * heartbeat.BEAT_SECONDS)  # If another rank has died, this one is killed meanwhile.
            log.exception("stopping after an internal error")
        os._exit(1)

    def _answer(self, call: RankCall) -> object:
        try:
            return self._run(call)
        except SetupError as error:
            return error
        except Exception as error:
            log.exception("a call failed")
            return SetupError(f"internal error: {error!r}")

    def _run(self, call: RankCall) -> object:
        if isinstance(call.method, type):
            self._shard = call.method(*call.arguments, self._rank, self._settings)
            return None
        return call.method(self._shard, *call.arguments)


def main(rank: int, leader: int, steps_file: int, checks_file: int, beats_file: int, rendezvous: int) -> None:
    # Linux is asked to kill this rank when rank 0 dies, which works even if this rank is frozen.
    if ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) or os.getppid() != leader:
        os._exit(1)
    for number in (signal.SIGINT, signal.SIGTERM):  # They often go to a process group, whose rank 0 drains.
        signal.signal(number, signal.SIG_IGN)
    steps, joined = Connection(steps_file), threading.Event()
    settings: WorkerSettings = steps.recv()
    logs.configure(f"worker-rank{rank}", settings.log_level, settings.log_format)
    peer = heartbeat.Peer(0, leader, socket.socket(fileno=beats_file))
    threading.Thread(target=_monitor, args=(peer, settings.stall_timeout, joined), daemon=True).start()

    from shoal.worker.parallel.process_group import join_group  # Importing torch takes seconds.

    join_group(rendezvous, rank, settings, LONGEST_WAIT)
    joined.set()
    follower = Follower(rank, settings)
    threading.Thread(target=follower.serve, args=(Connection(checks_file),), daemon=True).start()
    follower.serve(steps)


def _monitor(leader: heartbeat.Peer, stall_timeout: float, joined: threading.Event) -> None:
    if heartbeat.watch([leader], stall_timeout, joined).frozen:
        log.critical("stopping: rank 0 has been frozen for %g s (--stall-timeout)", stall_timeout)
        os.kill(leader.pid, signal.SIGKILL)
    os._exit(1)
