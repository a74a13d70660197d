"""Speculation without a second model: a sequence feeds guesses after its last token.

A guess stands if it is the token that sampling draws there. Noise depends only on position, so guesses
change how many steps an answer takes, and nothing else.
"""

from array import array

from shoal.common.errors import RequestError
from shoal.worker.engine.decoding import Feed, GrantRows, NextToken
from shoal.worker.engine.guide import Guidance, MaskRequest, wait_briefly
from shoal.worker.engine.sequence import NOT_PLAIN, Sequence
from shoal.worker.engine.step import Runner
from shoal.worker.engine.step_times import StepTimes

_LONGEST_MATCH = 12
_LEARNING_RATE = 0.15
_COMPUTE_BOUND = 0.88  # If a guess needs better odds than this to pay, the step is compute-bound already.
# The least share by which guesses must raise a step's tokens per second. They also cost the host some work,
# and a runner that overlaps must wait for such a step before the next can be planned.
_LEAST_GAIN, _LEAST_GAIN_OVERLAPPED = 0.04, 0.15
_LOOKUPS_PER_STEP = 32  # on average, while guesses gain nothing. Each costs the host microseconds.
_SAMPLE_SIZE = 8


class NgramLookup:
    """Guesses that a sequence goes on as it did after the longest earlier match of its last tokens.

    The lookup learns its odds from every token, guessed or not. So it costs no rows to stop guessing, or to
    find out when guessing would pay again.
    """

    def __init__(self) -> None:
        self._known = 0  # the tokens that it has seen
        self._next = 0  # the position after the match
        self._length = 0  # of the match
        self._odds = [length / (length + 3) for length in range(_LONGEST_MATCH + 1)]

    def guesses(self, tokens: "array[int]", known: int, most: int, least_odds: float) -> dict[int, float]:
        """The chance of getting as far as each guess, by the position of the token to copy."""
        self._follow(tokens, known)
        chances, chance = {}, 1.0
        for ahead in range(most if self._length else 0):
            chance *= self._odds[min(self._length + ahead, _LONGEST_MATCH)]
            if chance < least_odds:
                break
            chances[self._next + ahead] = chance
        return chances

    def _follow(self, tokens: "array[int]", known: int) -> None:
        while self._length and self._known < known:
            right = tokens[self._next] == tokens[self._known]
            self._odds[self._length] += _LEARNING_RATE * (right - self._odds[self._length])
            self._length = min(self._length + 1, _LONGEST_MATCH) if right else 0
            self._next, self._known = self._next + 1, self._known + 1
        if not self._length:
            self._search(tokens, known)

    def _search(self, tokens: "array[int]", known: int) -> None:
        """One scan from the end: a longer match can only lie before the latest shorter one."""
        self._known, size = known, tokens.itemsize
        text, end = tokens.tobytes(), (known - 1) * size
        for _ in range(min(_LONGEST_MATCH, known - 1)):
            suffix = text[(known - self._length - 1) * size : known * size]
            if (found := text.rfind(suffix, 0, end)) < 0:
                return
            end = found + len(suffix)
            if found % size:  # The bytes match by chance, across tokens.
                end -= 1
            else:
                self._next, self._length = end // size, self._length + 1


