"""Which of a job's sequences get a guide."""

from contextlib import closing

from opentelemetry.sdk.trace import TracerProvider

from shoal.telemetry.tracing import Tracing
from shoal.v1 import cluster_pb2, inference_pb2
from shoal.worker.grammar.forks import Forks
from shoal.worker.grammar.guides import Grammar
from shoal.worker.grammar.pool import ProcessPool
from shoal.worker.jobs.job import Job
from tests.harness import until
from tests.real_model import fetch_real_model
from tests.worker.grammar.walking import STOP, WIDTH


def job_of(*sequences, **fields):
    task = cluster_pb2.Task(sequences=sequences, constraint=inference_pb2.Constraint(regex="a"), **fields)
    return Job(cluster_pb2.Job(task=task.SerializeToString()), 0, "w1", Tracing(TracerProvider()))


async def test_on_demand_only_sequences_that_name_a_start_are_constrained():
    free = cluster_pb2.Progress(completion=0, tokens=[7])
    held = cluster_pb2.Progress(completion=1, constraint_from=0)
    assert job_of(free).constrained
    assert not job_of(free, constraint_on_demand=True).constrained

    job = job_of(free, held, constraint_on_demand=True)
    pool = ProcessPool(Forks(fetch_real_model(), WIDTH, [STOP]), 30)
    assert job.constrained
    with closing(Grammar(pool, job.task.constraint)) as job.grammar:
        assert [sequence.guidance is not None for sequence in job.sequences(100)] == [False, True]
    await until(lambda: not pool.count)
    pool._forks._server.close()
