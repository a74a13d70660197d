"""What the engine knows of a grammar: it requests token masks from a guide, which replies later."""

from array import array
from collections.abc import Iterable
from concurrent import futures
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from shoal.worker.engine.step import Ints

# How long a step waits for the answers of guides that are not known to be slow.
PATIENCE_SECONDS = 0.02


class MaskRequest(NamedTuple):
    output: "array[int]"  # all of the sequence's output. A guide is quickest if this extends the last one.
    guesses: tuple[int, ...] = ()  # at what follows the output
    wants_masks: bool = True
    # Whether the sequence's tokens depend on the masks after its guesses. If not, a guide may leave them out.
    needs_guesses: bool = False

    def covers(self, other: "MaskRequest") -> bool:
        """Whether the reply to this request also answers `other`."""
        return (
            self.wants_masks >= other.wants_masks
            and self.guesses[: len(other.guesses)] == other.guesses
            and self.output == other.output
        )


class MaskReply(NamedTuple):
    # In the form of `Draw.allowed`: one for the next token, then one after each guess while the guesses fit.
    # A stop token is allowed only where the output satisfies the grammar.
    masks: list[Ints]
    forced: list[int]  # the next tokens, as far as the grammar leaves no choice of text


class Guide(Protocol):
    """One sequence's place in its grammar."""

    @property
    def slow(self) -> bool:
        """Whether the guide's answers have been taking too much work to be worth waiting for."""

    @property
    def costly(self) -> bool:
        """Whether the answers are so slow that only a few of the request's sequences should run at once."""

    def ask(self, question: MaskRequest) -> Future[MaskReply]:
        """Returns at once. The future raises RequestError if the grammar cannot go on."""


class Guidance:
    """A sequence's guide, and the last question put to it. At most one question is open at a time."""

    def __init__(self, guide: Guide) -> None:
        self.guide = guide
        self.future: Future[MaskReply] = Future()
        self._question: MaskRequest | None = None

    @property
    def waiting(self) -> bool:
        return self._question is not None and not self.future.done()

    @property
    def last(self) -> tuple[MaskRequest, MaskReply] | None:
        """The last question and its answer, if that has come."""
        if self._question is None or not self.future.done() or self.future.exception():
            return None
        return self._question, self.future.result()

    def has_asked(self, question: MaskRequest) -> bool:
        return self._question is not None and self._question.covers(question)

    def ask(self, question: MaskRequest) -> bool:
        """False if an earlier question is still open, or already covers this one."""
        if self.waiting or self.has_asked(question):
            return False
        self._question, self.future = question, self.guide.ask(question)
        return True

    def answer(self, question: MaskRequest) -> MaskReply | None:
        """None while the answer is late. Raises RequestError if the grammar cannot go on."""
        return self.future.result() if self.future.done() and self.has_asked(question) else None


def wait_briefly(asked: Iterable[Guidance]) -> None:
    if prompt := [each.future for each in asked if each.waiting and not each.guide.slow]:
        futures.wait(prompt, PATIENCE_SECONDS)
