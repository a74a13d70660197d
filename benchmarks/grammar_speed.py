"""Measures what grammars cost a running Shoal.

    python -m benchmarks.grammar_speed [--address 127.0.0.1:50051] [--rounds 5]

First, streams under a JSON schema against as many free ones. Then one free stream alone, against
the same while new slow grammars compile all the time. The two sides take turns at going first.
"""

import argparse
import asyncio
import itertools
import secrets
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from shoal.client import AsyncClient, ShoalError

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "city": {"type": "string"},
        "member": {"type": "boolean"},
    },
    "required": ["name", "age", "city", "member"],
    "additionalProperties": False,
}
# Too long to finish, so that both sides make the same number of tokens.
PEOPLE = {"type": "array", "items": PERSON, "minItems": 1000}
CHAT = [{"role": "user", "content": "List some people, with name, age and city, as JSON."}]


class Pace(NamedTuple):
    tokens_per_second: float
    longest_gap: float


async def run_streams(client: AsyncClient, streams: int, tokens: int, **options: Any) -> Pace:
    async def longest_gap(seed: int) -> float:
        stream = client.stream(CHAT, max_tokens=tokens, temperature=0.7, seed=seed, **options)
        times = [time.perf_counter() async for _ in stream]
        if (await stream.result()).usage.completion_tokens != tokens:
            sys.exit("error: a stream ended early; lower --tokens")
        return max((b - a for a, b in itertools.pairwise(times)), default=0.0)

    began = time.perf_counter()
    gaps = await asyncio.gather(*map(longest_gap, range(streams)))
    return Pace(streams * tokens / (time.perf_counter() - began), max(gaps))


def slow_schema() -> dict[str, Any]:
    """New each time. Every two alternatives are compared, to show that they cannot overlap."""
    salt = secrets.token_hex(2)
    return {"oneOf": [{"const": f"{salt}{number}"} for number in range(12_000)]}


async def beside_compiles(client: AsyncClient, tokens: int) -> Pace:
    async def compile_for_ever() -> None:
        while True:
            await client.generate(CHAT, json_schema=slow_schema(), max_tokens=1)

    compiles = [asyncio.create_task(compile_for_ever()) for _ in range(2)]
    try:
        return await run_streams(client, 1, tokens, ignore_eos=True)
    finally:
        for task in compiles:
            if not task.cancel():
                task.result()
        await asyncio.wait(compiles)


async def compare(sides: dict[str, Callable[[], Awaitable[Pace]]], rounds: int) -> None:
    paces: dict[str, list[Pace]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in sorted(sides, reverse=number % 2 == 1):
            paces[name].append(await sides[name]())
    for name, measured in paces.items():
        rate = statistics.median(pace.tokens_per_second for pace in measured)
        gap = max(pace.longest_gap for pace in measured)
        print(f"{name:32} {rate:7.1f} tokens/s, longest gap {gap * 1000:.0f} ms")
    ratios = [b.tokens_per_second / a.tokens_per_second for a, b in zip(*paces.values(), strict=True)]
    print(f"{'ratio':32} {statistics.median(ratios):7.2f} ({min(ratios):.2f} to {max(ratios):.2f})\n")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--address")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    rounds, streams, tokens = arguments.rounds, arguments.streams, arguments.tokens
    if min(rounds, streams, tokens) < 1:
        parser.error("--rounds, --streams and --tokens must be at least 1")

    async with AsyncClient(arguments.address) as client:
        await run_streams(client, streams, 4, json_schema=PEOPLE)
        began = time.perf_counter()
        await client.generate(CHAT, json_schema=slow_schema(), max_tokens=1)
        print(
            f"A slow grammar takes {time.perf_counter() - began:.1f} s alone. Medians of {rounds} rounds:\n"
        )
        masks = {
            f"{streams} free streams": lambda: run_streams(client, streams, tokens, ignore_eos=True),
            f"{streams} constrained streams": lambda: run_streams(
                client, streams, tokens, json_schema=PEOPLE
            ),
        }
        await compare(masks, rounds)
        compiles = {
            "1 stream alone": lambda: run_streams(client, 1, 2 * tokens, ignore_eos=True),
            "1 stream beside slow compiles": lambda: beside_compiles(client, 2 * tokens),
        }
        await compare(compiles, rounds)


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except ShoalError as error:
        sys.exit(f"error: {error}")
