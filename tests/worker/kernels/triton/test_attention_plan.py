"""How the real executor divides attention for an H100, and what it sends. No kernel runs."""

import json
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from shoal.checkpoint.model_config import read_spec
from shoal.worker.engine.step import PageTables, Step
from shoal.worker.kernels.cache_types import CacheType
from shoal.worker.kernels.reference.cache import TorchCache
from shoal.worker.kernels.triton import layout
from shoal.worker.kernels.triton.attention import paged
from shoal.worker.kernels.triton.attention.merge import partial_bytes
from shoal.worker.kernels.triton.attention.page_tables import DevicePageTables
from shoal.worker.kernels.triton.attention.plan import (
    FIRST_ROW,
    KEYS_BEGIN,
    KEYS_END,
    PARTIAL,
    PARTIALS,
    ROWS,
)
from shoal.worker.kernels.triton.executor import TritonExecutor
from shoal.worker.kernels.triton.options import KernelOptions
from tests.worker.kernels.triton.real_models import MODELS

PROCESSORS = 132
MODES = {
    "graphs": KernelOptions(),
    "no graphs": KernelOptions(graphs=False),
    "deterministic": KernelOptions(deterministic=True),
}
# A sequence is its number of new rows and its length with them.
ONE_LONG = [(1, 500)] * 40 + [(1, 32_000)] + [(1, 500)] * 24
SKEWS = {
    "one long among 64": ONE_LONG,
    "one stream": [(1, 32_000)],
    "one long among 511": [(1, 1_000)] * 511 + [(1, 100_000)],
    "512 of all lengths": [(1, 200 + 7 * number) for number in range(512)],
    "guesses": [(4, length) for _, length in ONE_LONG],
}
PROMPTS = {
    "a chunk deep in a context": [(1, 500)] * 64 + [(100, 100_000)],
    "a new prompt beside a deep one": [(500, 1_500), (60, 60_000)],
}
NO_CHANGES = np.zeros((0, 4), np.int32)


def step_for(sequences, groups, all_logits):
    positions = np.concatenate(
        [np.arange(length - rows, length, dtype=np.int32) for rows, length in sequences]
    )
    starts = np.cumsum([0, *(rows for rows, _ in sequences)], dtype=np.int32)
    tables = PageTables(np.arange(len(sequences), dtype=np.int32), NO_CHANGES)
    logit_rows = np.arange(len(positions), dtype=np.int32) if all_logits else starts[1:] - 1
    return Step(positions * 0, positions, np.tile(positions, (groups, 1)), starts, tables, logit_rows)


