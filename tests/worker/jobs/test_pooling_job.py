"""Jobs of inputs on a real runner, with the test in the scheduler's place."""

import asyncio
from array import array
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from shoal.telemetry.tracing import Tracing
from shoal.v1 import cluster_pb2 as pb
from shoal.v1.admin_pb2 import REQUEST_STATE_WAITING
from shoal.worker.jobs.engine_thread import EngineThread
from shoal.worker.jobs.registry import Jobs
from tests.embedders import make_embedder
from tests.harness import until
from tests.worker.models.driving import open_runner


@pytest.fixture
async def worker(tmp_path):
    thread = EngineThread(lambda: open_runner(make_embedder(tmp_path), threads=1), None, 0)
    await asyncio.wrap_future(thread.loaded)
    spans, provider, outputs, censuses = InMemorySpanExporter(), TracerProvider(), [], []
    provider.add_span_processor(SimpleSpanProcessor(spans))
    jobs = Jobs("w1", thread, None, False, Tracing(provider))

    async def take(reports):
        censuses.extend(each.census for each in reports if each.HasField("census"))
        for delivery in (delivery for each in reports for delivery in each.deliveries):
            outputs.extend(pb.Outputs.FromString(delivery.outputs).items)

    pump = asyncio.create_task(jobs.connect().pump(take))
    yield SimpleNamespace(thread=thread, jobs=jobs, spans=spans, outputs=outputs, censuses=censuses)
    pump.cancel()
    thread.stop()
    await asyncio.wrap_future(thread.ended)


def order(number, lengths):
    """`lengths` is by each input's index."""
    inputs = [pb.PoolingInput(index=at, tokens=array("i", range(n)).tobytes()) for at, n in lengths.items()]
    task = pb.Task(inputs=inputs).SerializeToString()
    return pb.Order(job=pb.Job(id=number, task=task, longest_input=max(lengths.values())))


async def test_jobs_wait_through_a_pause_and_then_share_one_step(worker):
    engine = worker.thread.engine
    await worker.thread.call(lambda: setattr(engine, "paused", True))
    worker.jobs.handle_orders([order(1, {7: 10, 9: 20}), order(2, {0: 10})])
    worker.jobs.beat()
    (census,) = await until(lambda: worker.censuses)
    waiting = [(each.id, each.state, each.waiting_sequences) for each in census.jobs]
    assert waiting == [(1, REQUEST_STATE_WAITING, 2), (2, REQUEST_STATE_WAITING, 1)]

    await worker.thread.call(lambda: setattr(engine, "paused", False))
    await until(lambda: len(worker.outputs) == 3)
    vectors = {(each.id, each.completion): each.vector for each in worker.outputs}
    assert vectors[1, 7] == vectors[2, 0] != vectors[1, 9]
    assert (engine.steps, worker.jobs.pooled_inputs, worker.jobs.prompt_tokens) == (1, 3, 40)
    spans = [(each.name, each.attributes.get("shoal.inputs")) for each in worker.spans.get_finished_spans()]
    assert spans == [("prefill", None), ("pool", 2), ("prefill", None), ("pool", 1)]


async def test_a_job_that_the_engine_could_never_finish_fails_alone(worker):
    task = pb.Task(prompt=bytes(8), sequences=[pb.Progress()]).SerializeToString()
    to_generate = pb.Order(job=pb.Job(id=1, task=task))
    worker.jobs.handle_orders([to_generate, order(2, {0: 5, 1: 0}), order(3, {0: 129}), order(4, {0: 128})])
    await until(lambda: len(worker.outputs) == 4)
    reasons = [each.failure.reason for each in worker.outputs]
    assert reasons == ["MODEL_MISMATCH", "INVALID_ARGUMENT", "CONTEXT_LENGTH_EXCEEDED", ""]
    assert len(worker.outputs[3].vector) == 4 * 64
