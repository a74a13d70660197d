"""Finds where a reply's free text ends and its constrained text begins, as the tokens come.

Stop strings act only before that boundary, and a tool grammar on demand starts there. The boundary depends
on the tokens alone, so every attempt at a request finds the same one.
"""

from collections.abc import Sequence

from shoal.tokenizer.chat.calls.detector import CallDetector
from shoal.tokenizer.chat.reply.reasoning import ReasoningSplitter


class Boundary:
    """Feeds the answer that follows the reasoning to a detector, until that has `found` the constrained text.

    The detector's `pending` is how many of the last characters are, or may turn out to be, constrained text.
    """

    def __init__(
        self, reasoning: ReasoningSplitter | None, detector: "TriggerDetector | CallDetector"
    ) -> None:
        self.crossed = False
        self.first_token = 0  # once crossed: the index of the first token with non-space constrained text
        self._reasoning, self._detector = reasoning, detector
        self._held: list[tuple[int, str]] = []  # text that may be constrained, with its token's index

    @property
    def in_free_text(self) -> bool:
        """Whether the next token is certain to start outside the constrained text."""
        return not (self.crossed or self._held)

    def feed(self, text: str, token: int) -> tuple[str, str]:
        """Returns the free text that is now certain and, on crossing, the constrained text so far."""
        self._held.append((token, text))
        answer = self._reasoning.feed(text, final=False)[1] if self._reasoning else text
        self._detector.feed(answer)
        self.crossed = self._detector.found
        free = self._release(
            keep=self._detector.pending + (self._reasoning.pending if self._reasoning else 0)
        )
        if not self.crossed:
            return free, ""
        self.first_token = next((index for index, piece in self._held if piece.strip()), token)
        return free, self.flush()

    def flush(self) -> str:
        return self._release(keep=0)

    def _release(self, keep: int) -> str:
        """Returns the held text, apart from its last `keep` characters."""
        text, kept = "".join(piece for _, piece in self._held), []
        for index, piece in reversed(self._held):
            if keep > 0 and piece:
                kept.append((index, piece[-keep:]))
                keep -= len(piece)
        self._held = kept[::-1]
        return text[: len(text) - sum(len(piece) for _, piece in kept)]


class TriggerDetector:
    """Finds the first occurrence of any of a structural tag's triggers."""

    def __init__(self, triggers: Sequence[str]) -> None:
        self.found, self.pending = False, 0
        self._triggers, self._longest, self._tail = triggers, max(map(len, triggers)), ""

    def feed(self, text: str) -> None:
        text = self._tail + text
        ends = [text.find(each) + len(each) for each in self._triggers if each in text]
        if ends:
            self.found, self.pending = True, len(text) - min(ends)
        self._tail = text[-self._longest :]
