"""Both samplers against a plain oracle, over the logits of a tiny model."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal.worker.engine.step import NO_TOKEN, Draw, Sampling, Scoring
from shoal.worker.kernels.noise import noise_key
from tests.checkpoints import make_checkpoint
from tests.worker.models.driving import BACKENDS, Feed, make_step, open_runner

VOCABULARY = 1237
TWINS = (40, 700, 1236)  # these always have equal logits


class Sampler:
    """Gives every draw the same row of logits."""

    def __init__(self, runner):
        self.runner = runner
        self.forward(1)
        self.logits = runner.logits()[0].astype(np.float64)
        self.ranked = np.argsort(-self.logits, kind="stable").tolist()

    def forward(self, rows, token=7):
        self.runner.forward(make_step(*[Feed([token], 0, [0])] * rows))

    def __call__(self, *draws):
        self.forward(len(draws))
        return self.runner.sample(draws)()


@pytest.fixture(scope="module", params=BACKENDS)
def sample(request, tmp_path_factory):
    file = make_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=VOCABULARY) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["lm_head.weight"][list(TWINS)] = 0
    tensors["model.embed_tokens.weight"][0] = torch.nan
    save_file(tensors, file)
    return Sampler(open_runner(file.parent, request.param))


def mask(tokens, words=39):
    bits = np.zeros(words * 32, np.uint8)
    bits[list(tokens)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def log_softmax(logits):
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def oracle_logprobs(logits, draw):
    """After everything in the draw, token by token, in float64."""
    sampling, logits = draw.sampling, logits.copy()
    for token, bias in sampling.logit_bias:
        logits[token] += bias
    history = [] if draw.history is None else draw.history.tolist()
    for token in set(history):
        logits[token] *= sampling.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        if count := history[draw.prompt_length :].count(token):
            logits[token] -= count * sampling.frequency_penalty + sampling.presence_penalty
    for token in range(len(logits)):
        words = draw.allowed
        allowed = words is None or (token // 32 < len(words) and int(words[token // 32]) >> token % 32 & 1)
        if token in draw.banned or not allowed:
            logits[token] = -np.inf
    if sampling.temperature == 0:
        return np.where(np.arange(len(logits)) == logits.argmax(), 0, -np.inf)
    logits /= sampling.temperature
    ranked = np.sort(logits)[::-1]
    if 0 < sampling.top_k < len(logits):
        logits[logits < ranked[sampling.top_k - 1]] = -np.inf
    if sampling.top_p < 1:
        masses = np.cumsum(np.sort(np.exp(log_softmax(logits)))[::-1])
        logits[logits < ranked[np.argmax(masses >= sampling.top_p)]] = -np.inf
    logits[np.exp(logits - logits.max()) < sampling.min_p] = -np.inf
    return log_softmax(logits)


def oracle_noise(draw):
    def mix(x):
        x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
        x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
        return x ^ x >> 16

    first, second = map(np.uint32, noise_key(draw))
    bits = mix(mix(np.arange(VOCABULARY, dtype=np.uint32) ^ first) + second)
    return -np.log(-np.log1p(-((bits >> 1) + 0.5) / 2**31))


def random_draw(rng, likely):
    def maybe(value, otherwise):
        return value if rng.random() < 0.4 else otherwise

    def some(count):
        return rng.choice(likely, count, replace=False).tolist()

    sampling = Sampling(
        temperature=float(rng.choice([0, 0.2, 0.7, 1, 3])),
        top_k=maybe(int(rng.choice([1, 2, 10, 500, VOCABULARY - 1, VOCABULARY + 2, 2**31 - 1])), 0),
        top_p=maybe(rng.uniform(0.05, 0.99), 1.0),
        min_p=maybe(rng.uniform(0, 0.5), 0.0),
        seed=int(rng.integers(-(2**63), 2**63)),
        repetition_penalty=maybe(rng.uniform(0.5, 2), 1.0),
        frequency_penalty=maybe(rng.uniform(-1, 2), 0.0),
        presence_penalty=maybe(rng.uniform(-1, 2), 0.0),
        logit_bias=maybe(tuple((token, rng.uniform(-5, 5)) for token in some(6)), ()),
    )
    return Draw(
        sampling,
        completion=int(rng.integers(4)),
        position=int(rng.integers(1000)),
        scoring=Scoring(int(rng.choice([0, 1, 5, 20])), as_sampled=bool(rng.integers(2))),
        given=maybe(some(1)[0], NO_TOKEN),
        banned=maybe(tuple(some(5)), ()),
        allowed=maybe(rng.integers(-(2**31), 2**31, rng.choice([10, 39, 50]), np.int32), None),
        history=rng.choice(likely, 40).astype(np.int32) if sampling.penalises else None,
        prompt_length=int(rng.integers(41)),
    )


def test_any_mix_of_fields_matches_the_oracle(sample):
    rng = np.random.default_rng(0)
    draws = [random_draw(rng, sample.ranked[:25] + sample.ranked[-5:]) for _ in range(400)]
    drawn = sample(*draws)
    for number, draw in enumerate(draws):
        shaped = oracle_logprobs(sample.logits, draw)
        token = int((shaped + oracle_noise(draw)).argmax()) if draw.given == NO_TOKEN else draw.given
        scored = shaped if draw.scoring.as_sampled else log_softmax(sample.logits)
        top = [
            each for each in np.argsort(-scored, kind="stable")[: draw.scoring.top] if scored[each] > -np.inf
        ]
        score = drawn.scores[number]
        assert (drawn.tokens[number], score.top_ids) == (token, top), draw
        assert [score.logprob, *score.top_logprobs] == pytest.approx(scored[[token, *top]], abs=2e-4), draw


@pytest.mark.parametrize("varied", ["seed", "completion", "position"])
def test_tokens_follow_the_distribution(sample, varied):
    count = 2000
    draws = [
        Draw(Sampling(temperature=1, seed=each))
        if varied == "seed"
        else Draw(Sampling(temperature=1), **{varied: each})
        for each in range(count)
    ]
    found = Counter(sample(*draws).tokens)
    # Twenty bins: the likeliest tokens alone, and then the tail in ever larger groups.
    bins = np.split(np.array(sample.ranked), [*range(1, 12), 15, 20, 30, 50, 100, 200, 400, 600])
    expected = np.array([count * np.exp(log_softmax(sample.logits))[tokens].sum() for tokens in bins])
    observed = np.array([sum(found[token] for token in tokens) for tokens in bins])
    assert expected.min() > 5
    assert ((observed - expected) ** 2 / expected).sum() < 43.8  # chi-squared, 19 degrees, p = 0.001


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-4},
        {"temperature": 1e-30},
        {"temperature": 5e-324, "top_p": 0.5, "min_p": 0.1},
        {"temperature": 1, "top_p": 1e-4},
        {"temperature": 1, "top_p": 1e-300},
        {"temperature": 1, "min_p": 1},
        {"temperature": 1e300, "top_k": 1},
    ],
    ids=str,
)
def test_extreme_settings_are_greedy(sample, fields):
    drawn = sample(*(Draw(Sampling(seed=seed, **fields), scoring=Scoring(0, True)) for seed in range(20)))
    assert set(drawn.tokens) == {sample.ranked[0]}
    assert {score.logprob for score in drawn.scores.values()} == {0}


def test_a_penalty_that_overflows_still_gives_a_token(sample):
    favoured = np.array(sample.ranked[5:6], np.int32)
    draws = [Draw(Sampling(heat, repetition_penalty=1e-300), history=favoured) for heat in (0, 1)]
    assert sample(*draws).tokens == [favoured[0]] * 2


def test_ties_go_to_the_lowest_id_and_filters_keep_them_all(sample):
    drawn = sample(
        Draw(Sampling(), allowed=mask(TWINS)),
        Draw(Sampling(temperature=1, top_k=1, top_p=0.1), allowed=mask(TWINS), scoring=Scoring(5, True)),
    )
    assert drawn.tokens[0] == TWINS[0]
    assert list(drawn.scores) == [1]
    assert drawn.scores[1].top_ids == list(TWINS)
    assert drawn.scores[1].logprob == pytest.approx(-math.log(3))


def test_a_draw_that_allows_nothing_fails_alone(sample):
    drawn = sample(
        Draw(Sampling(), allowed=mask([])),
        Draw(Sampling(temperature=1), allowed=mask([], words=0), scoring=Scoring(2)),
        Draw(Sampling(temperature=1), allowed=mask([3, VOCABULARY]), banned=(3,)),
        Draw(Sampling(temperature=1), allowed=mask([sample.ranked[-1]])),
    )
    assert drawn.tokens == [NO_TOKEN] * 3 + [sample.ranked[-1]]
    assert drawn.scores[1].top_ids == []


def test_nan_logits_give_no_token_and_the_next_step_may_still_name_it(sample):
    sample.forward(3, token=0)
    draws = [Draw(Sampling()), Draw(Sampling(temperature=1, top_p=0.5)), Draw(Sampling(), given=4)]
    assert sample.runner.sample(draws)().tokens == [NO_TOKEN] * 3
    sample.runner.forward(make_step(Feed([-2], 0, [1]), Feed([7], 0, [0])))
    assert sample.runner.sample(draws[:1] * 2)().tokens[1] == sample.ranked[0]


@pytest.mark.parametrize("temperature", [0, 0.5, 2])
def test_confidence_is_over_the_whole_vocabulary_before_any_filter(sample, temperature):
    sampling, banned = Sampling(temperature=temperature, top_k=5), (sample.ranked[0],)
    drawn = sample(
        *[Draw(sampling, banned=banned, block_pass=each, wants_confidence=True) for each in range(20)]
    )
    weights = np.exp(sample.logits / (temperature or 1))
    np.testing.assert_allclose(drawn.confidences, weights[drawn.tokens] / weights.sum(), rtol=1e-4)
    assert (len(set(drawn.tokens)) > 1) == (temperature > 0), "each pass has its own noise"
