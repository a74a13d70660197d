"""The KV cache as the planner sees it: a pool of pages for each cache group.

A cache group is the layers that have the same window. A sequence has one page table in each group. Where the
window is shorter than the context, the sequence gives back each page that has slid out of its window.
"""

import heapq
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count, repeat
from typing import NamedTuple

import numpy as np

from shoal.worker.engine.pages import PagePool
from shoal.worker.engine.state_pool import StatePool
from shoal.worker.engine.step import Ints


@dataclass(frozen=True)
class CacheGroup:
    page_size: int
    context_length: int
    window: int  # the context's length, for layers that see all of it
    page_count: int = 0

    @property
    def slides(self) -> bool:
        return self.window < self.context_length

    @property
    def sequence_pages(self) -> int:
        """The most pages that a sequence needs to compute one token. A window may straddle a page's edge."""
        return min(self.pages_for(self.context_length), self.pages_for(self.window - 1) + 1)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def first_page(self, position: int) -> int:
        """The first of a sequence's pages that the token at this position reads."""
        return max(0, position - self.window + 1) // self.page_size

    @property
    def capacity_tokens(self) -> int:
        """The total length of the sequences that the group can serve. One window serves a context."""
        return max(
            self.page_count * self.page_size, self.page_count // self.sequence_pages * self.context_length
        )


def capacity_tokens(groups: Sequence[CacheGroup]) -> int:
    return min(group.capacity_tokens for group in groups)


class PageTable:
    """A sequence's pages in one group. It holds those from `first` on, and has 0 in the places before."""

    __slots__ = ("first", "group", "number", "pages")

    def __init__(self, group: int, number: int, first: int, held: list[int]) -> None:
        self.group, self.number = group, number  # The back end keeps its copy under these.
        self.first, self.pages = first, array("i", [0] * first + held)

    @property
    def held(self) -> "array[int]":
        return self.pages[self.first :]


class PageClaim(NamedTuple):
    """The pages that a sequence would begin with in one group."""

    first: int  # where they start in its page table
    found: list[int]  # in the prefix cache
    new: int  # how many more it must take


