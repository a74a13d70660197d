"""Requests that wait for their grammars take up room like any others, but never all of it for long."""

from collections.abc import Iterable
from typing import NamedTuple

MOST_SHARE = 0.75  # of the worker's sequences, and of its KV cache
GRACE_SECONDS = 3.0
QUICK_REPLAY_SECONDS = 0.2


class Room(NamedTuple):
    sequences: int
    tokens: int

    def most_for_grammars(self) -> "Room":
        return Room(max(1, int(self.sequences * MOST_SHARE)), int(self.tokens * MOST_SHARE))


class Waiter(NamedTuple):
    """A request whose grammar has turned out to be slow to compile or to replay."""

    rank: tuple[int, float]  # the lowest goes first
    key: int
    room: Room
    waited: float
    resumed: bool  # Its caller may have read part of its answer, so it is never turned away.


def turned_away(waiters: Iterable[Waiter], whole: Room) -> list[int]:
    """The keys of those that must give up their room, so that the queue behind them moves."""
    ranked = sorted(waiters, key=lambda each: (not each.resumed, each.rank))
    if all(each.waited < GRACE_SECONDS for each in ranked):
        return []
    left, keys = whole.most_for_grammars(), []
    for each in ranked:
        rest = Room(left.sequences - each.room.sequences, left.tokens - each.room.tokens)
        if each.resumed or min(rest) >= 0:
            left = rest
        else:
            keys.append(each.key)
    return keys
