"""Bounds on the memory that all requests hold together."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from shoal.common.errors import Code, RequestError

ARRIVING_BYTES = 128 * 2**20  # of bodies and messages, from their first byte until they are encoded
ACCEPTED_BYTES = 2**30  # of the requests that are queued or running, and their unread replies
COPIES_BYTES = 80 * 2**20  # of the parameters that lists copy for each prompt; memory holds each about thrice

_KEEP_FREE_FOR_REPLIES = 0.25  # New requests must not take the memory that running ones need.
_LEAST_SHARE = 1 / 64  # of a budget, which each pool may hold however little is free


class Budget:
    """A bound on bytes. An eighth is set aside for small reservations, of up to 1/2,048 of the whole."""

    def __init__(self, purpose: str, size: int, headroom: float = 1.0) -> None:
        """A reservation must leave `headroom` times its size free, so that the largest are refused first."""
        self.purpose, self.size, self.headroom = purpose, size, headroom
        self.max_small_size, self.small_room = size // 2_048, size // 8
        self.used = self.used_by_small = 0
        self.is_shared = False  # whether several pools draw on it


@dataclass
class Share:
    """The bytes that the requests of one pool hold of a budget."""

    used: int = 0


class Reservation(AbstractContextManager["Reservation"]):
    """The bytes that one call holds of a budget. Leaving its `with` block gives all of them back."""

    def __init__(self, budget: Budget, share: Share | None = None) -> None:
        self._budget, self._share = budget, share or Share()
        self.size = 0

    def admit(self, size: int) -> None:
        """Grows for a new request. One of several pools may hold no more than it leaves free for the others.

        So a pool that has no workers, and whose requests pile up, never fills the budget.
        """
        budget, growth = self._budget, size - self.size
        free = budget.size * (1 - _KEEP_FREE_FOR_REPLIES) - budget.used - growth
        if budget.is_shared and self._share.used + growth > max(free, budget.size * _LEAST_SHARE):
            raise _memory_full(f"this model's share of {budget.size >> 20:,} MiB for {budget.purpose} is")
        self.resize(size, keep_free=_KEEP_FREE_FOR_REPLIES)

    def resize(self, size: int, keep_free: float = 0.0) -> None:
        """Growth must leave the fraction `keep_free` of the budget, or of its small room, unused."""
        budget = self._budget
        if size > self.size and not self._fits(size, keep_free):
            raise _memory_full(f"this tokenizer's {budget.size >> 20:,} MiB for {budget.purpose} are")
        self.force(size)

    def force(self, size: int) -> None:
        """Counts memory that cannot be refused."""
        self._budget.used += size - self.size
        self._share.used += size - self.size
        self._budget.used_by_small += self._if_small(size) - self._if_small(self.size)
        self.size = size

    def _fits(self, size: int, keep_free: float) -> bool:
        budget = self._budget
        used = budget.used + size - self.size
        used_by_small = budget.used_by_small + self._if_small(size) - self._if_small(self.size)
        leaves_enough = budget.size * (1 - keep_free) - used >= budget.headroom * size
        if size <= budget.max_small_size:
            return leaves_enough or used_by_small <= budget.small_room * (1 - keep_free)
        return leaves_enough and used - used_by_small <= budget.size - budget.small_room

    def _if_small(self, size: int) -> int:
        return size if size <= self._budget.max_small_size else 0

    def __exit__(self, *_: object) -> None:
        self.resize(0)


def _memory_full(what: str) -> RequestError:
    return RequestError(Code.RESOURCE_EXHAUSTED, f"{what} in use; try again", "MEMORY_FULL", retry_after=1.0)
