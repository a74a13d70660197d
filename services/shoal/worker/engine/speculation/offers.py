"""The guesses that proposers offer for a step, and which of them are worth their rows."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from shoal.worker.engine.step_times import StepTimes


class Proposer(StrEnum):
    GRAMMAR = "grammar"
    NGRAM = "ngram"
    DRAFT = "draft"


class Offer(NamedTuple):
    """For one sequence."""

    proposer: Proposer
    guesses: Sequence[int]
    chances: Sequence[float]  # that each guess stands, with all those before it


NO_OFFER = Offer(Proposer.NGRAM, (), ())


def worth(chances: Iterable[float], price: float) -> float:
    """The tokens that guesses are expected to gain, if each costs as much time as `price` tokens."""
    return sum(chance - price for chance in chances if chance > price)


class ChosenGuesses(NamedTuple):
    """The guesses that a step should feed."""

    least_chance: float
    rows: int
    tokens: float  # that they are expected to add
    saved_seconds: float


class StepPrices:
    """What guesses cost and save in one step, which has so many rows without them.

    A token that a guess gains saves the time in which a later step would have made it. That is less when
    later steps are sure to have guesses too, by the factor `speedup`.
    """

    def __init__(self, times: StepTimes, rows: int, speedup: float = 1.0) -> None:
        self.rows, self._times = rows, times
        self.seconds = times.at(rows)
        self.token_seconds = self.seconds / rows / speedup

    def added_seconds(self, guesses: int) -> float:
        return self._times.at(self.rows + guesses) - self.seconds

    def choose(self, chances: Iterable[float]) -> ChosenGuesses:
        """The likeliest guesses: as many as save the most time.

        Seeking the step's highest speed instead would cut a run of good guesses short, and leave its tokens
        to slower steps.
        """
        best, tokens = ChosenGuesses(1.0, 0, 0.0, 0.0), 0.0
        for count, chance in enumerate(sorted(chances, reverse=True), 1):
            tokens += chance
            if (saved := tokens * self.token_seconds - self.added_seconds(count)) > best.saved_seconds:
                best = ChosenGuesses(chance, count, tokens, saved)
        return best

    def gain(self, choice: ChosenGuesses, draft_seconds: float = 0.0) -> float:
        """The share by which the chosen guesses raise the step's tokens per second."""
        seconds = self.seconds + self.added_seconds(choice.rows) + draft_seconds
        return (1 + choice.tokens / self.rows) * self.seconds / seconds - 1
