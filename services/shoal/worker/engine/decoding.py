"""How a sequence advances. The planner and the loop know only `Decoding`."""

from array import array
from typing import NamedTuple, Protocol

import numpy as np

from shoal.worker.engine.guide import allowed_by
from shoal.worker.engine.sequence import Finish, Output, Sequence
from shoal.worker.engine.step import Draw, Ints, Sampling, Score

_PLAIN = Sampling()


class Feed(NamedTuple):
    """One sequence's rows in a step."""

    sequence: Sequence
    start: int  # the first row's position
    tokens: "array[int]"
    scored: range  # the positions whose logits score the prompt's next token
    drawn: range | list[int]  # the positions whose logits make new tokens


class Proposal(NamedTuple):
    """One draw's result."""

    token: int
    score: Score | None
    confidence: float


class Decoding(Protocol):
    least_rows: int  # what every running sequence is offered in every step
    plans_ahead: bool  # whether a step can be planned before the last one is digested

    def lineup(self, sequences: list[Sequence]) -> list[Sequence]:
        """Those that may take part in the next step, in the same order."""

    def gap(self, sequence: Sequence) -> int:
        """How many rows it could feed now."""

    def fit(self, sequence: Sequence, budget: int) -> int:
        """How many it feeds when offered `budget`, which is at least `least_rows`."""

    def reusable(self, sequence: Sequence) -> int:
        """How many of its first tokens may come from the prefix cache."""

    def feed(self, sequence: Sequence, rows: int, first_draw: int) -> Feed:
        """Moves the sequence on as if the step had run. Its draws are numbered from `first_draw`."""

    def settled(self, feed: Feed) -> int:
        """How many of the sequence's first tokens have their final K and V after this step."""

    def mask(self, feed: Feed) -> Ints:
        """What the guide allows. It is asked once every earlier step is digested, on another thread."""

    def draws(self, feed: Feed, mask: Ints | None) -> list[Draw]:
        """One for each scored position, and then for each drawn one."""

    def digest(self, feed: Feed, proposals: list[Proposal]) -> Output | None:
        """Takes in the results of those draws. A RequestError ends the sequence."""


class NextToken:
    """Autoregressive decoding: the last token's logits draw the next."""

    least_rows = 1
    plans_ahead = True

    def lineup(self, sequences: list[Sequence]) -> list[Sequence]:
        return sequences

    def gap(self, sequence: Sequence) -> int:
        if sequence.made < sequence.request.max_tokens:
            return len(sequence.tokens) - sequence.computed
        if sequence.unscored < len(sequence.request.prompt):
            return len(sequence.request.prompt) - 1 - sequence.computed
        return 0

    def fit(self, sequence: Sequence, budget: int) -> int:
        return min(self.gap(sequence), budget)

    def reusable(self, sequence: Sequence) -> int:
        scoring = sequence.unscored < len(sequence.request.prompt)
        return (sequence.unscored if scoring else len(sequence.tokens)) - 1

    def feed(self, sequence: Sequence, rows: int, first_draw: int) -> Feed:
        start, end = sequence.computed, sequence.computed + rows
        scored = range(sequence.unscored - 1, min(end, len(sequence.request.prompt) - 1))
        drawn = range(end - 1, end) if end == len(sequence.tokens) else range(0)
        feed = Feed(sequence, start, sequence.tokens[start:end], scored, drawn)
        sequence.computed = end
        sequence.unscored += len(scored)
        if drawn:
            sequence.tokens.append(-1 - (first_draw + len(scored)))
        return feed

    def settled(self, feed: Feed) -> int:
        return feed.start + len(feed.tokens) - (feed.tokens[-1] < 0)

    def mask(self, feed: Feed) -> Ints:
        sequence = feed.sequence
        assert sequence.guide
        return allowed_by(
            sequence.guide, sequence.tokens[len(sequence.request.prompt) : feed.drawn[0] + 1].tolist()
        )

    def draws(self, feed: Feed, mask: Ints | None) -> list[Draw]:
        sequence, request = feed.sequence, feed.sequence.request
        draws = [
            Draw(_PLAIN, scoring=sequence.prompt_scoring, given=request.prompt[position + 1])
            for position in feed.scored
        ]
        if feed.drawn:
            position, prompt_length = feed.drawn[0] + 1, len(request.prompt)
            draws.append(
                Draw(
                    request.sampling,
                    sequence.completion,
                    position,
                    request.scoring,
                    banned=request.stop_ids if position - prompt_length < request.min_tokens else (),
                    allowed=mask,
                    history=np.array(sequence.tokens[:position]) if request.sampling.penalises else None,
                    prompt_length=prompt_length,
                )
            )
        return draws

    def digest(self, feed: Feed, proposals: list[Proposal]) -> Output:
        sequence, request = feed.sequence, feed.sequence.request
        offset = feed.drawn[0] + 1 - len(request.prompt) if feed.drawn else 0
        output = Output(request.key, sequence.completion, offset)
        output.prompt_scores = [each.score for each in proposals[: len(feed.scored)] if each.score]
        if feed.drawn:
            token, score, _ = proposals[-1]
            sequence.tokens[feed.drawn[0] + 1] = token
            output.tokens, output.scores = [token], [score] if score else []
            if token in request.stop_ids:
                output.finish = Finish.STOP
            elif offset + 1 >= request.max_tokens:
                output.finish = Finish.LENGTH
        elif (
            feed.scored.stop == len(request.prompt) - 1
            and sequence.tokens[-1] >= 0
            and not self.gap(sequence)
        ):
            output.offset, output.finish = sequence.made, Finish.LENGTH  # It wanted only the prompt's scores.
        return output
