"""The sampler's kernels against the reference sampler."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from shoal.worker.engine.draw_columns import DRAW_COLUMNS, Draws, draw_row
from shoal.worker.engine.step import NO_TOKEN, Draw, Sampling, Scoring
from shoal.worker.kernels.reference.sampler import confidence, sample_row
from shoal.worker.kernels.triton.devices import Cuda, Interpreter
from shoal.worker.kernels.triton.sampling import sampler
from shoal.worker.kernels.triton.sampling.draws import PackedDraws
from tests.worker.kernels.test_sampler import mask, random_draw

VOCABULARY = 1237


@pytest.fixture
def check(place, monkeypatch, poisoned_memory):
    device = Interpreter(threads=1) if place == "cpu" else Cuda(place + ":0")
    monkeypatch.setattr(sampler, "ROWS_AT_ONCE", 8)

    @np.errstate(all="ignore")
    def check(logits, draws):
        drawn = sampler.sample(device, logits.to(place), draws, lambda: None)[1]()
        for number, (row, draw) in enumerate(zip(logits.float(), draws, strict=True)):
            (token, expected), found = sample_row(row, draw), drawn.scores.get(number)
            assert (drawn.tokens[number], found and found.top_ids) == (
                token,
                expected and expected.top_ids,
            ), draw
            if expected:
                numbers = pytest.approx([expected.logprob, *expected.top_logprobs], abs=2e-4, nan_ok=True)
                assert [found.logprob, *found.top_logprobs] == numbers, draw
            if draw.wants_confidence:
                share = confidence(row, draw.sampling, token)
                assert drawn.confidences[number] == pytest.approx(share, rel=1e-3, abs=1e-30), draw
        return drawn.tokens

    return check


def normal(rows, size=VOCABULARY):
    return 2 * torch.randn(rows, size, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_any_mix_of_fields(check, place, dtype):
    rng, logits = np.random.default_rng(dtype.itemsize), normal(12 if place == "cpu" else 300).to(dtype)
    draws = [random_draw(rng, row.argsort(descending=True)[:30].tolist()) for row in logits]
    draws = [
        each._replace(
            scoring=each.scoring._replace(top=each.scoring.top % 3), wants_confidence=number % 3 == 0
        )
        for number, each in enumerate(draws)
    ]
    check(logits, draws)


def test_noise_is_the_shared_function_over_a_vocabulary_of_several_passes(check):
    draws = [
        Draw(Sampling(temperature=1, seed=-seed), seed, 3 * seed, block_pass=seed % 2) for seed in range(8)
    ]
    tokens = check(torch.zeros(8, 9000), draws)
    assert max(tokens) > 4096 > min(tokens)


def test_noise_ranks_even_the_unluckiest_tokens(check):
    """Among two tokens the winner's uniform is seldom small, so this is the other branch of its logarithm."""
    draws = [Draw(Sampling(temperature=1, seed=seed)) for seed in range(12)]
    assert set(check(torch.zeros(12, 2), draws)) == {0, 1}


def test_ties_go_to_the_lowest_id_and_filters_keep_them_all(check):
    logits, twins = normal(3, 4200), [40, 700, 4136]  # The first and the last share a lane.
    logits[:, twins] = 20
    narrow = Sampling(temperature=1, top_k=1, top_p=0.1)
    draws = [Draw(Sampling(), scoring=Scoring(2, True)), Draw(narrow, scoring=Scoring(4, True))]
    assert check(logits, [*draws, Draw(Sampling(), scoring=Scoring(0, True), given=700)])[0] == 40


def test_extreme_settings(check):
    warm, favoured = Sampling(temperature=1), np.array([5], np.int32)
    fields = [
        {"temperature": 5e-324, "top_p": 0.5, "min_p": 0.1},
        {"temperature": 1e300, "top_k": 1},
        {"top_p": 1e-300},
        {"top_p": 1 - 1e-7, "logit_bias": ((3, 1e6), (4, -1e6))},
        {"min_p": 1},
        {"repetition_penalty": 1e-300},
    ]
    draws = [Draw(replace(warm, **each), history=favoured) for each in fields]
    check(
        normal(7).abs(),
        [*draws, Draw(replace(warm, top_k=9), allowed=mask([3, 4]), scoring=Scoring(3, True))],
    )


def test_a_draw_that_cannot_be_made_fails_alone(check):
    logits = normal(6)
    logits[3, 99], logits[4, 1236] = math.nan, math.inf
    draws = [
        Draw(Sampling(), allowed=mask([])),
        Draw(Sampling(temperature=1), allowed=mask([], words=0), scoring=Scoring(2)),
        Draw(Sampling(temperature=1, top_p=0.5), allowed=mask([3, VOCABULARY]), banned=(3,)),
        Draw(Sampling(), banned=(99,)),
        Draw(Sampling(), given=4),
        Draw(Sampling(temperature=1), allowed=mask([1236])),
    ]
    assert check(logits, draws) == [NO_TOKEN] * 5 + [1236]


def test_draws_that_come_as_columns_get_the_records_of_listed_ones():
    samplings = [
        Sampling(),
        Sampling(0.7, 5, 0.9, 0.1, seed=-(2**63)),
        Sampling(1e-300, 9_999, seed=2**63 - 1),
    ]
    asked = [Draw(each, 3, 70, scoring) for each in samplings for scoring in (None, Scoring(2, True))]
    columns = np.array(list(map(draw_row, asked[2:])), DRAW_COLUMNS)
    listed, mixed = PackedDraws(asked, 320), PackedDraws(Draws(asked[:2], columns), 320)
    assert list(Draws(asked[:2], columns)) == asked
    assert (mixed.words.tolist(), mixed.tops) == (listed.words.tolist(), {1: 2, 3: 2, 5: 2})
