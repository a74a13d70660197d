import numpy as np

from shoal.worker.engine.step import PageTables
from shoal.worker.kernels.triton.attention.page_tables import DevicePageTables
from shoal.worker.kernels.triton.devices import Cuda, Interpreter


def test_tables_keep_every_entry_as_they_grow_and_move(place):
    tables = DevicePageTables(Interpreter(1) if place == "cpu" else Cuda(f"{place}:0"), cache_groups=2)
    chance, expected = np.random.default_rng(0), {}
    for most_tables, most_places in [(1, 1), (1, 9), (5, 3), (3, 70), (40, 70), (2, 2)]:
        entries = {
            tuple(each) for each in chance.integers([2, most_tables, most_places], size=(30, 3)).tolist()
        }
        changes = {entry: int(chance.integers(1, 1 << 30)) for entry in entries}
        expected |= changes
        listed = np.array([[*entry, page] for entry, page in changes.items()], np.int32)
        starts = tables.update(PageTables(np.arange(40, dtype=np.int32), listed))
        assert tables.address.item() == tables._pages.data_ptr()
        words = tables._pages.flatten().tolist()
        assert {
            (group, table, at): words[(starts[table] + at) * 2 + group] for group, table, at in expected
        } == expected
