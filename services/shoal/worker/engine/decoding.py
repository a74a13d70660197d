"""How a sequence advances. The planner and the loop know only `Decoding`."""

from array import array
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from shoal.common.errors import Code, RequestError
from shoal.worker.engine.guide import MaskRequest
from shoal.worker.engine.sequence import Finish, Output, Sequence
from shoal.worker.engine.step import NO_TOKEN, Draw, Ints, Runner, Sampling, Score

_PLAIN = Sampling()
_EMPTY_MASK = np.zeros(1, np.int32)


class Feed(NamedTuple):
    """One sequence's rows in a step."""

    sequence: Sequence
    start: int  # the first row's position
    tokens: "array[int]"
    scored: range  # the positions whose logits score the prompt's next token
    drawn: range | list[int]  # the positions whose logits make new tokens, or that are pooled

    @property
    def awaits_draw(self) -> bool:
        """Whether its last token is a draw of the step in flight, which the host has not read yet."""
        return self.tokens[-1] < 0

    @property
    def known(self) -> int:
        """For a feed that draws the next token: how many of the sequence's tokens have been read."""
        return self.drawn[0] + (not self.awaits_draw)


GrantRows = Callable[[Feed, int], int]  # gives a feed up to so many more rows, and says how many


def count_rows(feeds: list[Feed]) -> int:
    return sum(len(feed.tokens) for feed in feeds)


class DrawResult(NamedTuple):
    """One draw's result."""

    token: int
    score: Score | None
    confidence: float


def require_tokens(results: list[DrawResult]) -> None:
    if any(each.token == NO_TOKEN for each in results):
        cause = "the model's logits were not numbers, or no token was allowed"
        raise RequestError(Code.INTERNAL, cause, reason="NO_TOKEN")


class Draft(Protocol):
    """A second model, which runs while a step is planned. It has a cache of its own."""

    def release(self, sequence: Sequence) -> None:
        """The sequence has ended, or has been preempted."""

    def forget(self) -> None:
        """Empties its prefix cache."""

    def record_served_step(self, seconds: float, timed_seconds: float | None) -> None:
        """`timed_seconds` is what the runner's step times foretold, or None if the step fed a prompt."""


class Decoding(Protocol):
    min_rows: int  # what every running sequence is offered in every step

    @property
    def draft(self) -> Draft | None: ...

    def plans_ahead(self, feeds: list[Feed]) -> bool:
        """Whether the next step is to be planned before this one is accepted."""

    def eligible(self, sequences: list[Sequence]) -> list[Sequence]:
        """The sequences that may take part in the next step, in the same order."""

    def pending_rows(self, sequence: Sequence) -> int:
        """How many rows the sequence could feed now."""

    def rows_to_feed(self, sequence: Sequence, budget: int) -> int:
        """How many rows the sequence feeds when offered `budget`, which is at least `min_rows`.

        A sequence that cannot be cut may answer with more. It then starts only at the head of a step.
        """

    def cacheable_tokens(self, sequence: Sequence) -> int:
        """How many of the sequence's first tokens may come from the prefix cache."""

    def feed(self, sequence: Sequence, rows: int, first_draw: int) -> Feed:
        """Moves the sequence on as if the step had run. Its draws count from `first_draw`."""

    def final_tokens(self, feed: Feed) -> int:
        """How many of the sequence's first tokens have their final K and V after this step."""

    def plain_lengths(self, sequence: Sequence) -> range:
        """The numbers of tokens at which the sequence may be one of a step's `PlainDecodes`."""

    def wants_feeds(self, running: list[Sequence], runner: Runner) -> bool:
        """Whether the next step is to have no plain decodes, so that any sequence can take guesses."""

    def add_guesses(self, feeds: list[Feed], rows: int, runner: Runner, grant_rows: GrantRows) -> list[Feed]:
        """May add rows to the feeds of a planned step, which has so many rows in all."""

    def question(self, feed: Feed) -> MaskRequest:
        """What a guide must answer before the feed's draws. Earlier steps have been accepted."""

    def undo_draws(self, feed: Feed) -> None:
        """The feed's masks are late. Its draws will be thrown away, and a later step makes them again."""

    def draws(self, feed: Feed, masks: list[Ints]) -> list[Draw]:
        """A draw for each scored position, and then one for each drawn position."""

    def check(self, feed: Feed, results: list[DrawResult]) -> MaskRequest | None:
        """What a guide must answer before the results of the feed's draws are accepted, if anything."""

    def accept(self, feed: Feed, results: list[DrawResult]) -> Output | None:
        """Takes in the results of the feed's draws. A RequestError ends the sequence."""


