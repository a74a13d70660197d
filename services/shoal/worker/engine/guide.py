"""What the engine knows of a grammar."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from shoal.runtime.errors import Code, RequestError
from shoal.worker.engine.step import Ints

T = TypeVar("T")


class Guide(Protocol):
    """One sequence's place in its grammar. One thread uses it at a time, though not always the same.

    `tokens` are the whole output so far. A call is quickest when they begin with those of the call before.
    """

    def allowed(self, tokens: list[int]) -> Ints:
        """The mask for the next token, in the form of `Draw.allowed`.

        A stop token is allowed only where the output satisfies the grammar. Raises RequestError if the
        grammar cannot go on.
        """

    def forced(self, tokens: list[int]) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice of text."""

    def allowed_ahead(self, guesses: list[int]) -> list[Ints]:
        """The mask after each guess at what follows the last `tokens`, while they fit. Moves nothing."""


def guarded(ask: Callable[[list[int]], T], tokens: list[int]) -> T:
    """Raises nothing but RequestError, since one grammar's fault must not end the others' streams."""
    try:
        return ask(tokens)
    except RequestError:
        raise
    except Exception as error:
        raise RequestError(Code.INTERNAL, f"the grammar failed: {error!r}") from error
