"""Real `shoal` processes."""

import os
import pty
import re
import select
import subprocess
import sys
import tempfile
import termios
from contextlib import contextmanager

import psutil

from tests.harness import PATIENCE

SHOAL = (sys.executable, "-m", "shoal.cli")
FREE_PORTS = ("--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0")
# Not a preexec_fn, which would fork a process that has gRPC's threads.
_ON_ITS_TERMINAL = "import os; os.login_tty(0); from shoal.cli.main import main; main()"


def gone(processes) -> bool:
    def ended(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


class Up:
    def __init__(self, process: subprocess.Popen) -> None:
        self.process = process
        self.banner = ""
        while not re.search(r"try:\n.*\n", self.banner):
            line = process.stdout.readline()
            if not line:
                piped_log = process.stderr.read() if process.stderr else ""  # pytest shows any other log.
                raise AssertionError(f"shoal up ended before it was ready\n{piped_log}")
            self.banner += line
        self.address = re.search(r"inference +(\S+)", self.banner)[1]
        self.admin_address = re.search(r"admin +(\S+)", self.banner)[1]

    def children(self, command: str | None = None) -> list[psutil.Process]:
        children = psutil.Process(self.process.pid).children()
        return [each for each in children if command is None or each.cmdline()[-1:] == [command]]


@contextmanager
def up(*flags, command=SHOAL, **options):
    """A ready cluster."""
    arguments = [*command, "up", *FREE_PORTS, *map(str, flags)]
    with tempfile.TemporaryDirectory() as scratch:  # A killed supervisor cannot remove its state folder.
        options |= {"env": os.environ | {"TMPDIR": scratch}, "process_group": 0}
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **options) as process:
            try:
                yield Up(process)
            finally:
                process.kill()
                process.stdout.read()  # It ends when every service has gone.


class Terminal:
    """A command on a terminal of its own, where a test can type."""

    def __init__(self, *arguments) -> None:
        self._keyboard, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        self.process = subprocess.Popen(
            [sys.executable, "-c", _ON_ITS_TERMINAL, *map(str, arguments)],
            env=os.environ | {"TERM": "xterm"},
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
        )
        os.close(theirs)
        self.shown, self._seen = b"", 0

    def type(self, keys: str) -> None:
        os.write(self._keyboard, keys.encode())

    def expect(self, text: str) -> None:
        """Waits for text that comes after whatever was expected last."""
        while (found := self.shown.find(text.encode(), self._seen)) < 0:
            assert select.select([self._keyboard], [], [], PATIENCE)[0], f"no {text!r} in {self.shown!r}"
            self.shown += os.read(self._keyboard, 4096)
        self._seen = found + len(text.encode())

    def __enter__(self):
        return self

    def __exit__(self, *_) -> None:
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)
