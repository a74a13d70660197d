"""How a rank learns that another has died or frozen, whether or not a step is running."""

import select
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

BEAT_SECONDS = 0.5
_WORKING_SHARE = 0.1  # of a core. Threads that only wait for the GIL use far less.


class Peer:
    """A process at the other end of a socket, which watches this one in turn."""

    def __init__(self, rank: int, pid: int, connection: socket.socket) -> None:
        self.rank, self.pid, self.connection = rank, pid, connection
        self._silent_beats, self._cpu_seconds = 0, 0.0
        connection.setblocking(False)

    def beat(self) -> float:
        """Sends a heartbeat, and returns how long the peer has been silent.

        That time is counted in beats, not by the clock, so a pause of all the ranks together ends none.
        """
        with suppress(OSError):
            self.connection.send(b".")
        try:
            self.connection.recv(4096)
            self._silent_beats = 0
        except OSError:
            self._silent_beats = 1 if self._working() else self._silent_beats + 1
        return self._silent_beats * BEAT_SECONDS

    def _working(self) -> bool:
        """A long native call, such as the writing of a profile, may hold the GIL and so stop the beats."""
        before = self._cpu_seconds
        with suppress(psutil.Error):
            self._cpu_seconds = sum(psutil.Process(self.pid).cpu_times()[:2])
        return self._cpu_seconds - before > _WORKING_SHARE * BEAT_SECONDS


class LostPeer(NamedTuple):
    peer: Peer
    frozen: bool  # False if it has died


def watch(peers: Sequence[Peer], stall_timeout: float, started: threading.Event) -> LostPeer:
    """Silence counts only once `started` is set, since loading libraries from a cold disk holds the GIL."""
    hangups, by_file = select.poll(), {peer.connection.fileno(): peer for peer in peers}
    for file in by_file:
        hangups.register(file, 0)
    while not (ended := hangups.poll(BEAT_SECONDS * 1000)):
        for peer in peers:
            if peer.beat() > stall_timeout and started.is_set():
                return LostPeer(peer, frozen=True)
    return LostPeer(by_file[ended[0][0]], frozen=False)
