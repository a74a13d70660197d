"""A thread that runs jobs in turn. Unlike an executor's, it does not hold up the process's exit."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Lane:
    def __init__(self, name: str, niceness: int) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, args=(niceness,), name=name, daemon=True)

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        if self._thread.ident is None:
            self._thread.start()
        future: Future[T] = Future()
        self._jobs.put((future, job))
        return asyncio.wrap_future(future)

    def _work(self, niceness: int) -> None:
        if sys.platform == "linux":  # elsewhere this would lower the whole process
            os.nice(niceness)
        while True:
            self._run(*self._jobs.get())

    @staticmethod
    def _run(future: Future[T], job: Callable[[], T]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
            except BaseException as panic:  # what a Rust library's panic becomes
                future.set_exception(RuntimeError(repr(panic)))
