"""Decides which guesses each step feeds, by what they are measured to gain."""

from array import array
from collections.abc import Sequence as Tokens
from dataclasses import dataclass, field

from shoal.worker.engine.decoding import DrawResult, Feed, GrantRows, NextToken
from shoal.worker.engine.sequence import NOT_PLAIN, Output, Sequence
from shoal.worker.engine.speculation.draft_proposer import DraftCandidate, DraftProposer
from shoal.worker.engine.speculation.forced_text import ForcedText
from shoal.worker.engine.speculation.ngram_lookup import NgramLookup
from shoal.worker.engine.speculation.offers import NO_OFFER, Offer, Proposer, StepPrices
from shoal.worker.engine.step import Runner

_COMPUTE_BOUND = 0.88  # If a guess needs better odds than this to pay, the step is compute-bound already.
# The least share by which guesses must raise a step's tokens per second. They also cost the host some work,
# and a runner that overlaps must wait for such a step before the next can be planned.
_LEAST_GAIN, _LEAST_GAIN_OVERLAPPED = 0.04, 0.15
_LOOKUPS_PER_STEP = 32  # on average, while guesses gain nothing. Each costs the host microseconds.
_SAMPLE_SIZE = 8


@dataclass(slots=True)
class _Guessing:
    """One sequence's decoding state."""

    lookup: NgramLookup = field(default_factory=NgramLookup)
    proposer: Proposer = Proposer.NGRAM  # of the guesses that it fed last


