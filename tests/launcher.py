"""Starts services by forking a process that has already imported their libraries.

Importing is most of what a service's start costs, and the tests start hundreds of services. So each test
process keeps one launcher for each kind of service. A fork takes its own variables and log, and then runs
the command as `python -m` would, to the interpreter's usual end.

A fork cannot show what importing does: the libraries have read their variables, and written their warnings,
before it begins. `tests.harness.Service` says which services are therefore started from nothing.
"""

import atexit
import gc
import itertools
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection, Pipe

import psutil

CAN_FORK = sys.platform == "linux"  # macOS's system libraries may crash in a fork that does not exec.

# Each service sets these for itself, before it imports the library that reads them.
_READ_ON_IMPORT = {
    "GRPC_VERBOSITY": "ERROR",
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "OPENBLAS_NUM_THREADS": "1",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
}


class ForkedProcess:
    """A service, with the methods of `subprocess.Popen` that tests use. Its parent is the launcher."""

    def __init__(self, module, kind, env, log):
        self._launcher = _launcher_for(kind)
        self.pid = self._launcher.ask("fork", module, env, log)

    def poll(self):
        return self._launcher.ask("poll", self.pid)

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.01)
        return code

    def send_signal(self, number):
        if self.poll() is None:  # Only a poll reaps the process, so the id is still its own.
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class _Launcher:
    """The test process's side of one launcher."""

    def __init__(self, kind):
        self._connection, theirs = Pipe()
        self._asking, self._numbers = threading.Lock(), itertools.count()
        env = {name: value for name, value in os.environ.items() if not name.startswith(("SHOAL_", "OTEL_"))}
        with theirs:
            command = [sys.executable, "-m", __name__, kind, str(theirs.fileno())]
            self._process = subprocess.Popen(command, env=_READ_ON_IMPORT | env, pass_fds=[theirs.fileno()])
        atexit.register(self._close)

    def ask(self, *request):
        with self._asking:
            self._connection.send((number := next(self._numbers), *request))
            while True:  # A test that timed out while it asked has left its reply unread.
                answered, reply = self._connection.recv()
                if answered == number:
                    return reply

    def _close(self):
        self._connection.close()
        self._process.wait()


_launcher_for = cache(_Launcher)


def _preload(kind):
    """Whatever is missing here costs only time, since the service imports it as usual."""
    import_module("shoal.cli.main")
    import_module(f"shoal.{kind}.main")
    if kind == "tokenizer":
        sys.modules["torch"] = None  # As the tokenizer does, or transformers would import it.
        import_module("transformers.models.auto.tokenization_auto")
        import_module("transformers.models.gpt2.tokenization_gpt2")
        import_module("transformers.models.llama.configuration_llama")
    if kind == "worker":
        from shoal.worker.kernels.cpu.thread_pool import ThreadPool

        import_module("shoal.worker.service")
        import_module("shoal.worker.doctor.start_up")
        ThreadPool(1)  # It loads the kernels, and starts no thread.
    assert psutil.Process().num_threads() == 1, "a fork would lack the threads that a library has started"
    gc.freeze()  # A collection in a fork would copy every page that holds an object.


def _serve(connection):
    """Returns only in a fork, with what to run. Once the test process has gone, kills the forks and exits."""
    exit_codes = {}  # by process id, and None for a fork that has not been reaped
    try:
        while True:
            match connection.recv():
                case number, "fork", *service:
                    if not (pid := os.fork()):
                        return service
                    exit_codes[pid] = None
                    connection.send((number, pid))
                case number, "poll", pid:
                    if exit_codes[pid] is None and (ended := os.waitpid(pid, os.WNOHANG))[0]:
                        exit_codes[pid] = os.waitstatus_to_exitcode(ended[1])
                    connection.send((number, exit_codes[pid]))
    except (EOFError, ConnectionError):
        for pid, code in exit_codes.items():
            if code is None:
                os.kill(pid, signal.SIGKILL)
        os._exit(0)


def _main(kind, descriptor):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # After Ctrl-C, the tests still ask about their services.
    _preload(kind)
    with Connection(int(descriptor)) as connection:
        module, env, log = _serve(connection)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update(env)
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    sys.argv[1:] = [kind]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
