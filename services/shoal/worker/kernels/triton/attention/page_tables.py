"""The sequences' page tables, which stay on the device and receive only changes."""

import numpy as np
import torch

from shoal.worker.engine.step import Ints, PageTables
from shoal.worker.kernels.page_tables import grown
from shoal.worker.kernels.triton.devices import KernelDevice


class DevicePageTables:
    """The tables grow with the running sequences and their contexts, and move in memory when they do.

    A recording has fixed arguments. So kernels are given `address`, a tensor that holds the tables' address.
    """

    def __init__(self, device: KernelDevice, cache_groups: int) -> None:
        self._device = device
        self.address = torch.zeros(1, dtype=torch.int64, device=device.place)
        self._use(torch.zeros((1, 1, cache_groups), dtype=torch.int32, device=device.place))

    def update(self, tables: PageTables) -> Ints:
        """Queues the changes. Gives where each sequence's table starts, counted in places."""
        if count := len(tables.changes):
            _, last_table, last_place, _ = tables.changes.max(axis=0).tolist()
            self._make_room(last_table + 1, last_place + 1)
            table_stride, place_stride, _ = self._pages.stride()
            addresses = tables.changes[:, :3] @ np.array([1, table_stride, place_stride], np.int32)
            words = self._pages.new_empty(2 * count)
            self._device.upload(np.concatenate([addresses, tables.changes[:, 3]]), words)
            self._pages.view(-1).index_put_((words[:count],), words[count:])
        return tables.numbers * self._pages.shape[1]

    def _make_room(self, tables: int, places: int) -> None:
        old_tables, old_places, cache_groups = self._pages.shape
        if tables > old_tables or places > old_places:
            larger = self._device.lasting_words(
                grown(old_tables, tables), grown(old_places, places), cache_groups
            )
            larger[:old_tables, :old_places] = self._pages
            self._use(larger)

    def _use(self, pages: torch.Tensor) -> None:
        """`pages` is [tables, places, cache groups]."""
        self._pages = pages
        self.address.fill_(pages.data_ptr())
