"""The triton back end on the Llama-3.1-8B shape, beside the card's limits and transformers.

    python -m benchmarks.gpu [--scale X]
    python -m benchmarks.gpu --tiny --device cpu      # checks this script, through the interpreter

It downloads nothing: the weights are random, and the tokenizer is made up. Speculation is off, since a random
model repeats itself and guesses would flatter it. Each part has a process, and so the card, to itself.
"""

import argparse
import asyncio
import json
import math
import multiprocessing
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.bare_engine import BareEngine
from shoal.cli.commands.bench import load
from shoal.cli.commands.bench.workloads import Workload
from shoal.common.settings import WorkerSettings
from shoal.worker.host.threads import thread_count
from tests.harness import Cluster

SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
LLAMA_8B = dict(zip(SIZES, (32, 4096, 14336, 32, 8), strict=True), vocab_size=128256)
TINY = dict(zip(SIZES, (1, 64, 128, 4, 2), strict=True), vocab_size=512)
WORKLOADS = [
    Workload(name="one stream", requests=4, concurrency=1, input_tokens=128, output_tokens=512),
    Workload(name="128/128", requests=3072, concurrency=None, input_tokens=128, output_tokens=128),
    Workload(name="1000/1000", requests=1024, concurrency=None, input_tokens=1000, output_tokens=1000),
]
BASELINE_TOKENS = {"generate": 1 << 17, "generate_batch": 1 << 18}  # in one call


@dataclass(frozen=True)
class Setup:
    folder: Path
    sizes: dict[str, int]
    device: str
    workloads: list[Workload]

    @property
    def worker(self) -> dict[str, object]:
        return {"backend": "triton", "device": self.device, "random_weights": True, "speculative_tokens": 0}

    def prompts(self, workload: Workload, seed: int = 0) -> list[list[int]]:
        return [each.prompt for each in workload.plan(seed, self.sizes["vocab_size"])]


def write_model(folder: Path, sizes: dict[str, int]) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    rest = {"model_type": "llama", "dtype": "bfloat16", "max_position_embeddings": 131072, "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(sizes | rest | {"rope_theta": 500_000.0}))
    words = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"Ġ{number:x}" for number in range(sizes["vocab_size"] - len(words))]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(words[:1])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": words[0]}))


def card_limits(setup: Setup) -> None:
    import torch

    side = 8192 if setup.device != "cpu" else 128
    square, long = (torch.randn(n * side, side, dtype=torch.bfloat16, device=setup.device) for n in (1, 16))

    def seconds(work) -> float:
        work().flatten()[0].item()
        began = time.perf_counter()
        for _ in range(100):
            result = work()
        result.flatten()[0].item()
        return (time.perf_counter() - began) / 100

    reading, product = seconds(lambda: square[:1] @ long.T), seconds(lambda: square @ square.T)
    name = "the CPU" if setup.device == "cpu" else torch.cuda.get_device_name(setup.device)
    print(
        f"{name}, torch {torch.__version__}: one row's product reads {long.nbytes / reading / 1e9:,.0f} GB/s;"
    )
    print(f"a square product does {2 * side**3 / product / 1e12:,.1f} TFLOP/s")


def count_work(runner) -> Counter:
    counts, forward = Counter(), runner.forward

    def counted(step) -> None:
        lengths = step.positions + 1
        counts.update(steps=1, rows=len(lengths), logits=len(step.logit_rows))
        counts.update(pairs=int(lengths.sum()), keys=int(lengths[step.starts[1:] - 1].sum()))
        forward(step)

    runner.forward = counted
    return counts


def bare_engine(setup: Setup) -> dict[str, float]:
    bare, rates, sizes = BareEngine(setup.folder, WorkerSettings(**setup.worker)), {}, setup.sizes
    counts = count_work(bare.runner)
    layers, hidden, mlp, heads, kv_heads = (sizes[name] for name in SIZES)
    kv, head = 2 * kv_heads * hidden // heads, sizes["vocab_size"] * hidden
    layer, size = hidden * (2 * hidden + kv + 3 * mlp), 4 if setup.device == "cpu" else 2
    print(f"{bare.runner.description}, {bare.runner.cache_tokens:,} tokens of KV cache")
    for workload in setup.workloads:
        prompts, bare.made = setup.prompts(workload), 0
        counts.clear()
        began = time.perf_counter()
        list(bare.serve(prompts, workload.output_tokens, workload.concurrency))
        seconds = time.perf_counter() - began
        rates[workload.name] = bare.made / seconds
        read = size * (counts["steps"] * (layers * layer + head) + layers * kv * counts["keys"])
        # In the last layer, only logit rows go on past Q, K and V.
        products = (layers * layer - (rest := layer - hidden * (hidden + kv))) * counts["rows"]
        products += (rest + head) * counts["logits"] + 2 * layers * hidden * counts["pairs"]
        bandwidth, flops = read / seconds / 1e9, 2 * products / seconds / 1e12
        print(f"{workload.name}: {bandwidth:,.0f} GB/s of weights and KV, and {flops:,.1f} TFLOP/s")
    for workload in setup.workloads[:2]:
        steady_decoding(bare, setup, workload)
    return rates