class Speculation(NextToken):
    draft: DraftProposer | None

    def __init__(self, most: int, draft: DraftProposer | None = None) -> None:
        self.draft = draft
        proposers = [each for each in Proposer if draft or each is not Proposer.DRAFT]
        # Any thread may read these two, so they never gain a key.
        self.checked_guesses = {each.value: 0 for each in proposers}
        self.accepted_guesses = {each.value: 0 for each in proposers}
        self._most = most
        self._forced_text = ForcedText()
        self._recent_gain = 0.0
        self._draft_gain = 0.0  # what the draft model promised in the last step
        self._guesses_pay = False  # as the last step found
        self._steps_to_skip = 0
        self._sampled = 0  # where the last sample of a large batch began

    def plans_ahead(self, feeds: list[Feed]) -> bool:
        return self._recent_gain < _LEAST_GAIN_OVERLAPPED and all(len(feed.drawn) < 2 for feed in feeds)

    def wants_feeds(self, running: list[Sequence], runner: Runner) -> bool:
        """Feeds cost the host time, so a large batch gets them only when a sample of it promises a gain."""
        if self._steps_to_skip or not running:
            return False
        if (least_odds := self._least_odds(len(running), runner)) > _COMPUTE_BOUND:
            return False
        if self._guesses_pay or len(running) <= _LOOKUPS_PER_STEP:
            return True
        self._sampled = (self._sampled + 1) % (stride := len(running) // _SAMPLE_SIZE)
        sample = [each for each in running[self._sampled :: stride] if each.plain_row != NOT_PLAIN]
        prices = StepPrices(runner.step_times, len(running))
        offers = [self._look_up(each, each.known, least_odds) for each in sample]
        gain = prices.gain(prices.choose([chance for offer in offers for chance in offer.chances] * stride))
        if self.draft:
            gain = max(gain, self.draft.typical_gain(sample * stride, self._most, prices))
        return gain >= _least_gain(runner)

    def add_guesses(self, feeds: list[Feed], rows: int, runner: Runner, grant_rows: GrantRows) -> list[Feed]:
        self._guesses_pay = False
        if (
            self._steps_to_skip
            or not feeds
            or (least_odds := self._least_odds(rows, runner)) > _COMPUTE_BOUND
        ):
            self._recent_gain, self._steps_to_skip = 0.0, max(0, self._steps_to_skip - 1)
            return feeds
        prices = StepPrices(runner.step_times, rows, speedup=1 + self._draft_gain)
        self._forced_text.ask(feeds)
        offers = {
            feed.sequence: offer
            for feed in feeds
            if (offer := self._free_offer(feed, least_odds)) is not None
        }
        if self.draft:
            offers |= self._draft_offers(self.draft, feeds, offers, prices, _least_gain(runner))
        choice = prices.choose(chance for offer in offers.values() for chance in offer.chances)
        gain = prices.gain(choice)
        self._recent_gain += 0.25 * (max(gain, self._draft_gain) - self._recent_gain)
        self._guesses_pay = max(gain, self._draft_gain) >= _least_gain(runner)
        if not self._guesses_pay:
            self._steps_to_skip = len(feeds) // _LOOKUPS_PER_STEP
            return feeds

        def with_its_share(feed: Feed) -> Feed:
            offer = offers.get(feed.sequence, NO_OFFER)
            wanted = sum(chance >= choice.least_chance for chance in offer.chances)
            if not wanted or feed.awaits_draw:
                return feed
            _guessing(feed.sequence).proposer = offer.proposer
            return _with_guesses(feed, offer.guesses[: grant_rows(feed, wanted)])

        return list(map(with_its_share, feeds))

    def accept(self, feed: Feed, results: list[DrawResult]) -> Output:
        output = super().accept(feed, results)
        if len(feed.drawn) > 1:
            output.guesses, output.accepted_guesses = len(feed.drawn) - 1, len(output.tokens) - 1
            proposer = _guessing(feed.sequence).proposer
            self.checked_guesses[proposer] += output.guesses
            self.accepted_guesses[proposer] += output.accepted_guesses
            if self.draft and proposer is Proposer.DRAFT:
                self.draft.record_guesses(output.guesses, output.accepted_guesses)
        return output

    def _least_odds(self, rows: int, runner: Runner) -> float:
        """A guess with a lower chance than this cannot pay for its row."""
        return runner.step_times.row_price(rows, rows * self._most)

    def _most_for(self, sequence: Sequence) -> int:
        return min(self._most, sequence.request.max_tokens - sequence.made)

    def _free_offer(self, feed: Feed, least_odds: float) -> Offer | None:
        """The best guesses that need no model. None if the sequence can take no guesses.

        While a draw is in flight no guess can be fed, and the chances only say whether waiting would pay.
        """
        if not feed.drawn or (forced := self._forced_text.after(feed)) is None:
            return None
        if forced := forced[: self._most_for(feed.sequence)]:
            return Offer(Proposer.GRAMMAR, forced, [1.0] * len(forced))
        return self._look_up(feed.sequence, feed.known, least_odds)

    def _look_up(self, sequence: Sequence, known: int, least_odds: float) -> Offer:
        return _guessing(sequence).lookup.offer(sequence.tokens, known, self._most_for(sequence), least_odds)

    def _draft_offers(
        self,
        draft: DraftProposer,
        feeds: list[Feed],
        free_offers: dict[Sequence, Offer],
        prices: StepPrices,
        least_gain: float,
    ) -> dict[Sequence, Offer]:
        if any(feed.drawn and not feed.sequence.prefill_reported for feed in feeds):
            self._draft_gain = 0.0
            return {}  # No first token waits for the draft.
        candidates = [
            DraftCandidate(feed.sequence, feed.known, self._most_for(feed.sequence), offer)
            for feed in feeds
            if (offer := free_offers.get(feed.sequence)) and offer.proposer is not Proposer.GRAMMAR
        ]
        plan = draft.plan(candidates, prices)
        self._draft_gain = plan.gain if plan.gain >= least_gain else 0.0
        if not self._draft_gain or any(feed.awaits_draw for feed in feeds):
            return {}
        return draft.propose(plan.chosen, free_offers, prices)


def _least_gain(runner: Runner) -> float:
    return _LEAST_GAIN_OVERLAPPED if runner.overlaps else _LEAST_GAIN


def _guessing(sequence: Sequence) -> _Guessing:
    state: _Guessing = sequence.decoding_state or _Guessing()
    sequence.decoding_state = state
    return state


def _with_guesses(feed: Feed, guesses: Tokens[int]) -> Feed:
    drawn = range(feed.drawn[0], feed.drawn[0] + 1 + len(guesses))
    return feed._replace(tokens=feed.tokens + array("i", guesses), drawn=drawn)
