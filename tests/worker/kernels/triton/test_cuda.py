"""The class `Cuda`, on a simulated card whose graphs replay the interpreter's launches (see checkers/)."""

import gc
import os
import weakref
from contextlib import suppress

import numpy as np
import pytest
import torch
from triton.runtime.errors import OutOfResources

from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.models.spec import Norm
from shoal.models.weights import NormWeights
from shoal.worker.doctor.comparisons import with_tuned_tiles
from shoal.worker.engine.step import Draw, Sampling, Scoring
from shoal.worker.kernels.triton import devices, rowwise
from shoal.worker.kernels.triton.products.tile_choices import TileChoices
from shoal.worker.kernels.triton.products.tuning import Tuner
from tests.checkpoints import make_checkpoint
from tests.worker.kernels.triton.checkers.capture import CudaFault
from tests.worker.kernels.triton.checkers.simulated_card import serve_on_simulated_card
from tests.worker.models.driving import Feed, forward, greedy, open_runner, random_tokens

pytestmark = [
    pytest.mark.skipif(
        os.environ["TEST_DEVICE"] != "cpu", reason="on a card, every other test runs the class"
    ),
    pytest.mark.usefixtures("poisoned_memory"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # The interpreter computes on padding too.
]


def rms_norm(x, scale, epsilon):
    return rowwise.norm(x, NormWeights(Norm(epsilon=epsilon), scale, None))


@pytest.fixture
def card(monkeypatch):
    return serve_on_simulated_card(monkeypatch)


@pytest.fixture
def cuda(card):
    return devices.Cuda("cpu")


FAMILIES = {
    "qwen3_moe": {"num_hidden_layers": 1, "num_experts": 3, "num_experts_per_tok": 2},
    "qwen3_5_text": {"num_hidden_layers": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_steps_match_the_reference_and_wait_for_nothing(tmp_path, card, family):
    folder, tokens = make_checkpoint(tmp_path, family, **FAMILIES[family]), random_tokens(60, 320)
    runner, reference = open_runner(folder, "triton", max_step_tokens=8), open_runner(folder, "reference")
    assert "simulated H100" in runner.description
    # The page tables grow twice, and so move, after the graphs have been recorded.
    steps = [
        [Feed(tokens[:3], 0, [5])],
        [Feed(tokens[3:50], 3, [5, 1, 9, 2], [46])],
        [Feed([-1], 50, [5, 1, 9, 2]), Feed(tokens[50:55], 0, [3], [4])],
        [Feed([-1], 51, [5, 1, 9, 2]), Feed([-2], 5, [3])],
    ]

    def run(model):
        waits = []
        for feeds in steps:
            forward(model, *feeds)
            count = sum(len(feed.wanted or feed.tokens) for feed in feeds)
            waits.append(model.sample([Draw(Sampling(), scoring=Scoring(2))] * count))
        return waits

    waits_before, replays_before = card.waits, card.replays
    found = run(runner)
    assert (card.waits - waits_before, card.replays - replays_before) == (0, 3)
    assert [wait().tokens for wait in found] == [wait().tokens for wait in run(reference)]
    np.testing.assert_allclose(runner.logits(), reference.logits(), rtol=0, atol=2e-4)


@pytest.mark.slow
def test_new_weights_get_new_graphs(tmp_path, card):
    first, second = (make_checkpoint(tmp_path / str(seed), seed=seed, num_hidden_layers=1) for seed in (0, 1))
    runner, reference = open_runner(first, "triton", max_step_tokens=2), open_runner(second, "reference")
    runner.release()
    runner.load(second, reference.fingerprint)
    assert greedy(runner, [5, 17], 3) == greedy(reference, [5, 17], 3)


@pytest.mark.slow
def test_a_tiling_that_did_not_fit_keeps_no_memory_from_a_release(tmp_path, card, monkeypatch):
    def refuse(error):  # as in Triton's CompiledKernel, where the error and this frame then hold each other
        raise error

    def settle(choices, *_):
        settled.append(weakref.ref(choices))
        with suppress(OutOfResources):
            refuse(OutOfResources(2, 1, "shared memory"))

    settled, folder = [], make_checkpoint(tmp_path, num_hidden_layers=1)
    monkeypatch.setattr(TileChoices, "settle", settle)
    gc.disable()
    try:
        runner = open_runner(folder, "triton", max_step_tokens=1, no_graphs=True)
        gc.freeze()  # as a worker does once it serves
        runner.release()
        assert [each() for each in settled] == [None]
    finally:
        gc.unfreeze()
        gc.enable()


@pytest.mark.slow
def test_the_doctors_check_of_tuning_has_products_that_are_worth_timing(card, monkeypatch):
    held = []
    monkeypatch.setattr(Tuner, "choose", lambda _, contest, tick: held.append(contest) or contest.plain)
    settings = WorkerSettings(backend="triton", device="cpu", threads=1, no_graphs=True)
    assert not with_tuned_tiles("experts", settings).failed
    assert len(held) == 2


def test_a_download_has_the_values_of_its_own_moment_and_waits_for_no_later_work(card, cuda):
    words = torch.zeros(4, dtype=torch.int32)
    cuda.upload(np.int32([1, 2, 3]), words)
    wait = cuda.download(words[::2])
    cuda.upload(np.int32([7, 8, 9]), words)
    assert wait().tolist() == [1, 3]
    assert card.finished < card.queued


def test_timing_leaves_out_the_first_run_and_waits_only_after_the_last(card, cuda):
    waits = []
    assert cuda.time(lambda: (waits.append(card.waits), card.queue(), card.queue())) == 0.002
    assert waits == [0] + [1] * (len(waits) - 1)
    assert (len(waits) > 2, card.waits) == (True, 2)


def test_a_triton_that_cannot_start_is_explained(card, monkeypatch):
    def fail():
        raise AssertionError("libcuda.so cannot found!")

    monkeypatch.setattr(devices.triton.runtime.driver.active, "get_current_target", fail)
    with pytest.raises(SetupError, match=r"needs a C compiler.*libcuda\.so cannot found"):
        devices.Cuda("cpu")


def test_a_card_that_has_failed_ends_the_process_at_the_next_load(cuda, monkeypatch, caplog):
    def fail():
        raise torch.AcceleratorError("an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "synchronize", fail)
    monkeypatch.setattr(os, "_exit", lambda code: pytest.fail(f"exit {code}"))
    with pytest.raises(pytest.fail.Exception, match="exit 1"):
        cuda.trim()
    assert "illegal memory access" in caplog.text


class TestTheSimulatedCard:
    """It must refuse what a card refuses, or the tests above would show nothing."""

    @staticmethod
    def capture(work):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph

    @pytest.mark.parametrize(
        ("work", "message"),
        [
            (lambda cuda, x: x.sum().item(), "waits for the device"),
            (lambda cuda, x: x[x > 0], "waits for the device"),
            (lambda cuda, x: torch.cuda.synchronize(), "synchronize is not allowed"),
            (lambda cuda, x: cuda.upload(np.int32([1]), x[0]), "pinning memory is not allowed"),
            (lambda cuda, x: x + torch.tensor([1.0, 2.0]), "brings values from the host"),
            (lambda cuda, x: rms_norm(x.half(), x[0], 0.1), "_norm would be compiled"),
        ],
    )
    def test_a_capture_cannot_involve_the_host(self, cuda, work, message):
        x = torch.ones(3, 2)
        rms_norm(x, x[0], 0.1)
        with pytest.raises(CudaFault, match=message):
            self.capture(lambda: work(cuda, x))

    def test_a_replay_has_the_old_numbers_and_addresses_and_the_new_contents(self, card):
        given = {"x": torch.ones(1, 2), "factor": 2}
        first, scale, out = given["x"], torch.ones(2), torch.zeros(1, 2)
        rms_norm(first, scale, 0.0)
        graph = self.capture(lambda: out.add_(rms_norm(given["x"], scale, 0.0) * given["factor"]))
        assert not out.any()
        first.neg_()
        given.update(x=torch.ones(1, 2), factor=3)
        graph.replay()
        assert out.tolist() == [[-2, -2]]
        del first
        with pytest.raises(CudaFault, match="freed after its capture"):
            graph.replay()

    def test_pinned_copies_run_as_late_as_they_may(self, card):
        pinned, words = torch.empty(2, dtype=torch.int32, pin_memory=True), torch.ones(2, dtype=torch.int32)
        pinned.copy_(words, non_blocking=True)
        assert pinned.tolist() != [1, 1]
        torch.cuda.synchronize()
        assert pinned.tolist() == [1, 1]
        words.copy_(pinned, non_blocking=True)
        pinned.zero_()
        with pytest.raises(CudaFault, match="pinned memory was written"):
            torch.cuda.synchronize()

    def test_two_streams_need_an_order(self, cuda):
        words = torch.ones(2, dtype=torch.int32)
        cuda.download(words)
        with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(CudaFault, match="nothing orders"):
            cuda.download(words)

    def test_a_call_must_fit_the_real_signature(self, card):
        with pytest.raises(TypeError, match="blocks"):
            torch.cuda.Event(blocks=True)
