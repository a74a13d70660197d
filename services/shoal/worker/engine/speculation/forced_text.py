"""A proposer that is never wrong: the text that a sequence's grammar leaves no choice about."""

from array import array

from shoal.common.errors import RequestError
from shoal.worker.engine.decoding import Feed
from shoal.worker.engine.guide import Guidance, MaskRequest, wait_briefly


class ForcedText:
    def __init__(self) -> None:
        self._before_forced_text: set[int] = set()  # tokens after which some grammar has forced text

    def ask(self, feeds: list[Feed]) -> None:
        """The step waits for these answers, so only guides that may force text are asked."""
        asked = []
        for feed in feeds:
            if (guidance := feed.sequence.guidance) and feed.drawn and not guidance.guide.slow:
                question = _question(feed)
                if self._may_be_forced(guidance, question.output) and guidance.ask(question):
                    asked.append(guidance)
        wait_briefly(asked)

    def after(self, feed: Feed) -> list[int] | None:
        """The tokens that the grammar forces next. None if the sequence should take no guesses at all."""
        if (guidance := feed.sequence.guidance) is None:
            return []
        question = _question(feed)
        # A sequence that waited for its mask has it now. With new guesses, its masks might be late for ever.
        sat_out = not feed.awaits_draw and guidance.has_asked(question._replace(wants_masks=True))
        if sat_out or guidance.waiting or guidance.guide.slow:
            return None
        try:
            answer = guidance.answer(question)
        except RequestError:  # The request for its mask will report the error.
            return None
        return answer.forced if answer else []

    def _may_be_forced(self, guidance: Guidance, output: "array[int]") -> bool:
        """Judges by earlier replies with masks, since those name the forced text too."""
        if not output or (last := guidance.last) is None:
            return True
        earlier, forced = last[0].output, last[1].forced
        if forced and earlier:
            self._before_forced_text.add(earlier[-1])
        return len(earlier) + len(forced) > len(output) or output[-1] in self._before_forced_text


def _question(feed: Feed) -> MaskRequest:
    return MaskRequest(feed.sequence.output_before(feed.known), wants_masks=False)
