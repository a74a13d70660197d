import random
from array import array

import pytest

from shoal.common.diffusion_blocks import DiffusionBlocks
from shoal.common.errors import Code, SetupError, invalid
from shoal.common.settings import WorkerSettings
from shoal.worker.engine.speculation.ngram_lookup import NgramLookup
from shoal.worker.engine.speculation.strategy import Speculation
from shoal.worker.engine.step_times import StepTimes
from shoal.worker.engine.strategies import choose_decoding
from tests.worker.engine import fake_runner
from tests.worker.engine.fake_guides import Counting
from tests.worker.engine.fake_runner import Bench, expected

both_loops = pytest.mark.parametrize("overlaps", [False, True])
PROMPT = [1, 2, 3, 4, 5]


def guessed(tokens, most=3):
    return [
        tokens[at]
        for at in NgramLookup().guesses(array("i", tokens), len(tokens), most, 0)
        if at < len(tokens)
    ]


def test_a_guess_follows_the_longest_match_and_then_the_latest():
    assert guessed([1, 2, 3, 7, 8, 9, 3, 4, 5, 6, 2, 3]) == [7, 8, 9]
    assert guessed([3, 7, 8, 9, 3, 4, 5, 6, 3]) == [4, 5, 6]
    assert guessed([1, 2, 3]) == guessed([1]) == []


def test_bytes_that_match_across_two_tokens_are_no_match():
    assert guessed([256, 256, 9, 1]) == []
    assert guessed([1, 7, 256, 256, 9, 1], most=1) == [7]


@both_loops
def test_a_sequence_that_repeats_itself_takes_few_steps(overlaps, monkeypatch):
    monkeypatch.setattr(fake_runner, "next_token", lambda context, _: context[-5])
    bench = Bench(overlaps=overlaps, decoding=Speculation(7))
    key = bench.add(PROMPT, 200)
    bench.run()
    assert bench.tokens(key) == PROMPT * 40
    assert sum(sum(output.passes) for output in bench.outputs[key, 0]) == len(bench.runner.rows) < 32
    assert max(bench.runner.rows) == 8


@both_loops
def test_guesses_stop_while_they_fail_and_start_again_when_they_would_stand(overlaps, monkeypatch):
    def next_token(context, _):
        return random.Random(len(context)).randrange(23) if len(context) < 300 else context[-30]

    monkeypatch.setattr(fake_runner, "next_token", next_token)
    bench = Bench(pages=200, overlaps=overlaps, decoding=Speculation(7), cheap_rows=8)
    key = bench.add(PROMPT, 595)
    while len(bench.tokens(key)) < 295:
        bench.turn()
    failing = len(bench.runner.rows)
    bench.run()
    assert sum(bench.runner.rows[100:failing]) < 1.2 * (failing - 100)
    assert len(bench.runner.rows) - failing < 50
    assert bench.tokens(key) == expected(PROMPT, 595)


def test_a_step_that_is_bound_by_arithmetic_takes_no_guesses(monkeypatch):
    monkeypatch.setattr(fake_runner, "next_token", lambda context, _: context[-5])
    bench = Bench(pages=400, max_running=16, max_step_tokens=256, decoding=Speculation(7), cheap_rows=2)
    bench.add(PROMPT, 40, n=16)
    bench.run()
    assert bench.runner.rows[1:] == [16] * 39


@both_loops
@pytest.mark.parametrize("right", [0.5, 1])
def test_guesses_never_lose_time_where_each_row_reads_more_experts(right, overlaps, monkeypatch):
    def next_token(context, _):
        chance = random.Random(len(context))
        return context[-5] if chance.random() < right else chance.randrange(5)

    def seconds(decoding, believed):
        bench = Bench(pages=200, overlaps=overlaps, decoding=decoding)
        bench.runner.step_times = believed
        bench.add(PROMPT, 600)
        bench.run()
        return sum(map(experts.at, bench.runner.rows))

    monkeypatch.setattr(fake_runner, "next_token", next_token)
    experts = StepTimes((1, 2, 4, 8, 16), (10, 16, 27, 45, 70))
    without, measured = seconds(None, experts), seconds(Speculation(7), experts)
    assert measured < (0.65 if right == 1 else 1.02) * without
    if right < 1:
        assert seconds(Speculation(7), StepTimes.linear(128)) > 1.3 * without, "free rows are a costly belief"


def test_looking_for_guesses_in_vain_does_not_grow_with_the_batch(monkeypatch):
    def looks_per_step(batch):
        looks = []
        monkeypatch.setattr(NgramLookup, "guesses", lambda *_: looks.append(1) or {})
        bench = Bench(8000, batch, 2 * batch, decoding=Speculation(7), cheap_rows=batch)
        bench.add(PROMPT, 30, n=batch)
        bench.run()
        return len(looks) / len(bench.runner.rows)

    small, large, larger = map(looks_per_step, (4, 64, 192))
    assert small > 3  # A small batch is looked at in nearly every step.
    assert 0 < larger < 2 * large < 64  # Three times the batch, and seldom a look at it.


def test_guesses_preempt_nobody(monkeypatch):
    monkeypatch.setattr(fake_runner, "next_token", lambda context, _: context[-5])
    bench = Bench(pages=12, decoding=Speculation(30), max_step_tokens=64)
    keys = [bench.add([first, 2, 3, 4, 5] * 3, 9) for first in (0, 1)]
    bench.run()
    assert [len(bench.tokens(key)) for key in keys] == [9, 9]
    assert bench.planner.preemptions == 0


@both_loops
def test_forced_text_is_guessed_and_a_grammar_fails_only_where_it_would_have(overlaps):
    bench = Bench(overlaps=overlaps, decoding=Speculation(7))
    whole, broken = (
        bench.add(PROMPT, 24, sequence={"guide": Counting(length, invalid("no"), forces=30)})
        for length in (30, 11)
    )
    bench.run()
    assert [len(output.tokens) for output in bench.outputs[whole, 0]] == [8, 8, 8]
    assert (bench.tokens(whole), bench.tokens(broken)) == (list(range(24)), list(range(11)))
    assert bench.outputs[broken, 0][-1].error.code == Code.INVALID_ARGUMENT


def test_a_step_waits_to_hear_of_forced_text_only_after_tokens_that_have_led_to_some():
    class ForcesAfterTen(Counting):
        def ask(self, question):
            asked_before_a_step.extend([] if question.wants_masks else [len(question.output)])
            return super().ask(question)

        def forced(self, tokens):
            return list(range(10, 15)) if len(tokens) == 10 else []

    bench = Bench(decoding=Speculation(7))
    for _ in range(2):
        asked_before_a_step = []
        key = bench.add([22], 20, sequence={"guide": ForcesAfterTen()})
        bench.run()
    assert asked_before_a_step == [0, 10]
    assert max(len(output.tokens) for output in bench.outputs[key, 0]) == 6


def test_a_diffusion_model_refuses_guesses():
    with pytest.raises(SetupError, match="--speculative-tokens"):
        choose_decoding(DiffusionBlocks(4, 0), WorkerSettings(speculative_tokens=3))