def steady_decoding(bare: BareEngine, setup: Setup, workload: Workload) -> None:
    """Profiles the middle of one wave of answers."""
    prompts = setup.prompts(workload, seed=1)[: workload.concurrency or bare.runner.max_running]
    steps, path = bare.serve(prompts, workload.output_tokens, len(prompts)), setup.folder / "trace.json"
    while any(not each.made for each in bare.planner.sequences) or not bare.planner.sequences:
        next(steps)
    with bare.runner.profile(path):
        for _ in zip(range(min(50, workload.output_tokens // 2)), steps, strict=False):
            pass
    list(steps)
    print(f"steady decoding of {len(prompts)}, under the profiler:")
    report_kernels(json.loads(path.read_text())["traceEvents"])


def report_kernels(events: list[dict]) -> None:
    """Kernels are on one stream, so they never overlap. The first fifth goes by as the profiler starts."""
    kernels = sorted((each for each in events if each.get("cat") == "kernel"), key=lambda each: each["ts"])
    if not (kernels := kernels[len(kernels) // 5 :]):
        print("  the trace has no GPU kernel")
        return
    span, times = kernels[-1]["ts"] + kernels[-1]["dur"] - kernels[0]["ts"], Counter()
    for kernel in kernels:
        times[kernel["name"][:70]] += kernel["dur"]
    for name, taken in [("the GPU is busy", times.total()), *times.most_common(8)]:
        print(f"  {taken / span:6.1%} {name}")


def cluster(setup: Setup) -> dict[str, float]:
    async def measure(address: str) -> dict[str, float]:
        async with load.connect(address, key=None, model=None, timeout=3600) as target:
            await load.warm_up(target)
            reports = [await load.measure(target, each, seed=0) for each in setup.workloads]
        assert not any(each["failed"] for each in reports), [each["errors"] for each in reports]
        return {each["workload"]: each["output_tokens_per_second"] for each in reports}

    began, worker = time.monotonic(), setup.worker | {"threads": thread_count(WorkerSettings())}
    quiet = {"SHOAL_LOG_LEVEL": "warning"}
    with closing(Cluster(setup.folder, setup.folder, worker=worker, env=quiet)) as running:
        running.wait_ready()
        print(f"the cluster is ready in {time.monotonic() - began:.1f} s, with its kernels cached")
        return asyncio.run(measure(running.address))


def baseline(setup: Setup, method: str) -> dict[str, float]:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    with torch.device(setup.device):
        config = AutoConfig.from_pretrained(setup.folder, eos_token_id=None)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # Left to itself, it takes most of the memory, even a host's.
    sizes = {"num_blocks": 16, "max_batch_tokens": 256} if setup.device == "cpu" else {}
    batching = {"continuous_batching_config": ContinuousBatchingConfig(**sizes), "persistent_manager": True}

    def tokens_made(prompts: list[list[int]], count: int) -> int:
        greedy = GenerationConfig(max_new_tokens=count, do_sample=False, pad_token_id=0)
        if method == "generate_batch":
            answers = model.generate_batch(prompts, greedy, max_new_tokens=count, **batching)
            return sum(len(each.generated_tokens) for each in answers.values())
        whole = model.generate(torch.tensor(prompts, device=setup.device), generation_config=greedy).cpu()
        return whole[:, len(prompts[0]) :].numel()

    rates, room = {}, BASELINE_TOKENS[method]
    for workload in setup.workloads:
        most = workload.concurrency or room // (workload.input_tokens + workload.output_tokens)
        # generate_batch sizes itself for its first call, so that one must be as large as the timed one.
        model.destroy_cached_continuous_batching_manager()
        tokens_made(setup.prompts(workload, 1)[:most], 2 if method == "generate" else workload.output_tokens)
        prompts, began = setup.prompts(workload)[:most], time.perf_counter()
        made = tokens_made(prompts, workload.output_tokens)
        rates[workload.name] = made / (time.perf_counter() - began)
        assert made == len(prompts) * workload.output_tokens, f"{method} made only {made} tokens"
        print(f"{method}, {workload.name}: one call with {len(prompts)} requests")
    return rates


def alone(part, *arguments) -> dict[str, float] | None:
    """A part that fails leaves a gap in the table, and the others still run."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(part, *arguments).result() or {}
        except Exception as error:
            print(f"{part.__name__} failed: {error!r}\n{error.__cause__ or ''}", flush=True)
            return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of requests")
    parser.add_argument("--tiny", action="store_true", help="a toy model, and a few short requests")
    options = parser.parse_args()
    if not 0 < options.scale <= 3:
        parser.error("--scale must be above 0 and at most 3, which fills the scheduler's queue")
    workloads = [replace(each, requests=math.ceil(each.requests * options.scale)) for each in WORKLOADS]
    if options.tiny:
        toy = {"requests": 3, "input_tokens": 8, "output_tokens": 4}
        workloads = [replace(each, name=f"toy {number}", **toy) for number, each in enumerate(workloads, 1)]
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(Path(folder), TINY if options.tiny else LLAMA_8B, options.device, workloads)
        write_model(setup.folder, setup.sizes)
        if alone(card_limits, setup) is None:
            raise SystemExit(f"--device {options.device} does not work here")
        table = {"bare engine": alone(bare_engine, setup), "cluster": alone(cluster, setup)}
        table |= {method: alone(baseline, setup, method) for method in ("generate", "generate_batch")}
    print(f"\n{'output tokens/s':18}", *(f"{each.name:>11}" for each in workloads))
    for name, rates in table.items():
        print(f"{name:18}", *([f"{each:11,.1f}" for each in rates.values()] if rates else ["failed"]))
    if (bare := table["bare engine"]) and (served := table["cluster"]):
        print(f"{'cluster / engine':18}", *(f"{served[name] / bare[name]:11.1%}" for name in bare))
    raise SystemExit(None in table.values())


if __name__ == "__main__":
    main()
