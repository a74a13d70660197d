"""Starts a real cluster for a benchmark, sends it a workload, and reads its CPU time and memory."""

import random
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stderr, suppress
from io import StringIO
from pathlib import Path
from typing import Any

import psutil

from shoal.cli.commands.bench import load
from shoal.cli.commands.bench.workloads import Workload
from shoal.process.cores import usable_cores
from tests.harness import Cluster


@contextmanager
def running_cluster(model: str | Path, workers: int = 1, **options: Any) -> Iterator[Cluster]:
    """A cluster that is ready to serve. The options are `Cluster`'s, whose workers have one thread each."""
    # Closing a cluster prints every service's log to stderr, which would bury the figures.
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stderr(StringIO()),
        closing(Cluster(Path(folder), model, workers, **options)) as cluster,
    ):
        yield cluster.wait_ready()


def worker_settings(**changes: Any) -> dict[str, Any]:
    """Unless they are changed: every core, and no speculation."""
    return {"threads": usable_cores(), "speculative_tokens": 0} | changes


async def send_workload(cluster: Cluster, workload: Workload) -> dict[str, Any]:
    """Gives the report of `shoal bench`. The prompts are new each time, so none is cached."""
    async with load.connect(cluster.address, key=None, model=None, timeout=600) as target:
        report = await load.measure(target, workload, random.getrandbits(64))
    assert not report["failed"], report["errors"]
    return report


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def resident_megabytes(cluster: Cluster) -> list[float]:
    """Of each service, with its child processes. Pages that forks share count once."""
    sizes = []
    for service in cluster.services:
        process = psutil.Process(service.process.pid)
        size = process.memory_info().rss
        for child in process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                size += child.memory_full_info().pss
        sizes.append(size / 1e6)
    return sizes
