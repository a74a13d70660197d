"""Keeps Ctrl-C out of gRPC's Python code, so that a client still works after it.

A signal handler can raise between any two calls on the main thread, even just after a `threading.Condition`
has taken its lock. If that lock is a channel's, it is never released, and every later call hangs. So the
main thread leaves such code to another thread, and waits on a `SimpleQueue`, which is written in C.
"""

import _thread
import contextvars
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_SIGNAL_CHECK_SECONDS = 0.1  # A signal does not end a wait on Windows, or when another thread receives it.

# The work, the place for its outcome, and a queue that is told when it has ended.
_Job = tuple[Callable[[], Any], Future[Any], SimpleQueue[None]]
_free_helpers: list[SimpleQueue[_Job]] = []


def can_be_interrupted() -> bool:
    """False also once the program is exiting, when Python may refuse to start a thread."""
    # Not the main thread's `is_alive`, which marks the thread as ended if it is itself interrupted.
    exiting = getattr(threading, "_SHUTTING_DOWN", False)
    return threading.get_ident() == threading.main_thread().ident and not exiting


def wait_for(ended: SimpleQueue[None]) -> None:
    while True:
        with suppress(Empty):
            return ended.get(timeout=_SIGNAL_CHECK_SECONDS)


def shielded(function: Callable[P, R]) -> Callable[P, R]:
    """Ctrl-C ends the caller's wait for the function, and the function runs on to its end."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not can_be_interrupted():
            return function(*args, **kwargs)
        work = functools.partial(contextvars.copy_context().run, function, *args, **kwargs)
        outcome: Future[R] = Future()
        ended: SimpleQueue[None] = SimpleQueue()
        try:
            _take_helper().put((work, outcome, ended))
            wait_for(ended)
            return outcome.result()
        finally:
            del outcome  # A traceback would keep the result alive, and a call runs until it is dropped.

    return call


def _take_helper() -> SimpleQueue[_Job]:
    """The inbox of a thread that is free. A busy one may still be running an interrupted caller's job."""
    if _free_helpers:
        return _free_helpers.pop()
    inbox: SimpleQueue[_Job] = SimpleQueue()
    _thread.start_new_thread(_help, (inbox,))  # `threading.Thread.start` would itself wait on a Condition.
    return inbox


def _help(inbox: SimpleQueue[_Job]) -> None:
    while True:
        work, outcome, ended = inbox.get()
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
        del work, outcome  # This thread must not keep a dropped call alive either.
        _free_helpers.append(inbox)
        ended.put(None)


if hasattr(os, "register_at_fork"):  # A forked child has none of its parent's threads.
    os.register_at_fork(after_in_child=_free_helpers.clear)
