"""What a worker does when the scheduler fans out a control call."""

import asyncio
import logging

from shoal.common.errors import RequestError, SetupError
from shoal.common.fingerprints import short
from shoal.v1 import admin_pb2
from shoal.v1.cluster_pb2 import Command, CommandResult, Desired
from shoal.worker.adapters.copies import AdapterCopies
from shoal.worker.control.loading import Loader
from shoal.worker.control.profiling import Profiler
from shoal.worker.jobs.engine_thread import EngineThread
from shoal.worker.jobs.registry import Jobs

log = logging.getLogger(__name__)


class CommandHandler:
    def __init__(
        self, thread: EngineThread, jobs: Jobs, loader: Loader, adapters: AdapterCopies, profiler: Profiler
    ) -> None:
        self.desired = Desired()
        self.loader = loader
        self._thread, self._jobs, self._adapters, self._profiler = thread, jobs, adapters, profiler
        self._changing = asyncio.Lock()

    async def execute(self, command: Command, seconds_left: float) -> CommandResult:
        try:
            result = await self._dispatch(command, seconds_left)
            result.success = True
        except (SetupError, RequestError) as error:
            result = CommandResult(message=str(error))
        except Exception as error:
            log.exception("a control call failed")
            result = CommandResult(message=f"internal error: {error!r}")
        result.held.CopyFrom(self.loader.held)
        result.kv_capacity_tokens = self._jobs.cache_tokens
        return result

    async def _dispatch(self, command: Command, seconds_left: float) -> CommandResult:
        match command.WhichOneof("kind"):
            case "status":
                return CommandResult(status=self._status())
            case "check_weights" | "check_saved_weights" as kind:
                found, unapplied = await self.loader.check(getattr(command, kind), kind == "check_weights")
                message = f"checked {short(found.fingerprint)}"
                return CommandResult(message=message, found=found, unapplied=unapplied)
            case "check_adapter":
                adapter = await self._adapters.check(command.check_adapter)
                return CommandResult(message=f"checked {short(adapter.fingerprint)}", found_adapter=adapter)
            case "flush":
                message = await self._flush()
            case "become":
                message = await self._reconcile(command.become)
                await self._adapters.desire(self.desired.adapters)  # last, so that no pause waits for them
                problems, pending = self._adapters.problems(), self._adapters.pending()
                return CommandResult(message=message, adapter_problems=problems, pending_adapters=pending)
            case "prepare_grammar":
                await self._jobs.prepare_grammar(command.prepare_grammar)
                message = "the grammar is ready"
            case "profile_steps":
                message = await self._profiler.record(command.profile_steps, seconds_left)
            case _:
                raise SetupError("this worker is of another release, and does not know the command")
        return CommandResult(message=message)

    def _status(self) -> admin_pb2.WorkerStatus:
        """Uses the engine's last report, so that a status call waits for neither a step nor a load."""
        load = self._jobs.load
        weights = self.desired.weights if self.desired.released else self.loader.held
        return admin_pb2.WorkerStatus(
            weights_version=weights.version,
            weights_fingerprint=weights.fingerprint,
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
        tokens = await self._thread.call(planner.forget_prefixes)
        return f"flushed {tokens:,} cached tokens and {self._jobs.grammars.clear()} grammars"

    async def _reconcile(self, desired: Desired) -> str:
        """Brings the worker to the newest desired state that it has been sent. Repeating it is harmless."""
        if desired.serial > self.desired.serial:
            self.desired = desired
        async with self._changing:
            desired = self.desired
            await (self.loader.release() if desired.released else self.loader.load(desired.weights))
            await self._thread.call(lambda: self._apply(desired))
        state = "released" if desired.released else "paused" if desired.paused else "serving"
        return f"{'drained' if desired.drained else state}, with weights {desired.weights.version}"

    def _apply(self, desired: Desired) -> None:
        """Runs on the engine's thread."""
        engine = self._thread.engine
        self._thread.weights = desired.weights
        engine.planner.max_running = desired.max_running
        engine.planner.max_step_tokens = desired.max_step_tokens
        engine.paused = desired.paused
