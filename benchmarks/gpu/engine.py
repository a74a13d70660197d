"""Measures a dense model's engine with no service around it: its use of the card, and its kernels' shares."""

import json
import time
from collections import Counter

from benchmarks.bare_engine import BareEngine
from benchmarks.gpu.measurement import Setup, Speed, Speeds
from benchmarks.gpu.traffic import Traffic
from shoal.common.settings import WorkerSettings


def measure_engine(setup: Setup) -> Speeds:
    bare = BareEngine(setup.folder, WorkerSettings(**setup.worker))
    counts = _count_work(bare.runner)
    print(f"  {bare.runner.description}, {bare.runner.cache_tokens:,} tokens of KV cache")
    for traffic in setup.traffic:
        prompts, bare.made = setup.prompts(traffic), 0
        counts.clear()
        began = time.perf_counter()
        list(bare.serve(prompts, traffic.output_tokens, traffic.concurrency))
        seconds = time.perf_counter() - began
        values, products = _values_and_products(setup.model.config, counts)
        bandwidth, flops = values * (4 if setup.device == "cpu" else 2) / seconds, 2 * products / seconds
        print(
            f"  {traffic.name}: {bare.made / seconds:,.1f} tokens/s in {counts['steps']:,} steps,"
            f" {bandwidth / 1e9:,.0f} GB/s of weights and KV, {flops / 1e12:,.1f} TFLOP/s"
        )
        yield Speed(bare.made / seconds)
    for traffic in setup.traffic:  # Last, because launches stay slower once the profiler has run.
        _profile_steady_decoding(bare, setup, traffic)


def _count_work(runner) -> Counter:
    counts, forward = Counter(), runner.forward

    def counted(step) -> None:
        lengths = step.positions + 1
        counts.update(steps=1, rows=len(lengths), logits=len(step.logit_rows))
        counts.update(pairs=int(lengths.sum()), keys=int(lengths[step.starts[1:] - 1].sum()))
        forward(step)

    runner.forward = counted
    return counts


def _values_and_products(config: dict, counts: Counter) -> tuple[int, int]:
    """How many weights and cached values the steps had to read, and how many pairs they had to multiply."""
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    kv = 2 * config["num_key_value_heads"] * hidden // config["num_attention_heads"]
    head, layer = config["vocab_size"] * hidden, hidden * (2 * hidden + kv + 3 * config["intermediate_size"])
    after_qkv = layer - hidden * (hidden + kv)  # In the last layer, only logit rows go on past Q, K and V.
    products = (layers * layer - after_qkv) * counts["rows"] + (after_qkv + head) * counts["logits"]
    values = counts["steps"] * (layers * layer + head) + layers * kv * counts["keys"]
    return values, products + 2 * layers * hidden * counts["pairs"]


def _profile_steady_decoding(bare: BareEngine, setup: Setup, traffic: Traffic) -> None:
    """Profiles the middle of one wave of answers."""
    prompts = setup.prompts(traffic, seed=1)[: traffic.concurrency or bare.runner.max_running]
    steps, path = bare.serve(prompts, traffic.output_tokens, len(prompts)), setup.folder / "trace.json"
    while any(not each.made for each in bare.planner.sequences) or not bare.planner.sequences:
        next(steps)
    with bare.runner.profile(path):
        for _ in zip(range(min(50, traffic.output_tokens // 2)), steps, strict=False):
            pass
    list(steps)
    print(f"  steady decoding of {len(prompts)}, under the profiler:")
    report_kernels(json.loads(path.read_text())["traceEvents"])


def report_kernels(events: list[dict]) -> None:
    """Kernels are on one stream, so they never overlap. The first fifth goes by as the profiler starts."""
    kernels = sorted((each for each in events if each.get("cat") == "kernel"), key=lambda each: each["ts"])
    if not (kernels := kernels[len(kernels) // 5 :]):
        print("    the trace has no GPU kernel")
        return
    span, times = kernels[-1]["ts"] + kernels[-1]["dur"] - kernels[0]["ts"], Counter()
    for kernel in kernels:
        times[kernel["name"][:70]] += kernel["dur"]
    for name, taken in [("the GPU is busy", times.total()), *times.most_common(8)]:
        print(f"    {taken / span:6.1%} {name}")
