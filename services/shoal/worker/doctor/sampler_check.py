"""Compares a back end's sampler with the reference's.

Both read the back end's own logits, so they must draw the very same tokens, whatever type those are in.
"""

from dataclasses import replace

import numpy as np

from shoal.common.settings import WorkerSettings
from shoal.worker.doctor.comparisons import start
from shoal.worker.doctor.outcome import Outcome, Status
from shoal.worker.doctor.trials import TRIALS
from shoal.worker.doctor.workload import SEQUENCES, TrialWorkload
from shoal.worker.engine.step import Draw, Sampling, Score, Scoring

_VOCABULARY = 5000  # A program reads it in several turns, of which the last is short.
_MOST_DIFFERENCE = 2e-3  # of a log-probability, or relatively of a confidence


def sampler_against_reference(name: str, settings: WorkerSettings) -> Outcome:
    import torch

    from shoal.worker.kernels.reference.sampler import confidence, sample_row

    trial = replace(TRIALS[name], spec=replace(TRIALS[name].spec, vocab_size=_VOCABULARY))
    workload = TrialWorkload(trial.spec, [[len(_draws([0])), *[0] * (SEQUENCES - 1)]], whole_model=False)
    executor = start(trial, workload, settings)
    logits = workload.run(executor)
    if not np.isfinite(logits).all():
        return Outcome(Status.WRONG, "its logits hold a NaN or an infinity")
    # An edit shows only if it touches the tokens that would otherwise be drawn.
    draws = _draws(np.argsort(-logits)[:, :2].ravel().tolist())
    drawn = executor.sample(list(draws.values()))()
    wrong = []
    for number, (kind, draw) in enumerate(draws.items()):
        row = torch.from_numpy(logits[number])
        token, score = sample_row(row, draw)
        agrees = drawn.tokens[number] == token and _same_score(drawn.scores.get(number), score)
        if draw.wants_confidence:
            agrees &= (
                abs(drawn.confidences[number] / confidence(row, draw.sampling, token) - 1) < _MOST_DIFFERENCE
            )
        wrong += [] if agrees else [kind]
    if wrong:
        return Outcome(Status.WRONG, f"these draws differ: {', '.join(wrong)}")
    return Outcome(Status.OK, f"the same tokens in {len(draws)} kinds of draw")


def _draws(likeliest: list[int]) -> dict[str, Draw]:
    warm, scored = Sampling(temperature=0.7, seed=19), Scoring(top=2, as_sampled=True)
    penalised = replace(warm, repetition_penalty=1.3, frequency_penalty=0.4, presence_penalty=0.2)
    mask = np.random.default_rng(0).integers(1 << 31, size=-(-_VOCABULARY // 32), dtype=np.int32)
    return {
        "greedy": Draw(Sampling()),
        "temperature": Draw(warm, completion=1, position=7, scoring=Scoring(top=3)),
        "top_k": Draw(replace(warm, top_k=20), position=8, scoring=scored),
        "top_p": Draw(replace(warm, top_p=0.1), position=9, scoring=scored),
        "min_p": Draw(replace(warm, min_p=0.3), position=10, scoring=scored),
        "penalties": Draw(
            penalised, scoring=scored, history=np.array(likeliest * 2, np.int32), prompt_length=3
        ),
        "logit_bias": Draw(replace(warm, logit_bias=((_VOCABULARY - 1, 9.0),)), scoring=scored),
        "bans": Draw(Sampling(), banned=tuple(likeliest)),
        "a grammar's mask": Draw(warm, scoring=scored, allowed=mask),
        "a given token": Draw(warm, scoring=Scoring(), given=17),
        "confidence": Draw(warm, block_pass=2, wants_confidence=True),
    }


def _same_score(found: Score | None, expected: Score | None) -> bool:
    if not (found and expected):
        return found == expected
    numbers = [(each.logprob, *each.top_logprobs) for each in (found, expected)]
    return found.top_ids == expected.top_ids and np.allclose(numbers[0], numbers[1], 0, _MOST_DIFFERENCE)
