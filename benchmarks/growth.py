"""How a cluster bears a long prompt, and ten times the usual context or streams.

python -m benchmarks.growth [--model NAME_OR_FOLDER]
"""

import argparse
import asyncio
import itertools
import random
import time

from benchmarks.clusters import resident_megabytes, running_cluster, send_workload, worker_settings
from shoal.cli.commands.bench.workloads import Workload
from shoal.client import AsyncClient
from tests.real_model import REAL_MODEL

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


def time_and_memory(model: str, streams: int, tokens_in: int, out: int) -> None:
    workload = Workload(
        name="", requests=streams, concurrency=None, input_tokens=tokens_in, output_tokens=out
    )
    worker = worker_settings(max_running=320, max_step_tokens=max(256, streams))
    with running_cluster(model, worker=worker) as cluster:
        before = resident_megabytes(cluster)
        report = asyncio.run(send_workload(cluster, workload))
        sizes = zip(cluster.services, before, resident_megabytes(cluster), strict=True)
    grown = ", ".join(f"{service.kind} {after - at_first:+.0f}" for service, at_first, after in sizes)
    first, later = (report[f"{each}_token_seconds"]["p50"] for each in ("first", "per"))
    print(
        f"{streams} at once, {tokens_in} in, {out} out: {report['seconds']:.1f} s;"
        f" first token {first:.2f} s, later ones {later * 1e3:.1f} ms; MB: {grown}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=REAL_MODEL)
    model = parser.parse_args().model
    with running_cluster(model, worker=worker_settings(speculative_tokens=7)) as cluster:
        for _ in range(3):
            asyncio.run(gaps_during_prefill(cluster.address))
    for shape in SHAPES:
        time_and_memory(model, *shape)


if __name__ == "__main__":
    main()
