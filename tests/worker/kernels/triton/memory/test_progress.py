"""The watchdog's view of a card that works through a step long after the host has launched it."""

import asyncio
import os
import subprocess
import sys

import pytest

from shoal.worker.host import watchdog
from tests.worker.kernels.triton.memory.shapes import run_step, whole

LAYERS = 12


class Died(Exception):
    pass


def watch(runner, card, launches, monkeypatch):
    """Gives how many heartbeats pass until the watchdog ends the worker. The card does a launch in each."""

    def die(message, *arguments):
        raise Died(message % arguments)

    def beat():
        beats.append(runner.progress())
        if len(beats) <= launches:
            card.queue.popleft()()

    monkeypatch.setattr(watchdog, "die", die)
    monkeypatch.setattr(watchdog, "HEARTBEAT_SECONDS", 1 / 1024)
    monkeypatch.setattr(watchdog.Watchdog, "_reset_switch", lambda _: None)  # It would end the tests.
    monkeypatch.setattr(watchdog, "DeadMansSwitch", object)
    dog, beats = watchdog.Watchdog(stall_timeout=3 / 1024), []
    dog.progress, dog.on_beat = runner.progress, beat
    with pytest.raises(Died, match="a step has made no progress"):
        asyncio.run(dog.run())
    return len(beats)


@pytest.mark.parametrize("launches", [LAYERS, 5, 0])
def test_a_worker_lives_for_as_long_as_its_card_gets_further(card_of, monkeypatch, launches):
    card = card_of(24)
    runner = card.open(whole("llama-8b", LAYERS))
    card.queue.clear()
    run_step(runner, [4096], context=100_000)
    assert len(card.queue) == LAYERS
    assert watch(runner, card, launches, monkeypatch) == launches + 4


def test_a_small_step_spends_no_launch_on_marks(card_of):
    card = card_of(24)
    runner = card.open(whole("llama-8b", 1), no_graphs=True)
    card.queue.clear()
    run_step(runner, [1] * 64)
    assert not card.queue


@pytest.mark.slow
def test_each_compiled_kernel_is_progress_for_every_model():
    program = """
import torch, triton
from triton.backends.compiler import GPUTarget
from shoal.worker.kernels.triton.progress import Progress, _mark
first, second = Progress(torch.device("cpu")), Progress(torch.device("cpu"))
before = first.value(), second.value()
source = triton.compiler.ASTSource(_mark, {"reached": "*i32", "layer": "i32"})
triton.compile(source, GPUTarget("cuda", 90, 32))
assert first.value() != before[0] and second.value() != before[1]
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)
