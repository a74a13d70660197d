"""A healthy card must never fail `shoal doctor`. Here the interpreter rounds as a card does."""

import pytest

from shoal.common.settings import WorkerSettings
from shoal.worker.doctor import comparisons
from shoal.worker.doctor.checks import all_checks
from shoal.worker.doctor.outcome import Status

CHECKS = {each.name: each for each in all_checks(WorkerSettings(backend="triton"))}
NEAREST_TO_THEIR_LIMITS = ("FP8 MLP", "Gated DeltaNet")
CASES = [
    pytest.param(
        name,
        dtype,
        marks=pytest.mark.slow
        if dtype == "bfloat16" and name in NEAREST_TO_THEIR_LIMITS
        else pytest.mark.gpu,
    )
    for dtype in ("bfloat16", "float16")
    for name in CHECKS
]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_rounding_takes_under_half_of_a_checks_tolerance(place, monkeypatch, name, dtype):
    monkeypatch.setattr(comparisons, "is_interpreted", lambda _: False)  # so the steps are a card's
    outcome = CHECKS[name].run(WorkerSettings(backend="triton", device=place, threads=1, dtype=dtype))
    assert outcome.status is Status.OK, outcome
    assert (outcome.share_of_tolerance or 0) < 0.5, outcome
