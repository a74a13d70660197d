"""A runner keeps its weights through every failure that can be foreseen, and recovers from the others."""

import gc
import os
import shutil
import threading
import weakref

import pytest
import torch

from shoal.checkpoint.safetensors_file import StoredTensor
from shoal.common.errors import SetupError
from shoal.worker.kernels.reference.weights import TorchStore
from shoal.worker.runner import memory_plan as memory
from shoal.worker.runner.device import Device
from tests.checkpoint.test_weights import FILE, NORM, open_checkpoint
from tests.checkpoints import make_checkpoint, rewrite, spoil
from tests.worker.models.driving import BACKENDS, greedy, open_runner

PROMPT = [5, 17, 200, 3]
CACHE_BYTES = 4096 * 512  # of open_runner's tokens


@pytest.fixture
def old(tmp_path):
    return make_checkpoint(tmp_path / "old", dtype=torch.bfloat16, vocab_size=10_000)


@pytest.fixture
def new(tmp_path):
    """Twice the size of the old weights."""
    return make_checkpoint(tmp_path / "new", seed=1, vocab_size=10_000)


def state(runner):
    return runner.fingerprint, greedy(runner, PROMPT, 8)


def swap_for_a_fifo(file):
    file.unlink()
    os.mkfifo(file)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "No such file"),
        (lambda folder: swap_for_a_fifo(folder / FILE), "not a regular file"),
        (lambda folder: os.truncate(folder / FILE, 9000), "is truncated"),
        (lambda folder: rewrite(folder / FILE, {NORM: torch.ones(3)}), "has the shape"),
        (lambda folder: spoil(folder, NORM), f"{NORM} holds a NaN"),
        (lambda folder: spoil(folder, NORM, 0.5), "has changed"),
    ],
)
def test_files_that_change_after_their_check_cost_no_working_weights(old, new, damage, cause):
    runner = open_runner(old, "reference")
    before, checked = state(runner), runner.check(new)
    damage(new)
    with pytest.raises(SetupError, match=cause):
        runner.load(new, checked)
    assert state(runner) == before


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_is_refused_at_start_up_and_by_the_check(old, new, backend):
    spoil(new, NORM)
    with pytest.raises(SetupError, match=f"{NORM} holds a NaN"):
        open_runner(new, backend)
    with pytest.raises(SetupError, match=f"{NORM} holds a NaN"):
        open_runner(old, backend).check(new)


@pytest.fixture
def blocks_read(monkeypatch):
    """Gets what its `note` returns, each time that a block is read."""

    class Notes(list):
        note = staticmethod(lambda: None)

    notes, fill = Notes(), StoredTensor._fill
    monkeypatch.setattr(StoredTensor, "_fill", lambda *args: (notes.append(notes.note()), fill(*args)))
    return notes


def test_a_check_and_its_load_each_read_the_files_once_and_progress_with_every_block(old, new, blocks_read):
    runner = open_runner(old, "reference")
    # Several threads read at once, and two of them may start a block at the same count.
    blocks, blocks_read.note = len(blocks_read), lambda: (threading.current_thread(), runner.progress())
    blocks_read.clear()
    runner.load(new, runner.check(new))
    assert len(set(blocks_read)) == len(blocks_read) == 2 * blocks


def test_files_that_were_found_wrong_are_not_read_again_until_they_change(old, new, blocks_read, tmp_path):
    runner = open_runner(old, "reference")
    wanted, good = runner.check(new), shutil.copyfile(new / FILE, tmp_path / "good")
    runner.release()
    spoil(new, NORM, 0.5)
    reads = []
    for _ in range(3):
        blocks_read.clear()
        with pytest.raises(SetupError, match="has changed"):
            runner.load(new, wanted)
        reads.append(bool(blocks_read))
    assert reads == [True, False, False]
    good.replace(new / FILE)
    runner.load(new, wanted)
    assert runner.fingerprint == wanted


