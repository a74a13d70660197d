"""A proposer that runs a smaller model. Its guesses cost time, so it makes only those that promise more."""

import time
from collections import Counter
from typing import NamedTuple

from shoal.worker.engine.sequence import Sequence
from shoal.worker.engine.speculation.draft_costs import DraftCosts
from shoal.worker.engine.speculation.draft_odds import DraftOdds, SequenceOdds
from shoal.worker.engine.speculation.draft_passes import DraftPasses, DraftRunner, DraftSequence
from shoal.worker.engine.speculation.offers import ChosenGuesses, Offer, Proposer, StepPrices, worth

_FIRST_ANSWER_TOKENS = 128.0  # what an answer's length is taken to be, until some have ended
_ANSWER_RATE = 0.2
_LOOK_AHEAD = 4  # passes
_USUAL_BACKLOG = 8  # A sequence that was drafted for in its last steps is behind by fewer tokens.


class DraftCandidate(NamedTuple):
    """A sequence that can take guesses in the planned step."""

    sequence: Sequence
    known: int  # its tokens that have been drawn and read
    most: int  # guesses that it can take
    free_offer: Offer  # what it feeds without the draft

    def free_worth(self, row_price: float) -> float:
        """The lookup learns from few tokens, so its middling offers are often worse than they seem."""
        return worth([chance**2 for chance in self.free_offer.chances], row_price)


class DraftPlan(NamedTuple):
    chosen: list[DraftCandidate]
    gain: float  # the share by which drafting for them is expected to raise the step's tokens per second


class _Drafted(NamedTuple):
    """What is kept for one served sequence."""

    copy: DraftSequence
    odds: SequenceOdds


