"""What the engine knows of a grammar."""

from typing import Protocol

from shoal.worker.engine.step import Ints


class Guide(Protocol):
    """One sequence's place in its grammar. One thread uses it at a time, though not always the same."""

    def allowed(self, tokens: list[int]) -> Ints:
        """The mask for the token after `tokens`, the whole output so far, in the form of `Draw.allowed`.

        Each call's `tokens` begin with those of the call before. A stop token is allowed only where
        the output satisfies the grammar. Raises RequestError if the grammar cannot go on.
        """
