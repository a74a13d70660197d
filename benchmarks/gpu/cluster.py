"""Measures a real cluster of one worker, over gRPC."""

import asyncio
import time
from contextlib import closing, redirect_stderr
from io import StringIO

from benchmarks.gpu.measurement import Setup, Speed, Speeds
from benchmarks.gpu.traffic import Traffic
from shoal.cli.commands.bench import load
from shoal.process.cores import usable_cores
from tests.harness import Cluster, is_serving

_START_SECONDS = 1800
_PROGRESS_SECONDS = 20
_QUIET = {"log_level": "warning"}


def measure_cluster(setup: Setup) -> Speeds:
    worker = {"threads": usable_cores()} | setup.worker
    # With a variable of their own, the services start from nothing, as they do for a user.
    options = {"worker": worker, "scheduler": _QUIET, "tokenizer": _QUIET, "env": {"HF_HUB_OFFLINE": "1"}}
    # Closing prints the logs, which have been shown by then.
    with redirect_stderr(StringIO()), closing(Cluster(setup.folder, setup.folder, **options)) as cluster:
        logs = _Logs(cluster)
        try:
            _wait_until_ready(cluster, logs)
            for traffic in setup.traffic:
                yield _describe(asyncio.run(_send(cluster, traffic, logs)))
        finally:
            logs.show()


class _Logs:
    def __init__(self, cluster: Cluster) -> None:
        self._shown = dict.fromkeys(cluster.services, 0)

    def show(self) -> None:
        """The lines that are new."""
        for service, shown in self._shown.items():
            lines = service.log.splitlines()
            for line in lines[shown:]:
                print(f"    {line}")
            self._shown[service] = len(lines)


def _wait_until_ready(cluster: Cluster, logs: _Logs) -> None:
    """A first start on a card, which compiles and tunes, takes longer than the harness would wait."""
    began = time.monotonic()
    while not is_serving(cluster.address, "shoal.v1.InferenceService"):
        logs.show()
        if ended := [each.kind for each in cluster.services if each.process.poll() is not None]:
            raise RuntimeError(f"the {ended[0]} has ended")
        if time.monotonic() - began > _START_SECONDS:
            raise TimeoutError(f"the cluster is not ready after {_START_SECONDS} s")
        time.sleep(0.5)
    (worker,) = cluster.wait_ready().status().workers
    logs.show()
    seconds = time.monotonic() - began
    print(f"  ready in {seconds:.0f} s: {worker.device}, {worker.kv_capacity_tokens:,} tokens of KV cache")


async def _send(cluster: Cluster, traffic: Traffic, logs: _Logs) -> dict:
    async with load.connect(cluster.address, key=None, model=None, timeout=3600) as target:
        await load.warm_up(target)
        made, sending = cluster.tokens_made(), asyncio.create_task(load.measure(target, traffic, seed=0))
        while not (await asyncio.wait([sending], timeout=_PROGRESS_SECONDS))[0]:
            logs.show()
            if any(each.process.poll() is not None for each in cluster.services):
                sending.cancel()  # The requests would wait for another worker until their timeout.
                raise RuntimeError(f"a service has ended during {traffic.name}")
            before, made = made, await asyncio.to_thread(cluster.tokens_made)
            print(f"    {traffic.name}: {(made - before) / _PROGRESS_SECONDS:,.0f} tokens/s just now")
    if (report := sending.result())["failed"]:
        raise RuntimeError(f"requests of {traffic.name} failed: {report['errors']}")
    return report


def _describe(report: dict) -> Speed:
    first, later = report["first_token_seconds"], report["per_token_seconds"]
    print(
        f"  {report['workload']}: {report['output_tokens_per_second']:,.1f} tokens/s,"
        f" {report['requests']:,} requests in {report['seconds']:.1f} s,"
        f" {report['cached_tokens'] / report['input_tokens']:.0%} of the prompts cached\n"
        f"    median and p99: {first['p50']:.3f} and {first['p99']:.3f} s to the first token,"
        f" {later['p50'] * 1e3:.1f} and {later['p99'] * 1e3:.1f} ms for each later one"
    )
    return Speed(report["output_tokens_per_second"], later["p50"])
