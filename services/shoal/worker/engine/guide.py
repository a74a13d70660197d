"""What the engine knows of a grammar."""

from typing import Protocol

from shoal.runtime.errors import Code, RequestError
from shoal.worker.engine.step import Ints


class Guide(Protocol):
    """One sequence's place in its grammar. One thread uses it at a time, though not always the same."""

    def allowed(self, tokens: list[int]) -> Ints:
        """The mask for the token after `tokens`, the whole output so far, in the form of `Draw.allowed`.

        It is quickest when `tokens` begin with those of the call before. A stop token is
        allowed only where the output satisfies the grammar. Raises RequestError if the grammar cannot go on.
        """


def allowed_by(guide: Guide, tokens: list[int]) -> Ints:
    """Raises nothing but RequestError, since one grammar's fault must not end the others' streams."""
    try:
        return guide.allowed(tokens)
    except RequestError:
        raise
    except Exception as error:
        raise RequestError(Code.INTERNAL, f"the grammar failed: {error!r}") from error
