"""Compares a running Shoal with a running OpenAI-style peer that serves the same model.

    python benchmarks/against_peer.py http://127.0.0.1:8000 http://127.0.0.1:8080 --rounds 5

Both get the same new prompts in each round, and take turns at going first, so that a machine whose
speed drifts favours neither.
"""

import argparse
import asyncio
import random
import statistics
import sys

from shoal.cli.commands.bench import load
from shoal.cli.commands.bench.replays import Prompts, read_prompts
from shoal.cli.commands.bench.workloads import WORKLOADS, Workload
from shoal.cli.output.terminal import CommandError, note, print_table
from shoal.client import ShoalError


async def compare(servers: dict[str, load.Target], workload: Workload, rounds: int) -> list[str]:
    rates: dict[str, list[float]] = {name: [] for name in servers}
    repeats = 0
    while (number := len(rates["shoal"])) < rounds:
        seed, order = random.getrandbits(64), sorted(servers, reverse=number % 2 == 0)
        reports = {name: await load.measure(servers[name], workload, seed) for name in order}
        if reports["shoal"]["failed"] or reports["peer"]["failed"]:
            # llama.cpp fails a request whose random prompt draws broken UTF-8, which would flatter Shoal.
            if reports["shoal"]["failed"] or (repeats := repeats + 1) > 2 * rounds:
                raise CommandError(f"requests of {workload.name} failed, as noted above")
            note(f"{workload.name}: the peer failed a request, so the round is repeated with new prompts")
            continue
        for name, report in reports.items():
            rates[name].append(report["output_tokens_per_second"])
            counts = "{output_tokens} out, {input_tokens} in, {cached_tokens} cached".format(**report)
            note(f"{workload.name}, round {number + 1}, {name}: {rates[name][-1]:.1f} tokens/s ({counts})")
    ours, theirs = statistics.median(rates["shoal"]), statistics.median(rates["peer"])
    ratios = [a / b for a, b in zip(rates["shoal"], rates["peer"], strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return [workload.name, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}", spread]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shoal", help="Shoal's gRPC address, or its URL")
    parser.add_argument("peer", help="the peer's URL")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--workload", action="append", choices=WORKLOADS, help="default: single, batch, prefix"
    )
    sizes = ("REQUESTS", "AT_ONCE", "IN", "OUT")
    parser.add_argument(
        "--shape", action="append", nargs=4, type=int, metavar=sizes, help="a custom workload"
    )
    parser.add_argument("--prompts", help="a file as for shoal bench; they run 8 at once, to 64 tokens")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    workloads = [WORKLOADS[name] for name in arguments.workload or ()]
    for requests, at_once, tokens_in, out in arguments.shape or ():
        name = f"{at_once} at once, {tokens_in} in, {out} out"
        workloads.append(
            Workload(
                name=name, requests=requests, concurrency=at_once, input_tokens=tokens_in, output_tokens=out
            )
        )
    if arguments.prompts:
        prompts = read_prompts(arguments.prompts, None)
        workloads.append(Prompts(name="prompts", requests=len(prompts), concurrency=8, prompts=prompts))

    async with (
        load.connect(arguments.shoal, key=None, model=None, timeout=600) as shoal,
        load.connect(arguments.peer, key=None, model=None, timeout=600) as peer,
    ):
        await load.warm_up(shoal)
        await load.warm_up(peer)
        rows = [
            await compare({"shoal": shoal, "peer": peer}, workload, arguments.rounds)
            for workload in workloads or map(WORKLOADS.get, ("single", "batch", "prefix"))
        ]
    print(f"Output tokens/s, medians of {arguments.rounds} rounds")
    print_table(["workload", "shoal", "peer", "ratio", "ratio by round"], rows)


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except (CommandError, ShoalError) as error:
        sys.exit(f"error: {error}")