class Card:
    """An executor whose model only attends, on tensors without memory."""

    def __init__(self, model, mode):
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(MODELS[model]))
            self.spec = read_spec(Path(folder))
        self.place, self.programs, self.generation = torch.device("meta"), 8 * PROCESSORS, 9
        pages = [1] * len(self.spec.windows)
        cache = TorchCache(self.spec, pages, CacheType.BFLOAT16, torch.bfloat16, self.place)
        tables = DevicePageTables(self, len(pages))
        attention = paged.PagedAttention(cache, tables, self.generation, self.programs, MODES[mode])
        self.state = SimpleNamespace(
            spec=self.spec,
            cache=cache,
            options=MODES[mode],
            page_tables=tables,
            attention=attention,
            tiles=SimpleNamespace(settle=lambda *_: None),
            adapters=None,
            low_rank_tiling=None,
            tick=lambda: None,
            mark_layer=lambda *_: None,
        )
        self.executor = TritonExecutor(self, self, self.state, 4096)

    def upload(self, words, target):
        self.sent.append(words)

    def warm(self, work):
        pass

    def record(self, works):
        self.recordings = len(works)
        return list(works)

    def forward(self, operations):
        self.shape = operations._shape
        for layer, each in self.spec.attentions.items():
            operations.attend(
                torch.empty(self.shape.rows, each.heads * each.head_size, device=self.place), layer
            )
        return torch.empty(self.shape.logit_rows, self.spec.vocab_size, device=self.place)

    def run(self, sequences, all_logits=False):
        """Gives each launch's work items, its programs for each item, and its keys for a turn."""
        self.step, self.sent, grids = step_for(sequences, len(self.spec.windows), all_logits), [], []

        class Launcher:
            def __getitem__(self, grid):
                return lambda *arguments, **_: grids.append((grid, arguments))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(paged, "_attend", Launcher())
            patch.setattr(paged, "merge", lambda *_, **__: None)
            self.executor.forward(self.step)
        (words,), launches = self.sent, []
        self.plans = layout.unpack(words, self.shape).plans
        for (programs,), arguments in grids:
            listed, keys = arguments[4], arguments[-2]
            items = words[listed.storage_offset() :][: len(listed)].reshape(-1, layout.ITEM_WORDS)
            launches.append(SimpleNamespace(items=items, each=programs // len(items), keys=keys))
        return launches


card = cache(Card)


def turns(launch):
    """Of the loop over keys, for each item that has work."""
    items = launch.items[launch.items[:, ROWS] > 0]
    return -(-items[:, KEYS_END] // launch.keys) - items[:, KEYS_BEGIN] // launch.keys


def assert_balanced(launches):
    for launch in launches:
        if len(work := turns(launch)):
            print(f"{len(work) * launch.each} programs work; most / mean = {work.max() / work.mean():.2f}")
            assert work.max() <= 2 * work.mean()
            assert len(work) * launch.each >= PROCESSORS or work.max() * launch.keys <= 512


@pytest.mark.parametrize(
    ("model", "mode"), [*product(["llama-8b", "gpt-oss-20b"], MODES), ("deepseek-v3", "graphs")]
)
@pytest.mark.parametrize("skew", SKEWS)
def test_no_program_has_more_than_twice_the_mean_work(skew, model, mode):
    assert_balanced(card(model, mode).run(SKEWS[skew]))


@pytest.mark.parametrize("mode", ["graphs", "no graphs"])
@pytest.mark.parametrize("model", ["llama-8b", "gpt-oss-20b"])
@pytest.mark.parametrize("skew", PROMPTS)
def test_nor_has_one_that_takes_a_prompt(skew, model, mode):
    assert_balanced(card(model, mode).run(PROMPTS[skew]))


def test_deterministic_mode_splits_a_prompt_whose_segments_all_have_room():
    assert_balanced(card("llama-8b", "deterministic").run([(1, 500)] * 64 + [(64, 32_000)]))


@pytest.mark.parametrize("skew", PROMPTS)
def test_with_too_many_long_tiles_to_split_finely_none_outlasts_a_processors_share(skew):
    (launch,) = card("deepseek-v3", "graphs").run(PROMPTS[skew])  # Each of its rows is a tile.
    assert turns(launch).max() <= turns(launch).sum() * launch.each / PROCESSORS


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("streams", [1, 64, 512])
def test_idle_programs_fit_in_one_wave(streams, mode):
    (launch,) = card("llama-8b", mode).run([(1, 60)] * streams)
    assert (len(launch.items) - streams) * launch.each <= 8 * PROCESSORS


@pytest.mark.parametrize("mode", MODES)
def test_only_the_rows_of_long_sequences_are_merged(mode):
    llama = card("llama-8b", mode)
    for sequences, merged in [(ONE_LONG, [40]), (SKEWS["512 of all lengths"], []), ([(4096, 4096)], [])]:
        llama.run(sequences)
        rows, _, partials = llama.plans[0].merges.reshape(-1, layout.MERGE_WORDS).T
        assert rows[partials > 0].tolist() == merged


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model", ["llama-8b", "gpt-oss-20b"])
@pytest.mark.parametrize("runs", [[1], [1] * 512, [1] * 64 + [300], [1] * 9 + [3000]], ids=len)
def test_bytes_sent_do_not_grow_with_the_contexts(runs, model, mode):
    sizes, executor = set(), card(model, mode)
    for first, others in [(0, 0), (32_000, 500), (128_000, 128_000)]:
        executor.run([(rows, rows + (others if number else first)) for number, rows in enumerate(runs)])
        sizes.add(sum(words.nbytes for words in executor.sent))
    print(sizes)
    assert len(sizes) == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model", ["llama-8b", "gemma4-26b", "deepseek-v3", "llada2-mini"])
def test_each_row_gets_each_of_its_keys_once_and_partial_results_have_places_of_their_own(model, mode):
    executor, chance = card(model, mode), np.random.default_rng(0)
    block, segment = executor.spec.block_size, paged._SEGMENT_KEYS
    for _ in range(20):
        runs = chance.choice([1, 1, 1, 1, 2, 5, 33, 34, 150], chance.choice([1, 3, 20]))
        runs *= min(block, 4)
        lengths = runs + (chance.lognormal(7, 2.5, len(runs)) % 400_000).astype(int)
        executor.run(list(zip(runs.tolist(), lengths.tolist(), strict=True)))
        positions = executor.step.positions
        ends = np.minimum((positions // block + 1) * block, lengths.repeat(runs))
        for group, (window, plan) in enumerate(zip(executor.spec.windows, executor.plans, strict=True)):
            items = np.concatenate([plan.narrow, plan.wide]).reshape(-1, layout.ITEM_WORDS)
            merges = {
                row: range(at, at + count) for row, at, count in plan.merges.reshape(-1, 3).tolist() if count
            }
            reached, written = np.maximum(positions + 1 - (window or 2**30), 0), {}
            for item in items[np.argsort(items[:, KEYS_BEGIN], kind="stable")].tolist():
                rows, begin, end = (
                    slice(item[FIRST_ROW], item[FIRST_ROW] + item[ROWS]),
                    item[KEYS_BEGIN],
                    item[KEYS_END],
                )
                count = (end - 1) // segment - begin // segment + 1 if MODES[mode].deterministic else 1
                for number, row in enumerate(range(rows.start, rows.stop)):
                    assert begin == written[row][0] if row in written else begin <= reached[row]
                    first = item[PARTIAL] + number * item[PARTIALS]
                    places = written.get(row, (0, []))[1] + [*range(first, first + count)] * bool(
                        item[PARTIALS]
                    )
                    written[row] = end, places
            assert all(written[row][0] >= end for row, end in enumerate(ends))
            assert all(written[row][0] <= length for row, length in enumerate(lengths.repeat(runs)))
            assert {row: places for row, (_, places) in written.items() if places} == {
                row: list(places) for row, places in merges.items()
            }
            places = [place for each in merges.values() for place in each]
            layer = next(at for at, each in executor.state.cache.groups.items() if each == group)
            sizes = executor.spec.attentions[layer]
            assert sorted(places) == list(range(len(places)))
            room = partial_bytes(executor.programs)
            assert len(places) * sizes.heads * (sizes.value_size + 2) * 4 <= room


@pytest.mark.parametrize("streams", [0, 1, 64, 511, 512])
@pytest.mark.parametrize(("prompt", "cached"), [(20, 0), (33, 0), (300, 0), (300, 100_000), (1000, 8_000)])
def test_a_chat_turn_among_streams_replays_a_graph(streams, prompt, cached):
    llama = card("llama-8b", "graphs")
    before = llama.executor.replayed_steps, llama.executor.launched_steps
    llama.run([(1, 700)] * streams + [(prompt, cached + prompt)])
    assert (llama.executor.replayed_steps, llama.executor.launched_steps) == (before[0] + 1, before[1])
    assert llama.shape.rows - streams - prompt < 128
    wide_rows = llama.plans[0].wide.reshape(-1, layout.ITEM_WORDS)[:, ROWS]
    assert wide_rows.any() == (prompt > 32)
    assert llama.recordings < 70


def test_a_recording_has_room_for_the_most_wide_tiles():
    llama = card("llama-8b", "graphs")
    wide, _ = llama.run([(33, 50_000)] * 31)
    assert llama.shape.rows == 1024
    assert len(set(wide.items[wide.items[:, ROWS] > 0, FIRST_ROW])) == 62


def test_a_step_with_logits_for_every_row_gets_a_recording_that_has_them():
    llama = card("llama-8b", "graphs")
    llama.run([(700, 700)], all_logits=True)
    assert (llama.shape.rows, llama.shape.logit_rows) == (704, 704)


def test_without_graphs_steps_are_neither_padded_nor_recorded():
    llama = Card("llama-8b", "no graphs")
    llama.run([(1, 700)] * 5 + [(40, 40)])
    assert (llama.shape.rows, llama.shape.logit_rows) == (45, 6)
    assert (llama.executor.replayed_steps, llama.executor.launched_steps) == (0, 1)
    assert not hasattr(llama, "recordings")
