"""What a second worker does for streams that are already running, and how rarely steady load moves any.

python -m benchmarks.rebalancing
"""

import argparse
import asyncio
import random
import statistics
import time
from typing import NamedTuple

from benchmarks.clusters import running_cluster
from shoal.client import AsyncClient, Generation
from tests.harness import Cluster
from tests.real_model import REAL_MODEL

STREAMS = 48
WORKER = {"kv_cache_tokens": 65_536}
WATCHED_SECONDS = 10  # after the second worker is ready


class Run(NamedTuple):
    seconds: float
    most_on_second_worker: int  # running streams, within WATCHED_SECONDS
    third_after: float | None  # seconds until it ran a third of the streams
    longest_pause: float  # of a stream, after that worker was ready
    answers: list[Generation]


async def scale_up(cluster: Cluster, tokens: int) -> Run:
    """The second worker is started once every stream has its first token."""
    begun, ready, pauses = asyncio.Semaphore(0), asyncio.Event(), [0.0]

    async def read(client: AsyncClient, number: int) -> Generation:
        question = [{"role": "user", "content": f"Tell story number {number} of the sea."}]
        stream = client.stream(
            question, max_tokens=tokens, ignore_eos=True, seed=number, temperature=0.8, logprobs=True
        )
        await anext(stream)
        begun.release()
        last = time.monotonic()
        async for _ in stream:
            before, last = last, time.monotonic()
            pauses.append((last - before) * ready.is_set())
        return await stream.result()

    async with AsyncClient(cluster.address, timeout=None) as client:
        began = time.monotonic()
        readers = [asyncio.create_task(read(client, number)) for number in range(STREAMS)]
        for _ in readers:
            await begun.acquire()
        cluster.add_worker()
        await asyncio.to_thread(cluster.wait_ready)
        ready.set()
        ready_at, most, third_after = time.monotonic(), 0, None
        while (waited := time.monotonic() - ready_at) < WATCHED_SECONDS:
            most = max(most, (await asyncio.to_thread(cluster.status)).workers[1].running_requests)
            if third_after is None and 3 * most >= STREAMS:
                third_after = waited
            await asyncio.sleep(0.25)
        answers = await asyncio.gather(*readers)
        return Run(time.monotonic() - began, most, third_after, max(pauses), answers)


def compare(model: str, tokens: int, rounds: int) -> None:
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(rounds):
        runs = {}
        for rebalance in seconds:
            with running_cluster(model, worker=WORKER, scheduler={"rebalance": rebalance}) as cluster:
                runs[rebalance] = run = asyncio.run(scale_up(cluster, tokens))
            seconds[rebalance].append(run.seconds)
            moves = [each.diagnostics.moves for each in run.answers]
            third = "never a third" if run.third_after is None else f"a third after {run.third_after:.1f} s"
            print(
                f"{'--rebalance' if rebalance else '--no-rebalance':14} {run.seconds:5.0f} s; the second"
                f" worker ran {run.most_on_second_worker} within {WATCHED_SECONDS} s ({third}); {sum(moves)}"
                f" moves, at most {max(moves)} for a stream; longest pause {run.longest_pause:.1f} s",
                flush=True,
            )
        pairs = zip(runs[True].answers, runs[False].answers, strict=True)
        same = sum(moved.completions == undisturbed.completions for moved, undisturbed in pairs)
        print(f"{same} of {STREAMS} answers equal the undisturbed ones, with their log-probabilities")
    with_moves, without = map(statistics.median, seconds.values())
    print(f"medians: {without:.0f} s / {with_moves:.0f} s = {without / with_moves:.2f}")


async def steady(cluster: Cluster, users: int, seconds: float) -> list[Generation]:
    """Each user shares a system prompt with the others, and asks again after a pause of about a second."""
    rng, answers, end = random.Random(users), [], time.monotonic() + seconds
    system = rng.choices(range(3, 40_000), k=64)

    async def ask(client: AsyncClient) -> None:
        while await asyncio.sleep(rng.expovariate(1), True) and time.monotonic() < end:
            prompt = system + rng.choices(range(3, 40_000), k=rng.randint(8, 64))
            answers.append(await client.generate(prompt, max_tokens=rng.randint(16, 128), ignore_eos=True))

    async with AsyncClient(cluster.address) as client:
        await asyncio.gather(*(ask(client) for _ in range(users)))
    return answers


def count_steady_moves(model: str, seconds: float) -> None:
    with running_cluster(model, 2, worker=WORKER) as cluster:
        for users in (8, 48):
            answers = asyncio.run(steady(cluster, users, seconds))
            moved = sum(each.diagnostics.moves > 0 for each in answers)
            print(
                f"{users} steady users on two workers: {moved} of {len(answers)} requests moved", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--tokens", type=int, default=1_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steady-seconds", type=float, default=120)
    arguments = parser.parse_args()
    if arguments.rounds:
        compare(arguments.model, arguments.tokens, arguments.rounds)
    if arguments.steady_seconds:
        count_steady_moves(arguments.model, arguments.steady_seconds)


if __name__ == "__main__":
    main()
