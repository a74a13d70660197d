"""Measures block diffusion through real clusters: accuracy, the folded commit, and the two ways to schedule.

    python -m benchmarks.diffusion

For the schedules, 16 streams share a fixed list of requests. Half are easy, with about one pass per block.
Half are hard: at threshold 1, each pass fills one position. The worker has one thread.
The table gives the median latency of each half, the p95 of all, and the worker's steps and CPU time.
"""

import argparse
import json
import random
import re
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import psutil

from benchmarks.clusters import cpu_seconds, running_cluster
from scripts.train_tiny_diffusion import BLOCK, FOLDER, draw_case
from shoal.client import Generation
from tests.harness import Cluster, free_address

STREAMS = 16
_WIDE = {
    "hidden_size": 512,
    "num_attention_heads": 8,
    "head_dim": 64,
    "num_hidden_layers": 6,
    "dtype": "bfloat16",
}
_MOE = {"architectures": ["SDARMoeForCausalLM"], "model_type": "sdar_moe", "num_experts": 64}
RANDOM_MODELS = {
    "dense, 17M": _WIDE | {"intermediate_size": 1408},
    "64 experts, 155M": _WIDE | _MOE | {"num_experts_per_tok": 4, "moe_intermediate_size": 256},
}


def serving(model: Path, **worker: Any) -> AbstractContextManager[Cluster]:
    return running_cluster(model, worker={"metrics_listen": free_address(), **worker})


def swap_worker(cluster: Cluster, **settings: Any) -> None:
    for worker in cluster.workers.values():
        worker.kill()
    cluster.wait_ready(0).add_worker(**settings)
    cluster.wait_ready(1)


def run(cluster: Cluster, requests: list[dict[str, Any]]) -> tuple[list[Generation], list[float], float]:
    """The answers, the seconds that each took, and the seconds that all took."""

    def timed(request: dict[str, Any]) -> tuple[Generation, float]:
        began = time.perf_counter()
        return cluster.client.generate(**request), time.perf_counter() - began

    with ThreadPoolExecutor(STREAMS) as streams:
        began = time.perf_counter()
        answers, seconds = zip(*streams.map(timed, requests), strict=True)
        return list(answers), list(seconds), time.perf_counter() - began


def steps_and_cpu_seconds(cluster: Cluster) -> tuple[float, float]:
    """Of its latest worker, so far."""
    *_, worker = cluster.workers.values()
    with build_opener(ProxyHandler({})).open(f"http://{worker.settings['metrics_listen']}/metrics") as page:
        [steps] = re.findall(r"^shoal_steps_total\S* (\S+)", page.read().decode(), re.MULTILINE)
    return float(steps), cpu_seconds(psutil.Process(worker.process.pid))


def compare_commits(cluster: Cluster, cases: list[tuple[str, str]]) -> None:
    requests = [{"prompt": f"{question}=", "max_tokens": 16} for question, _ in cases]
    folded = run(cluster, requests)[0]
    swap_worker(cluster, module="benchmarks.diffusion")
    apart = run(cluster, requests)[0]
    assert [each.token_ids for each in folded] == [each.token_ids for each in apart]
    right = sum(each.text == answer for each, (_, answer) in zip(folded, cases, strict=True))
    tokens = sum(each.usage.completion_tokens for each in folded)
    blocks = sum(-(-(each.usage.prompt_tokens % BLOCK + len(each.token_ids)) // BLOCK) for each in folded)
    few, many = (sum(each.usage.decode_passes for each in answers) for answers in (folded, apart))
    print(f"{right:,} of {len(cases):,} unseen cases right: {tokens:,} tokens in {blocks:,} blocks")
    print(f"commits folded in:   {few:,} passes, {tokens / few:.2f} tokens per pass")
    print(f"commits on their own: {many:,} passes, {tokens / many:.2f} tokens per pass")
    committed = blocks - len(cases)
    print(
        f"saved: {many - few:,} passes for {committed:,} committed blocks; a request's last has no commit\n"
    )


def compare_schedules(name: str, cluster: Cluster, requests: list[dict[str, Any]]) -> None:
    rng = random.Random(2)
    hard = rng.sample([False, True], counts=[len(requests) // 2] * 2, k=len(requests))
    requests = [
        each | ({"diffusion_threshold": 1} if slow else {}) for each, slow in zip(requests, hard, strict=True)
    ]
    texts = []
    for mode in ("first done", "synchronous"):
        if texts:
            swap_worker(cluster, diffusion_synchronous=True)
        steps_before, cpu_before = steps_and_cpu_seconds(cluster)
        answers, seconds, total = run(cluster, requests)
        steps, cpu = steps_and_cpu_seconds(cluster)
        texts.append([each.token_ids for each in answers])
        by_kind = [
            [each for each, slow in zip(seconds, hard, strict=True) if slow == kind] for kind in (0, 1)
        ]
        figures = [*map(statistics.median, by_kind), statistics.quantiles(seconds, n=20)[-1]]
        milliseconds = "".join(f"{each * 1000:9,.0f}" for each in figures)
        cost = f"{steps - steps_before:9,.0f}{cpu - cpu_before:9.1f}"
        print(f"{name:18}{mode:13}{sum(map(len, texts[-1])) / total:9,.0f}{milliseconds}{cost}", flush=True)
    assert texts[0] == texts[1], "the two modes gave different tokens"


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    rng = random.Random(1)
    cases = [draw_case(rng, unseen=True) for _ in range(1000)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with serving(FOLDER) as cluster:
            compare_commits(cluster, cases)
            swap_worker(cluster)
            print(f"{'model':18}{'schedule':13} tokens/s  easy ms  hard ms   p95 ms    steps    CPU s")
            compare_schedules("trained, 0.14M", cluster, [{"prompt": f"{each}="} for each, _ in cases])
        for label, changes in RANDOM_MODELS.items():
            model = shutil.copytree(FOLDER, folder / label, ignore=shutil.ignore_patterns("*.safetensors"))
            config = json.loads((model / "config.json").read_text())
            (model / "config.json").write_text(json.dumps(config | changes))
            options = {"max_tokens": 4 * BLOCK, "ignore_eos": True, "diffusion_threshold": 0}
            requests = [{"prompt": rng.choices(range(256), k=BLOCK), **options} for _ in range(128)]
            with serving(model, random_weights=True) as cluster:
                compare_schedules(label, cluster, requests)


def serve_with_commits_apart() -> None:
    """`shoal worker`, but each commit takes a pass of its own."""
    from shoal.cli.main import main as command
    from shoal.worker.engine.diffusion import Diffusion

    fit = Diffusion.fit

    def unfolded(self: Diffusion, sequence: Any, budget: int) -> int:
        if sequence.made and self.gap(sequence) == 2 * BLOCK:
            sequence.unreported_passes += 1
            return BLOCK
        return fit(self, sequence, budget)

    Diffusion.fit = unfolded
    command()


if __name__ == "__main__":
    if sys.argv[1:] == ["worker"]:  # as `compare_commits` has the cluster run this module
        serve_with_commits_apart()
    else:
        main()
