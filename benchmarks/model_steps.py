"""Times single steps of a model, without the engine or any service.

    python -m benchmarks.model_steps [--model NAME_FOLDER_OR_FILE] [--backend cpu] [--threads N]
        [--quantize int8] [--kv-cache-dtype float16] [CASE ...]

A case is SEQUENCESxROWS@CONTEXT: that many sequences each feed that many rows after that many cached tokens.
GB/s counts the weights and each sequence's K, V and recurrent state once, at the sizes that they have in
memory. GFLOP/s counts the products, the mixers' included. Of a mixture of experts, both count those that rows
would choose if they chose evenly.
"""

import argparse
import math
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import psutil

from shoal.checkpoint import hub
from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.weights import Checkpoint, RandomWeights
from shoal.common.settings import WorkerSettings
from shoal.models.declarations import list_parameters
from shoal.models.spec import Attention, DeltaNet, Mixture, ModelSpec
from shoal.worker.engine.step import NO_STATE, Draw, PageTables, Sampling, Scoring, Step
from shoal.worker.host.threads import prepare_process
from shoal.worker.runner.device import Device
from shoal.worker.runner.model_runner import ModelRunner

CASES = ["1x1@96", "1x1@4000", "4x1@96", "8x1@96", "16x1@540", "32x1@96", "1x64@0", "1x256@0", "1x256@3744"]
DRAWS = {
    "greedy": Draw(Sampling()),
    "temperature": Draw(Sampling(temperature=0.8)),
    "top_p": Draw(Sampling(temperature=0.8, top_p=0.95)),
    "top_k, top_p, 5 logprobs": Draw(Sampling(temperature=0.8, top_k=50, top_p=0.95), scoring=Scoring(5)),
}
PAGE = ModelRunner.page_size


def make_step(sequences: int, rows: int, context: int, runner: ModelRunner) -> Step:
    vocab_size, groups = runner.vocab_size, len(runner.cache_groups)
    table = np.arange(sequences * math.ceil((context + rows) / PAGE)).reshape(sequences, -1)
    positions = np.arange(context, context + rows)
    slots = table[:, positions // PAGE] * PAGE + positions % PAGE
    tokens = np.random.default_rng(0).integers(vocab_size, size=sequences * rows)
    starts = np.arange(sequences + 1) * rows
    columns = (
        tokens,
        np.tile(positions, sequences),
        np.tile(slots.ravel(), (groups, 1)),
        starts,
        np.stack([table] * groups),
        starts[1:] - 1,
    )
    if runner.state_count:
        # Each sequence updates a slot in place. With too few slots, the rest keep nothing.
        states = np.where(np.arange(sequences) < runner.state_count, np.arange(sequences), NO_STATE)
        targets = np.full(sequences * rows, NO_STATE)
        targets[starts[1:] - 1] = states
        columns += states, targets
    step = Step(*(column.astype(np.int32) for column in columns))
    return replace(step, page_tables=PageTables.whole(step.page_tables))


def work_of(
    spec: ModelSpec, weight_bytes: int, device: Device, sequences: int, rows: int, context: int
) -> tuple[float, float]:
    """The bytes that a step must read, and its floating-point operations."""
    sizes = {name: math.prod(each.shape) for name, each in list_parameters(spec).items()}
    # The mean over all tensors. A step skips only unchosen experts, and an embedding that is not the head.
    itemsize, head = weight_bytes / sum(sizes.values()), spec.vocab_size * spec.hidden_size
    read, products = head * itemsize + sequences * device.state_bytes, head
    for group_window, size in zip(spec.windows, device.page_bytes, strict=True):
        read += size / PAGE * sequences * (min(context, group_window or math.inf) + rows)
    for number, layer in enumerate(spec.layers):
        own = {
            name: size for name, size in sizes.items() if name.startswith(f"{spec.names.layers}.{number}.")
        }
        experts, mixture, mixer = (
            sum(own[name] for name in own if ".experts." in name),
            layer.feed_forward,
            layer.mixer,
        )
        unchosen = 1 - mixture.chosen / mixture.count if isinstance(mixture, Mixture) else 0
        used, touched = (sum(own.values()) - experts * unchosen**each for each in (1, sequences * rows))
        read += touched * itemsize
        row = stored = used
        if isinstance(mixer, Attention):
            keys = min(context + (rows + 1) / 2, mixer.window or math.inf)
            row += mixer.heads * (mixer.head_size + mixer.value_size) * keys
            stored = mixer.qkv_size * spec.hidden_size
        elif isinstance(mixer, DeltaNet):  # It recalls, updates and reads its memory.
            row += 3 * mixer.value_heads * mixer.key_size * mixer.value_size
        # In the last layer, only the last row goes on past what it stores for later tokens.
        products += rows * row if number + 1 < len(spec.layers) else row + (rows - 1) * stored
    return read, 2 * sequences * products


def timings(run: Callable[[], object], seconds: float) -> list[float]:
    run()
    taken: list[float] = []
    while len(taken) < 3 or sum(taken) < seconds:
        start = time.perf_counter()
        run()
        taken.append(time.perf_counter() - start)
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--quantize")
    parser.add_argument("--kv-cache-dtype")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each case")
    parser.add_argument("--random-weights", action="store_true")
    options = parser.parse_args()
    path = hub.fetch(options.model, weights=not options.random_weights)
    settings = WorkerSettings(
        backend=options.backend,
        threads=options.threads,
        random_weights=options.random_weights,
        quantize=options.quantize,
        kv_cache_dtype=options.kv_cache_dtype,
    )
    prepare_process(settings)
    devices: list[Device] = []

    def open_device(spec: ModelSpec, chosen: WorkerSettings) -> Device:
        devices.append(Device(spec, chosen))
        return devices[0]

    start = time.perf_counter()
    runner = ModelRunner(path, settings, open_device)
    seconds, resident = time.perf_counter() - start, psutil.Process().memory_info().rss
    print(f"{runner.description}: ready in {seconds:.1f} s, {resident / 1e6:.0f} MB resident")
    spec = read_spec(path)
    weights = RandomWeights(spec) if options.random_weights else Checkpoint(path, spec)
    # This is weights.size, unless --quantize or the back end converts the weights as they load.
    weight_bytes = devices[0].weight_bytes(weights)
    served = weights.spec.limited_to(runner.context_length)
    work = partial(work_of, served, weight_bytes, devices[0])

    print(f"{'case':>12} {'median ms':>10} {'best ms':>8} {'rows/s':>7} {'GB/s':>5} {'GFLOP/s':>8}")
    for case in options.cases:
        sequences, rows, context = map(int, re.split("[x@]", case))
        step = make_step(sequences, rows, context, runner)
        # Untouched pages would all be one page of zeros, which is quicker to read than a real cache.
        for offset in (0, PAGE - 1):
            runner.forward(make_step(sequences * math.ceil((context + rows) / PAGE), 1, offset, runner))
        taken = timings(partial(runner.forward, step), options.seconds)
        median, (size, operations) = statistics.median(taken), work(sequences, rows, context)
        print(
            f"{case:>12} {median * 1e3:10.2f} {min(taken) * 1e3:8.2f} {sequences * rows / median:7.0f}"
            f" {size / median / 1e9:5.1f} {operations / median / 1e9:8.0f}"
        )

    runner.forward(make_step(32, 1, 0, runner))
    for name, draw in DRAWS.items():
        taken = timings(lambda draw=draw: runner.sample([draw] * 32)(), options.seconds / 5)
        print(f"32 draws, {name}: {statistics.median(taken) * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
