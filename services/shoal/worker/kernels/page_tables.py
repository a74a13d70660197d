"""The sequences' page tables, for back ends that keep them on the host."""

import numpy as np

from shoal.common.page_hashes import PAGE_SIZE
from shoal.worker.engine.step import Ints, Step


class HostPageTables:
    def __init__(self, cache_groups: int, page_size: int = PAGE_SIZE) -> None:
        self._pages = np.zeros((cache_groups, 1, 1), np.int32)  # [cache groups, tables, places]
        self._page_size = page_size

    def update(self, step: Step) -> Ints:
        """Applies the step's changes. Gives its sequences' tables: [cache groups, sequences, most pages]."""
        numbers, changes = step.page_tables
        if len(changes):
            groups, tables, places, pages = changes.T
            self._make_room(max(tables.tolist()) + 1, max(places.tolist()) + 1)
            self._pages[groups, tables, places] = pages
        last_position = max(step.positions.tolist(), default=0)
        return self._pages[:, :, : last_position // self._page_size + 1].take(numbers, axis=1)

    def _make_room(self, tables: int, places: int) -> None:
        _, old_tables, old_places = self._pages.shape
        if tables > old_tables or places > old_places:
            more = (0, grown(old_tables, tables) - old_tables), (0, grown(old_places, places) - old_places)
            self._pages = np.pad(self._pages, ((0, 0), *more))


def grown(size: int, needed: int) -> int:
    """Sizes double, so that a growing table is seldom copied."""
    return size if needed <= size else 1 << int(needed - 1).bit_length()
