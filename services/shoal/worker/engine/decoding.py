"""How a sequence advances. The planner and the loop know only `Decoding`."""

from array import array
from typing import NamedTuple, Protocol

import numpy as np

from shoal.runtime.errors import Code, RequestError
from shoal.worker.engine.sequence import Finish, Output, Sequence
from shoal.worker.engine.step import NO_TOKEN, Draw, Ints, Sampling, Score

_PLAIN = Sampling()


class Feed(NamedTuple):
    """One sequence's rows in a step."""

    sequence: Sequence
    start: int  # the first row's position
    tokens: "array[int]"
    scored: range  # the positions whose logits score the prompt's next token
    drawn: range  # the positions whose logits make new tokens


class Decoding(Protocol):
    def gap(self, sequence: Sequence) -> int:
        """How many rows it could feed now."""

    def fit(self, sequence: Sequence, budget: int) -> int:
        """How many it feeds when offered `budget`, which is at least 1."""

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

    def digest(self, feed: Feed, tokens: list[int], scores: list[Score | None]) -> Output:
        """Takes in the results of those draws."""


class NextToken:
    """Autoregressive decoding: the last token's logits draw the next."""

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
        return sequence.guide.allowed(
            sequence.tokens[len(sequence.request.prompt) : feed.drawn.stop].tolist()
        )

    def draws(self, feed: Feed, mask: Ints | None) -> list[Draw]:
        sequence, request = feed.sequence, feed.sequence.request
        draws = [
            Draw(_PLAIN, scoring=sequence.prompt_scoring, given=request.prompt[position + 1])
            for position in feed.scored
        ]
        if feed.drawn:
            position, prompt_length = feed.drawn.stop, len(request.prompt)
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

    def digest(self, feed: Feed, tokens: list[int], scores: list[Score | None]) -> Output:
        sequence, request = feed.sequence, feed.sequence.request
        offset = feed.drawn.stop - len(request.prompt) if feed.drawn else 0
        output = Output(request.key, sequence.completion, offset)
        if NO_TOKEN in tokens:
            cause = "the model's logits were not numbers, or no token was allowed"
            output.error = RequestError(Code.INTERNAL, cause, reason="NO_TOKEN")
            return output
        output.prompt_scores = [score for score in scores[: len(feed.scored)] if score]
        if feed.drawn:
            sequence.tokens[feed.drawn.stop] = token = tokens[-1]
            output.tokens, output.scores = [token], [scores[-1]] if scores[-1] else []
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
