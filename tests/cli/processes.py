"""Real `shoal` processes."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import psutil

SHOAL = (sys.executable, "-m", "shoal.cli")
FREE_PORTS = ("--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0")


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
        while "generate" not in self.banner:
            line = process.stdout.readline()
            assert line, "shoal up ended before it was ready"
            self.banner += line
        self.address = re.search(r"inference +(\S+)", self.banner)[1]
        self.admin_address = re.search(r"admin +(\S+)", self.banner)[1]

    def children(self, command: str | None = None) -> list[psutil.Process]:
        children = psutil.Process(self.process.pid).children()
        return [each for each in children if command is None or each.cmdline()[-1:] == [command]]


@contextmanager
def up(*flags, command=SHOAL, **options):
    """A ready cluster. The reference back end spares it the compiling of kernels."""
    arguments = [*command, "up", *FREE_PORTS, "--backend", "reference", *map(str, flags)]
    with tempfile.TemporaryDirectory() as scratch:  # A killed supervisor cannot remove its state folder.
        options |= {"env": os.environ | {"TMPDIR": scratch}, "process_group": 0}
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **options) as process:
            try:
                yield Up(process)
            finally:
                process.kill()
                process.stdout.read()  # It ends when every service has gone.
