"""Each rank's memory, the answers, idle CPU, and how soon a lost rank ends its worker.

    python -m benchmarks.tensor_parallel [--model NAME_OR_FOLDER | --random] [RANKS ...]

Weight memory is what a rank's resident set loses in ReleaseMemory. It is measured on the reference back end,
before any request has touched the KV cache. Answers are compared with those of the first case.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import psutil
import torch

from benchmarks.clusters import cpu_seconds, running_cluster
from shoal.checkpoint import hub
from tests.checkpoints import make_checkpoint
from tests.cli.processes import gone
from tests.harness import Cluster, wait_until
from tests.real_model import REAL_MODEL

QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about fish.",
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
]


def random_checkpoint(folder: Path) -> Path:
    """252 MB. The real model's nine heads allow neither two ranks nor four."""
    sizes = {"vocab_size": 49152, "hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 8}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
    make_checkpoint(folder, dtype=torch.bfloat16, **sizes, **heads)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hub.fetch(REAL_MODEL, weights=False) / name, folder / name)
    return folder


def weight_megabytes(cluster: Cluster, ranks: list[psutil.Process]) -> list[int]:
    loaded = [each.memory_info().rss for each in ranks]
    cluster.admin.pause()
    assert cluster.admin.release_memory().success
    freed = [round((was - each.memory_info().rss) / 1e6) for was, each in zip(loaded, ranks, strict=True)]
    assert cluster.admin.resume().success
    return freed


def idle_share(ranks: list[psutil.Process], seconds: float) -> float:
    before = [cpu_seconds(each) for each in ranks]
    time.sleep(seconds)
    return max(cpu_seconds(each) - was for was, each in zip(before, ranks, strict=True)) / seconds


def measure(cluster: Cluster, count: int, options: argparse.Namespace) -> list[tuple[int, ...]]:
    worker = cluster.add_worker(tensor_parallel=count, backend="reference", threads=count)
    cluster.wait_ready()
    leader = psutil.Process(worker.process.pid)
    ranks = [leader, *leader.children()]
    print(f"{count} rank(s)\n  weights of each, in MB: {weight_megabytes(cluster, ranks)}")
    chats = [[{"role": "user", "content": each}] for each in QUESTIONS]
    futures = [cluster.client.submit(each, max_tokens=options.tokens, temperature=0) for each in chats]
    answers = [each.result().token_ids for each in futures]
    print(f"  idle: at most {idle_share(ranks, options.idle):.1%} of a core each")
    began = time.monotonic()
    getattr(ranks[-1], options.fault if count > 1 else "kill")()
    wait_until(lambda: gone(ranks) and not cluster.status().workers)
    if count > 1:
        print(f"  {options.fault} of the last: all gone, and noticed, in {time.monotonic() - began:.2f} s")
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ranks", nargs="*", type=int, default=[1, 3])
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--random", action="store_true", help="a random model, for 2 and 4 ranks")
    parser.add_argument("--fault", choices=("kill", "suspend"), default="kill")
    parser.add_argument("--tokens", type=int, default=32, help="in each answer")
    parser.add_argument("--idle", type=float, default=5, help="seconds")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        model = random_checkpoint(Path(name, "model")) if options.random else options.model
        first = None
        with running_cluster(model, workers=0) as cluster:
            for count in options.ranks:
                answers = measure(cluster, count, options)
                if first:
                    same = sum(one == other for one, other in zip(answers, first, strict=True))
                    print(f"  {same} of {len(first)} answers are the same ({sum(map(len, first))} tokens)")
                first = first or answers


if __name__ == "__main__":
    main()
