"""The tuner, with a clock and timings that the tests make up."""

import logging
from dataclasses import replace

import pytest
import torch
from triton.runtime.errors import OutOfResources

from shoal.common.errors import SetupError
from shoal.worker.kernels.triton.disk_cache import CheckedCache
from shoal.worker.kernels.triton.products import tile_choices, tuning
from shoal.worker.kernels.triton.products.dense import DenseProducts
from shoal.worker.kernels.triton.products.product import Product
from shoal.worker.kernels.triton.products.tile_choices import TileChoices
from shoal.worker.kernels.triton.products.tuning import BUDGET_SECONDS, Contest, Tuner
from shoal.worker.kernels.triton.weights import DeviceStore
from tests.quantized import random_matrix

SECONDS = {"plain": 3, "slow": 4, "quick": 2, "quickest": 1}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "get_cache_manager", CheckedCache)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


class Card:
    """Each timing moves the clock on by `cost` seconds."""

    def __init__(self, name="H100", cost=1):
        self.now, self.timed, self._cost = 0, [], cost
        self._tuner = Tuner(name, self._time, lambda: self.now)

    def choose(self, results=None, failures=None, **changes):
        def run(choice):
            if choice in (failures or {}):
                raise failures[choice]
            return choice

        contest = Contest(
            name="a product",
            key="source",
            plain="plain",
            others=list(SECONDS)[1:],
            run=run,
            result=lambda choice: torch.tensor([1, (results or {}).get(choice, 0.5)]),
            exact=False,
        )
        return self._tuner.choose(replace(contest, **changes), lambda: None)

    def _time(self, work):
        self.now += self._cost
        self.timed.append(work())
        return SECONDS[self.timed[-1]]


def test_the_fastest_wins_and_the_next_start_times_nothing():
    first, second = Card(), Card()
    assert (first.choose(), first.timed) == ("quickest", list(SECONDS))
    assert (second.choose(), second.timed) == ("quickest", [])


@pytest.mark.parametrize("change", ["card", "triton", "source", "choices", "exactness"])
def test_a_winner_is_remembered_only_for_the_same_contest(monkeypatch, change):
    Card().choose()
    card = Card("A100" if change == "card" else "H100")
    if change == "triton":
        monkeypatch.setattr(tuning.triton, "__version__", "99")
    changes = {"source": {"key": "new"}, "choices": {"others": ["quickest"]}, "exactness": {"exact": True}}
    card.choose(**changes.get(change, {}))
    assert card.timed


@pytest.mark.parametrize("damage", [b"", b"'slow'", b"\xff\xfe"])
def test_a_damaged_file_costs_only_time(tmp_path, damage):
    Card().choose()
    (file,) = tmp_path.glob("*/tuned.txt")
    file.write_bytes(damage)
    assert Card().choose() == "quickest"
    assert file.read_text() == "'quickest'"


@pytest.mark.parametrize("error", [OSError, SetupError])
def test_so_does_a_cache_that_cannot_be_written(monkeypatch, error):
    def refuse(*_, **__):
        raise error("full")

    monkeypatch.setattr(CheckedCache, "put", refuse)
    assert Card().choose() == "quickest"


def test_tuning_stops_at_its_budget_and_goes_on_at_the_next_start():
    card = Card(cost=BUDGET_SECONDS / 7)
    assert [card.choose(key=key) for key in "abc"] == ["quickest", "quick", "plain"]
    assert card.now == pytest.approx(BUDGET_SECONDS)
    assert card.choose(key="a") == "quickest"
    later = Card()
    assert [later.choose(key=key) for key in "abc"] == ["quickest"] * 3
    assert later.timed == 2 * list(SECONDS)


@pytest.mark.parametrize("error", [OutOfResources(2, 1, "shared memory"), RuntimeError("a pass failed")])
def test_a_choice_that_the_card_cannot_run_is_skipped(error):
    assert Card().choose(failures={"quickest": error}) == "quick"


def test_a_lack_of_memory_leaves_the_plain_choice_only_for_this_start():
    assert Card().choose(failures={"quick": torch.OutOfMemoryError()}) == "plain"
    assert Card().choose() == "quickest"


@pytest.mark.parametrize("wrong", [0.6, torch.nan])
def test_a_winner_with_a_wrong_result_is_dropped_with_a_warning(caplog, wrong):
    assert Card().choose(results={"quickest": wrong, "quick": 0.501}) == "quick"
    (warning,) = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert "a product gives a wrong result with quickest" in warning


def test_an_exact_contest_drops_a_winner_for_one_bit(caplog):
    assert Card().choose(results={"quickest": 0.5 + 2**-24}, exact=True) == "quick"
    assert all(each.levelno < logging.WARNING for each in caplog.records)


@pytest.mark.slow
def test_steps_take_the_tiles_that_won_for_their_size_and_time_nothing(place, monkeypatch):
    monkeypatch.setattr(tile_choices, "_LEAST_TUNED_WEIGHTS", 0)
    monkeypatch.setattr(tile_choices, "_COMPARED_ROWS", 19)
    launched, timed, run = [], [], Product.run
    monkeypatch.setattr(
        Product, "run", lambda own, tiles, *more: launched.append(tiles) or run(own, tiles, *more)
    )

    def timer(work):
        work()
        timed.append(launched[-1])
        return 1 / launched[-1].splits

    choices = TileChoices(False, 1056, Tuner("H100", timer))
    dense, store = DenseProducts(choices, False), DeviceStore(torch.device(place), torch.float16)
    layers = [store.matrix([random_matrix("Q4_0", 24, 1024, seed)], None, False) for seed in (0, 1)]
    x = torch.randn(20, 1024, dtype=torch.float16, device=place)
    plain, _ = (dense.project(x, each) for each in layers)
    assert not timed
    choices.settle(16, lambda: None)
    assert len(timed) == len(set(timed)) > 1, "like layers are tuned once"
    launched.clear(), timed.clear()
    torch.testing.assert_close(dense.project(x[:3], layers[0]), plain[:3], rtol=0, atol=0.005)
    dense.project(x[:3], layers[1]), dense.project(x, layers[1])
    assert ([each.splits for each in launched], timed) == ([2, 2, 1], [])


@pytest.mark.parametrize(("deterministic", "wins"), [(False, True), (True, False)])
def test_faster_tiles_that_change_a_bit_win_only_without_determinism(place, monkeypatch, deterministic, wins):
    monkeypatch.setattr(tile_choices, "_LEAST_TUNED_WEIGHTS", 0)
    launched = []

    def run(product, tiles, x, out, routing, shrunk=None):
        launched.append(tiles)
        out.fill_(1 + 2**-10 * (tiles != launched[0]))

    monkeypatch.setattr(Product, "run", run)
    tuner = Tuner("H100", lambda work: work() or 1 + (launched[-1] == launched[0]))
    choices = TileChoices(deterministic, 1056, tuner)
    matrix = DeviceStore(torch.device(place), torch.float16).matrix(
        [random_matrix("Q4_0", 8, 64)], None, False
    )
    dense, x = DenseProducts(choices, deterministic), torch.ones(3, 64, dtype=torch.float16, device=place)
    before = dense.project(x, matrix)
    choices.settle(16, lambda: None)
    assert len(set(launched)) > 1
    assert torch.equal(dense.project(x, matrix), before) != wins
