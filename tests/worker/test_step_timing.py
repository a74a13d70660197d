import logging

import numpy as np
import pytest

from shoal.worker.engine.step_times import StepTimes
from shoal.worker.runner.step_timing import time_steps
from tests.checkpoints import make_checkpoint
from tests.worker.models.driving import open_runner


def timed(seconds_for, most_rows, every_size_to=0):
    """On a clock that only the steps move."""
    spent = []
    return time_steps(
        lambda rows: rows,
        lambda rows, _: spent.append(seconds_for(rows)),
        most_rows,
        every_size_to,
        lambda: sum(spent),
    )


def test_a_pause_in_one_round_changes_no_time():
    pauses = iter([0, 0, 0.05, 0, 0, 0.05])
    times = timed(lambda rows: 0.001 * (5 + rows) + next(pauses, 0), 12)
    assert times.rows == (1, 2, 4, 8, 12)
    assert times.seconds == pytest.approx([0.006, 0.007, 0.009, 0.013, 0.017])
    assert [times.at(3), times.at(112)] == pytest.approx([0.008, 0.117])


def test_a_slow_model_is_timed_only_as_far_as_one_sequence_guesses():
    assert timed(lambda rows: 1 + rows, 4096).rows == (1, 2, 4, 8)


def test_a_jump_between_two_small_sizes_is_seen_where_every_size_is_timed():
    times = timed(lambda rows: 1 + (rows > 6), 4096, every_size_to=8)
    assert times == StepTimes((1, 2, 3, 4, 5, 6, 7, 8), (1, 1, 1, 1, 1, 1, 2, 2))


def test_a_slow_model_is_timed_until_its_rows_stop_being_free():
    times = timed(lambda rows: 0.055 * max(1, rows / 200), 4096)
    assert times.rows[-1] == 512
    assert times.row_price(300, 2100) == pytest.approx(1)


def test_a_long_pause_does_not_end_the_timing_early():
    pauses = iter([0, 0, 0, 2])
    times = timed(lambda rows: 0.005 * max(1, rows / 200) + next(pauses, 0), 4096)
    assert times.rows[-1] == 1024
    assert times.row_price(300, 2100) == pytest.approx(1)


def test_a_size_that_was_slow_in_every_round_takes_the_next_ones_time():
    assert timed(lambda rows: 0.01 if rows == 2 else 0.001 * rows, 4).seconds == pytest.approx(
        [1e-3, 4e-3, 4e-3]
    )


def test_the_price_of_a_row():
    assert StepTimes.linear(128).row_price(64, 448) == pytest.approx(64 / (64 + 128))
    experts = StepTimes((1, 2, 4, 8), (10, 16, 25, 31))  # Each further row finds more of its experts read.
    assert [experts.row_price(1, most) for most in (1, 7)] == pytest.approx([0.6, 0.3])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "lfm2"])
def test_a_runner_times_its_own_model_once_for_each_weight_format(tmp_path, family, caplog):
    with caplog.at_level(logging.INFO):
        runner = open_runner(make_checkpoint(tmp_path, family), kv_cache_tokens=48)
        runner.load(tmp_path, runner.fingerprint)
    assert runner.step_times.rows[:4] == (1, 2, 4, 8)
    assert runner.step_times.rows[-1] <= 24, "three pages hold no more timed sequences"
    assert np.all(np.array(runner.step_times.seconds) > 0)
    assert caplog.text.count("milliseconds for a step") == 1


def test_a_cpu_takes_rows_beyond_those_that_it_times_to_cost_in_full(tmp_path):
    assert StepTimes((1, 32), (5, 6)).compute_bound_beyond().row_price(40, 280) == pytest.approx(1)
    assert open_runner(make_checkpoint(tmp_path)).step_times.rows[-1] <= 64


def test_nothing_is_timed_without_speculation(tmp_path):
    assert open_runner(make_checkpoint(tmp_path), speculative_tokens=0).step_times == StepTimes.linear(8)
