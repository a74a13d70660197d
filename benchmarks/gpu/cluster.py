"""Measures a real cluster of one worker, over gRPC."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stderr
from dataclasses import replace
from io import StringIO
from itertools import cycle
from types import SimpleNamespace

from benchmarks.gpu.measurement import Setup, Speed, Speeds
from benchmarks.gpu.traffic import Traffic
from shoal.cli.commands.bench import load
from shoal.client import AsyncClient
from shoal.process.cores import usable_cores
from tests.adapters import make_adapter
from tests.harness import Cluster, is_serving

_START_SECONDS = 1800
_PROGRESS_SECONDS = 20
_QUIET = {"log_level": "warning"}
ADAPTER_RANK = 16
_TEXTS_IN_A_CALL, _CALLS_AT_ONCE = 64, 16


def measure_cluster(setup: Setup) -> Speeds:
    with _ready_cluster(setup) as (cluster, logs):
        for number in range(max(each.adapters for each in setup.traffic)):
            folder = setup.folder / f"adapter-{number}"
            make_adapter(folder, setup.folder, number, ADAPTER_RANK, strength=0.1, dtype="float16")
            cluster.admin.load_adapter(folder, folder.name)
        for traffic in setup.traffic:
            yield _describe(asyncio.run(_send(cluster, traffic, logs)))


def measure_embeddings(setup: Setup) -> Speeds:
    """In input tokens/s."""
    with _ready_cluster(setup) as (cluster, _):
        for traffic in setup.traffic:
            texts = setup.prompts(traffic)
            seconds = asyncio.run(_embed(cluster.address, texts))
            print(f"  {traffic.name}: {len(texts) / seconds:,.1f} texts/s, {len(texts):,} in {seconds:.1f} s")
            yield Speed(sum(map(len, texts)) / seconds)


@contextmanager
def _ready_cluster(setup: Setup) -> Iterator[tuple[Cluster, "_Logs"]]:
    worker = {"threads": usable_cores()} | setup.worker
    # With a variable of their own, the services start from nothing, as they do for a user.
    options = {"worker": worker, "scheduler": _QUIET, "tokenizer": _QUIET, "env": {"HF_HUB_OFFLINE": "1"}}
    # Closing prints the logs, which have been shown by then.
    with redirect_stderr(StringIO()), closing(Cluster(setup.folder, setup.folder, **options)) as cluster:
        logs = _Logs(cluster)
        try:
            _wait_until_ready(cluster, logs)
            yield cluster, logs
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
        if traffic.adapters:
            target = await _taking_turns(target, traffic.adapters)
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


async def _taking_turns(target: load.GrpcTarget, adapters: int) -> SimpleNamespace:
    """A target that sends each request to the next adapter. Every adapter is in a slot when this returns."""
    targets = [replace(target, model=f"adapter-{number}") for number in range(adapters)]
    for each in targets:
        await load.warm_up(each)
    turns = cycle(targets)
    return SimpleNamespace(vocab_size=target.vocab_size, ask=lambda *request: next(turns).ask(*request))


async def _embed(address: str, texts: list[list[int]]) -> float:
    """Gives the seconds that it took."""
    calls = (texts[at : at + _TEXTS_IN_A_CALL] for at in range(0, len(texts), _TEXTS_IN_A_CALL))

    async def send_in_turn() -> None:
        for call in calls:
            await client.embed(call)

    async with AsyncClient(address, timeout=3600) as client:
        await client.embed(texts[:1])
        began = time.perf_counter()
        await asyncio.gather(*(send_in_turn() for _ in range(_CALLS_AT_ONCE)))
        return time.perf_counter() - began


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
