"""Learns how often a draft model's guesses are right, from the tokens that the served model then draws."""

from typing import NamedTuple

# Where learning starts. It is hopeful, since a draft that is never tried is never found to be good.
_STARTING_ODDS = 0.8
_CONFIDENCE_BANDS = 10
_PRIOR_GUESSES = 8  # A starting value counts as so many guesses.
_REMEMBERED_GUESSES = 100
_SEQUENCE_RATE = 0.03  # how quickly a sequence's own odds part from those of all sequences
# A draft that is not run teaches nothing, so poor odds would keep it idle for good. They drift back up by
# these shares in each step, until it is tried again. A failed try undoes the drift of dozens of steps.
_DRIFT, _SEQUENCE_DRIFT = 0.0001, 0.005


class Evidence(NamedTuple):
    """What is known of a guess before it is checked."""

    is_sampled: bool
    confidence_band: int  # of the probability that the draft model gave it
    lookup_agrees: bool


class _Mean:
    def __init__(self, start: float) -> None:
        self.value, self._count = start, _PRIOR_GUESSES

    def add(self, right: bool) -> None:
        self._count = min(self._count + 1, _REMEMBERED_GUESSES)
        self.value += (right - self.value) / self._count


class DraftOdds:
    """Over all sequences."""

    def __init__(self) -> None:
        self.typical = {is_sampled: _Mean(_STARTING_ODDS) for is_sampled in (False, True)}
        self._by_evidence: dict[Evidence, _Mean] = {}

    def given(self, evidence: Evidence) -> _Mean:
        if evidence not in self._by_evidence:
            confidence = (evidence.confidence_band + 0.5) / _CONFIDENCE_BANDS
            doubt = 0.75 * (1 - confidence) + 0.05
            self._by_evidence[evidence] = _Mean(1 - doubt / (2 if evidence.lookup_agrees else 1))
        return self._by_evidence[evidence]

    def drift(self) -> None:
        for mean in self.typical.values():
            mean.value += _DRIFT * max(0, _STARTING_ODDS - mean.value)


class SequenceOdds:
    """One sequence's odds are those of all, and an offset: a draft follows code better than a poem."""

    def __init__(self, shared: DraftOdds, is_sampled: bool) -> None:
        self._shared, self._is_sampled = shared, is_sampled
        self._typical = shared.typical[is_sampled]
        self._typical_offset = self._evidence_offset = 0.0
        self._unchecked: list[Evidence] = []

    @property
    def typical(self) -> float:
        """The chance that a guess which has not been drawn yet will be right, if those before it are."""
        return _as_chance(self._typical.value + self._typical_offset)

    def add_guess(self, confidence: float, lookup_agrees: bool) -> float:
        """Returns the chance that this guess is right, if those before it are."""
        band = min(int(confidence * _CONFIDENCE_BANDS), _CONFIDENCE_BANDS - 1)
        self._unchecked.append(evidence := Evidence(self._is_sampled, band, lookup_agrees))
        return _as_chance(self._shared.given(evidence).value + self._evidence_offset)

    def learn(self, outcomes: list[bool]) -> None:
        """Whether each guess since the last call was right, as far as that is known."""
        self._typical_offset *= 1 - _SEQUENCE_DRIFT
        for evidence, right in zip(self._unchecked, outcomes, strict=False):
            given = self._shared.given(evidence)
            self._typical_offset += _SEQUENCE_RATE * (right - self._typical.value - self._typical_offset)
            self._evidence_offset += _SEQUENCE_RATE * (right - given.value - self._evidence_offset)
            self._typical.add(right)
            given.add(right)
        self._unchecked.clear()


def _as_chance(value: float) -> float:
    return min(max(value, 0.0), 0.99)