class Speculation(NextToken):
    def __init__(self, most: int) -> None:
        self._most = most
        self._recent_gain = 0.0
        self._guesses_pay = False  # as the last step found
        self._steps_to_skip = 0
        self._sampled = 0  # where the last sample of a large batch began
        self._before_forced_text: set[int] = set()  # tokens after which some grammar has forced text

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
        chances = [
            chance
            for sequence in running[self._sampled :: stride]
            if sequence.plain_row != NOT_PLAIN
            for chance in self._look_up(sequence, sequence.known, least_odds)[1]
        ]
        return _best_bar(chances * stride, len(running), runner.step_times)[1] >= _least_gain(runner)

    def add_guesses(self, feeds: list[Feed], rows: int, runner: Runner, grant_rows: GrantRows) -> list[Feed]:
        """Feeds the likeliest guesses: as many as save the most time, by the measured step times."""
        self._guesses_pay = False
        if (
            self._steps_to_skip
            or not feeds
            or (least_odds := self._least_odds(rows, runner)) > _COMPUTE_BOUND
        ):
            self._recent_gain, self._steps_to_skip = 0.0, max(0, self._steps_to_skip - 1)
            return feeds
        self._ask_for_forced_text(feeds)
        offers = [self._guess(feed, least_odds) if feed.drawn else ([], []) for feed in feeds]
        bar, gain = _best_bar(
            [chance for _, chances in offers for chance in chances], rows, runner.step_times
        )
        self._recent_gain += 0.25 * (gain - self._recent_gain)
        self._guesses_pay = gain >= _least_gain(runner)
        if not self._guesses_pay:
            self._steps_to_skip = len(feeds) // _LOOKUPS_PER_STEP
            return feeds
        return [
            _with_guesses(feed, guesses[: grant_rows(feed, sum(chance >= bar for chance in chances))])
            if chances and chances[0] >= bar and feed.tokens[-1] >= 0
            else feed
            for feed, (guesses, chances) in zip(feeds, offers, strict=True)
        ]

    def _least_odds(self, rows: int, runner: Runner) -> float:
        """A guess with a lower chance than this cannot pay for its row."""
        return runner.step_times.row_price(rows, rows * self._most)

    def _ask_for_forced_text(self, feeds: list[Feed]) -> None:
        """The step waits for these answers, so only guides that may force text are asked."""
        asked = []
        for feed in feeds:
            if (guidance := feed.sequence.guidance) and feed.drawn and not guidance.guide.slow:
                question = _forced_text_question(feed)
                if self._may_be_forced(guidance, question.output) and guidance.ask(question):
                    asked.append(guidance)
        wait_briefly(asked)

    def _may_be_forced(self, guidance: Guidance, output: "array[int]") -> bool:
        """Judges by earlier replies with masks, since those name the forced text too."""
        if not output or (last := guidance.last) is None:
            return True
        earlier, forced = last[0].output, last[1].forced
        if forced and earlier:
            self._before_forced_text.add(earlier[-1])
        return len(earlier) + len(forced) > len(output) or output[-1] in self._before_forced_text

    def _guess(self, feed: Feed, least_odds: float) -> tuple[list[int], list[float]]:
        """Guesses, and the chance of getting as far as each. With a draw in flight, only those are used."""
        if (forced := _forced(feed)) is None:
            return [], []
        if forced := forced[: self._most_for(feed.sequence)]:
            return forced, [1.0] * len(forced)
        return self._look_up(feed.sequence, _known(feed), least_odds)

    def _most_for(self, sequence: Sequence) -> int:
        return min(self._most, sequence.request.max_tokens - sequence.made)

    def _look_up(self, sequence: Sequence, known: int, least_odds: float) -> tuple[list[int], list[float]]:
        sequence.draft = lookup = sequence.draft or NgramLookup()
        chances, guesses = (
            lookup.guesses(sequence.tokens, known, self._most_for(sequence), least_odds),
            list[int](),
        )
        for at in chances:
            guesses.append(sequence.tokens[at] if at < known else guesses[at - known])
        return guesses, list(chances.values())


def _least_gain(runner: Runner) -> float:
    return _LEAST_GAIN_OVERLAPPED if runner.overlaps else _LEAST_GAIN


def _best_bar(chances: list[float], rows: int, times: StepTimes) -> tuple[float, float]:
    """The least chance that a fed guess should have, and the share by which the step's speed then rises.

    It saves the most time against steps without guesses. Seeking the step's highest speed instead would cut a
    run of good guesses short, and leave its tokens to slower steps.
    """
    bar, gain, most_saved, tokens, seconds = 1.0, 0.0, 0.0, float(rows), times.at(rows)
    for total, chance in enumerate(sorted(chances, reverse=True), rows + 1):
        tokens += chance
        without_guesses, with_guesses = tokens / rows * seconds, times.at(total)
        if without_guesses - with_guesses > most_saved:
            bar, gain, most_saved = chance, without_guesses / with_guesses - 1, without_guesses - with_guesses
    return bar, gain


def _known(feed: Feed) -> int:
    """How many of the sequence's tokens have been drawn and read."""
    return feed.drawn[0] + (feed.tokens[-1] >= 0)


def _forced_text_question(feed: Feed) -> MaskRequest:
    return MaskRequest(feed.sequence.output_before(_known(feed)), wants_masks=False)


def _forced(feed: Feed) -> list[int] | None:
    """The tokens that the grammar forces next. None if the sequence should take no guesses at all."""
    if (guidance := feed.sequence.guidance) is None:
        return []
    question = _forced_text_question(feed)
    # A sequence that waited for its mask has it now. With new guesses, its masks might be late for ever.
    sat_out = feed.tokens[-1] >= 0 and guidance.has_asked(question._replace(wants_masks=True))
    if sat_out or guidance.waiting or guidance.guide.slow:
        return None
    try:
        answer = guidance.answer(question)
    except RequestError:  # The request for its mask will report the error.
        return None
    return answer.forced if answer else []


def _with_guesses(feed: Feed, guesses: list[int]) -> Feed:
    drawn = range(feed.drawn[0], feed.drawn[0] + 1 + len(guesses))
    return feed._replace(tokens=feed.tokens + array("i", guesses), drawn=drawn)
