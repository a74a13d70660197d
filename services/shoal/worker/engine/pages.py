"""The pages of one cache group: who holds them, and which prefix each one ends."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Reversible


class PagePool:
    """A page is free, held by one or more sequences, or cached: held by none, and found by its hash."""

    def __init__(self, page_count: int) -> None:
        self.page_count = page_count
        self._free = list(range(page_count))  # A heap: using low pages first leaves the rest untouched.
        self._holders = [0] * page_count
        self._cached: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}  # whether each hash was gained, since the last report

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    @property
    def cached(self) -> int:
        return len(self._cached)

    def find(self, its_hash: bytes) -> int | None:
        return self._page_of.get(its_hash)

    def count_held(self, pages: Iterable[int]) -> int:
        return sum(self._holders[page] > 0 for page in pages)

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._cached.pop(page, None)

    def take(self) -> int:
        """A page to write in. One must be available."""
        if self._free:
            page = heapq.heappop(self._free)
        else:
            page, _ = self._cached.popitem(last=False)
            del self._page_of[its_hash := self._hash_of.pop(page)]
            self._changes[its_hash] = False
        self._holders[page] = 1
        return page

    def share(self, page: int, its_hash: bytes) -> None:
        """Lets others find a full page, unless they can already find one like it that a sequence holds."""
        # A hybrid model computes cached pages again after its snapshot. The old copy would be evicted while
        # the pages after it are in use, and those could then never be found.
        if (old := self._page_of.get(its_hash)) is not None and old in self._cached:
            del self._cached[old], self._page_of[its_hash], self._hash_of[old]
            heapq.heappush(self._free, old)
        if self._page_of.setdefault(its_hash, page) == page:
            self._hash_of[page] = its_hash
            self._changes[its_hash] = True

    def release(self, pages: Reversible[int]) -> None:
        for page in reversed(pages):  # A prefix is of use only from its start, so its end is evicted first.
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._hash_of:
                    self._cached[page] = None
                else:
                    heapq.heappush(self._free, page)

    def forget(self) -> None:
        """Empties the prefix cache. Held pages stay held."""
        self._free += self._cached
        heapq.heapify(self._free)
        self._cached.clear()
        self._changes |= dict.fromkeys(self._page_of, False)
        self._page_of.clear()
        self._hash_of.clear()

    def take_changes(self, everything: bool = False) -> tuple[list[bytes], list[bytes]]:
        """The hashes gained and those lost since the last call, or since the pool was made."""
        changes, self._changes = self._changes, {}
        if everything:
            changes |= dict.fromkeys(self._page_of, True)
        gained = [each for each, known in changes.items() if known]
        return gained, [each for each, known in changes.items() if not known]
