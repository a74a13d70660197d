"""Runs checks in another process, so that a kernel that crashes or hangs still ends in an outcome.

After most CUDA errors every later call fails too, so a process is never used again after an exception.
"""

import faulthandler
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self, TypeVar

from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.worker.doctor.checks import Check
from shoal.worker.doctor.outcome import Outcome, Status
from shoal.worker.doctor.trials import tiny_spec
from shoal.worker.host.watchdog import SLOW_TIMEOUT_FACTOR
from shoal.worker.runner.backends import open_backend

T = TypeVar("T")

CHECK_TIMEOUT_FACTOR = 20  # times --stall-timeout. On a card, a check first compiles its kernels.
_TRACE_CHARACTERS = 6000
_EXIT_SECONDS = 10  # Freeing a card takes a while, and a process that is stuck in the driver never ends.


class CallFailedError(Exception):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.detail)
        self.outcome = outcome


class CheckProcess:
    """Starts a child process at the first call, and a new one after any call that fails."""

    def __init__(self, stall_timeout: float) -> None:
        self._stall_timeout = stall_timeout
        self._child: _Child | None = None
        self._has_kernels = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(
        self, function: Callable[..., T], *arguments: object, timeout_factor: int = SLOW_TIMEOUT_FACTOR
    ) -> T:
        """Raises CallFailedError. `timeout_factor` is a multiple of --stall-timeout."""
        self._child = self._child or _Child()
        try:
            result: T = self._child.call(function, arguments, timeout_factor * self._stall_timeout)
        except CallFailedError:
            self.close()
            raise
        return result

    def open_kernels(self, settings: WorkerSettings) -> str:
        """Gives the back end's description. It has a worker's time to start, which may take minutes."""
        description = self.call(_open_kernels, settings)
        self._has_kernels = True
        return description

    def run(self, check: Check, settings: WorkerSettings) -> Outcome:
        if check.starts_ranks:  # A process stays rank 0 for good, so this check gets one of its own.
            self.close()
        try:
            if not (self._has_kernels or check.starts_ranks):
                self.open_kernels(settings)
            return self.call(check.run, settings, timeout_factor=CHECK_TIMEOUT_FACTOR)
        except CallFailedError as failure:
            return failure.outcome
        finally:
            if check.starts_ranks:
                self.close()

    def close(self) -> None:
        """Returns once the process has given back its memory."""
        if self._child:
            self._child.kill()
        self._child, self._has_kernels = None, False


class _Child:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115  `kill` closes it.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "shoal.worker.doctor", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
            )

    def call(self, function: Callable[..., object], arguments: tuple[object, ...], seconds: float) -> Any:
        self._output.seek(0)  # The process shares this offset.
        self._output.truncate()
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(seconds):
                self._end(signal.SIGABRT)  # On its way out, it writes where each thread is.
                detail = f"it has not ended after {seconds:g} s (--stall-timeout sets how long it may take)"
                raise CallFailedError(Outcome(Status.HUNG, detail, trace=self._written()))
            result, failure = self._connection.recv()
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            code = self._process.returncode or 0
            end = f"died: {signal.strsignal(-code)}" if code < 0 else f"exited with status {code}"
            raise CallFailedError(
                Outcome(Status.CRASHED, f"its process {end}", trace=self._written())
            ) from None
        if failure:
            raise CallFailedError(failure)
        return result

    def kill(self) -> None:
        self._end(signal.SIGKILL)
        for each in (self._connection, self._output, self._process.stdin):
            assert each
            each.close()

    def _end(self, number: int) -> None:
        self._process.send_signal(number)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)

    def _written(self) -> str:
        self._output.seek(0)
        return self._output.read().partition("\nExtension modules:")[0][-_TRACE_CHARACTERS:]


def serve(descriptor: int) -> None:
    """The child process's main loop. It ends with its parent, even in the middle of a check."""
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The outcome says enough, and a dump takes gigabytes.
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    connection = Connection(descriptor)
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((function(*arguments), None))
        except Exception as error:
            connection.send((None, _outcome_of(error)))


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _outcome_of(error: Exception) -> Outcome:
    if isinstance(error, SetupError):
        return Outcome(Status.REFUSED, str(error))
    # CUDA's and cuBLAS's own failures to allocate reach Python as plain RuntimeErrors.
    if isinstance(error, MemoryError) or re.search("out of memory|ALLOC_FAILED", str(error)):
        detail = (
            f"memory ran out in a tiny check; see what else uses the card or the host ({one_line(error)})"
        )
        return Outcome(Status.REFUSED, detail)
    trace = "".join(traceback.format_exception(error))[-_TRACE_CHARACTERS:]
    return Outcome(Status.ERROR, one_line(error), trace=trace)


def _open_kernels(settings: WorkerSettings) -> str:
    backend = open_backend(tiny_spec(), settings)
    backend.compile()
    return backend.description
