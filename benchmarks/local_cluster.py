"""Start-up time, memory, idle CPU and scaling of a cluster on this machine.

python -m benchmarks.local_cluster
"""

import argparse
import asyncio
import statistics
import time

import psutil

from benchmarks.clusters import (
    cpu_seconds,
    resident_megabytes,
    running_cluster,
    send_workload,
    worker_settings,
)
from shoal.cli.commands.bench.workloads import WORKLOADS
from tests.harness import Cluster, Service, wait_until
from tests.real_model import REAL_MODEL


def batch_rate(cluster: Cluster) -> float:
    return asyncio.run(send_workload(cluster, WORKLOADS["batch"]))["output_tokens_per_second"]


def footprint(model: str) -> None:
    began = time.monotonic()
    with running_cluster(model, worker=worker_settings()) as cluster:
        print(f"ready in {time.monotonic() - began:.1f} s")
        batch_rate(cluster)
        cluster.client.generate("a", regex="a", max_tokens=2)
        cached = cluster.status().workers[0].kv_cached_tokens
        print(f"after the batch workload and a grammar, with {cached:,} tokens cached:")
        processes = {each.kind: psutil.Process(each.process.pid) for each in cluster.services}
        before = {kind: cpu_seconds(each) for kind, each in processes.items()}
        time.sleep(20)
        for (kind, each), megabytes in zip(processes.items(), resident_megabytes(cluster), strict=True):
            idle = (cpu_seconds(each) - before[kind]) / 20
            print(f"  {kind}: {megabytes:.0f} MB, {idle:.1%} of a core when idle")


def scaling(model: str, rounds: int) -> None:
    with running_cluster(model, 2, worker=worker_settings(threads=1)) as cluster:
        rates: dict[int, list[float]] = {1: [], 2: []}
        for _ in range(rounds):
            for workers in rates:
                cluster.admin.drain("w2", undo=workers == 2)
                rates[workers].append(batch_rate(cluster))
        one, two = map(statistics.median, rates.values())
        print(f"batch workload: one worker of one thread {one:.0f} tokens/s, two {two:.0f}: {two / one:.2f}x")

        for name, fault in (("kill", Service.kill), ("freeze", Service.freeze)):
            stream = cluster.client.stream("a", max_tokens=2000, ignore_eos=True)
            next(stream)
            worker = cluster.workers[cluster.busy_worker()]
            before, began = cluster.scheduler.log.count("was lost"), time.monotonic()
            fault(worker)
            wait_until(lambda before=before: cluster.scheduler.log.count("was lost") > before)
            print(f"{name} of a worker: noticed in {time.monotonic() - began:.2f} s")
            stream.close()
            worker.kill()
            worker.start()
            cluster.wait_ready(2).wait_idle()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    footprint(arguments.model)
    scaling(arguments.model, arguments.rounds)


if __name__ == "__main__":
    main()
