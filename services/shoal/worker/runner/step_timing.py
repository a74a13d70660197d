"""Times steps of several sizes on an idle model, so that speculation knows what a guess costs."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from shoal.worker.engine.kv_cache import CacheGroup
from shoal.worker.engine.step import NO_STATE, Draw, Drawn, PageTables, Sampling, Step
from shoal.worker.engine.step_times import StepTimes

RUN_ROWS = 8  # of each timed sequence: a token, and the guesses after it
_MOST_ROWS = 1024
# A timed row's logits stay in the host's memory, and beyond so many rows a CPU is bound by arithmetic anyway.
_MOST_CPU_ROWS = 32
_ROUNDS = 3
# Larger steps are left to extrapolation once a round takes this long, and the last doubling of the rows has
# raised the time by this factor. A line from the curve's flat start would make every further row seem free.
_ROUND_SECONDS, _STEEP_RISE = 0.15, 1.4

RunStep = Callable[[Step, list[Draw]], Drawn]


def idle_step(rows: int, run_rows: int, groups: Sequence[CacheGroup], vocab_size: int, states: bool) -> Step:
    """Sequences that begin in this step, each on one page. Their tokens differ, so their experts do too."""
    numbers = np.arange(rows, dtype=np.int32)
    owners, positions = np.divmod(numbers, run_rows)
    starts = np.append(numbers[::run_rows], np.int32(rows))
    tokens = np.random.default_rng(0).integers(vocab_size, size=rows, dtype=np.int32)
    slots = np.tile(owners * groups[0].page_size + positions, (len(groups), 1))
    tables = PageTables.whole(np.tile(owners[::run_rows, None], (len(groups), 1, 1)))
    step = Step(tokens, positions, slots, starts, tables, numbers)
    if states:  # The sequences start from zeros, and keep nothing.
        no_states = np.full(rows, NO_STATE, np.int32)
        step = replace(step, state_sources=no_states[::run_rows], state_targets=no_states)
    return step


def time_steps(
    make_step: Callable[[int], Step],
    run: RunStep,
    most_rows: int,
    every_size_to: int = 0,
    clock: Callable[[], float] = time.perf_counter,
) -> StepTimes:
    """The sizes double after `every_size_to`, up to `most_rows`, which is at least 2.

    Other work only ever adds time, so each size keeps its quickest round.
    """

    def seconds_for(rows: int) -> float:
        step, draws = make_step(rows), [Draw(Sampling())] * rows
        began = clock()
        run(step, draws)
        return clock() - began

    sizes, quickest, most_rows = [1], defaultdict[int, float](lambda: math.inf), min(most_rows, _MOST_ROWS)
    for _ in range(_ROUNDS):
        # Any round may add sizes, since a pause in an earlier one may have passed for a steep rise.
        for rows in sizes:
            quickest[rows] = min(quickest[rows], seconds_for(rows))
            if rows == sizes[-1] < most_rows and not _may_extrapolate(rows, quickest):
                sizes.append(rows + 1 if rows < every_size_to else min(2 * rows, most_rows))
    # No step is truly slower than a larger one.
    seconds = np.minimum.accumulate(list(quickest.values())[::-1])[::-1]
    return StepTimes(tuple(sizes), tuple(seconds.tolist()))


def time_cpu_steps(
    make_step: Callable[[int], Step], run: RunStep, most_rows: int, every_size_to: int = 0
) -> StepTimes:
    times = time_steps(make_step, run, min(most_rows, _MOST_CPU_ROWS), every_size_to)
    return times.compute_bound_beyond() if times.rows[-1] == _MOST_CPU_ROWS else times


def _may_extrapolate(rows: int, seconds: dict[int, float]) -> bool:
    """`seconds` is by size, up to `rows`."""
    is_slow = rows >= RUN_ROWS and sum(seconds.values()) >= _ROUND_SECONDS
    return is_slow and seconds[rows] >= _STEEP_RISE * seconds[rows // 2]
