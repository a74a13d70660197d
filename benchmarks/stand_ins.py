"""Workers and a tokenizer that speak the real protocol and do nothing else, to load a real scheduler."""

import asyncio
import random
import time
from collections import deque
from contextlib import suppress

import grpc

from shoal.common.release import THIS_RELEASE
from shoal.common.settings import Settings
from shoal.rpc.outbox import Outbox
from shoal.rpc.ports import open_channel
from shoal.v1 import cluster_pb2 as pb
from shoal.v1 import cluster_pb2_grpc
from shoal.v1.admin_pb2 import REQUEST_STATE_RUNNING
from shoal.v1.inference_pb2 import FINISH_REASON_LENGTH

CACHE_PAGES = 8_192
PROMPT_TOKENS = 512


class StandInWorker(cluster_pb2_grpc.WorkerServiceServicer):
    """Makes one token for each sequence in each step, and reports pages as a prefix cache would."""

    def __init__(self, name: str, slots: int, step_seconds: float) -> None:
        self._name, self._slots, self._step_seconds = name, slots, step_seconds

    async def serve(self, scheduler: str) -> None:
        server = grpc.aio.server([("grpc.http2.min_ping_interval_without_data_ms", 1_000)])
        cluster_pb2_grpc.add_WorkerServiceServicer_to_server(self, server)
        identity = pb.JoinRequest(worker_id=self._name, lease="lease", checkpoint="none", vocabulary="none")
        identity.port, identity.max_running = server.add_insecure_port("127.0.0.1:0"), self._slots
        identity.context_length = identity.kv_capacity_tokens = 10**6
        identity.release.CopyFrom(THIS_RELEASE)
        await server.start()
        try:
            async with open_channel(scheduler, Settings()) as channel:
                async for _ in cluster_pb2_grpc.SchedulerServiceStub(channel).Join(
                    identity, wait_for_ready=True
                ):
                    pass
        finally:
            await server.stop(0)

    async def Control(self, command, context):
        return pb.CommandResult(success=True, message="done")

    async def Work(self, frames, context):
        orders, clock = [], asyncio.get_running_loop().time

        async def read():
            with suppress(grpc.aio.BaseError):  # The server has stopped.
                async for frame in frames:
                    orders.extend(frame.items)

        reading = asyncio.create_task(read())
        running, endings, cache = {}, {}, deque()  # `running` holds each one's output, already serialized
        step, batches, origin, due = 0, 0, 0, clock()
        while not reading.done():
            gained, lost = [], []
            for order in orders:
                batches = order.batch_end or batches
                if job := order.job if order.HasField("job") else None:
                    origin, output = job.origin, pb.Output(id=job.id, attempt=1, offset=100, tokens=[30_000])
                    running[job.id] = pb.Outputs(items=[output]).SerializeToString()
                    endings.setdefault(step + job.max_tokens - 1, []).append(job.id)
                    gained.append(job.pages)
                    cache.append(job.pages)
                    if len(cache) * len(job.pages) > 8 * CACHE_PAGES:
                        lost.append(cache.popleft())
            changed = bool(orders or running) or step == 0
            orders.clear()
            last = [pb.Output(id=each, finish_reason=FINISH_REASON_LENGTH) for each in endings.pop(step, ())]
            for each in last:
                del running[each.id]
            if changed:
                report = pb.Report(pages_gained=b"".join(gained), pages_lost=b"".join(lost))
                report.room.CopyFrom(pb.Room(batches_started=batches, tokens=10**6, stepping=bool(running)))
                report.room.sequences = self._slots - len(running)
                if step % round(1 / self._step_seconds) == 0:
                    report.census.CopyFrom(self._census(running))
                outputs = pb.Outputs(items=last).SerializeToString() + b"".join(running.values())
                report.deliveries.add(origin=origin, outputs=outputs)
                await context.write(pb.ReportFrame(items=[report]))
            step, due = step + 1, max(due + self._step_seconds, clock() - 0.1)
            await asyncio.sleep(due - clock())

    def _census(self, running) -> pb.Census:
        """No stream has made enough to be worth a move, so the scheduler weighs them all and moves none."""
        rates = pb.Rates(decode_seconds=self._step_seconds / (self._slots + 128), fixed_sequences=128)
        jobs = [
            pb.JobStatus(id=each, attempt=1, state=REQUEST_STATE_RUNNING, sequences=1) for each in running
        ]
        return pb.Census(jobs=jobs, rates=rates)


class StandInTokenizer:
    """Keeps `wanted` requests open, each with a shared start and a rest of its own."""

    def __init__(self, output_tokens: int) -> None:
        self.tokens = self.finished = self._sent = 0
        self.longest_gap, self._last_frame = 0.0, time.monotonic()
        self._output_tokens, self._wanted = output_tokens, 0
        self._orders: Outbox[pb.Order] = Outbox()
        self._orders.put(pb.Order(hello="none"))

    def keep_open(self, wanted: int) -> None:
        self._wanted = wanted
        while self._sent - self.finished < wanted:
            self._sent += 1
            job = pb.Job(id=self._sent, attempt=1, request_id=f"r{self._sent}", sequences=1)
            job.prompt_tokens, job.task = PROMPT_TOKENS, bytes(4 * PROMPT_TOKENS)
            job.max_tokens = random.randint(self._output_tokens // 2, 3 * self._output_tokens // 2)
            job.pages = bytes(range(32)) + random.randbytes(PROMPT_TOKENS // 2 - 32)
            self._orders.put(pb.Order(job=job))

    async def serve(self, scheduler: str) -> None:
        async with open_channel(scheduler, Settings()) as channel:
            call = cluster_pb2_grpc.SchedulerServiceStub(channel).Exchange(wait_for_ready=True)
            pump = asyncio.create_task(
                self._orders.pump(lambda items: call.write(pb.OrderFrame(items=items, release=THIS_RELEASE)))
            )
            try:
                async for frame in call:
                    before, self._last_frame = self._last_frame, time.monotonic()
                    self.longest_gap = max(self.longest_gap, self._last_frame - before)
                    for notice in frame.items:
                        self._take(notice)
                    self.keep_open(self._wanted)
            finally:
                pump.cancel()

    def _take(self, notice: pb.Notice) -> None:
        if notice.HasField("failure"):
            raise RuntimeError(notice.failure.message)
        outputs = pb.Outputs.FromString(notice.outputs).items
        self.tokens += len(outputs)
        for output in outputs:
            if not output.finish_reason:  # The last ones come first.
                break
            self.finished += 1
            self._orders.put(pb.Order(close=pb.Close(id=output.id)))
