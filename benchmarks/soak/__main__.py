"""Sends a seeded mix of requests over all the features to a cluster of tiny models, and looks for leaks.

python -m benchmarks.soak [--requests N]

It needs Linux. After each tenth of the requests the callers stop, and every service is sampled.
The exit status is 1 if any of these is found:

- A request ends in a way that its caller did not ask for, or a control call fails.
- A repeated request gets another answer, streamed or not, while its model's name means the same weights.
- After any tenth, a request, a queue, a page, a slot or a memory budget is still in use.
- A worker is lost, or a service logs a traceback or does not stop cleanly.
- In a run of 10,000 requests or more, something that the mix should cause never happens, such as a move.
- A service's memory, file descriptors or threads are not flat. The first three tenths are the warm-up.
  The straight line that fits the later samples may rise by `resources.ALLOWED_RISE`.

A run of under 25,000 requests may end its warm-up too soon, and show a rise that is no leak.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stderr, suppress
from io import StringIO
from pathlib import Path

import uvloop

from benchmarks.machine import describe_machine
from benchmarks.soak import resources
from benchmarks.soak.cluster import load_customers, start_cluster
from benchmarks.soak.control import Control
from benchmarks.soak.emptiness import leftovers, scrape
from benchmarks.soak.traffic import Traffic
from shoal.client import AsyncAdmin
from tests.harness import Cluster

MAX_PROBLEMS_SHOWN = 20
ENOUGH_FOR_EVERYTHING = 10_000  # requests; in a longer run, each of these counts must be above 0
COUNTERS = {
    "generated tokens": ("shoal_generated_tokens_total", {}),
    "cached prompt tokens": ("shoal_cached_prompt_tokens_total", {}),
    "pooled inputs": ("shoal_pooled_inputs_total", {}),
    "steps": ("shoal_steps_total", {}),
    "preemptions": ("shoal_preemptions_total", {}),
    "moves": ("shoal_requests_moved_total", {}),
    "adapter swaps": ("shoal_adapter_swaps_total", {}),
    "tool calls": ("shoal_tool_calls_total", {}),
    "guesses of the draft": ("shoal_guesses_total", {"proposer": "draft"}),
    "accepted guesses of the draft": ("shoal_accepted_guesses_total", {"proposer": "draft"}),
}


async def soak(cluster: Cluster, requests: int, concurrency: int, seed: int) -> list[str]:
    """Prints what it measures, and returns the problems."""
    async with AsyncAdmin(cluster.admin_address) as admin:
        control = Control(admin, cluster.folder)
        await control.prepare()
        traffic, samples, left = Traffic(cluster, control, seed, requests), [], []
        began, cpu_before = time.monotonic(), _cpu_seconds(cluster)
        for tenth in range(1, 11):
            sent = requests * tenth // 10
            await traffic.send(range(requests * (tenth - 1) // 10, sent), concurrency)
            left += [f"after {sent:,} requests, {each}" for each in leftovers(cluster)]
            samples.append(resources.sample(cluster))
            problems = len(traffic.problems) + len(left)
            print(f"{sent:,} requests in {time.monotonic() - began:.0f} s, {problems} problems", flush=True)

    cpu = {
        name: (seconds - cpu_before[name]) / requests * 1e3 for name, seconds in _cpu_seconds(cluster).items()
    }
    _print_counts(f"CPU time for each request, {sum(cpu.values()):.1f} ms", cpu, ".2f")
    _print_counts("Features", dict(sorted(traffic.features.items())))
    _print_counts(
        "Outcomes", traffic.outcomes | Counter({"compared with an earlier answer": traffic.compared})
    )
    _print_counts("Control actions", control.taken)
    counts = _read_counters(cluster)
    _print_counts("The services' counts", counts)
    _print_samples(samples)
    problems = resources.growth(samples) + left + traffic.problems
    if requests >= ENOUGH_FOR_EVERYTHING:
        counts |= {
            f"requests {name}": traffic.outcomes[name] for name in ("cancelled", "timed out", "aborted")
        }
        problems += [f"the mix led to no {name}" for name, count in counts.items() if not count]
    return problems


def _read_counters(cluster: Cluster) -> dict[str, float]:
    series = [each for _, each in scrape(cluster)]
    return {
        title: sum(
            each.value for each in series if each.name == name and labels.items() <= each.labels.items()
        )
        for title, (name, labels) in COUNTERS.items()
    }


def _cpu_seconds(cluster: Cluster) -> dict[str, float]:
    return resources.cpu_seconds(cluster) | {"callers": time.process_time()}


def _print_counts(title: str, counts: dict[str, float], style: str = ",.0f") -> None:
    print(f"\n{title}:", "; ".join(f"{name} {count:{style}}" for name, count in counts.items()))


def _print_samples(samples: list[dict[str, resources.Held]]) -> None:
    for quantity, allowed in resources.ALLOWED_RISE._asdict().items():
        print(
            f"\n{quantity.replace('_', ' ').capitalize()} after each tenth, and the rise (at most {allowed})"
        )
        for service, tenths in resources.series(samples, quantity).items():
            if any(tenths):
                values = "".join(f"{round(each, 1):7}" for each in tenths)
                print(f"  {service:12}{values}  {resources.rise(tenths):+6.1f}")


def stop(cluster: Cluster) -> list[str]:
    """Stops the services as an operator would, so that the workers delete their copies of adapters."""
    problems = [line for line in cluster.scheduler.log.splitlines() if "was lost" in line]
    for services in ([cluster.tokenizer, *cluster.workers.values()], [cluster.scheduler]):
        for each in services:
            each.terminate()
        problems += [
            f"{resources.name_of(each)} did not stop cleanly" for each in services if each.exit_code()
        ]
    for service in cluster.services:
        if (start := service.log.find("Traceback")) >= 0:
            problems.append(f"{resources.name_of(service)} logged: {service.log[start : start + 3000]}")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--concurrency", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder, in which the models and the logs stay")
    arguments = parser.parse_args()
    if arguments.requests < 10 or arguments.concurrency < 1:
        parser.error("--requests must be at least 10, and --concurrency at least 1")
    if arguments.keep and arguments.keep.exists():
        parser.error(f"--keep {arguments.keep}: it exists already")
    print(describe_machine(), flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        cluster = start_cluster(Path(arguments.keep or temporary).resolve())
        try:
            load_customers(cluster.wait_ready())
            problems = uvloop.run(soak(cluster, arguments.requests, arguments.concurrency, arguments.seed))
            problems = stop(cluster) + problems
        finally:
            # Closing prints every log, and asserts that none has a traceback, which `stop` has reported.
            with redirect_stderr(StringIO()), suppress(AssertionError):
                cluster.close()
    if problems:
        sys.exit("\n".join([f"\n{len(problems):,} problems:", *problems[:MAX_PROBLEMS_SHOWN]]))
    print("\nMemory is flat, the cluster is empty, and every request ended as it should.")


if __name__ == "__main__":
    main()
