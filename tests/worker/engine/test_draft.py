"""When a draft model runs, and what it gains. Time here is simulated: only the two models' passes move it."""

import math
import random
import statistics
from collections import Counter
from itertools import count
from types import SimpleNamespace

import pytest

from shoal.worker.engine import loop
from shoal.worker.engine.speculation import draft_proposer
from shoal.worker.engine.speculation.draft_proposer import DraftProposer
from shoal.worker.engine.speculation.strategy import Speculation
from shoal.worker.engine.step_times import StepTimes
from tests.worker.engine import fake_runner
from tests.worker.engine.fake_draft import FakeDraftRunner, FreeDraft
from tests.worker.engine.fake_guides import Counting
from tests.worker.engine.fake_runner import VOCABULARY, Bench, expected, state_of

both_loops = pytest.mark.parametrize("overlaps", [False, True])
LARGE = StepTimes((1, 4, 8, 16), (0.1, 0.11, 0.16, 0.32))  # bound by memory for its first rows


def smaller(times, share):
    return StepTimes(times.rows, tuple(share * each for each in times.seconds))


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Answers do not repeat themselves either, so n-gram lookup gains nothing."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(draft_proposer, "time", clock)
    monkeypatch.setattr(
        fake_runner, "next_token", lambda context, own: (state_of(context) + own) % VOCABULARY
    )
    return clock


class Race(Bench):
    """`cost` is the draft's time as a share of the served model's. `timed_cost` is as it was timed."""

    def __init__(self, clock, right=None, cost=0.08, timed_cost=None, overlaps=False, times=LARGE):
        draft, self.clock, self._seeds = None, clock, count()
        if right is not None:
            draft, self.small = DraftProposer(VOCABULARY), FakeDraftRunner(right)
            self._take_time(self.small, smaller(times, cost))
            self.small.step_times = smaller(times, timed_cost or cost)
            draft.use_runner(self.small)
        self.speculation = Speculation(7, draft) if draft else None
        super().__init__(4000, 64, 256, overlaps, self.speculation)
        self._take_time(self.runner, times)

    def _take_time(self, runner, times):
        def forward(step, run=runner.forward):
            self.clock.now += times.at(len(step.tokens))
            run(step)

        runner.forward, runner.step_times = forward, times

    def seconds_for(self, rounds=3, at_once=1, prompt=20, answer=100, limit=None):
        """With a `limit`, the engine does not know how long the answers are."""
        began = self.clock.now
        for _ in range(rounds):
            prompts = [prompt_of(prompt, next(self._seeds)) for _ in range(at_once)]
            keys = {self.add(each, limit or answer): each for each in prompts}
            while limit and any(len(self.tokens(key)) < answer for key in keys):
                self.turn()
            for key in keys if limit else ():
                self.engine.drop(key)
            self.run()
            for key, each in keys.items():
                assert self.tokens(key)[:answer] == expected(each, answer)
        return self.clock.now - began


def speedup(clock, workload, **draft):
    plain = Race(clock, times=draft.get("times", LARGE)).seconds_for(**workload)
    return plain / Race(clock, **draft).seconds_for(**workload)


@both_loops
def test_a_good_draft_speeds_up_a_stream_and_a_better_one_guesses_further(clock, overlaps):
    good, better = Race(clock, 0.7, overlaps=overlaps), Race(clock, 0.98, overlaps=overlaps)
    plain = Race(clock).seconds_for()
    assert plain / good.seconds_for() > 1.7
    assert plain / better.seconds_for() > 2.6
    depths = [statistics.median(each.runner.rows) - 1 for each in (good, better)]
    assert 1.5 < depths[0] < depths[1] - 1.5


def test_a_dear_row_is_paid_for_where_the_rows_after_it_are_free(clock):
    tiles = StepTimes((1, 3, 4, 6, 7, 8), (0.1, 0.1, 0.145, 0.145, 0.3, 0.3))
    (race := Race(clock, 0.97, cost=0.02, times=tiles)).seconds_for()
    assert Counter(race.runner.rows).most_common(1)[0][0] == 6


def test_the_guesses_of_a_batch_share_passes(clock):
    race = Race(clock, 0.8, times=(times := StepTimes((1, 32, 64), (0.1, 0.11, 0.22))))
    assert Race(clock, times=times).seconds_for(at_once=6) / race.seconds_for(at_once=6) > 1.5
    assert race.speculation.checked_guesses["draft"] > 3 * len(race.small.rows)


def test_a_batch_too_large_to_look_at_in_every_step_is_drafted_for_too(clock):
    wide = StepTimes((1, 256, 512), (0.1, 0.11, 0.22))
    assert (
        speedup(clock, {"rounds": 1, "at_once": 40, "prompt": 4, "answer": 60}, right=0.8, times=wide) > 1.5
    )


