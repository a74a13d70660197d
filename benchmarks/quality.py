"""Measures what quantizing costs: each candidate's perplexity, and how far it predicts from a baseline.

    python -m benchmarks.quality TEXT_FILE BASELINE CANDIDATE ... [--tokens N]
    python -m benchmarks.quality wiki.txt NAME "NAME --quantize int4" model.gguf \\
        "model.gguf --backend reference --kv-cache-dtype float32"

The baseline and each candidate are one argument: a folder, a hub name or a .gguf file, and any of --quantize,
--kv-cache-dtype and --backend. On `reference` with a float32 cache, only the weights are rounded.

The baseline's tokenizer cuts the text into windows of 512 tokens, and each token but a window's first is
predicted from those before it. Perplexities are comparable only for the same text and --tokens. The
baseline's predictions wait in a temporary file, of 4 bytes times --tokens times the vocabulary's size.
"""

import argparse
import gc
import math
import shlex
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint import hub
from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.model_files import open_model
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.worker.engine.step import NO_STATE, Ints, PageTables, Step
from shoal.worker.host.threads import prepare_process
from shoal.worker.runner.model_runner import ModelRunner

WINDOW = 512
Floats = NDArray[np.float32]


class Model(NamedTuple):
    label: str
    source: Path
    settings: WorkerSettings


def find_model(argument: str, settings: WorkerSettings) -> Model:
    parser = argparse.ArgumentParser(prog=repr(argument), add_help=False)
    parser.add_argument("model")
    parser.add_argument("--quantize", choices=("int8", "int4", "fp8"))
    parser.add_argument("--kv-cache-dtype", choices=("float32", "float16", "bfloat16", "int8", "fp8"))
    parser.add_argument("--backend", choices=("auto", "cpu", "reference", "triton"), default="auto")
    flags = vars(parser.parse_args(shlex.split(argument)))
    return Model(argument, hub.fetch(flags.pop("model"), weights=True), replace(settings, **flags))


def require_comparable(models: list[Model]) -> None:
    specs = [read_spec(model.source) for model in models]
    for model, spec in zip(models, specs, strict=True):
        if spec.blocks:
            raise SetupError(f"{model.label} is a diffusion model, which does not predict the next token")
        if spec.vocab_size != specs[0].vocab_size:
            sizes = f"{spec.vocab_size:,} tokens, and the baseline's has {specs[0].vocab_size:,}"
            raise SetupError(f"the vocabulary of {model.label} has {sizes}")
        if spec.context_length < WINDOW:
            raise SetupError(f"{model.label} has a context of {spec.context_length}, shorter than a window")


def read_windows(file: Path, source: Path, tokens: int) -> list[Ints]:
    """The last window may be short."""
    try:
        text = file.read_text("utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"cannot read {file}: {error}") from None
    tokenizer = open_model(source).load_tokenizer()
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if len(ids) < tokens:
        raise SetupError(f"--tokens {tokens}: {file} has only {len(ids):,}")
    # A model whose texts all start with a special token predicts badly without it.
    first = tokenizer.encode("a")[:1]
    prefix = first if first == [tokenizer.bos_token_id] else []
    step = WINDOW - len(prefix)
    windows = [prefix + ids[start : min(start + step, tokens)] for start in range(0, tokens, step)]
    return [np.array(window, np.int32) for window in windows if len(window) > 1]


def predict(model: Model, windows: list[Ints]) -> Iterator[Floats]:
    """For each window, the log-probabilities after each token but its last: [tokens - 1, vocabulary]."""
    runner = ModelRunner(model.source, model.settings)
    groups, pages = len(runner.cache_groups), np.arange(WINDOW // runner.page_size, dtype=np.int32)
    tables = PageTables.whole(np.tile(pages, (groups, 1, 1)))
    for window in windows:
        rows = np.arange(len(window) - 1, dtype=np.int32)
        starts = np.array([0, len(rows)], np.int32)
        step = Step(window[:-1], rows, np.tile(rows, (groups, 1)), starts, tables, rows)
        if runner.state_count:
            no_states = np.full_like(rows, NO_STATE)
            step = replace(step, state_sources=no_states[:1], state_targets=no_states)
        runner.forward(step)
        logits = runner.logits()
        logits -= logits.max(1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(1, keepdims=True))
        yield logits
    runner.release()
    gc.collect()


def surprises(logprobs: Floats, window: Ints) -> NDArray[np.float64]:
    """The negative log-probability of each token that the text goes on with."""
    return -logprobs[np.arange(len(logprobs)), window[1:]].astype(np.float64)


def report_baseline(model: Model, windows: list[Ints], saved: IO[bytes]) -> None:
    found = []
    for logprobs, window in zip(predict(model, windows), windows, strict=True):
        np.save(saved, logprobs)
        found.append(surprises(logprobs, window))
    print(f"{math.exp(np.concatenate(found).mean()):10.4f} {'':44} {model.label}", flush=True)


def report_candidate(model: Model, windows: list[Ints], saved: IO[bytes]) -> None:
    saved.seek(0)
    columns = []
    for logprobs, window in zip(predict(model, windows), windows, strict=True):
        baseline = np.load(saved)
        divergences = (np.exp(baseline) * (baseline - logprobs)).sum(1, np.float64)
        agrees = baseline.argmax(1) == logprobs.argmax(1)
        columns.append([surprises(logprobs, window), surprises(baseline, window), divergences, agrees])
    own, baselines, divergences, agrees = np.concatenate(columns, 1)
    # Both models read the same tokens, so their ratio is known far better than either perplexity.
    ratio = math.exp((own - baselines).mean())
    error = ratio * (own - baselines).std() / math.sqrt(len(own))
    print(
        f"{math.exp(own.mean()):10.4f} {ratio - 1:+9.2%} {error:10.2%} {divergences.mean():13.6f}"
        f" {agrees.mean():9.2%} {model.label}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("baseline")
    parser.add_argument("candidates", nargs="*")
    parser.add_argument("--tokens", type=int, default=16 * WINDOW, help="from the start of the text")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be at least 2")
    settings = WorkerSettings(threads=options.threads, kv_cache_tokens=WINDOW, max_step_tokens=WINDOW)
    prepare_process(settings)
    models = [find_model(each, settings) for each in (options.baseline, *options.candidates)]
    require_comparable(models)
    windows = read_windows(options.text, models[0].source, options.tokens)

    print(f"{sum(len(window) - 1 for window in windows):,} predictions, in {len(windows)} window(s)")
    print(f"{'perplexity':>10} {'change':>9} {'std. error':>10} {'KL divergence':>13} {'same top':>9} model")
    with tempfile.TemporaryFile() as saved:
        report_baseline(models[0], windows, saved)
        for model in models[1:]:
            report_candidate(model, windows, saved)


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(f"error: {error}")
