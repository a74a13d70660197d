"""Drives a runner by hand, without the engine."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shoal.common.settings import WorkerSettings
from shoal.worker.engine.step import NO_ADAPTER, NO_STATE, Draw, PageTables, Sampling, Step
from shoal.worker.runner.model_runner import ModelRunner

BACKENDS = ("reference", "cpu")
PAGE = ModelRunner.page_size


class Feed(NamedTuple):
    tokens: Sequence[int]
    start: int  # the first token's position
    pages: Sequence[int]
    wanted: Sequence[int] | None = None  # the tokens whose logits are wanted, by index; None is all
    adapter_slot: int = NO_ADAPTER


def open_runner(folder: Path, backend: str = "cpu", **settings: Any) -> ModelRunner:
    # torch was imported without prepare_process, so its threads would spin against any other busy process.
    threads = 1 if backend == "reference" else 2
    settings = {"device": "cpu", "kv_cache_tokens": 4096, "threads": threads, **settings}
    return ModelRunner(folder, WorkerSettings(backend=backend, **settings))


def make_step(*feeds: Feed, page: int = PAGE, groups: int = 1) -> Step:
    """Every cache group gets the same page numbers."""
    tokens, positions, slots, starts, logit_rows = [], [], [], [0], []
    page_table = np.zeros((len(feeds), max(len(feed.pages) for feed in feeds)), np.int32)
    for number, feed in enumerate(feeds):
        span = range(feed.start, feed.start + len(feed.tokens))
        logit_rows += [len(tokens) + at for at in (range(len(span)) if feed.wanted is None else feed.wanted)]
        tokens += feed.tokens
        positions += span
        slots += [feed.pages[position // page] * page + position % page for position in span]
        starts.append(len(tokens))
        page_table[number, : len(feed.pages)] = feed.pages
    columns = (tokens, positions, [slots] * groups, starts, [page_table] * groups, logit_rows)
    adapter_slots = np.array([feed.adapter_slot for feed in feeds], np.int32)
    return replace(step_of(*columns), adapter_slots=adapter_slots[: None if adapter_slots.max() >= 0 else 0])


def step_of(*columns: Any) -> Step:
    """From a Step's fields as lists, with whole page tables."""
    step = Step(*(np.array(column, np.int32) for column in columns))
    return replace(step, page_tables=PageTables.whole(step.page_tables))


def forward(runner: ModelRunner, *feeds: Feed) -> None:
    """With recurrent layers, a sequence keeps its state in the slot whose number is its place in the step."""
    step = make_step(*feeds, page=runner.page_size, groups=len(runner.cache_groups))
    if runner.state_count:
        sources = np.array([slot if feed.start else NO_STATE for slot, feed in enumerate(feeds)], np.int32)
        targets = np.full(len(step.tokens), NO_STATE, np.int32)
        targets[step.starts[1:] - 1] = range(len(feeds))
        step = replace(step, state_sources=sources, state_targets=targets)
    runner.forward(step)


def all_logits(runner: ModelRunner, tokens: Sequence[int]) -> np.ndarray:
    """[tokens, vocabulary], from one step."""
    forward(runner, Feed(tokens, 0, range(-(-len(tokens) // runner.page_size))))
    return runner.logits()


def greedy(runner: ModelRunner, prompt: Sequence[int], count: int) -> list[int]:
    """Each step is fed the last one's draw by reference, as an engine that plans ahead does."""
    pages = range(-(-(len(prompt) + count) // PAGE))
    feed, made = Feed(prompt, 0, pages, [len(prompt) - 1]), []
    while len(made) < count:
        forward(runner, feed)
        made += runner.sample([Draw(Sampling())])().tokens
        feed = Feed([-1], len(prompt) + len(made) - 1, pages)
    return made


def random_tokens(count: int, vocab_size: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(vocab_size, size=count).tolist()
