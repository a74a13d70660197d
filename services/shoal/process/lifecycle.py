"""A service process from start to end: logging, the event loop and signals."""

import asyncio
import logging
import os
import signal
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn, TypeVar

import uvloop

from shoal.common.settings import Settings
from shoal.process.threads import start_thread
from shoal.telemetry import logs
from shoal.telemetry.tracing import Tracing

T = TypeVar("T")
log = logging.getLogger(__name__)

_GRPC_CALL = "_schedule_rpc_coro"  # the coroutine in which gRPC runs each call
_UNWIND_SECONDS = 1.0


def die(message: str, *arguments: object, error: BaseException | None = None) -> NoReturn:
    """Logs why, and ends the process at once, from any thread. A stuck log delays that by a second."""
    log.critical(message, *arguments, exc_info=error)
    os._exit(1)


class Lifecycle:
    """The first signal starts a drain, the second cuts it short, and a vital task's failure is fatal."""

    def __init__(self, drain_timeout: float) -> None:
        self._drain_timeout = drain_timeout
        self._serving = False
        self._stop_requested = asyncio.Event()
        self._second_signal = asyncio.Event()
        self._tasks: set[asyncio.Future[Any]] = set()

    def on_signal(self) -> None:
        if not self._serving:
            os._exit(0)  # There is nothing to drain, and a download or a compiler cannot be interrupted.
        (self._second_signal if self._stop_requested.is_set() else self._stop_requested).set()

    def start_vital_task(self, work: Awaitable[object]) -> asyncio.Future[Any]:
        """Runs a vital task. If it fails, the process ends, so that a supervisor replaces the service."""

        def ended(task: asyncio.Future[Any]) -> None:
            if not task.cancelled() and task.exception():
                die("stopping after an internal error", error=task.exception())

        task = asyncio.ensure_future(work)
        task.add_done_callback(ended)
        task.add_done_callback(self._tasks.discard)
        self._tasks.add(task)
        return task

    async def until_asked_to_stop(self) -> None:
        self._serving = True
        await self._stop_requested.wait()

    async def drain(self, finished: Awaitable[object]) -> None:
        """Waits for `finished`, the drain timeout or a second signal."""
        waits = [asyncio.ensure_future(finished), asyncio.ensure_future(self._second_signal.wait())]
        await asyncio.wait(waits, timeout=self._drain_timeout, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()


async def in_own_thread(work: Callable[[], T]) -> T:
    """For long blocking work. Unlike a pool's thread, this one cannot delay the process's exit."""
    return await asyncio.wrap_future(start_thread(work))


def run_service(
    name: str, settings: Settings, serve: Callable[[Lifecycle, Tracing], Coroutine[Any, Any, None]]
) -> None:
    logs.configure(name, settings.log_level, settings.log_format)
    tracing = Tracing.from_environment(f"shoal-{name}")

    async def main() -> None:
        lifecycle = Lifecycle(settings.drain_timeout)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, lifecycle.on_signal)
        await serve(lifecycle, tracing)
        await _let_calls_unwind()

    try:
        uvloop.run(main())
    finally:
        tracing.close()


async def _let_calls_unwind() -> None:
    """gRPC stops before its calls' tasks end, and prints a traceback for each that the loop cancels."""
    calls = [task for task in asyncio.all_tasks() if getattr(task.get_coro(), "__name__", "") == _GRPC_CALL]
    if calls:
        await asyncio.wait(calls, timeout=_UNWIND_SECONDS)