class _Chain:
    """One sequence's guesses for the planned step, which grow by one with each pass."""

    def __init__(self, candidate: DraftCandidate, drafted: _Drafted) -> None:
        self.candidate, (self.copy, self.odds) = candidate, drafted
        self.guesses: list[int] = []
        self.chances: list[float] = []

    @property
    def _chance_so_far(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def hopes(self, passes: int) -> list[float]:
        """The chances of the guesses that so many further passes would add."""
        depths = range(1, min(passes, self.candidate.most - len(self.guesses)) + 1)
        return [self._chance_so_far * self.odds.typical**depth for depth in depths]

    def add(self, token: int, confidence: float, is_fed: bool) -> None:
        """The odds learn from a guess whether it is fed or not."""
        guesses = [*self.guesses, token]
        odds = self.odds.add_guess(confidence, guesses == self.candidate.free_offer.guesses[: len(guesses)])
        if is_fed:
            self.guesses, self.chances = guesses, [*self.chances, self._chance_so_far * odds]


class DraftProposer:
    """It proposes nothing until it has a runner. `vocab_size` is the served model's."""

    def __init__(self, vocab_size: int) -> None:
        self.passes: DraftPasses | None = None
        self.costs = DraftCosts()
        self._vocab_size = vocab_size
        self._odds = DraftOdds()
        self._drafted: dict[Sequence, _Drafted] = {}
        self._answer_tokens = _FIRST_ANSWER_TOKENS  # the mean length of recent answers
        self._saved_per_guess = self._cost_per_guess = 0.0  # in seconds, as the last step had them
        self._uncharged_since = 0.0  # The cost of a pass includes the planning before it.

    def use_runner(self, runner: DraftRunner | None) -> None:
        """No sequence may be running."""
        self.passes = DraftPasses(runner) if runner else None

    def plan(self, candidates: list[DraftCandidate], prices: StepPrices) -> DraftPlan:
        """Chooses the sequences for which the draft is expected to beat their free offers. Runs no pass."""
        if not (self.passes and candidates):
            return DraftPlan([], 0.0)
        self._uncharged_since = time.monotonic()
        row_price, price = self._guess_prices(len(candidates), prices)
        chosen, forecasts = [], []
        for candidate in candidates:
            sequence, known, most, _ = candidate
            if drafted := self._drafted.get(sequence):
                drafted.odds.learn(drafted.copy.follow(sequence.tokens, known))
            most = min(most, self.passes.runner.context_length - known + 1)
            chances = _forecast(
                drafted.odds.typical if drafted else self._typical_odds(sequence), most, price
            )
            advantage = worth(chances, price) - candidate.free_worth(row_price)
            saved_per_token = advantage * prices.token_seconds / (1 + sum(chances))
            if advantage > 0 and self._repays_backlog(candidate, saved_per_token):
                chosen.append(candidate._replace(most=most))
                forecasts.append(chances)
        return DraftPlan(chosen, self._gain(forecasts, prices))

    def typical_gain(self, sequences: list[Sequence], most: int, prices: StepPrices) -> float:
        """A quick estimate of a plan's gain, which looks at no sequence's text."""
        if not (self.passes and sequences):
            return 0.0
        price = self._guess_prices(len(sequences), prices)[1]
        return self._gain([_forecast(self._typical_odds(each), most, price) for each in sequences], prices)

    def propose(
        self, chosen: list[DraftCandidate], free_offers: dict[Sequence, Offer], prices: StepPrices
    ) -> dict[Sequence, Offer]:
        """Runs passes while they are expected to save more time than they take. Gives the better offers."""
        chains = {each.sequence: _Chain(each, self._drafted[each.sequence]) for each in chosen}
        others = [
            chance for each, offer in free_offers.items() if each not in chains for chance in offer.chances
        ]
        growing = list(chains.values())
        while growing:
            growing = self._extend(growing)
            offered = others + [chance for chain in chains.values() for chance in chain.chances]
            growing = self._worth_extending(growing, offered, prices)
        guesses = max(1, sum(len(chain.guesses) for chain in chains.values()))
        self._saved_per_guess = prices.seconds / prices.rows
        self._cost_per_guess = prices.added_seconds(guesses) / guesses
        row_price = self._cost_per_guess / prices.token_seconds
        return {
            sequence: Offer(Proposer.DRAFT, chain.guesses, chain.chances)
            for sequence, chain in chains.items()
            if worth(chain.chances, row_price) >= chain.candidate.free_worth(row_price)
        }

    def record_guesses(self, checked: int, accepted: int) -> None:
        self.costs.record_saving(accepted * self._saved_per_guess - checked * self._cost_per_guess)

    def record_served_step(self, seconds: float, timed_seconds: float | None) -> None:
        self.costs.record_served_step(seconds, timed_seconds)
        self._odds.drift()

    def release(self, sequence: Sequence) -> None:
        if sequence.ended:
            self._answer_tokens += _ANSWER_RATE * (sequence.made - self._answer_tokens)
        if (drafted := self._drafted.pop(sequence, None)) and self.passes:
            self.passes.release(drafted.copy)

    def forget(self) -> None:
        if self.passes:
            self.passes.cache.forget()

    def _typical_odds(self, sequence: Sequence) -> float:
        return self._odds.typical[sequence.request.sampling.temperature > 0].value

    def _pass_seconds(self, rows: int) -> float:
        assert self.passes
        return self.costs.of_pass(self.passes.runner.step_times, rows)

    def _guess_prices(self, sequences: int, prices: StepPrices) -> tuple[float, float]:
        """In tokens, if each sequence guesses once: the cost of a row, and that plus a share of the pass."""
        row, own_pass = prices.added_seconds(sequences), self._pass_seconds(sequences)
        return row / sequences / prices.token_seconds, (row + own_pass) / sequences / prices.token_seconds

    def _gain(self, forecasts: list[list[float]], prices: StepPrices) -> float:
        choice = prices.choose(chance for chances in forecasts for chance in chances)
        return prices.gain(choice, self._drafting_seconds(forecasts, choice))

    def _drafting_seconds(self, forecasts: list[list[float]], choice: ChosenGuesses) -> float:
        """What it takes to make those of each sequence's guesses that would be fed."""
        fed = (
            depth for own in forecasts for depth, chance in enumerate(own) if chance >= choice.least_chance
        )
        return sum(map(self._pass_seconds, Counter(fed).values()))

    def _repays_backlog(self, candidate: DraftCandidate, saved_per_token: float) -> bool:
        """Before it can guess, the draft must read the prompt and whatever else it has missed.

        That is a bet on the answer's length. Until lost bets are paid off, no new sequence is begun.
        """
        assert self.passes
        sequence, copy = candidate.sequence, self._drafted_for(candidate).copy
        # After a late mask, the sequence has no new token, and so the draft has no row to draw from.
        if not (self.passes.has_room_for(copy) and (backlog := self.passes.backlog(copy))):
            return False
        if backlog <= _USUAL_BACKLOG:
            return True
        if self.costs.is_in_debt and not copy.tables:
            return False
        likely_rest = max(self._answer_tokens - sequence.made, sequence.made)
        rest = min(likely_rest, sequence.request.max_tokens - sequence.made)
        return saved_per_token * rest > self._pass_seconds(backlog)

    def _drafted_for(self, candidate: DraftCandidate) -> _Drafted:
        assert self.passes
        if (sequence := candidate.sequence) not in self._drafted:
            copy = DraftSequence(sequence, self.passes.runner.vocab_size)
            copy.follow(sequence.tokens, candidate.known)
            odds = SequenceOdds(self._odds, is_sampled=sequence.request.sampling.temperature > 0)
            self._drafted[sequence] = _Drafted(copy, odds)
        return self._drafted[sequence]

    def _worth_extending(
        self, chains: list[_Chain], offered: list[float], prices: StepPrices
    ) -> list[_Chain]:
        """Looks several passes ahead, since kernels work in tiles: one row may be dear, and the next free."""
        saved_now = prices.choose(offered).saved_seconds
        for passes in range(1, _LOOK_AHEAD + 1):
            hopes = [chain.hopes(passes) for chain in chains]
            choice = prices.choose(offered + [chance for own in hopes for chance in own])
            if choice.saved_seconds - saved_now > self._drafting_seconds(hopes, choice):
                return [
                    chain for chain, own in zip(chains, hopes, strict=True) if own[0] >= choice.least_chance
                ]
        return []

    def _extend(self, chains: list[_Chain]) -> list[_Chain]:
        """One pass. Returns the chains that could take a further guess."""
        assert self.passes
        rows, guesses = self.passes.run([chain.copy for chain in chains])
        began, self._uncharged_since = self._uncharged_since, time.monotonic()
        if rows:
            timed_seconds = self.passes.runner.step_times.at(rows)
            self.costs.record_pass(self._uncharged_since - began, timed_seconds, rows > 2 * len(guesses))
        growing = []
        for chain in chains:
            if (guess := guesses.get(chain.copy)) is None:
                continue
            # Nothing follows a stop token, so a row for it would gain nothing.
            is_fed = guess.token < self._vocab_size and guess.token not in chain.copy.request.stop_ids
            chain.add(guess.token, guess.confidence, is_fed)
            if is_fed and len(chain.guesses) < chain.candidate.most:
                growing.append(chain)
        return growing


def _forecast(odds: float, most: int, price: float) -> list[float]:
    """The chances of guesses that each have these odds, as far as they are above the price."""
    return [chance for depth in range(1, most + 1) if (chance := odds**depth) > price]
