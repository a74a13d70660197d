"""Records a torch profile of a worker's steps, for the Profile call."""

import asyncio
import importlib
import re
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from shoal.common.errors import SetupError
from shoal.process.lifecycle import in_own_thread
from shoal.worker.host.watchdog import SLOW_TIMEOUT_FACTOR, Watchdog
from shoal.worker.jobs.engine_thread import EngineThread

_TRACE_WRITING_SECONDS = 2.0


class Profiler:
    def __init__(self, folder: str | None, worker_id: str, thread: EngineThread, watchdog: Watchdog) -> None:
        self._folder, self._worker_id, self._thread, self._watchdog = folder, worker_id, thread, watchdog
        self._profiling = False

    async def record(self, steps: int, seconds_left: float) -> str:
        """Records until that many steps have run, or until the call's time is nearly up."""
        if self._profiling:
            raise SetupError("another profile is being recorded")
        thread, loop, path = self._thread, asyncio.get_running_loop(), self._profile_path()
        deadline = loop.time() + max(seconds_left / 2, seconds_left - _TRACE_WRITING_SECONDS)
        recording, enough = ExitStack(), asyncio.Event()
        first = recorded = 0
        paths: list[Path] = []
        failures: list[Exception] = []
        # torch holds the GIL for long.
        slow = partial(self._watchdog.allowing, "a profile", SLOW_TIMEOUT_FACTOR)

        def start() -> None:
            nonlocal first
            with slow():
                paths.extend(recording.enter_context(thread.runner.profile(path)))
            first, thread.after_step = thread.engine.steps, count

        def count() -> None:
            nonlocal recorded
            if (recorded := thread.engine.steps - first) >= steps:
                stop()
                loop.call_soon_threadsafe(enough.set)

        def stop() -> None:
            thread.after_step = lambda: None
            try:
                with slow():
                    recording.close()
            except Exception as error:  # A full disk must not end the step loop.
                failures.append(error)

        self._profiling = True
        try:
            with slow():
                await in_own_thread(lambda: importlib.import_module("torch.profiler"))  # a slow import
            await thread.call(start)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await enough.wait()
        finally:
            self._profiling = False
            await thread.call(stop)
        if failures or not recorded:
            for each in paths:
                each.unlink(missing_ok=True)
            raise SetupError(f"cannot write {path}: {failures[0]}" if failures else "no step ran in time")
        return f"wrote {recorded} steps to {', '.join(map(str, paths))}"

    def _profile_path(self) -> Path:
        folder = Path(self._folder or Path(tempfile.gettempdir()) / "shoal-profiles").expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"--profile-dir {folder}: {error.strerror}") from None
        name = re.sub(r"[^\w.-]", "_", self._worker_id)
        return folder.resolve() / f"{name}-{time.time_ns() // 1_000_000}.json"
