"""Plain decodes are a quicker way to what feeds would do. test_engine.py has them in its random runs too."""

import random

import pytest

from shoal.worker.engine import planner
from shoal.worker.engine.decoding import NextToken
from shoal.worker.engine.speculation import Speculation
from shoal.worker.engine.step import Sampling, Scoring
from tests.worker.engine.fake_runner import PAGE, Bench
from tests.worker.engine.test_engine import both_loops, prompt_of


def rows_and_outputs(seed, overlaps):
    """Of a crowded run: each step's rows and draws in no order, and every field of what came out."""
    chance, rows, draws = random.Random(seed), [], []
    decoding = Speculation(3) if seed % 3 == 0 else NextToken()
    options = {"windows": [(6, 30)] if seed % 4 == 1 else [], "states": 20 if seed % 4 == 2 else 0}
    bench = Bench(chance.choice([14, 60]), 6, 16, overlaps, decoding, cheap_rows=2, **options)
    forward, sample = bench.runner.forward, bench.runner.sample
    bench.runner.forward = lambda step: rows.append(sorted(step.positions.tolist())) or forward(step)
    bench.runner.sample = lambda asked: draws.append(sorted(map(repr, asked))) or sample(asked)
    for number in range(8):
        fields = {
            "sampling": Sampling(seed=number, repetition_penalty=chance.choice([1, 1, 1.1])),
            "scoring": chance.choice([None, Scoring(2)]),
            "stop_ids": (chance.randrange(40),),
            "min_tokens": chance.choice([0, 7]),
            "priority": chance.choice([0, 0, 1]),
        }
        bench.add(prompt_of(chance.randint(1, 12), seed + number), chance.randint(1, 30), **fields)
        for _ in range(chance.randint(0, 6)):
            bench.turn()
    bench.run()
    outputs = {
        key: [
            (each.offset, each.tokens, each.scores, each.passes, each.preemptions, each.finish)
            for each in own
        ]
        for key, own in bench.outputs.items()
    }
    return rows, draws, outputs, bench.load.generated_tokens


@both_loops
@pytest.mark.parametrize("seed", range(24))
def test_steps_and_outputs_are_those_of_feeds(seed, overlaps, monkeypatch):
    with_plain_decodes = rows_and_outputs(seed, overlaps)
    monkeypatch.setattr(planner, "is_plain", lambda *_: False)
    assert rows_and_outputs(seed, overlaps) == with_plain_decodes


@pytest.mark.parametrize("states", [0, 40])
def test_a_decoding_sequence_gets_a_feed_only_at_a_new_page(states, monkeypatch):
    fed, feed = [], NextToken.feed
    monkeypatch.setattr(NextToken, "feed", lambda *asked: fed.append(asked[1].computed) or feed(*asked))
    bench = Bench(overlaps=True, states=states)
    bench.add(prompt_of(5), 10 * PAGE)
    bench.run()
    assert fed == [0, *range(2 * PAGE, 11 * PAGE, PAGE)]
