"""A worker's jobs, commands and engine on a real runner, with the test in the scheduler's place."""

import asyncio
import itertools
import shutil
import threading
from array import array
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from shoal.common.settings import WorkerSettings
from shoal.telemetry.tracing import Tracing
from shoal.v1 import cluster_pb2 as pb
from shoal.v1.inference_pb2 import Sampling
from shoal.worker.adapters.copies import AdapterCopies
from shoal.worker.adapters.swaps import READS_AT_ONCE, AdapterSwaps
from shoal.worker.control.commands import CommandHandler
from shoal.worker.control.loading import Loader
from shoal.worker.engine.decoding import NextToken
from shoal.worker.jobs.engine_thread import EngineThread
from shoal.worker.jobs.registry import Jobs
from tests.adapters import make_adapter
from tests.harness import until
from tests.worker.models.driving import open_runner


class Worker:
    async def start(self, base, slots):
        self.thread = EngineThread(lambda: open_runner(base, adapter_slots=slots, threads=1), NextToken(), 0)
        await asyncio.wrap_future(self.thread.loaded)
        self.spans, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(self.spans))
        self.jobs = Jobs("w1", self.thread, None, False, Tracing(provider))
        self.may_read, self.reads = threading.Event(), 0
        self.may_read.set()
        copies = AdapterCopies(self._open_adapter)
        AdapterSwaps(copies, self.thread, self.jobs).start()
        # A load would start a real watchdog's countdown, which would later end the tests' process.
        watchdog = SimpleNamespace(allowing=lambda *_: nullcontext())
        loader = Loader(WorkerSettings(model=str(base)), base, "", self.thread, watchdog)
        self.control = CommandHandler(self.thread, self.jobs, loader, copies, None)
        self.outputs, self.slotted, self.adapters, self._ids = defaultdict(list), [], [], itertools.count(1)
        self.pump = asyncio.create_task(self.jobs.connect().pump(self._take))

    def _open_adapter(self, folder):
        self.reads += 1
        self.may_read.wait()
        return self.thread.runner.open_adapter(folder)

    async def _take(self, reports):
        for report in reports:
            if report.HasField("slotted"):
                self.slotted.append(set(report.slotted.fingerprints))
            for delivery in report.deliveries:
                for output in pb.Outputs.FromString(delivery.outputs).items:
                    self.outputs[output.id].append(output)

    async def become(self, **state):
        weights = pb.Weights(fingerprint=self.thread.runner.first_fingerprint)
        limits = {"max_running": 16, "max_step_tokens": 64}
        desired = pb.Desired(
            serial=next(self._ids), weights=weights, adapters=self.adapters, **limits, **state
        )
        result = await self.control.execute(pb.Command(become=desired), 60)
        assert result.success
        return result

    async def load(self, folder):
        result = await self.control.execute(pb.Command(check_adapter=str(folder)), 60)
        self.adapters.append(result.found_adapter)
        assert not (await self.become()).adapter_problems
        return result.found_adapter.fingerprint

    def send(self, adapter="", max_tokens=12):
        greedy = Sampling(top_p=1, repetition_penalty=1)
        task = pb.Task(prompt=array("i", range(20)).tobytes(), sequences=[pb.Progress()], sampling=greedy)
        fields = {"max_tokens": max_tokens, "adapter_fingerprint": adapter, "task": task.SerializeToString()}
        self.jobs.handle_orders([pb.Order(job=(job := pb.Job(id=next(self._ids), **fields)))])
        return job.id

    async def answer(self, job):
        """The tokens, or the failure."""
        outputs = self.outputs[job]
        await until(lambda: outputs and (outputs[-1].finish_reason or outputs[-1].failure.code))
        return [token for each in outputs for token in each.tokens] or outputs[-1].failure


@pytest.fixture
async def worker(base):
    await (worker := Worker()).start(base, slots=READS_AT_ONCE + 2)
    yield worker
    worker.may_read.set()
    worker.pump.cancel()
    worker.thread.stop()
    await asyncio.wrap_future(worker.thread.ended)


async def test_few_adapters_are_read_at_once_and_steps_go_on_meanwhile(worker, base, tmp_path):
    adapters = [await worker.load(make_adapter(tmp_path / str(seed), base, seed)) for seed in range(6)]
    worker.may_read.clear()
    worker.reads, jobs = 0, [worker.send(each) for each in adapters]
    await until(lambda: worker.reads >= READS_AT_ONCE)
    plain = await worker.answer(worker.send())
    assert (worker.reads, worker.jobs.load.adapters.waiting_requests) == (READS_AT_ONCE, 6)
    worker.may_read.set()
    assert len({tuple(each) for each in [plain, *[await worker.answer(job) for job in jobs]]}) == 7
    assert (worker.slotted[0], worker.slotted[-1]) == (set(), set(adapters))
    assert all(before != after for before, after in itertools.pairwise(worker.slotted))
    spans = worker.spans.get_finished_spans()
    waited = {each.parent.span_id for each in spans if each.name == "adapter"}
    named = [each.attributes["shoal.adapter.fingerprint"] for each in spans if each.context.span_id in waited]
    assert sorted(named) == sorted(adapters)


async def test_slots_are_filled_again_after_a_release_even_if_it_came_during_a_read(worker, base, tmp_path):
    first, second = [await worker.load(make_adapter(tmp_path / str(seed), base, seed)) for seed in range(2)]
    wanted = await worker.answer(worker.send(first))
    worker.may_read.clear()
    worker.reads, waiting = 0, worker.send(second)
    await until(lambda: worker.reads)
    await worker.become(paused=True, released=True)
    await until(lambda: worker.slotted[-1] == set())
    worker.may_read.set()
    await worker.load(make_adapter(tmp_path / "2", base, 2))  # It also resumes.
    assert await worker.answer(worker.send(first)) == wanted
    assert await worker.answer(waiting) == await worker.answer(worker.send(second)) != wanted


async def test_an_adapter_that_has_vanished_fails_only_its_own_requests_until_it_is_back(
    worker, base, tmp_path, root
):
    gone, kept = [await worker.load(make_adapter(tmp_path / str(seed), base, seed)) for seed in range(2)]
    for folder in (tmp_path / "0", *root.glob(f"*/{gone}-*")):
        shutil.rmtree(folder)
    failure, *others = [await worker.answer(job) for job in [worker.send(each) for each in (gone, kept, "")]]
    assert (failure.reason, [len(each) for each in others]) == ("ADAPTER_UNAVAILABLE", [12, 12])
    assert str(tmp_path / "0") in failure.message
    assert list((await worker.become()).adapter_problems) == [gone]
    make_adapter(tmp_path / "0", base, 0)
    assert len(await worker.answer(worker.send(gone))) == 12
