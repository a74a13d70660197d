"""A worker that keeps the real one's side of the protocol, and loads nothing."""

import asyncio
from dataclasses import dataclass
from functools import partial

from shoal.common.release import THIS_RELEASE
from shoal.scheduler.control.fanout import timeout_result
from shoal.v1 import cluster_pb2 as pb
from shoal.v1.admin_pb2 import REQUEST_STATE_RUNNING, REQUEST_STATE_WAITING

STEP_SECONDS = 2.0
SLOTS = 3


@dataclass(frozen=True)
class Checkpoint:
    """Its flaw shows only in a load, and only on its victims: refused, fails, kills or hangs."""

    fingerprint: str
    flaw: str = ""
    victims: frozenset = frozenset()


class Worker:
    """One process. A restart makes another with the same name."""

    def __init__(self, world, name):
        self.world, self.name, self.alive = world, name, True
        self.held, self.held_since = pb.Weights(), 0.0  # the cluster's weights, if it has them in memory
        self.in_memory = world.start_up.fingerprint
        self.desired = self.applied = pb.Desired()
        self.scheduler = self.handle = None
        self.cut_off_until = 0.0
        self.swapping = False  # it gave up weights that it served with, for the load that is under way
        self.jobs, self._batches = {}, 0
        self._swap = self._stepping = None
        self._changing = asyncio.Lock()
        self._start(self._hold_lease())

    def die(self):
        self.alive = False
        self.disconnect()
        self.world.loop.kill(self)
        self.world.restart_later(self)

    def leave(self):
        """As on SIGTERM."""

        async def leaving():
            if handle := self.handle:
                self._report(leaving=True)
                await asyncio.wait([self._start(handle.channel.empty.wait())], timeout=30)
            self.die()

        self._start(leaving())

    def disconnect(self):
        scheduler, handle = self.scheduler, self.handle
        self.scheduler = self.handle = None
        self.jobs.clear()
        if handle:
            self.world.loop.kill(handle)
            if scheduler.alive:
                scheduler.fleet.remove(handle)
            if self.alive:
                self._start(self._hold_lease())

    def _start(self, work, process=None):
        return self.world.loop.as_process(process or self, asyncio.ensure_future, work)

    async def _hold_lease(self):
        world = self.world
        await asyncio.sleep(max(0, self.cut_off_until - world.loop.now) + world.chance.uniform(0.05, 1))
        while not world.scheduler.alive:
            await asyncio.sleep(world.chance.uniform(0.5, 1))
        identity = pb.JoinRequest(
            worker_id=self.name,
            checkpoint=world.start_up.fingerprint,
            cluster_checkpoint=self.desired.checkpoint,
            drained=self.desired.drained,
            weights=self.held,
            context_length=100,
            kv_capacity_tokens=1_000,
            max_running=SLOTS,
            release=THIS_RELEASE,
        )
        self.desired.serial, self._batches, self.scheduler = 0, 0, world.scheduler
        ask = partial(self._ask, self.scheduler)
        self.handle = world.loop.as_process(self.scheduler, self.scheduler.fleet.admit, identity, "", ask)
        self._start(self._take_orders(), self.handle)
        self._report()

    # Requests.

    async def _take_orders(self):
        while orders := await self.handle.channel.orders.take():
            for order in orders:
                self._batches = order.batch_end or self._batches
                self.jobs.pop(order.close.id, None)
                if order.HasField("job"):
                    self.world.promises.job_arrives(self, order.job)
                    self.jobs[order.job.id] = order.job
            self._report()
            if self.jobs and (not self._stepping or self._stepping.done()):
                self._stepping = self._start(self._step())

    async def _step(self):
        await asyncio.sleep(STEP_SECONDS)
        while self.jobs:
            if not self.applied.paused:
                self.world.promises.step_runs(self)
                self._report(
                    made=[each for each in self.jobs.values() if each.output_tokens < each.max_tokens]
                )
            await asyncio.sleep(STEP_SECONDS)

    def _report(self, made=(), leaving=False):
        room = pb.Room(batches_started=self._batches, sequences=SLOTS - len(self.jobs), tokens=1_000)
        report = pb.Report(room=room, leaving=leaving)
        for job in made:
            output = pb.Output(id=job.id, attempt=job.attempt, offset=job.output_tokens)
            job.output_tokens += 1
            outputs = pb.Outputs(items=[output], weights_fingerprint=self.in_memory)
            report.deliveries.add(origin=job.origin, outputs=outputs.SerializeToString())
        if made:
            report.census.CopyFrom(self._census())
        self.scheduler.dispatcher.report(self.handle, report)

    def _census(self):
        """Its rates make every move look good, so that rebalancing meets every other event."""
        census = pb.Census(rates=pb.Rates(decode_seconds=0.01, fixed_sequences=0.1, prefill_seconds=1e-6))
        for number, job in enumerate(self.jobs.values()):
            state = REQUEST_STATE_RUNNING if number < SLOTS else REQUEST_STATE_WAITING
            made = {"output_tokens": job.output_tokens, "longest_output": job.output_tokens}
            census.jobs.add(
                id=job.id,
                attempt=job.attempt,
                state=state,
                sequences=1,
                waiting_sequences=int(number >= SLOTS),
                **made,
            )
        return census

    # Control.

    async def _ask(self, scheduler, command, timeout):
        """Runs in the scheduler. Hanging up or giving up cancels the worker's side, as in gRPC."""
        if scheduler is not self.scheduler:
            return pb.CommandResult(message=f"{self.name} cannot be reached")
        call = self._start(self._handle_command(command), self.handle)
        try:
            if not (await asyncio.wait([call], timeout=timeout))[0]:
                return timeout_result(self.name, timeout)
        finally:
            call.cancel()
        return (
            pb.CommandResult(message=f"{self.name} cannot be reached") if call.cancelled() else call.result()
        )

    async def _handle_command(self, command):
        await asyncio.sleep(self.world.chance.uniform(0.001, 0.02))
        result = pb.CommandResult()
        if command.HasField("become"):
            result.message = await self._become(command.become)
        elif (kind := command.WhichOneof("kind")).startswith("check"):
            await asyncio.sleep(self.world.chance.uniform(0.1, 0.9))
            if found := self.world.files.get(source := getattr(command, kind)):
                result.found.source, result.found.fingerprint = source, found.fingerprint
            else:
                result.message = "there is no such folder"
        result.success = not result.message
        result.held.CopyFrom(self.held)
        return result

    async def _become(self, desired):
        """Returns what went wrong, if anything."""
        if desired.serial > self.desired.serial:
            self.desired = pb.Desired.FromString(desired.SerializeToString())
        async with self._changing:
            desired, weights = self.desired, self.desired.weights
            if self._swap:
                await asyncio.shield(self._swap)
            if desired.released:
                self.held, self.in_memory = pb.Weights(), None
            elif self.in_memory == weights.fingerprint:
                self._hold(weights)
            else:
                found = self.world.files.get(weights.source)
                flaw = found.flaw if found and self.name in found.victims else ""
                if not found or found.fingerprint != weights.fingerprint or flaw == "refused":
                    return "the files are gone, have changed or do not fit"
                served = "" if self.applied.released else self.applied.weights.fingerprint
                self.swapping = self.held.fingerprint == served != ""
                self.world.promises.load_begins(self, found, bad=bool(flaw))
                self.held, self.in_memory = pb.Weights(), None
                self._swap = self._start(self._load(weights, flaw))
                await asyncio.shield(self._swap)
                if flaw:
                    return "the load failed"
            self.applied = desired
            return ""

    async def _load(self, weights, flaw):
        await asyncio.sleep(self.world.chance.choice([0.5, 3, 20]))
        for _ in range(10 * (flaw == "hangs")):  # Then its watchdog ends it.
            if self.handle:
                self.scheduler.dispatcher.report_stall(self.handle, stalled=True)
            await asyncio.sleep(7)
        self.swapping = False
        if flaw in ("kills", "hangs"):
            self.die()
        elif not flaw:
            self.in_memory = weights.fingerprint
            self._hold(weights)

    def _hold(self, weights):
        if weights.fingerprint != self.held.fingerprint:
            self.held_since = self.world.loop.now
        self.held = weights