class Machine:
    """Memory in which the runner's weights are all that changes. The cache is never touched."""

    def __init__(self, monkeypatch, old, total, on_gpu=False):
        self.total, self.runner, self._held = total, None, open_checkpoint(old).size
        monkeypatch.setattr(Device, "free_memory", lambda _: self.total - self._resident())
        monkeypatch.setattr(memory, "_resident_bytes", self._resident)
        self.runner = open_runner(old, "reference")
        self.runner._device.on_gpu = on_gpu

    def _resident(self):
        return self._held if self.runner and self.runner.fingerprint else 0


@pytest.mark.parametrize("on_gpu", [False, True])
def test_new_weights_need_room_beside_the_whole_cache_and_not_beside_the_old(monkeypatch, old, new, on_gpu):
    needed, fingerprint = open_checkpoint(new).size + CACHE_BYTES, open_checkpoint(new).fingerprint()
    runner = Machine(monkeypatch, old, needed - 1, on_gpu).runner
    before = state(runner)
    for call in (lambda: runner.check(new), lambda: runner.load(new, fingerprint)):
        with pytest.raises(SetupError, match=r"does not fit: .* a KV cache of 4,096 tokens"):
            call()
    assert state(runner) == before

    runner = Machine(monkeypatch, old, needed, on_gpu).runner
    runner.load(new, runner.check(new))
    assert runner.fingerprint == fingerprint


def test_a_host_that_has_filled_up_takes_weights_of_the_same_size_and_no_larger(monkeypatch, old, new):
    machine = Machine(monkeypatch, old, 1 << 30)
    runner, machine.total = machine.runner, open_checkpoint(old).size + CACHE_BYTES // 2
    with pytest.raises(SetupError, match="does not fit"):
        runner.check(new)
    before = state(runner)
    runner.load(old, runner.check(old))
    assert state(runner) == before


def test_a_released_runner_checks_weights_while_a_trainer_holds_its_memory(monkeypatch, old, new):
    machine = Machine(monkeypatch, old, 1 << 30)
    runner, machine.total = machine.runner, 0
    runner.release()
    checked = runner.check(new)
    with pytest.raises(SetupError, match="does not fit"):
        runner.load(new, checked)
    assert runner.fingerprint is None
    machine.total = 1 << 30
    runner.load(new, checked)
    assert state(runner) == state(open_runner(new, "reference"))


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
def test_a_load_that_runs_out_of_memory_holds_none_and_a_later_one_works(monkeypatch, old, new, error):
    runner, store, stored = open_runner(old, "reference"), TorchStore.matrix, []
    before, checked = state(runner), runner.check(new)

    def store_three(*arguments):
        if len(stored) == 3:
            raise error
        stored.append(weakref.ref(matrix := store(*arguments)))
        return matrix

    with monkeypatch.context() as patch:
        patch.setattr(TorchStore, "matrix", store_three)
        gc.disable()  # The memory is needed at once, while the caller still holds the error.
        try:
            with pytest.raises(SetupError, match="memory ran out") as refusal:
                runner.load(new, checked)
            assert [each() for each in stored] == [None] * 3, refusal
        finally:
            gc.enable()
    assert runner.fingerprint is None
    with pytest.raises(RuntimeError, match="not loaded"):
        greedy(runner, PROMPT, 1)
    runner.load(old, before[0])
    assert state(runner) == before


def test_files_that_change_in_the_middle_of_a_load_are_not_served(old, new, blocks_read):
    runner = open_runner(old, "reference")
    before, checked = state(runner), runner.check(new)
    blocks_read.clear()
    blocks_read.note = lambda: len(blocks_read) == 0 and spoil(new, NORM, 0.5)
    with pytest.raises(SetupError, match="has changed"):
        runner.load(new, checked)
    assert runner.fingerprint is None
    runner.load(old, before[0])
    assert state(runner) == before
