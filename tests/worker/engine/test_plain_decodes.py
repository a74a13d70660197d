"""Plain decodes are a quicker way to what feeds would do. test_engine.py has them in its random runs too."""

import random

import pytest

from shoal.worker.engine.decoding import NextToken
from shoal.worker.engine.plain_decodes import PlainDecodes
from shoal.worker.engine.speculation.strategy import Speculation
from shoal.worker.engine.step import Sampling, Scoring
from tests.worker.engine import fake_runner
from tests.worker.engine.fake_runner import PAGE, Bench, expected
from tests.worker.engine.test_engine import both_loops, prompt_of


def run(seed, overlaps, pages):
    """Each step's positions and draws in no order, and each sequence's outputs."""
    chance, rows, draws = random.Random(seed), [], []
    options = {"windows": [(6, pages)] if seed % 3 == 1 else [], "states": 40 if seed % 3 == 2 else 0}
    bench = Bench(pages, 6, 16, overlaps, cheap_rows=64, **options)
    forward, sample = bench.runner.forward, bench.runner.sample
    bench.runner.forward = lambda step: rows.append(sorted(step.positions.tolist())) or forward(step)
    bench.runner.sample = lambda asked: draws.append(sorted(map(repr, asked))) or sample(asked)
    for number in range(8):
        penalty = chance.choice([1.0, 1.0, 1.1])
        fields = {
            "sampling": Sampling(0.7, 5, 0.9, 0.1, seed=-number, repetition_penalty=penalty),
            "scoring": chance.choice([None, Scoring(2), Scoring(0, as_sampled=True)]),
            "stop_ids": (chance.randrange(40),),
            "min_tokens": chance.choice([0, 7]),
        }
        bench.add(prompt_of(chance.randint(1, 12), seed + number), chance.randint(1, 30), **fields)
        for _ in range(chance.randint(0, 6)):
            bench.turn()
    bench.run()
    outputs = {
        key: [(each.offset, each.tokens, [*each.scores], each.passes, each.finish) for each in own]
        for key, own in bench.outputs.items()
    }
    return outputs, rows, draws, bench.load


@both_loops
@pytest.mark.parametrize("seed", range(18))
def test_steps_and_outputs_are_those_of_feeds(seed, overlaps, monkeypatch):
    roomy, crowded = run(seed, overlaps, pages=100), run(seed, overlaps, pages=14)
    monkeypatch.setattr(PlainDecodes, "suits", lambda *_: False)
    assert run(seed, overlaps, pages=100) == roomy
    assert crowded[0] == roomy[0], "in a crowded cache, only the steps may differ"


@pytest.mark.parametrize(("states", "edges"), [(0, []), (40, range(2 * PAGE, 11 * PAGE, PAGE))])
def test_a_sequence_gets_feeds_only_as_it_starts_and_ends_and_for_snapshots(states, edges, monkeypatch):
    fed, feed = [], NextToken.feed
    monkeypatch.setattr(NextToken, "feed", lambda *asked: fed.append(asked[1].computed) or feed(*asked))
    bench = Bench(overlaps=True, states=states)
    bench.add(prompt_of(5), 10 * PAGE)
    bench.run()
    assert fed == [0, 5, *edges, 3 + 10 * PAGE]


@both_loops
@pytest.mark.parametrize("max_running", [4, 8])
def test_a_higher_priority_gets_in_at_once_when_plain_decodes_fill_the_step(max_running, overlaps):
    bench = Bench(100, max_running, 4, overlaps)
    low = bench.add(prompt_of(1), 60, n=4)
    for _ in range(5):
        bench.turn()
    assert len(bench.planner.plain.sequences) == 4
    high = bench.add(prompt_of(1, 1), 2, priority=1)
    for _ in range(4):
        bench.turn()
    assert bench.finished == [high]
    bench.run()
    assert [bench.tokens(low, each) for each in range(4)] == [
        expected(prompt_of(1), 60, each) for each in range(4)
    ]
    assert max(bench.runner.rows) == 4


@both_loops
def test_a_large_batch_takes_guesses_once_a_sample_of_it_repeats_itself(overlaps, monkeypatch):
    def next_token(context, completion):
        return context[-5] if len(context) > 20 else len(context) + 50 * (completion % 4)

    monkeypatch.setattr(fake_runner, "next_token", next_token)
    bench = Bench(1000, 40, 400, overlaps, Speculation(7), cheap_rows=400)
    key = bench.add([0], 80, n=40)
    bench.run()
    assert [bench.tokens(key, each) for each in range(40)] == [expected([0], 80, each) for each in range(40)]
    assert bench.runner.rows[1:19] == [40] * 18
    assert len(bench.runner.rows) < 45
