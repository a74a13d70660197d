"""Keeps a local cluster's processes running, and stops them in order."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

from shoal.cli.commands.up import supervisor_link
from shoal.cli.commands.up.banner import banner_for
from shoal.cli.commands.up.local_cluster import LocalCluster
from shoal.cli.input.settings_flags import variable_name
from shoal.cli.output.terminal import CommandError, note, write
from shoal.common.settings import Settings
from shoal.telemetry.lossy_output import LossyOutput

FIRST_BACKOFF, MAX_BACKOFF = 0.5, 30.0
STABLE_SECONDS = 60.0  # A process that has run this long restarts with the first backoff again.
EXIT_SECONDS = 10.0  # how long a process may take to exit after its drain timeout
POOLS_SECONDS = 30.0  # how long workers wait for their pools. After that they start, and keep asking to join.


class Child:
    """One `shoal` process. Settings reach it as variables, where other users cannot read its keys."""

    def __init__(self, command: str, settings: Settings, label: str = "") -> None:
        self.command, self.label = command, label or command
        self._settings = settings
        self._process: asyncio.subprocess.Process | None = None

    async def run(self) -> str | None:
        """Runs the process to its end. Returns why it failed, or None if it did not."""
        values = {variable_name(name): value for name, value in asdict(self._settings).items()}
        # An unset flag gets an empty variable, which hides any value in the supervisor's own environment.
        variables = {name: "" if value is None else str(value) for name, value in values.items()}
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "shoal.cli", self.command),
                env={**os.environ, **variables, supervisor_link.VARIABLE: "1"},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL if self.command == "fetch" else None,
                process_group=0,  # Ctrl-C must reach only the supervisor, which stops the services in order.
            )
            try:
                code = await self._process.wait()
            finally:
                self._signal(signal.SIGKILL)
                await self._process.wait()
            with suppress(BlockingIOError):
                return ours.recv(4096, socket.MSG_DONTWAIT).decode(errors="replace")
        if code < 0:
            return f"it was killed by {signal.Signals(-code).name}"
        return f"it exited with status {code}" if code else None

    async def drain(self) -> None:
        self._signal(signal.SIGTERM)
        if self._process:
            try:
                await asyncio.wait_for(self._process.wait(), self._settings.drain_timeout + EXIT_SECONDS)
            except TimeoutError:
                note(f"the {self.label} did not stop in time; killing it")
                self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self._process and self._process.returncode is None:
            # Process.send_signal polls first, and may take the exit status from asyncio's watcher.
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)


class Supervisor:
    def __init__(self, cluster: LocalCluster) -> None:
        self._cluster = cluster
        self._tokenizer = Child("tokenizer", cluster.tokenizer)
        self._scheduler = Child("scheduler", cluster.scheduler)
        self._workers = [
            Child("worker", each, f"worker of {each.model}" if len(cluster.models) > 1 else "")
            for each in cluster.workers
        ]
        self._ready = False
        self._stopping = asyncio.Event()
        self._draining: set[Child] = set()

    async def run(self, warning: str) -> None:
        """Runs the cluster until a signal stops it. Cancelling this kills whatever still runs."""
        main = asyncio.current_task()
        assert main is not None
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, main)
        cluster = self._cluster
        await _fetch_models(cluster)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._supervise(each)) for each in (self._tokenizer, self._scheduler)]
            with suppress(TimeoutError):
                await asyncio.wait_for(_until(cluster.has_its_pools), POOLS_SECONDS)
            tasks += [group.create_task(self._supervise(each)) for each in self._workers]
            await _until(cluster.is_ready)
            banner = await asyncio.to_thread(banner_for, cluster)
            self._ready = True
            write(banner + warning + "\n", sys.stdout)
            await self._stopping.wait()
            note("stopping once running requests have ended; Ctrl-C again stops at once")
            # The scheduler stops last, so that its workers can leave and do not count as lost.
            for stage in ([self._tokenizer], self._workers, [self._scheduler]):
                self._draining.update(stage)
                await asyncio.gather(*(child.drain() for child in stage))
            for task in tasks:
                task.cancel()

    def _on_signal(self, main: asyncio.Task[None]) -> None:
        if self._ready and not self._stopping.is_set():
            self._stopping.set()
        elif not main.cancelling():
            main.cancel()

    async def _supervise(self, child: Child) -> None:
        backoff = FIRST_BACKOFF
        while child not in self._draining:
            started = time.monotonic()
            reason = await child.run() or "it was told to stop"
            if not self._ready:
                raise CommandError(f"the {child.label} could not start: {reason}")
            if child not in self._draining:
                if time.monotonic() - started > STABLE_SECONDS:
                    backoff = FIRST_BACKOFF
                note(f"restarting the {child.label} in {backoff:g} s: {reason}")
                await asyncio.sleep(backoff)
                backoff = min(2 * backoff, MAX_BACKOFF)


async def _fetch_models(cluster: LocalCluster) -> None:
    """Each download runs in a process of its own, so it leaves no memory behind and can be interrupted."""
    # The draft is the smaller, so it goes first: a mistake in its name shows before the long download.
    if (draft := cluster.workers[0].for_draft()) and (reason := await Child("fetch", draft).run()):
        raise CommandError(f"--draft-model: {reason}")
    for worker in {each.model: each for each in cluster.workers}.values():
        if reason := await Child("fetch", worker).run():
            raise CommandError(reason)


async def _until(condition: Callable[[], bool]) -> None:
    while not await asyncio.to_thread(condition):
        await asyncio.sleep(0.1)


def run(cluster: LocalCluster, warning: str) -> None:
    """`warning` follows the banner."""
    # If a write blocked on a full pipe, the supervisor would restart no service and answer no signal.
    sys.stdout, sys.stderr = (
        stream and LossyOutput(stream.fileno()).as_text(stream.encoding)
        for stream in (sys.stdout, sys.stderr)
    )
    try:
        with suppress(asyncio.CancelledError):
            asyncio.run(Supervisor(cluster).run(warning))
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
