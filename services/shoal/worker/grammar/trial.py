"""Tries a heavy grammar in a process of its own, which may crash or be killed at no cost.

llguidance's limits do not cover everything: a long chain of rules overflows its stack, and some
regular expressions take gigabytes. Neither could be caught inside the worker.
"""

import os
import resource
import subprocess
import sys
import threading
from contextlib import suppress

MAX_MEMORY = 96 << 20
NICENESS = 15  # a small share of a contested core: streams keep their pace, and the compile still ends
_STACK = 4 << 20  # half of what a thread of the worker has
_POLL_SECONDS = 0.05


def survives(grammar: str, abandoned: threading.Event) -> bool:
    """Whether llguidance comes to an end with `grammar`, be it to accept or to refuse it."""
    command = [sys.executable, "-P", __file__]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet) as child:
        assert child.stdin is not None
        with suppress(BrokenPipeError), child.stdin:
            child.stdin.write(grammar.encode())
        while child.poll() is None:
            if abandoned.wait(_POLL_SECONDS):
                child.kill()
    if child.returncode > 0:  # a crash or a kill ends it by a signal instead
        raise RuntimeError(f"the trial of a grammar could not run: exit status {child.returncode}")
    return child.returncode == 0


def _main() -> None:
    worker = os.getppid()
    os.nice(max(0, NICENESS - os.nice(0)))  # on Linux it has come with the lane's
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))

    from llguidance import LLMatcher, LLTokenizer

    grammar = sys.stdin.buffer.read().decode()
    threading.stack_size(_STACK)
    compiling = threading.Thread(
        target=lambda: LLMatcher(LLTokenizer("byte"), grammar).compute_bitmask(), daemon=True
    )
    compiling.start()
    while compiling.is_alive() and os.getppid() == worker:  # an orphan gives up
        compiling.join(timeout=1)


if __name__ == "__main__":
    _main()