@pytest.mark.parametrize(
    ("workload", "draft"),
    [
        pytest.param({}, {"right": 0}, id="a draft that is never right"),
        pytest.param({}, {"right": math.nan, "cost": 0.15}, id="a draft whose logits are not numbers"),
        pytest.param({}, {"right": 0.3, "cost": 0.3}, id="a poor and costly draft"),
        pytest.param({}, {"right": 0.9, "cost": 1}, id="a draft as slow as the model"),
        pytest.param(
            {}, {"right": 0.6, "cost": 0.8, "timed_cost": 0.05}, id="a draft that was timed wrongly"
        ),
        pytest.param({"at_once": 5, "rounds": 1}, {"right": 0.5, "cost": 0.2}, id="a batch near its limit"),
        pytest.param({"prompt": 300, "answer": 6}, {"right": 0.7, "cost": 0.2}, id="short answers"),
        pytest.param(
            {"rounds": 12, "prompt": 200, "answer": 4, "limit": 1000},
            {"right": 0.7, "cost": 0.2},
            id="answers that end without warning",
        ),
    ],
)
def test_a_draft_never_costs_much(clock, workload, draft):
    assert speedup(clock, workload, **draft) > 0.96


def test_a_step_that_is_bound_by_arithmetic_never_runs_the_draft(clock):
    race = Race(clock, 0.9)
    race.add(prompt_of(20), 30, n=16)
    race.run()
    assert race.small.rows == []


def test_a_draft_that_was_put_aside_is_tried_again(clock):
    race = Race(clock, 0, cost=0.2)
    race.seconds_for(rounds=8)
    assert len(race.small.rows) < len(race.runner.rows) / 4
    race.small.right = 0.9
    race.seconds_for(rounds=12)
    assert Race(clock).seconds_for() / race.seconds_for() > 1.4


@pytest.mark.parametrize("paused_pass", [0, 1, 50])
def test_a_pause_of_the_process_does_not_put_the_draft_out_of_work(clock, paused_pass):
    race = Race(clock, 0.8)

    def forward(step, run=race.small.forward):
        clock.now += 20 * (len(race.small.rows) == paused_pass)
        run(step)

    race.small.forward = forward
    race.seconds_for(rounds=1)
    assert Race(clock).seconds_for() / race.seconds_for() > 1.7


def test_a_proven_draft_outlives_one_long_prompt_with_a_short_answer(clock):
    race = Race(clock, 0.8)
    race.seconds_for()
    race.seconds_for(rounds=1, prompt=1000, answer=8, limit=1000)
    assert Race(clock).seconds_for() / race.seconds_for() > 1.7


def test_steps_stay_overlapped_while_the_drafts_cache_has_no_room(clock):
    def overlapped_steps(bench):
        bench.add(prompt_of(30), 50)
        overlapped = 0
        while bench.turn():
            overlapped += any(each.tokens[-1] < 0 for each in bench.planner.running)
        return overlapped

    race, without = Race(clock, 0.9, overlaps=True), Bench(overlaps=True, decoding=Speculation(7))
    race.draft.use_runner(small := FakeDraftRunner(0.9, pages=2))
    small.step_times, without.runner.step_times = smaller(LARGE, 0.05), LARGE
    assert overlapped_steps(race) == overlapped_steps(without) > 25


def test_a_first_token_waits_for_no_other_streams_draft(clock):
    race = Race(clock, 0.9)
    first = race.add(prompt_of(30), 100)
    race.turn()
    second = race.add(prompt_of(2, seed=1), 100)
    race.turn()
    assert race.small.rows == []
    race.turn()
    assert race.tokens(first)
    assert race.tokens(second)


def test_the_lookup_takes_over_where_the_text_repeats(clock, monkeypatch):
    monkeypatch.setattr(fake_runner, "next_token", lambda context, _: context[-9])
    race = Race(clock, 0.7)
    race.seconds_for(rounds=1, answer=300)
    assert race.speculation.accepted_guesses["ngram"] > 200
    assert len(race.small.rows) < 30


def test_forced_text_needs_no_pass(clock):
    race = Race(clock, 0.9)
    key = race.add(prompt_of(5), 20, sequence={"guide": Counting(forces=30)})
    race.run()
    assert (race.tokens(key), race.small.rows) == (list(range(20)), [])


def test_no_token_waits_for_the_drafts_passes(clock):
    race, waiting = Race(clock, 0.9), []
    key, run = race.add(prompt_of(50), 40), race.small.forward
    race.small.forward = lambda step: (
        waiting.append(race.planner.running[0].made - 1 - len(race.tokens(key))),
        run(step),
    )
    race.run()
    assert set(waiting) == {0}


def test_the_draft_reads_a_prompt_once_until_the_cache_is_flushed(clock):
    race = Race(clock, 0.9)

    def longest_pass():
        race.small.rows.clear()
        race.add(prompt_of(41), 60)
        race.run()
        return max(race.small.rows)

    assert longest_pass() >= 42
    assert longest_pass() <= 8
    race.planner.forget_prefixes()
    assert longest_pass() >= 42


@pytest.mark.parametrize("states", [0, 4])
def test_a_draft_that_is_always_right_has_every_guess_accepted(states):
    """It would not, if it ever went on from a page or a state that holds a rejected token."""
    draft = FreeDraft(VOCABULARY)
    draft.use_runner(FakeDraftRunner(1, windows=[(5, 40)], states=states, max_step_tokens=16))
    bench = Bench(200, decoding=(speculation := Speculation(7, draft)), max_step_tokens=5)
    key = bench.add(prompt_of(40), 150, n=2)
    bench.run()
    assert speculation.accepted_guesses["draft"] == speculation.checked_guesses["draft"] > 120
    outputs = bench.outputs[key, 0] + bench.outputs[key, 1]
    assert sum(each.guesses for each in outputs) == sum(speculation.checked_guesses.values())
    assert sum(each.accepted_guesses for each in outputs) == sum(speculation.accepted_guesses.values())
