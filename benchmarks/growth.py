"""How a cluster bears a long prompt, and ten times the usual context or streams.

python -m benchmarks.growth [--model NAME_OR_FOLDER]
"""

import argparse
import asyncio
import itertools
import random
import time

import psutil

from benchmarks.local_cluster import started
from shoal.cli.commands.bench import load
from shoal.cli.commands.bench.workloads import Workload
from shoal.client import AsyncClient

# Streams at once, and tokens in and out.
SHAPES = [(1, 700, 64), (1, 7000, 64), (32, 32, 32), (320, 32, 32)]


async def gaps_during_prefill(address: str) -> None:
    async with AsyncClient(address) as client:
        streams = [client.stream("Once", max_tokens=4000, ignore_eos=True, seed=seed) for seed in range(4)]
        for stream in streams:
            await anext(stream)
        began = time.perf_counter()
        long = asyncio.ensure_future(
            client.generate(random.choices(range(2000, 20000), k=4000), max_tokens=1)
        )

        async def longest_gap(stream) -> float:
            times = [began]
            while not long.done():
                await anext(stream)
                times.append(time.perf_counter())
            await client.abort(stream.request_id)
            return max(b - a for a, b in itertools.pairwise(times))

        gap = max(await asyncio.gather(*map(longest_gap, streams)))
        await long
        seconds = time.perf_counter() - began
        print(f"4,000 tokens prefill in {seconds:.1f} s; 4 streams' longest gap is {gap:.2f} s")


async def run(address: str, streams: int, tokens_in: int, out: int) -> dict:
    workload = Workload(
        name="", requests=streams, concurrency=None, input_tokens=tokens_in, output_tokens=out
    )
    async with load.connect(address, key=None, model=None, timeout=600) as target:
        report = await load.measure(target, workload, random.getrandbits(64))
    assert not report["failed"], report["errors"]
    return report


def resident(cluster) -> dict[str, float]:
    return {each.kind: psutil.Process(each.process.pid).memory_info().rss / 1e6 for each in cluster.services}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with started(model, speculative_tokens=7) as (cluster, _):
        for _ in range(3):
            asyncio.run(gaps_during_prefill(cluster.address))
    for streams, tokens_in, out in SHAPES:
        with started(model, max_running=320, max_step_tokens=max(256, streams)) as (cluster, _):
            before = resident(cluster)
            report = asyncio.run(run(cluster.address, streams, tokens_in, out))
            first, later = (report[f"{each}_token_seconds"]["p50"] for each in ("first", "per"))
            grown = ", ".join(
                f"{kind} {size - before[kind]:+.0f}" for kind, size in resident(cluster).items()
            )
            print(
                f"{streams} at once, {tokens_in} in, {out} out: {report['seconds']:.1f} s;"
                f" first token {first:.2f} s, later ones {later * 1e3:.1f} ms; MB: {grown}",
                flush=True,
            )


if __name__ == "__main__":
    main()
