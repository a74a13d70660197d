"""Standard error that never makes its writer wait.

A pipe holds about 64 KB. If its reader stops, as a stuck log collector or a pager does, an ordinary write
waits for ever, and with it the event loop that serves every request. Here the text waits in a bounded
backlog instead, and the oldest of it is dropped and counted.
"""

import atexit
import io
import os
import select
import stat
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TextIO

BACKLOG_BYTES = 1 << 20
EXIT_FLUSH_SECONDS = 1.0  # How long a process that is about to end waits for its reader.


def dropped_notice(count: int) -> str:
    return f"{count} log lines were dropped, because they could not be written in time"


class LossyOutput(io.RawIOBase):
    """Writes to a file descriptor. `notice` gives the text of the line that replaces dropped lines."""

    def __init__(self, descriptor: int, notice: Callable[[int], str] = dropped_notice) -> None:
        self.dropped_lines = 0
        self._descriptor, self._notice = descriptor, notice
        # A write that cannot wait for a reader is made at once, so that a crash just after it loses nothing.
        self._direct = stat.S_ISREG(os.fstat(descriptor).st_mode) or not os.get_blocking(descriptor)
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._unreported_lines = 0
        self._in_progress = b""  # What the thread is writing. Dropping it would leave half a line.
        self._changed = threading.Condition()
        threading.Thread(target=self._write_backlog, name="lossy-output", daemon=True).start()
        atexit.register(self.wait_until_written)

    def as_text(self, encoding: str) -> TextIO:
        return io.TextIOWrapper(self, encoding, "backslashreplace", line_buffering=True)  # type: ignore[type-var]

    def write(self, buffer: Any) -> int:
        text = bytes(buffer)
        with self._changed:
            if self._direct and not (self._in_progress or self._backlog or self._unreported_lines):
                with suppress(OSError):  # The thread tries again, and counts what it cannot write.
                    self._in_progress = text[os.write(self._descriptor, text) :]
                    if self._in_progress:
                        self._changed.notify_all()
                    return len(text)
            self._backlog.append(text)
            self._backlog_bytes += len(text)
            while self._backlog_bytes > BACKLOG_BYTES and len(self._backlog) > 1:
                self._count_dropped(self._take_oldest())
            self._changed.notify_all()
        return len(text)

    def wait_until_written(self) -> None:
        """Gives up after `EXIT_FLUSH_SECONDS`."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._in_progress or self._backlog), EXIT_FLUSH_SECONDS)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def _take_oldest(self) -> bytes:
        self._backlog_bytes -= len(self._backlog[0])
        return self._backlog.popleft()

    def _count_dropped(self, text: bytes) -> None:
        self.dropped_lines += text.count(b"\n")
        self._unreported_lines += text.count(b"\n")

    def _write_backlog(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._in_progress or self._backlog)
                gap = 0 if self._in_progress else self._unreported_lines
                text = self._in_progress = self._in_progress or self._take_oldest()
            reported = 0
            try:
                if gap:
                    self._write_whole(f"{self._notice(gap)}\n".encode())
                    reported = gap
                self._write_whole(text)
                lost = b""
            except OSError:  # The reader has gone, or the disk is full.
                lost = text
            with self._changed:
                self._unreported_lines -= reported
                self._count_dropped(lost)
                self._in_progress = b""
                self._changed.notify_all()

    def _write_whole(self, text: bytes) -> None:
        while text:
            try:
                text = text[os.write(self._descriptor, text) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])


def make_pipe_non_blocking(descriptor: int) -> None:
    """Keeps native code that writes to the descriptor itself, such as gRPC's core, from blocking on it.

    Setting the flag on the inherited pipe would set it for every process that shares the pipe. Linux can
    open a pipe a second time, with flags of its own. Elsewhere the descriptor stays as it is.
    """
    with suppress(OSError):
        if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            reopened = os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_NONBLOCK)
            os.dup2(reopened, descriptor)
            os.close(reopened)
