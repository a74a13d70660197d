"""What control keeps for each pool. No part is shared, so a pool whose call is stuck delays no other."""

from shoal.scheduler.control.adapters import Adapters
from shoal.scheduler.control.fanout import SerialQueue
from shoal.scheduler.control.operation_log import OperationLog
from shoal.scheduler.control.retirement import Retirement
from shoal.scheduler.control.updates import Updates
from shoal.scheduler.pools.cluster import Cluster
from shoal.scheduler.pools.pool import Pool


class PoolControl:
    def __init__(self, cluster: Cluster, pool: Pool, operations: OperationLog) -> None:
        self.pool = pool
        self.changes = SerialQueue()
        self.updates = Updates(pool.fleet, self.changes, operations)
        self.adapters = Adapters(cluster, pool, self.changes)
        self.retirement = Retirement(cluster, pool, self.changes)


class PoolControls:
    def __init__(self, cluster: Cluster, operations: OperationLog) -> None:
        self._cluster, self._operations = cluster, operations
        self._by_pool: dict[Pool, PoolControl] = {}
        cluster.for_each_pool(self._add)

    def __getitem__(self, pool: Pool) -> PoolControl:
        return self._by_pool[pool]

    def _add(self, pool: Pool) -> None:
        current = set(self._cluster.pools.values())
        self._by_pool = {each: control for each, control in self._by_pool.items() if each in current}
        self._by_pool[pool] = PoolControl(self._cluster, pool, self._operations)
