"""Compares a running Shoal with running OpenAI-style peers that serve the same model.

    python -m benchmarks.against_peer http://127.0.0.1:8000 http://127.0.0.1:8080 --rounds 5

All get the same new prompts in each round, and take turns at going first, so that a machine whose
speed drifts favours none. The ratio is to the fastest peer. A workload with one token of output
measures prefill, so its rate counts the prompt's tokens.
"""

import argparse
import asyncio
import random
import statistics
import sys
from contextlib import AsyncExitStack

from shoal.cli.commands.bench import load
from shoal.cli.commands.bench.replays import Prompts, read_prompts
from shoal.cli.commands.bench.workloads import WORKLOADS, Workload
from shoal.cli.output.terminal import CommandError, note, print_table
from shoal.client import ShoalError


async def compare(shoal: load.Target, peers: list[load.Target], workload: Workload, rounds: int) -> list[str]:
    servers, names = [shoal, *peers], ["shoal", *(f"peer {number + 1}" for number in range(len(peers)))]
    rates: list[list[float]] = []  # [rounds, servers]
    repeats = 0
    while (number := len(rates)) < rounds:
        seed, order = random.getrandbits(64), [(number + at) % len(servers) for at in range(len(servers))]
        reports = {at: await load.measure(servers[at], workload, seed) for at in order}
        if any(report["failed"] for report in reports.values()):
            # llama.cpp fails a request whose random prompt draws broken UTF-8, which would flatter Shoal.
            if reports[0]["failed"] or (repeats := repeats + 1) > 2 * rounds:
                raise CommandError(f"requests of {workload.name} failed, as noted above")
            note(f"{workload.name}: a peer failed a request, so the round is repeated with new prompts")
            continue
        rates.append([rate_of(reports[at], workload) for at in range(len(servers))])
        for at, name in enumerate(names):
            counts = "{output_tokens} out, {input_tokens} in, {cached_tokens} cached".format(**reports[at])
            note(f"{workload.name}, round {number + 1}, {name}: {rates[-1][at]:.1f} tokens/s ({counts})")
    medians = [statistics.median(each) for each in zip(*rates, strict=True)]
    fastest = max(range(1, len(servers)), key=medians.__getitem__)
    ratios = [each[0] / each[fastest] for each in rates]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return [
        workload.name,
        *(f"{each:.1f}" for each in medians),
        f"{medians[0] / medians[fastest]:.2f}",
        spread,
    ]


def rate_of(report: dict[str, float], workload: Workload) -> float:
    rate = report["output_tokens_per_second"]
    return rate * workload.input_tokens if workload.output_tokens == 1 else rate


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shoal", help="Shoal's gRPC address, or its URL")
    parser.add_argument("peers", nargs="+", help="each peer's URL")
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

    async with AsyncExitStack() as stack:
        shoal, *peers = servers = [
            await stack.enter_async_context(load.connect(address, key=None, model=None, timeout=600))
            for address in (arguments.shoal, *arguments.peers)
        ]
        for server in servers:
            await load.warm_up(server)
        rows = [
            await compare(shoal, peers, workload, arguments.rounds)
            for workload in workloads or map(WORKLOADS.get, ("single", "batch", "prefix"))
        ]
    print(f"Tokens/s, medians of {arguments.rounds} rounds")
    print_table(["workload", "shoal", *arguments.peers, "ratio", "ratio by round"], rows)


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except (CommandError, ShoalError) as error:
        sys.exit(f"error: {error}")
