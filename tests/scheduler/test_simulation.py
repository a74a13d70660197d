"""The scheduler's control policy under seeded histories of joins, deaths, timeouts, bad loads and restarts.

`make chaos` runs the long form. A failure prints its seed's story.
"""

import asyncio
import logging
import time
from collections import Counter

import pytest

from tests.scheduler.simulation.clock import VirtualLoop
from tests.scheduler.simulation.world import World


def simulate(seed):
    loop = VirtualLoop()

    async def history():
        world = World(loop, seed)
        await world.run()
        return world

    with pytest.MonkeyPatch.context() as patch, asyncio.Runner(loop_factory=lambda: loop) as runner:
        patch.setattr(time, "monotonic", loop.time)
        world = runner.run(history())
    world.promises.broken += [f"an error went unhandled: {each}" for each in loop.errors]
    return world


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL, "shoal")


@pytest.mark.parametrize(
    "histories", [200, pytest.param(10_000, marks=[pytest.mark.chaos, pytest.mark.timeout(1800)])]
)
@pytest.mark.slow
def test_every_history_keeps_the_promises(histories):
    seen = Counter()
    for seed in range(histories):
        world = simulate(seed)
        assert not world.promises.broken, "\n".join([f"seed {seed}", *world.story, *world.promises.broken])
        seen += world.promises.seen
    print(f"{histories:,} histories: {dict(seen)}")
    outcomes = {f"an update {how}" for how in ("succeeded", "failed", "returned", "stuck")}
    moves = {f"a move for the reason {each}" for each in ("waiting", "faster")}
    assert seen.keys() == {*outcomes, *moves, "a stream changed weights", "NO_WORKER", "QUEUE_FULL"}


def test_a_seed_repeats_its_history():
    assert simulate(1).story == simulate(1).story != simulate(2).story
