"""Whole models with LoRA adapters: against the reference back end, in recorded steps, and bit for bit."""

import os

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from shoal.worker.engine.step import NO_ADAPTER, Draw, Sampling, Scoring
from tests.adapters import make_adapter
from tests.checkpoints import make_checkpoint
from tests.worker.kernels.triton.checkers.simulated_card import serve_on_simulated_card
from tests.worker.models.driving import Feed, forward, open_runner, random_tokens
from tests.worker.models.test_adapters import FAMILIES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("poisoned_memory"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # The interpreter computes on padding too.
]

SMALL = {"num_hidden_layers": 1, "vocab_size": 64, "intermediate_size": 48}
TOKENS = random_tokens(600, 64)
SLOTS = {"adapter_slots": 3, "max_adapter_rank": 20, "max_expert_rank": 9}
EVERY_LAYER = [""]  # with the head


@pytest.fixture
def base(tmp_path):
    return make_checkpoint(tmp_path / "base", **SMALL)


@pytest.fixture
def adapters(tmp_path, base):
    return (
        make_adapter(tmp_path / "all", base, 1, rank=20, targets=EVERY_LAYER),
        make_adapter(tmp_path / "few", base, 2, rank=3, targets=["v_proj", "up_proj"], dtype=np.float16),
    )


@pytest.fixture
def open_triton(place):
    return lambda folder, **settings: open_runner(
        folder, "triton", **{"device": place, "threads": 1, "max_step_tokens": 8} | settings
    )


def load(runner, slot, folder):
    runner.load_adapter(slot, runner.open_adapter(folder))


def logits_of(runner, *feeds):
    forward(runner, *feeds)
    return runner.logits()


def overlapped_steps(runner, adapters):
    """Launches steps that feed each other, and loads between them. Gives a wait for each step's draws."""
    waits = []

    def launch(*feeds):
        forward(runner, *feeds)
        waits.append(runner.sample([Draw(Sampling(), scoring=Scoring(2))] * len(feeds)))

    load(runner, 2, adapters[0])
    launch(Feed(TOKENS[:20], 0, [0, 1], [19], 2), Feed(TOKENS[20:23], 0, [2], [2]))  # too large to replay
    load(runner, 0, adapters[1])
    launch(Feed([-1], 20, [0, 1], None, 2), Feed([-2], 3, [2]), Feed(TOKENS[:3], 0, [3], [2], 0))
    load(runner, 2, adapters[1])
    launch(Feed([-2], 4, [2]))
    launch(Feed(TOKENS[:2], 0, [4], [1], 2), Feed([-1], 5, [2]))
    return waits


def assert_draws_match(found, expected):
    for own, wanted in zip((wait() for wait in found), (wait() for wait in expected), strict=True):
        assert own.tokens == wanted.tokens
        for row, scores in wanted.scores.items():
            assert own.scores[row].logprob == pytest.approx(scores.logprob, abs=2e-4)


@pytest.mark.skipif(os.environ["TEST_DEVICE"] != "cpu", reason="the next test does this on a card")
def test_loads_between_replayed_steps_wait_for_nothing_and_record_nothing(
    base, adapters, open_triton, monkeypatch
):
    card = serve_on_simulated_card(monkeypatch)
    runner = open_triton(base, **SLOTS)
    waits_before, replays_before = card.waits, card.replays  # A capture would count as a wait.
    found = overlapped_steps(runner, adapters)
    assert (card.waits - waits_before, card.replays - replays_before) == (0, 3)
    assert_draws_match(found, overlapped_steps(open_runner(base, "reference"), adapters))


