"""Each pool's state for control calls. None is shared, so a pool whose call is stuck delays no other."""

from shoal.scheduler.control.adapters import PoolAdapters
from shoal.scheduler.control.operation_log import OperationLog
from shoal.scheduler.control.retirement import Retirement
from shoal.scheduler.control.serial_queue import SerialQueue
from shoal.scheduler.control.updates import Updates
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.scheduler.pools.pool import LivePool


class PoolControl:
    def __init__(self, cluster: LiveCluster, pool: LivePool, operations: OperationLog) -> None:
        self.pool = pool
        self.changes = SerialQueue()
        self.updates = Updates(pool.fleet, self.changes, operations)
        self.adapters = PoolAdapters(cluster, pool, self.changes)
        self.retirement = Retirement(cluster, pool, self.changes)


class PoolControls:
    def __init__(self, cluster: LiveCluster, operations: OperationLog) -> None:
        self._cluster, self._operations = cluster, operations
        self._by_pool: dict[LivePool, PoolControl] = {}
        cluster.for_each_pool(self._add)

    def __getitem__(self, pool: LivePool) -> PoolControl:
        return self._by_pool[pool]

    def _add(self, pool: LivePool) -> None:
        current = set(self._cluster.pools.values())
        self._by_pool = {each: control for each, control in self._by_pool.items() if each in current}
        self._by_pool[pool] = PoolControl(self._cluster, pool, self._operations)
