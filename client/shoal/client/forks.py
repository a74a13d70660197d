"""What a process made by `os.fork()` can do with gRPC, whose threads and sockets it does not inherit.

An inherited channel is of no use, so a client opens a new one. That is safe if the parent had no call in
flight. `grpc.aio` cannot be restarted at all: its calls would hang, past any timeout.
"""

import os
import threading
import warnings

from shoal.client.errors import ShoalError

_ADVICE = "start processes with multiprocessing's 'spawn' or 'forkserver' method"

calls_in_flight: set[object] = set()
"""One marker for each call that a `Client` or an `Admin` of this process has in gRPC."""

_FALSE_TO_GRPC = {"0", "f", "false", "n", "no"}

_inherited: list[object] = []
_had_asyncio_poller = _forked_with_asyncio = _forked_during_calls = False
_opened_without_fork_support = _forked_without_fork_support = False


def abandon(inherited: object) -> None:
    """Keeps a parent's channel from being closed or collected here, which could end the parent's calls."""
    _inherited.append(inherited)


def check_before_opening(*, for_asyncio: bool) -> None:
    global _opened_without_fork_support
    _opened_without_fork_support |= os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "").lower() in _FALSE_TO_GRPC
    if for_asyncio and _forked_with_asyncio:
        raise ShoalError(
            "this process was forked while its parent used gRPC with asyncio, which cannot work in both;"
            f" {_ADVICE}, or use the blocking client here"
        )
    if _forked_without_fork_support:
        # No error, since gRPC does work here if the parent had let go of every channel.
        warnings.warn(
            "this process was forked after its parent used gRPC with GRPC_ENABLE_FORK_SUPPORT turned off, so"
            f" calls may hang here; unset that variable, or {_ADVICE}",
            RuntimeWarning,
            stacklevel=2,
        )
    if _forked_during_calls:
        warnings.warn(
            "this process was forked while its parent had Shoal calls in flight, so gRPC may hang or crash"
            f" here; fork between calls, or {_ADVICE}",
            RuntimeWarning,
            stacklevel=2,
        )


def _before_fork() -> None:
    # gRPC's poller thread is the only sign that covers every asyncio channel and call in the process.
    global _had_asyncio_poller
    _had_asyncio_poller = any("_poll_wrapper" in thread.name for thread in threading.enumerate())


def _in_child() -> None:
    global _forked_with_asyncio, _forked_during_calls, _forked_without_fork_support
    _forked_without_fork_support = _opened_without_fork_support
    _forked_with_asyncio |= _had_asyncio_poller
    _forked_during_calls |= bool(calls_in_flight)


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