@pytest.mark.gpu
@pytest.mark.skipif(os.environ["TEST_DEVICE"] == "cpu", reason="it needs a card")
def test_no_load_waits_for_a_card_or_changes_a_step_that_is_under_way(base, adapters, open_triton):
    runner = open_triton(base, **SLOTS)
    torch.cuda._sleep(1 << 30)  # The card is busy for these cycles, so everything below queues up.
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = overlapped_steps(runner, adapters)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_draws_match(found, overlapped_steps(open_runner(base, "reference"), adapters))


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "config"), FAMILIES.values(), ids=FAMILIES)
def test_every_layer_of_a_family_matches_the_reference(tmp_path, open_triton, family, config):
    folder = make_checkpoint(tmp_path / "base", family, **config)
    adapter = make_adapter(tmp_path / "adapter", folder, targets=EVERY_LAYER, strength=0.3)
    runners = open_runner(folder, "reference"), open_triton(folder, **SLOTS)
    for runner in runners:
        load(runner, 1, adapter)
    for feeds in [
        [Feed(TOKENS[:3], 0, [2], [2]), Feed(TOKENS[:20], 0, [0, 1], [4, 19], 1)],
        [Feed([5], 3, [2]), Feed([6, 7], 20, [0, 1], None, 1)],
    ]:
        expected, found = (logits_of(runner, *feeds) for runner in runners)
        np.testing.assert_allclose(found, expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize("rows", [150, pytest.param(600, marks=pytest.mark.gpu)])
def test_prompts_take_large_tiles_while_their_logit_rows_take_small_ones(
    base, adapters, open_triton, monkeypatch, rows
):
    if rows < 512:
        monkeypatch.setattr("shoal.worker.kernels.triton.adapters.plan._MOST_DECODING_ROWS", 100)
    runners = open_runner(base, "reference"), open_triton(base, dtype="float16", **SLOTS)
    for runner in runners:
        load(runner, 0, adapters[0])
        load(runner, 1, adapters[1])
    feeds = [Feed(TOKENS[:9], 0, [0], [8], 1), Feed(TOKENS[9:rows], 0, range(1, 40), range(60, 80), 0)]
    expected, found = (logits_of(runner, *feeds) for runner in runners)
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_rows_without_an_adapter_have_the_bits_of_a_worker_without_slots(
    base, adapters, open_triton, quantize
):
    without, runner = (open_triton(base, quantize=quantize, dtype="float16", **each) for each in ({}, SLOTS))
    load(runner, 1, adapters[0])
    plain, other = Feed(TOKENS[:3], 0, [0]), Feed(TOKENS[3:5], 0, [1])
    expected, found = (
        logits_of(without, plain, other),
        logits_of(runner, plain, other._replace(adapter_slot=1)),
    )
    assert found[:3].tobytes() == expected[:3].tobytes()
    assert np.abs(found[3:] - expected[3:]).max() > 0.1


@pytest.mark.skipif(os.environ["TEST_DEVICE"] != "cpu", reason="a card's graphs hide their launches")
def test_a_step_without_adapters_launches_what_a_worker_without_slots_does(
    base, adapters, open_triton, monkeypatch
):
    without, runner, launches = open_triton(base), open_triton(base, **SLOTS), []
    load(runner, 0, adapters[0])
    monkeypatch.setattr(
        InterpretedFunction, "run", lambda kernel, *_, grid, **__: launches.append((kernel.__name__, grid))
    )

    def launched(model, slot):
        launches.clear()
        forward(model, Feed(TOKENS[:3], 0, [0], None, slot))
        return list(launches)

    assert launched(runner, NO_ADAPTER) == launched(without, NO_ADAPTER) != launched(runner, 0)


@pytest.mark.parametrize(
    "settings", [{"dtype": "float32"}, {"dtype": "bfloat16", "quantize": "int4"}], ids=str
)
def test_deterministic_bits_depend_on_neither_the_batch_nor_the_slot(base, adapters, open_triton, settings):
    runner, own = open_triton(base, deterministic=True, **SLOTS, **settings), TOKENS[:22]
    for slot, folder in enumerate([*adapters, adapters[0]]):
        load(runner, slot, folder)
    alone = logits_of(runner, Feed(own, 0, [0, 1], None, 0))
    others = [Feed(TOKENS[30:37], 0, [4], [], 2), Feed([3], 0, [5], []), Feed([4, 5], 0, [6], [], 1)]
    mixed = [
        logits_of(runner, *others, Feed(own[:19], 0, [2, 3], None, 2)),
        logits_of(runner, others[2], Feed(own[19:], 19, [2, 3], None, 2)),  # recorded, with padding
    ]
    assert np.concatenate(mixed).tobytes() == alone.tobytes()


@pytest.mark.parametrize("slot", [3, -2])
def test_a_slot_that_does_not_exist_never_reaches_a_kernel(base, adapters, open_triton, slot):
    runner = open_triton(base, **SLOTS)
    with pytest.raises(ValueError, match=f"no adapter slot {slot} among 3"):
        load(runner, slot, adapters[0])
    with pytest.raises(ValueError, match=f"no adapter slot {slot} among 3"):
        forward(runner, Feed([1], 0, [0], None, slot), Feed([1], 0, [1], None, 0))
