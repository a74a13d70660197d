"""One history: requests, admin calls and faults in a seeded order, around the real scheduler."""

import asyncio
import itertools
import random
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

from shoal.v1 import admin_pb2 as pb
from tests.scheduler.simulation.promises import Promises
from tests.scheduler.simulation.scheduler import Refused, Scheduler
from tests.scheduler.simulation.tokenizer import Tokenizer
from tests.scheduler.simulation.worker import Checkpoint, Worker

NAMES = ["w1", "w2", "w3", "w4"]
EVENTS = {
    "request": 10,
    "cancel": 1,
    "update": 6,
    "train": 1,
    "overwrite": 1,
    "control": 2,
    "add_worker": 1,
    "kill_worker": 2,
    "stop_worker": 1,
    "cut_off_worker": 1,
    "restart_scheduler": 2,
    "freeze_scheduler": 1,
    "fill_disk": 0.5,
}


class World:
    def __init__(self, loop, seed):
        self.loop, self.chance, self.story = loop, random.Random(seed), []
        self.promises, self.tokenizer = Promises(self), Tokenizer(self)
        self.start_up = Checkpoint("start-up")
        self.files = {"": self.start_up}  # by source
        self.disk = SimpleNamespace(text="", full=False)
        self._numbers, self._calls, self._disturbances = itertools.count(), [], 0
        self._start_scheduler()
        self.workers = {name: Worker(self, name) for name in NAMES[: self.chance.randint(1, 3)]}

    async def run(self):
        await asyncio.sleep(2)
        for event in self.chance.choices(list(EVENTS), list(EVENTS.values()), k=self.chance.randint(5, 30)):
            self._tell(event)
            self._disturbances += event not in ("request", "cancel")
            getattr(self, event)()
            await asyncio.sleep(self.chance.choice([0, 0.01, 0.5, 2, 8, 40]))
        for _ in range(100):
            await asyncio.sleep(150)
            if all(call.done() for call in self._calls):
                break
        await asyncio.sleep(400)
        self.promises.left_alone(self._calls)
        await self._rescue()

    async def _rescue(self):
        """Whatever has happened, a good update brings every worker back."""
        self._tell("rescue")
        self.files = {"good": (good := Checkpoint("good"))}  # The operator deletes what kills workers.
        await asyncio.sleep(150)  # for the last load to hang, and its worker to restart
        await self._call("Resume", pb.ResumeRequest())
        await self._call("Drain", pb.DrainRequest(worker_ids=list(self.workers), undo=True))
        response = await self._call("UpdateWeights", pb.UpdateWeightsRequest(source="good"))
        self.request()
        await asyncio.sleep(200)
        self.promises.rescued(response, good)

    # Callers.

    def request(self):
        for _ in range(self.chance.choice([1, 1, 4])):
            self.tokenizer.submit(self.chance.choice([1, 4, 20]), self.chance.choice([0, 0, 1]))

    def cancel(self):
        if self.tokenizer.open:
            self.tokenizer.cancel(self.chance.choice(list(self.tokenizer.open.values())))

    # Operators.

    def update(self):
        self._calls.append(asyncio.ensure_future(self._update()))

    async def _update(self):
        number, chance = next(self._numbers), self.chance
        flaw = chance.choice(["", "", "", "refused", "fails", "kills", "hangs"])
        victims = frozenset(NAMES if chance.random() < 0.5 else chance.sample(NAMES, 2))
        source = chance.choice(["the trainer's folder", f"folder {number}"])
        self.files[source] = checkpoint = Checkpoint(f"weights {number}", flaw, victims)
        label = chance.choice([f"v{number}", f"v{number}", "latest"])
        request = pb.UpdateWeightsRequest(source=source, version=label)
        if seconds := chance.choice([0, 0, 2, 10]):
            request.options.timeout.FromTimedelta(timedelta(seconds=seconds))
        self._tell(f"{source} holds {checkpoint}, as {label}, within {seconds} s")
        fleet, disturbances = self.scheduler.fleet, self._disturbances
        alone = sum(not call.done() for call in self._calls) == 1 and not fleet.desired.update
        before = fleet.desired.weights
        if response := await self._call("UpdateWeights", request):
            self.promises.update_ends(
                response, label, checkpoint.fingerprint, before, alone and disturbances == self._disturbances
            )

    def train(self):
        """A trainer that shares the workers' memory."""

        async def train():
            await self._call("Pause", pb.PauseRequest())
            await self._call("ReleaseMemory", pb.ReleaseMemoryRequest())
            await self._update()
            self._disturbances += 1
            await self._call("Resume", pb.ResumeRequest())

        self._calls.append(asyncio.ensure_future(train()))

    def overwrite(self):
        self.files[self.chance.choice(list(self.files))] = Checkpoint(f"weights {next(self._numbers)}")

    def control(self):
        name, mode = self.chance.choice(list(self.workers)), self.chance.choice([1, 2])
        calls = [
            ("Pause", pb.PauseRequest(mode=mode)),
            *[("Resume", pb.ResumeRequest())] * 2,
            ("Drain", pb.DrainRequest(worker_ids=[name], undo=self.chance.random() < 0.5)),
            ("Configure", pb.ConfigureRequest(batching=pb.Batching(max_running=3))),
        ]
        self._calls.append(asyncio.ensure_future(self._call(*self.chance.choice(calls))))

    async def _call(self, method, request):
        """Returns None if the call was refused, or the scheduler died or was away."""
        if not self.scheduler.alive:
            return None
        call = self.loop.as_process(
            self.scheduler, asyncio.ensure_future, self.scheduler.call(method, request)
        )
        await asyncio.wait([call])
        response = None
        with suppress(Refused):
            response = None if call.cancelled() else call.result()
        self._tell(f"{method}: {response and response.message}")
        return response

    # Faults.

    def add_worker(self):
        if len(self.workers) < len(NAMES):
            name = NAMES[len(self.workers)]
            self.workers[name] = Worker(self, name)

    def kill_worker(self):
        with suppress(IndexError):
            self._any_worker().die()

    def stop_worker(self):
        with suppress(IndexError):
            self._any_worker().leave()
            self.promises.spare_workers += 1  # It may leave before its load has failed.

    def cut_off_worker(self):
        with suppress(IndexError):
            self._cut_off(self._any_worker(), self.chance.choice([0, 3, 30]))

    def freeze_scheduler(self):
        """It wakes to find every lease broken."""
        for worker in self.workers.values():
            self._cut_off(worker, 0)

    def restart_scheduler(self):
        if self.scheduler.alive:
            self.scheduler.alive = False
            self.loop.kill(self.scheduler)
            for worker in self.workers.values():
                worker.disconnect()
            self.promises.spare_workers += 1  # The failure of a load may have died with it.
            self.loop.call_later(self.chance.choice([0, 1, 10]), self._start_scheduler)

    def restart_later(self, worker):
        """As its supervisor would."""
        self._tell(f"{worker.name} ends")
        self.loop.as_process(
            None,
            self.loop.call_later,
            self.chance.choice([1, 4, 30]),
            lambda: self.workers.update({worker.name: Worker(self, worker.name)}),
        )

    def fill_disk(self):
        self.disk.full = True
        self.loop.call_later(self.chance.choice([1, 30]), setattr, self.disk, "full", False)

    def _any_worker(self):
        worker = self.chance.choice([each for each in self.workers.values() if each.handle])
        self._tell(worker.name)
        return worker

    def _cut_off(self, worker, seconds):
        if worker.handle:
            worker.cut_off_until = self.loop.now + seconds
            worker.disconnect()
            # It may miss the end of an update, and is then given its weights as a newcomer would be.
            self.promises.spare_workers += 1

    def _start_scheduler(self):
        self.scheduler = Scheduler.__new__(Scheduler)
        self.loop.as_process(self.scheduler, self.scheduler.__init__, self.disk)
        self.loop.as_process(self.scheduler, asyncio.ensure_future, self.tokenizer.serve(self.scheduler))

    def _tell(self, event):
        self.story.append(f"{self.loop.now:.2f} {event}")
