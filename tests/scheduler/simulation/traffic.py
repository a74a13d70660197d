"""The real dispatcher on a virtual clock, with workers whose steps take time as a CPU's do."""

import asyncio
import itertools
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from shoal.common.settings import SchedulerSettings
from shoal.scheduler.desired_state import ClusterState
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.v1 import cluster_pb2 as pb
from shoal.v1.admin_pb2 import REQUEST_STATE_RUNNING, REQUEST_STATE_WAITING
from tests.scheduler.simulation.clock import VirtualLoop
from tests.scheduler.simulation.scheduler import TRACING

FIXED_ROWS, PREFILL_ROWS = 8, 64


def on_virtual_clock(scenario, **settings):
    """Runs `scenario(traffic)`, and returns its result."""
    loop = VirtualLoop()

    async def run():
        async with asyncio.timeout(5_000):
            return await scenario(Traffic(SchedulerSettings(**settings)))

    with pytest.MonkeyPatch.context() as patch, asyncio.Runner(loop_factory=lambda: loop) as runner:
        patch.setattr(time, "monotonic", loop.time)
        result = runner.run(run())
    assert not loop.errors
    return result


@dataclass(eq=False)
class Stream:
    id: int
    prompt: int
    length: int
    fields: dict  # of its job
    costly_grammar: bool
    began: float
    made: int = 0
    attempt: int = 0
    route: list = field(default_factory=list)  # the workers that it was sent to
    last_token: float | None = None
    longest_pause: float = 0.0
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def context(self):
        return self.prompt + self.made


class Traffic:
    def __init__(self, settings):
        file = SimpleNamespace(path="state.json", read=ClusterState, write=lambda _: None)
        self.fleet = LiveCluster(settings, file, TRACING, on_crash=lambda: 1 / 0).first.fleet
        self.dispatcher = self.fleet.dispatcher
        self.streams, self._ids = {}, itertools.count(1)
        self._tokenizer_stream = self.dispatcher.tokenizers.connect("", follows_catalog=True)
        self._listening = asyncio.create_task(self._listen())

    def add_worker(self, name, row_seconds=0.005, cache=10**6, slots=64, **identity):
        return Replica(self, name, row_seconds, cache, slots, identity)

    def start(self, count=1, prompt=40, length=1_000, costly_grammar=False, **fields):
        fields = {"max_tokens": length, "least_tokens": length} | fields
        streams = [
            Stream(next(self._ids), prompt, length, fields, costly_grammar, time.monotonic())
            for _ in range(count)
        ]
        for stream in streams:
            stream.began += stream.id * 1e-9  # No two arrive at once.
            self.streams[stream.id] = stream
            self._send(stream)
        return streams

    async def finish(self):
        for stream in list(self.streams.values()):
            await stream.ended.wait()

    def take_token(self, stream):
        now, stream.made = time.monotonic(), stream.made + 1
        stream.longest_pause = max(stream.longest_pause, now - (stream.last_token or now))
        stream.last_token = now
        if stream.made == stream.length:
            self.dispatcher.close(pb.Close(id=stream.id))
            stream.ended.set()

    def _send(self, stream):
        stream.attempt += 1
        job = pb.Job(id=stream.id, attempt=stream.attempt, request_id=str(stream.id), **stream.fields)
        job.prompt_tokens, job.sequences, job.resumed = stream.prompt, 1, stream.attempt > 1
        job.output_tokens = job.longest_output = stream.made
        job.age_seconds = time.monotonic() - stream.began
        self.dispatcher.submit(job, self._tokenizer_stream)
        self.dispatcher.dispatch()

    async def _listen(self):
        while notices := await self._tokenizer_stream.notices.take():
            for notice in notices:
                assert not notice.HasField("failure"), notice
                if notice.HasField("returned"):
                    self._send(self.streams[notice.returned.id])


class Replica:
    """It runs the oldest streams that fit its cache, and prefills one at a time."""

    def __init__(self, traffic, name, row_seconds, cache, slots, identity):
        async def ask(command, timeout):
            return pb.CommandResult(success=True)

        self._traffic, self._row_seconds, self._cache, self._slots = traffic, row_seconds, cache, slots
        self._computed, self._attempts, self._batches = {}, {}, 0  # by stream
        self._rates, self._woken = pb.Rates(fixed_sequences=FIXED_ROWS), asyncio.Event()
        sizes = {"context_length": 10**6, "kv_capacity_tokens": cache, "max_running": slots}
        self.handle = traffic.fleet.admit(
            pb.JoinRequest(worker_id=name, checkpoint="c", **sizes, **identity), "", ask
        )
        self._tasks = [asyncio.create_task(each) for each in (self._listen(), self._step(), self._count())]
        for task in self._tasks:  # An error must reach the loop's handler, and so fail the test.
            task.add_done_callback(lambda done: done.cancelled() or done.result())
        self._report()

    @property
    def decoding(self):
        return [each for each in self._computed if self._computed[each] >= each.context - 1]

    async def _listen(self):
        while orders := await self.handle.channel.orders.take():
            for order in orders:
                self._batches = order.batch_end or self._batches
                self._computed.pop(self._traffic.streams.get(order.close.id), None)
                if stream := self._traffic.streams.get(order.job.id):
                    self._computed[stream], self._attempts[stream] = 0, order.job.attempt
                    stream.route.append(self.handle.id)
            self._woken.set()
            self._report()

    async def _step(self):
        while self._computed or await self._woken.wait():
            self._woken.clear()
            room, prefill_rows, planned, drawing = self._cache, PREFILL_ROWS, {}, []
            for number, stream in enumerate(sorted(self._computed, key=lambda each: each.id)):
                if (room := room - stream.context) < 0 or number >= self._slots:
                    self._computed[stream] = 0
                elif (gap := stream.context - self._computed[stream]) == 1 or prefill_rows:
                    planned[stream] = rows = 1 if gap == 1 else min(gap, prefill_rows)
                    prefill_rows -= rows * (gap > 1)
                    drawing += [stream] * (rows == gap)
            await asyncio.sleep((sum(planned.values()) + FIXED_ROWS) * self._row_seconds)
            kind = "decode_seconds" if prefill_rows == PREFILL_ROWS else "prefill_seconds"
            setattr(self._rates, kind, self._row_seconds)
            for stream in planned.keys() & self._computed.keys():
                self._computed[stream] += planned[stream]
            for stream in drawing:
                if stream in self._computed and self._attempts[stream] == stream.attempt:
                    self._traffic.take_token(stream)
            self._report()

    async def _count(self):
        while await asyncio.sleep(1, True):
            census = pb.Census(rates=self._rates)
            for stream, computed in self._computed.items():
                status = census.jobs.add(id=stream.id, attempt=self._attempts[stream], sequences=1)
                status.state = REQUEST_STATE_RUNNING if computed else REQUEST_STATE_WAITING
                status.output_tokens = status.longest_output = stream.made
                status.prefill_tokens = stream.context - computed - 1 if computed else 0
                status.waiting_sequences = int(not computed)
                status.costly_grammar = stream.costly_grammar
            if self._computed:
                self._report(census)

    def _report(self, census=None):
        room = pb.Room(batches_started=self._batches, sequences=self._slots - len(self._computed))
        room.tokens = self._cache - sum(each.context for each in self._computed)
        self._traffic.dispatcher.report(self.handle, pb.Report(room=room, census=census))