class KvCache:
    """An argument `tables` is one sequence's page tables, in the order of the groups."""

    def __init__(self, groups: Sequence[CacheGroup], state_count: int = 0) -> None:
        self.groups, self.page_size = tuple(groups), groups[0].page_size
        self.pools = [PagePool(group.page_count) for group in groups]
        self.states = StatePool(state_count)  # empty for a model without recurrent layers
        self.capacity_tokens = capacity_tokens(groups)
        self.slides = any(group.slides for group in groups)
        self._free_numbers: list[int] = []  # A heap: low numbers keep the back end's tables small.
        self._new_numbers = count()
        self._unsent: dict[PageTable, int] = {}  # each table's first place that the back end lacks

    @property
    def used_tokens(self) -> int:
        """As a share of the capacity, this is the share that sequences hold of the fullest group."""
        held = ((pool.page_count - pool.available, pool.page_count or 1) for pool in self.pools)
        return max(self.capacity_tokens * pages // page_count for pages, page_count in held)

    @property
    def cached_tokens(self) -> int:
        return self.capacity_tokens * self.pools[0].cached // (self.pools[0].page_count or 1)

    def room(self, slots: int, kept_back: int, waiting: list[int]) -> tuple[int, int]:
        """How many further sequences fit, up to `slots`, and how many tokens they may have in all.

        So many pages of each group are kept back, and sequences of the lengths in `waiting` come first. A
        free window serves one sequence of any length, so free windows limit the sequences and not the tokens.
        """
        tokens = []
        for group, pool in zip(self.groups, self.pools, strict=True):
            window = group.sequence_pages * self.page_size
            claimed = sum(min(each, window) for each in waiting) if group.slides else sum(waiting)
            free = (pool.available - kept_back) * self.page_size - claimed
            if group.slides and free >= window:
                slots, free = min(slots, free // window), free // window * group.context_length
            tokens.append(free)
        return slots, min(tokens)

    def forget(self) -> int:
        """Empties the prefix cache, and returns how many tokens that freed. Held pages stay held."""
        cached = self.pools[0].cached * self.page_size
        for pool in self.pools:
            pool.forget()
        self.states.forget()
        return cached

    def take_changes(self, everything: bool) -> tuple[list[bytes], list[bytes]]:
        """The hashes gained and lost in the widest group. The scheduler routes requests by them."""
        return [pool.take_changes(everything) for pool in self.pools][0]  # noqa: RUF015  All must be emptied.

    def longest_hit(self, hashes: list[bytes]) -> int:
        """In pages: the longest prefix from whose end every group can go on."""

        def first_missing(group: CacheGroup, pool: PagePool) -> int:
            needed = range(group.first_page(hit * self.page_size), hit)
            return next((number for number in needed if pool.find(hashes[number]) is None), hit)

        # A shorter hit needs earlier pages of a windowed group, so the groups are asked until all agree.
        hit, before = len(hashes), None
        while hit != before:
            before = hit
            for group, pool in zip(self.groups, self.pools, strict=True):
                while (missing := first_missing(group, pool)) < hit:
                    hit = missing
        return hit

    def claims(self, hashes: list[bytes], tokens: int) -> list[PageClaim]:
        """For a sequence of so many tokens, whose first pages are cached under these hashes."""
        claims = []
        for group, pool in zip(self.groups, self.pools, strict=True):
            first = group.first_page(len(hashes) * self.page_size)
            found = [page for page in map(pool.find, hashes[first:]) if page is not None]
            end = min(group.pages_for(tokens), first + group.sequence_pages)
            claims.append(PageClaim(first, found, end - len(hashes)))
        return claims

    def shortfalls(self, claims: list[PageClaim], kept_back: int) -> list[int]:
        """How many pages each group lacks for its claim. 0 or less means that the claim fits."""
        return [
            claim.new + len(claim.found) - pool.count_held(claim.found) + kept_back - pool.available
            for claim, pool in zip(claims, self.pools, strict=True)
        ]

    def allocate(self, claims: list[PageClaim]) -> list[PageTable]:
        tables = []
        number = heapq.heappop(self._free_numbers) if self._free_numbers else next(self._new_numbers)
        for group, ((first, found, new), pool) in enumerate(zip(claims, self.pools, strict=True)):
            pool.hold(found)
            tables.append(table := PageTable(group, number, first, found + [pool.take() for _ in range(new)]))
            self._unsent[table] = first
        return tables

    def take_table_changes(self) -> Ints:
        """What page tables have gained since the last call, as `PageTables.changes` lists it."""
        words = array("i")
        for table, first in self._unsent.items():
            entries = zip(repeat(table.group), repeat(table.number), count(first), table.pages[first:])
            words.extend(chain.from_iterable(entries))
        self._unsent.clear()
        return np.frombuffer(words, np.int32).reshape(-1, 4)

    def reach(self, tables: list[PageTable], kept_back: int) -> int:
        """How long the sequence can grow on available pages, if so many of each group are kept back."""
        pairs = zip(tables, self.pools, strict=True)
        return self.page_size * min(
            len(own.pages) + max(0, pool.available - kept_back) for own, pool in pairs
        )

    def grow(self, tables: list[PageTable], tokens: int) -> bool:
        """Gives the sequence pages for so many tokens. False if a group ran out first."""
        for table, pool in zip(tables, self.pools, strict=True):
            while len(table.pages) * self.page_size < tokens:
                if not pool.available:
                    return False
                self._unsent.setdefault(table, len(table.pages))
                table.pages.append(pool.take())
        return True

    def share(self, tables: list[PageTable], hashes: list[bytes], start: int) -> None:
        """Offers the prefix cache the sequence's pages from `start` to the last that has a hash."""
        for table, pool in zip(tables, self.pools, strict=True):
            for number in range(max(start, table.first), len(hashes)):
                pool.share(table.pages[number], hashes[number])

    def slide(self, tables: list[PageTable], position: int) -> None:
        """Frees the pages that no token from this position on will read."""
        for table, group, pool in zip(tables, self.groups, self.pools, strict=True):
            for number in range(table.first, group.first_page(position)):
                pool.release([table.pages[number]])
                table.pages[number], table.first = 0, number + 1

    def release(self, tables: list[PageTable]) -> None:
        for table, pool in zip(tables, self.pools, strict=True):
            pool.release(table.held)
            self._unsent.pop(table, None)
        heapq.heappush(self._free_numbers, tables[0].number)
