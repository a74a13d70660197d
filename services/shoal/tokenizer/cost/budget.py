"""Bounds on the memory that all requests hold together."""

from typing import Self

from shoal.runtime.errors import Code, RequestError

ARRIVING_BYTES = 128 * 2**20  # of bodies and messages, from their first byte until they are encoded
ACCEPTED_BYTES = 2**30  # of the requests that are queued or running, and their unread replies


class Budget:
    def __init__(self, purpose: str, size: int) -> None:
        self.purpose, self.size = purpose, size
        self.used = 0


class Share:
    """What one call holds of a budget. Leaving its `with` block gives all of it back."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.size = 0

    def resize(self, size: int, reserve: float = 0.0) -> None:
        """A share may grow while it leaves as much free as it holds, so large ones leave room for small.

        `reserve` is a further fraction of the budget to leave free.
        """
        budget = self._budget
        free = budget.size * (1 - reserve) - (budget.used + size - self.size)
        if size > self.size and free < size:
            message = f"this tokenizer's {budget.size >> 20:,} MiB for {budget.purpose} are in use; try again"
            raise RequestError(Code.RESOURCE_EXHAUSTED, message, "MEMORY_FULL", retry_after=1.0)
        self.force(size)

    def force(self, size: int) -> None:
        """Counts memory that cannot be refused."""
        self._budget.used += size - self.size
        self.size = size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)
