"""What a worker does when the scheduler fans out a control call."""

import asyncio
import importlib
import logging
import re
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from shoal.runtime import hub
from shoal.runtime.errors import RequestError, SetupError
from shoal.runtime.lifecycle import in_own_thread
from shoal.runtime.model_card import read_card
from shoal.runtime.settings import WorkerSettings
from shoal.runtime.tokenizer_files import has_tokenizer
from shoal.v1 import admin_pb2
from shoal.v1.cluster_pb2 import Command, CommandResult, Desired, JoinRequest
from shoal.worker.engine_thread import EngineThread
from shoal.worker.jobs import Jobs
from shoal.worker.runner import ModelRunner

log = logging.getLogger(__name__)

_TRACE_WRITING_SECONDS = 2.0


class Control:
    def __init__(
        self, settings: WorkerSettings, identity: JoinRequest, thread: EngineThread[ModelRunner], jobs: Jobs
    ) -> None:
        self.desired = Desired()
        self._settings, self._identity, self._thread, self._jobs = settings, identity, thread, jobs
        self._loaded: str | None = thread.runner.fingerprint  # of the weights in memory
        self._changing = asyncio.Lock()
        self._profiling = False

    async def obey(self, command: Command, seconds_left: float) -> CommandResult:
        try:
            match command.WhichOneof("kind"):
                case "status":
                    return CommandResult(success=True, status=self._status())
                case "check_weights":
                    found = await in_own_thread(lambda: self._check(command.check_weights))
                    return CommandResult(success=True, message=f"checked {found[:12]}", fingerprint=found)
                case "flush":
                    message = await self._flush()
                case "become":
                    message = await self._become(command.become)
                case "prepare_grammar":
                    await self._jobs.grammar(command.prepare_grammar)
                    message = "the grammar is ready"
                case "profile_steps":
                    message = await self._profile(command.profile_steps, seconds_left)
                case _:
                    raise SetupError("this worker is of another release, and does not know the command")
        except (SetupError, RequestError) as error:
            return CommandResult(success=False, message=str(error))
        except Exception as error:
            log.exception("a control call failed")
            return CommandResult(success=False, message=f"internal error: {error!r}")
        return CommandResult(success=True, message=message)

    def _status(self) -> admin_pb2.WorkerStatus:
        """From the engine's last report, so that it waits for neither a step nor a load."""
        load = self._jobs.load
        return admin_pb2.WorkerStatus(
            weights_version=self._thread.weights_version,
            running_requests=load.running_requests,
            waiting_requests=load.waiting_requests + self._jobs.compiling,
            kv_used_tokens=load.used_tokens,
            kv_cached_tokens=load.cached_tokens,
            generated_tokens=load.generated_tokens,
            preemptions=load.preemptions,
            prompt_tokens=self._jobs.prompt_tokens,
            cached_prompt_tokens=self._jobs.cached_prompt_tokens,
        )

    async def _flush(self) -> str:
        planner = self._thread.engine.planner
        tokens = await self._thread.call(planner.pool.forget) * planner.page_size
        return f"flushed {tokens:,} cached tokens and {self._jobs.forget_grammars()} grammars"

    def _check(self, source: str) -> str:
        folder = hub.fetch(source, weights=not self._settings.random_weights, newest=True)
        fingerprint = self._thread.runner.check(folder)
        card = read_card(folder, self._settings) if has_tokenizer(folder) else None
        if card and card.vocabulary != self._identity.vocabulary:
            raise SetupError(f"{source} has another vocabulary than the model being served")
        return fingerprint

    async def _become(self, desired: Desired) -> str:
        if desired.serial > self.desired.serial:
            self.desired = desired
        change = asyncio.ensure_future(self._converge())
        change.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(change)  # A change that has begun runs to its end.

    async def _converge(self) -> str:
        async with self._changing:
            desired, folder = self.desired, None
            if not desired.released and self._loaded != desired.weights_fingerprint:
                source, real = (
                    desired.weights_source or self._settings.source,
                    not self._settings.random_weights,
                )
                newest = bool(desired.weights_source)
                folder = await in_own_thread(lambda: hub.fetch(source, weights=real, newest=newest))
            await self._thread.call(lambda: self._change(desired, folder))
            state = "released" if desired.released else "paused" if desired.paused else "serving"
            return f"{'drained' if desired.drained else state}, with weights {desired.weights_version}"

    def _change(self, desired: Desired, folder: Path | None) -> None:
        """Runs on the engine's thread. If loading fails, the engine stays paused."""
        engine, runner = self._thread.engine, self._thread.runner
        engine.paused = True
        if folder or desired.released:
            self._loaded = None
            engine.planner.preempt_beyond(0)
            engine.planner.pool.forget()
            if folder:
                log.info("loading weights %s from %s", desired.weights_version, folder)
                runner.load(folder, desired.weights_fingerprint)
                self._loaded = desired.weights_fingerprint
            else:
                runner.release()
        self._thread.weights_version = desired.weights_version
        engine.planner.max_running = desired.max_running
        engine.planner.max_step_tokens = desired.max_step_tokens
        engine.paused = desired.paused

    async def _profile(self, steps: int, seconds_left: float) -> str:
        """Records until that many steps have run, or until the call's time is nearly up."""
        if self._profiling:
            raise SetupError("another profile is being recorded")
        thread, loop, path = self._thread, asyncio.get_running_loop(), self._profile_path()
        deadline = loop.time() + max(seconds_left / 2, seconds_left - _TRACE_WRITING_SECONDS)
        recording, enough = ExitStack(), asyncio.Event()
        first = recorded = 0
        paths: list[Path] = []
        failures: list[Exception] = []

        def start() -> None:
            nonlocal first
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
                recording.close()
            except Exception as error:  # A full disk must not end the step loop.
                failures.append(error)

        self._profiling = True
        try:
            await in_own_thread(lambda: importlib.import_module("torch.profiler"))  # It takes seconds.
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
        folder = Path(
            self._settings.profile_dir or Path(tempfile.gettempdir()) / "shoal-profiles"
        ).expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"--profile-dir {folder}: {error.strerror}") from None
        name = re.sub(r"[^\w.-]", "_", self._identity.worker_id)
        return folder.resolve() / f"{name}-{time.time_ns() // 1_000_000}.json"
