"""Keeps helper threads off the core of the thread that wakes them.

When no core is idle, Linux tends to wake a thread on its waker's core, even if the others run only work of
low priority, such as a grammar's compile. Two kernel threads would then share a core while that work has one
to itself.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress


class HelperAffinity:
    def __init__(self, helpers: Sequence[threading.Thread]) -> None:
        self._helpers = [helper.native_id for helper in helpers if helper.native_id]
        self._libc = ctypes.PyDLL(None)  # whose calls keep the GIL
        self._core = -1

    def avoid_callers_core(self) -> None:
        """Called before the helpers are woken. They may use any of the caller's cores but its present one."""
        if sys.platform == "linux" and (core := self._libc.sched_getcpu()) != self._core:
            self._core, cores = core, os.sched_getaffinity(0)
            if len(cores) > len(self._helpers):
                cores.discard(core)
            with suppress(OSError):  # a sandbox may forbid it, which costs only speed
                for helper in self._helpers:
                    os.sched_setaffinity(helper, cores)