class NextToken:
    """Autoregressive decoding: the last token's logits draw the next. So do each guess's logits."""

    min_rows = 1
    draft: Draft | None = None

    def plans_ahead(self, feeds: list[Feed]) -> bool:
        return True

    def eligible(self, sequences: list[Sequence]) -> list[Sequence]:
        return sequences

    def pending_rows(self, sequence: Sequence) -> int:
        if sequence.made < sequence.request.max_tokens:
            return len(sequence.tokens) - sequence.computed
        if sequence.unscored < len(sequence.request.prompt):
            return len(sequence.request.prompt) - 1 - sequence.computed
        return 0

    def rows_to_feed(self, sequence: Sequence, budget: int) -> int:
        return min(self.pending_rows(sequence), budget)

    def cacheable_tokens(self, sequence: Sequence) -> int:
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

    def final_tokens(self, feed: Feed) -> int:
        return feed.start + len(feed.tokens) - feed.awaits_draw

    def plain_lengths(self, sequence: Sequence) -> range:
        request, prompt = sequence.request, len(sequence.request.prompt)
        if sequence.guidance or request.sampling.penalises or request.sampling.logit_bias:
            return range(0)
        return range(prompt + max(1, request.min_tokens), prompt + request.max_tokens - 1)

    def wants_feeds(self, running: list[Sequence], runner: Runner) -> bool:
        return False

    def add_guesses(self, feeds: list[Feed], rows: int, runner: Runner, grant_rows: GrantRows) -> list[Feed]:
        return feeds

    def question(self, feed: Feed) -> MaskRequest:
        return MaskRequest(feed.sequence.output_before(feed.drawn[0] + 1), tuple(_guesses(feed)))

    def undo_draws(self, feed: Feed) -> None:
        feed.sequence.tokens.pop()
        feed.sequence.computed -= 1

    def check(self, feed: Feed, results: list[DrawResult]) -> MaskRequest | None:
        return None

    def draws(self, feed: Feed, masks: list[Ints]) -> list[Draw]:
        sequence, request = feed.sequence, feed.sequence.request
        draws = [
            Draw(_PLAIN, scoring=sequence.prompt_scoring, given=request.prompt[position + 1])
            for position in feed.scored
        ]
        if masks:  # No token may follow a guess that the grammar refuses.
            masks = masks + [_EMPTY_MASK] * (len(feed.drawn) - len(masks))
        history, prompt_length = None, len(request.prompt)
        if feed.drawn and request.sampling.penalises:
            history = np.array(sequence.tokens[: feed.drawn[0] + 1] + _guesses(feed))
        for number, at in enumerate(feed.drawn):
            draws.append(
                Draw(
                    request.sampling,
                    sequence.completion,
                    at + 1,
                    request.scoring,
                    banned=request.stop_ids if at + 1 - prompt_length < request.min_tokens else (),
                    allowed=masks[number] if masks else None,
                    history=None if history is None else history[: at + 1],
                    prompt_length=0 if history is None else prompt_length,
                )
            )
        return draws

    def accept(self, feed: Feed, results: list[DrawResult]) -> Output:
        sequence, request, scored = feed.sequence, feed.sequence.request, len(feed.scored)
        require_tokens(results[: scored + 1])
        output = Output(request.key, sequence.completion, 0)
        output.prompt_scores = [each.score for each in results[:scored] if each.score]
        if feed.drawn:
            _advance(feed, results[scored:], output)
        elif (
            feed.scored.stop == len(request.prompt) - 1
            and sequence.tokens[-1] >= 0
            and not self.pending_rows(sequence)
        ):
            output.offset, output.finish = sequence.made, Finish.LENGTH  # Only prompt scores were asked for.
        return output


def _guesses(feed: Feed) -> "array[int]":
    return feed.tokens[feed.drawn[0] + 1 - feed.start :]


def _advance(feed: Feed, results: list[DrawResult], output: Output) -> None:
    """Takes the first draw, and each one that follows a right guess."""
    sequence, first = feed.sequence, feed.drawn[0] + 1
    output.offset = first - len(sequence.request.prompt)
    for (token, score, _), guess in zip(results, (*_guesses(feed), None), strict=True):
        if token == NO_TOKEN:  # The next step draws this position again, and reports the error.
            break
        output.finish = sequence.request.finish_at(first + len(output.tokens), token)
        output.tokens.append(token)
        output.scores = [*output.scores, score] if score else ()
        if output.finish or token != guess:
            break
    sequence.tokens[first : first + 1] = array("i", output.tokens)
    sequence.computed += len(output.tokens) - 1
