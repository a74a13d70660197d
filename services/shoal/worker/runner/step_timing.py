"""Times steps of several sizes on an idle model, so that speculation knows what a guess costs."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from shoal.worker.engine.kv_cache import CacheGroup
from shoal.worker.engine.step import NO_STATE, Draw, Drawn, PageTables, Sampling, Step
from shoal.worker.engine.step_times import StepTimes

RUN_ROWS = 8  # of each timed sequence: a token, and the guesses after it
_MOST_ROWS = 1024
_ROUNDS = 3
_ROUND_SECONDS = 0.15  # Once a round has taken this long, larger steps are left to extrapolation.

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
    clock: Callable[[], float] = time.perf_counter,
) -> StepTimes:
    """`most_rows` is at least 2. Other work only ever adds time, so each size keeps its quickest round."""

    def seconds_for(rows: int) -> float:
        step, draws = make_step(rows), [Draw(Sampling())] * rows
        began = clock()
        run(step, draws)
        return clock() - began

    sizes, first_round, most_rows = [1], [seconds_for(1)], min(most_rows, _MOST_ROWS)
    while sizes[-1] < most_rows and (sizes[-1] < RUN_ROWS or sum(first_round) < _ROUND_SECONDS):
        sizes.append(min(2 * sizes[-1], most_rows))
        first_round.append(seconds_for(sizes[-1]))
    rounds = [first_round, *(list(map(seconds_for, sizes)) for _ in range(_ROUNDS - 1))]
    # No step is truly slower than a larger one.
    seconds = np.minimum.accumulate(np.min(rounds, axis=0)[::-1])[::-1]
    return StepTimes(tuple(sizes), tuple(seconds.tolist()))
