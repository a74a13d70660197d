"""A supervised process's standard input is a socket to its supervisor.

The socket closes however the supervisor ends, even by SIGKILL, and the process then ends too.
In the other direction the socket carries the reason why the process could not start.
"""

import os
import threading
from contextlib import suppress

VARIABLE = "_SHOAL_SUPERVISED"


def attach() -> bool:
    """Makes this process end with its supervisor. Returns False if it has none."""
    if not os.environ.pop(VARIABLE, None):
        return False
    threading.Thread(target=_end_with_supervisor, name="supervisor link", daemon=True).start()
    return True


def report(reason: str) -> None:
    os.write(0, reason.encode(errors="backslashreplace")[:4000])


def _end_with_supervisor() -> None:
    with suppress(OSError):
        os.read(0, 1)
    os._exit(1)
