"""What LoRA adapters cost, through a cluster.

python -m benchmarks.adapters

32 streams run on the base model, and then on 32 different adapters of rank 16, in turns. Then 200 adapters
are served through 8 slots. The adapters have random weights, and take 4 GB in the temporary folder.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.clusters import running_cluster, worker_settings
from benchmarks.machine import describe_machine
from shoal.checkpoint import hub
from shoal.cli.commands.bench.workloads import WORKLOADS, ordinary_ids
from shoal.client import AsyncClient
from tests.adapters import make_adapter
from tests.real_model import REAL_MODEL

RANK, BATCH = 16, WORKLOADS["batch"]
# For each kind of adapter, the layers that it changes (None for all linear ones), and its float type.
KINDS = {
    "all linear layers, float32": (None, np.float32),
    "all linear layers, float16": (None, np.float16),
    "q_proj and v_proj, float32": (["q_proj", "v_proj"], np.float32),
}
MANY_ADAPTERS, FEW_SLOTS = 200, 8


def load_adapters(cluster, base: Path, kind: str, count: int) -> list[str]:
    targets, dtype = KINDS[kind]
    names = [f"kind{list(KINDS).index(kind)}-{number}" for number in range(count)]
    with tempfile.TemporaryDirectory() as folder:  # Workers keep copies, so one folder serves for all.
        for seed, name in enumerate(names):
            make_adapter(Path(folder), base, seed, RANK, targets, strength=0.1, dtype=dtype)
            cluster.admin.load_adapter(folder, name)
    return names


async def rate(address: str, models: Sequence[str | None], output_tokens: int) -> float:
    """Output tokens a second, with one request for each model. The prompts are new, so none is cached."""
    streams = asyncio.Semaphore(BATCH.concurrency)
    async with AsyncClient(address) as client:
        ids = ordinary_ids((await client.get_model()).vocab_size)

        async def ask(model: str | None) -> None:
            prompt = random.choices(ids, k=BATCH.input_tokens)
            async with streams:
                stream = client.stream(
                    prompt, model=model, max_tokens=output_tokens, temperature=0, ignore_eos=True
                )
                async for _ in stream:
                    pass
                assert (await stream.result()).usage.completion_tokens == output_tokens

        began = time.perf_counter()
        await asyncio.gather(*map(ask, models))
        return len(models) * output_tokens / (time.perf_counter() - began)


def against_base(base: Path, rounds: int, output_tokens: int, worker: dict[str, str]) -> None:
    count = BATCH.concurrency
    with running_cluster(base, worker=worker_settings(adapter_slots=count * len(KINDS), **worker)) as cluster:
        models = {"none": [None] * count} | {
            kind: load_adapters(cluster, base, kind, count) for kind in KINDS
        }
        rates = {kind: [] for kind in models}
        for _ in range(1 + rounds):  # The first round fills the slots.
            for kind, names in models.items():
                rates[kind].append(asyncio.run(rate(cluster.address, names, output_tokens)))
    print(f"{count} streams, {BATCH.input_tokens} tokens in and {output_tokens} out; medians of {rounds}\n")
    print(f"| {count} adapters of rank {RANK} | Tokens/s | Of the base model's | Range |\n|---|---|---|---|")
    for kind, own in rates.items():
        shares = np.divide(own, rates["none"])[1:]
        print(
            f"| {kind} | {statistics.median(own[1:]):.0f} | {np.median(shares):.0%}"
            f" | {shares.min():.0%} to {shares.max():.0%} |",
            flush=True,
        )


def through_few_slots(base: Path, output_tokens: int, worker: dict[str, str]) -> None:
    kind = next(iter(KINDS))
    with running_cluster(base, worker=worker_settings(adapter_slots=FEW_SLOTS, **worker)) as cluster:
        names = load_adapters(cluster, base, kind, MANY_ADAPTERS)
        swapped = asyncio.run(rate(cluster.address, names, output_tokens))
        # One request for each slot at a time, so that these steps have as many rows as those above.
        held = [asyncio.run(rate(cluster.address, names[:FEW_SLOTS], output_tokens)) for _ in range(4)]
    print(
        f"\n{MANY_ADAPTERS} adapters ({kind}) through {FEW_SLOTS} slots, one request each:"
        f" {swapped:.0f} tokens/s."
        f" {FEW_SLOTS} streams on adapters that stay in their slots: {statistics.median(held[1:]):.0f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output-tokens", type=int, default=BATCH.output_tokens)
    parser.add_argument("--quantize")
    arguments = parser.parse_args()
    print(f"{arguments.model} on {describe_machine()}", flush=True)
    folder = hub.fetch(arguments.model, weights=True)
    settings = {"quantize": arguments.quantize} if arguments.quantize else {}
    against_base(folder, arguments.rounds, arguments.output_tokens, settings)
    through_few_slots(folder, arguments.output_tokens, settings)


if __name__ == "__main__":
    main()
