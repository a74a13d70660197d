"""What a GPU worker's engine thread spends on a decoding step, beside another checkout's. It needs no card.

    python -m benchmarks.host_work [OTHER_CHECKOUT]

The real engine, runner, executor and sampler run over a device that takes no time: launches and replays do
nothing, and draws come back as random tokens. Each checkout has a process of its own, and they take turns.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

VOCABULARY = 32_000
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 4,
    "max_position_embeddings": 131_072,
}
STEPS = 68  # in a round. Speculation looks at a batch of 512 every 17 steps, and a page lasts 16.
CHEAP_ROWS = 128  # about what an H100 has for a dense model


def use_idle_device(sent: list[int]) -> None:
    """Adds the bytes of each upload to `sent`."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import InterpretedFunction

    from shoal.worker.kernels.triton import rowwise
    from shoal.worker.kernels.triton.backend import TritonBackend
    from shoal.worker.kernels.triton.devices import Interpreter

    upload, start, rng = Interpreter.upload, TritonBackend.__init__, np.random.default_rng(0)

    def counted_upload(device, words, target):
        sent.append(words.nbytes)
        upload(device, words, target)

    def random_draws(_, results):
        words = results.numpy().copy()
        words[:, 0] = rng.integers(VOCABULARY, size=len(words))
        return lambda: words

    def start_as_on_a_gpu(backend, *arguments, **keywords):
        start(backend, *arguments, **keywords)
        backend.on_gpu = True

    rowwise.fill_drawn = lambda tokens, _: tokens.clamp_(min=0)  # The prompts' steps do embed their tokens.
    InterpretedFunction.run = lambda *_, **__: None
    Interpreter.upload, Interpreter.download = counted_upload, random_draws
    Interpreter.record = lambda _, works: [lambda: None] * len(works)
    TritonBackend.__init__ = start_as_on_a_gpu


def serve_rounds(sequences: int, context: int, temperature: float, rounds: int) -> None:
    """For each line on stdin, prints a round's mean seconds and bytes for a step."""
    use_idle_device(sent := [])
    from benchmarks.bare_engine import BareEngine, WorkerSettings
    from shoal.worker.engine import sequence, step

    output_tokens = (rounds + 1) * STEPS + sequences * context // 1000
    settings = WorkerSettings(
        backend="triton",
        device="cpu",
        threads=1,
        random_weights=True,
        max_running=sequences,
        max_step_tokens=4096,
        kv_cache_tokens=sequences * (2 * context + output_tokens + 32),
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        engine = BareEngine(Path(folder), settings)
    if hasattr(engine.runner, "step_times"):  # Those that it measured on the idle device mean nothing.
        engine.runner.step_times = type(engine.runner.step_times).linear(CHEAP_ROWS)
    gc.freeze()  # as a worker does
    sequence.Request = partial(sequence.Request, sampling=step.Sampling(temperature=temperature))
    rng = np.random.default_rng(0)
    lengths = rng.integers(context // 2, context * 3 // 2, size=sequences)
    steps = engine.serve([rng.integers(VOCABULARY, size=n).tolist() for n in lengths], output_tokens, None)
    while sum(each.made > 1 for each in engine.planner.running) < sequences:
        next(steps)
    print("ready", flush=True)
    for _ in sys.stdin:
        sent.clear()
        made, began = engine.made, time.thread_time()
        for _ in islice(steps, STEPS):
            pass
        seconds = time.thread_time() - began
        assert engine.made - made == STEPS * sequences, "not every sequence was decoding"
        print(json.dumps([seconds / STEPS, sum(sent) / STEPS]), flush=True)


def compare(checkouts: list[Path], workload: tuple[int, int, float], rounds: int) -> None:
    children = []
    for checkout in checkouts:
        path = os.pathsep.join(str(checkout / each) for each in ("client", "services", ""))
        command = [sys.executable, "-P", __file__, "--child", json.dumps([*workload, rounds])]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        children.append(subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **pipes))
    for child in children:
        assert child.stdout.readline() == "ready\n"
    results = [[] for _ in children]
    for _ in range(rounds):
        for child, own in zip(children, results, strict=True):
            print(file=child.stdin)
            own.append(json.loads(child.stdout.readline()))
    for child in children:
        child.communicate()
    medians = [[statistics.median(column) for column in zip(*own, strict=True)] for own in results]
    cells = [f"{seconds * 1e3:6.2f} ms {size / 1e3:8,.1f} kB" for seconds, size in medians]
    cells += [f"time ratio {medians[0][0] / seconds:.3f}" for seconds, _ in medians[1:]]
    print("{} sequences of about {:>5,} tokens, temperature {}:".format(*workload), *cells, sep="  | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", nargs="?", type=Path, help="another checkout, whose figures come second")
    parser.add_argument("--sequences", type=int, default=512)
    parser.add_argument("--contexts", type=int, nargs="+", default=[200, 1500, 8000])
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.0, 0.8])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.child:
        serve_rounds(*flags.child)
        return
    checkouts = [Path(__file__).parents[1], *([flags.other.resolve()] if flags.other else [])]
    for context in flags.contexts:
        for temperature in flags.temperatures:
            compare(checkouts, (flags.sequences, context, temperature), flags.rounds)


if __name__ == "__main__":
    main()
