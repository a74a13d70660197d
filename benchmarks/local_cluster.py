"""Start-up time, memory, idle CPU and scaling of a cluster on this machine.

python -m benchmarks.local_cluster
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from contextlib import closing, contextmanager, redirect_stderr, suppress
from io import StringIO
from pathlib import Path

import psutil

from shoal.cli.commands.bench import load
from shoal.cli.commands.bench.workloads import WORKLOADS
from shoal.process.cores import usable_cores
from tests.harness import Cluster, wait_until


@contextmanager
def started(model: str, workers: int = 1, env: dict[str, str] | None = None, **worker: object):
    """By default, one worker that has every core and does not speculate."""
    worker = {"threads": usable_cores(), "speculative_tokens": 0} | worker
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(StringIO()):
        began = time.monotonic()
        with closing(Cluster(Path(folder), model, workers, worker=worker, env=env)) as cluster:
            cluster.wait_ready()
            yield cluster, time.monotonic() - began


def resident(cluster) -> list[float]:
    """Each service's megabytes, with those of its child processes. Pages that forks share count once."""
    sizes = []
    for service in cluster.services:
        process = psutil.Process(service.process.pid)
        size = process.memory_info().rss
        for child in process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                size += child.memory_full_info().pss
        sizes.append(size / 1e6)
    return sizes


async def batch_rate(cluster: Cluster) -> float:
    async with load.connect(cluster.address, key=None, model=None, timeout=600) as target:
        report = await load.measure(target, WORKLOADS["batch"], random.getrandbits(64))
    assert not report["failed"], report["errors"]
    return report["output_tokens_per_second"]


def footprint(model: str) -> None:
    with started(model) as (cluster, seconds):
        print(f"ready in {seconds:.1f} s")
        asyncio.run(batch_rate(cluster))
        cluster.client.generate("a", regex="a", max_tokens=2)
        cached = cluster.status().workers[0].kv_cached_tokens
        print(f"after the batch workload and a grammar, with {cached:,} tokens cached:")
        processes = {each.kind: psutil.Process(each.process.pid) for each in cluster.services}
        before = {kind: sum(each.cpu_times()[:2]) for kind, each in processes.items()}
        time.sleep(20)
        for (kind, each), megabytes in zip(processes.items(), resident(cluster), strict=True):
            idle = (sum(each.cpu_times()[:2]) - before[kind]) / 20
            print(f"  {kind}: {megabytes:.0f} MB, {idle:.1%} of a core when idle")


def scaling(model: str, rounds: int) -> None:
    with started(model, 2, threads=1) as (cluster, _):
        rates: dict[int, list[float]] = {1: [], 2: []}
        for _ in range(rounds):
            for workers in rates:
                cluster.admin.drain("w2", undo=workers == 2)
                rates[workers].append(asyncio.run(batch_rate(cluster)))
        one, two = map(statistics.median, rates.values())
        print(f"batch workload: one worker of one thread {one:.0f} tokens/s, two {two:.0f}: {two / one:.2f}x")

        for fault in ("kill", "freeze"):
            stream = cluster.client.stream("a", max_tokens=2000, ignore_eos=True)
            next(stream)
            worker = cluster.workers[cluster.busy_worker()]
            before, began = cluster.scheduler.log.count("was lost"), time.monotonic()
            getattr(worker, fault)()
            wait_until(lambda before=before: cluster.scheduler.log.count("was lost") > before)
            print(f"{fault} of a worker: noticed in {time.monotonic() - began:.2f} s")
            stream.close()
            worker.kill()
            worker.start()
            cluster.wait_ready(2).wait_idle()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    footprint(arguments.model)
    scaling(arguments.model, arguments.rounds)
