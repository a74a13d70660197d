"""Which pools an admin call is for."""

from shoal.common.errors import Code, RequestError, invalid
from shoal.scheduler.control.audit import truncate
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.scheduler.pools.pool import LivePool


def pool_named(cluster: LiveCluster, model: str) -> LivePool:
    """A pool's own name comes first, so that a pool can still be reached after its name was moved."""
    aliased = cluster.pool_for_exchange(model)
    if pool := cluster.pools.get(model) or cluster.names().get(model) or aliased:
        return pool
    if cluster.state.retired_pool(model):
        hint = "that pool is retired"
    elif owner := adapter_owner(cluster, model):
        hint = f"it is an adapter of {owner.name}"
    else:
        hint = f"the pools are {_listed(cluster.served) or 'not named yet'}"
    raise RequestError(Code.NOT_FOUND, f"model: no pool or served name is {truncate(model, 300)!r}; {hint}")


def every_pool(cluster: LiveCluster, model: str) -> list[LivePool]:
    return [pool_named(cluster, model)] if model else cluster.served


def one_pool(cluster: LiveCluster, model: str) -> LivePool:
    return pool_named(cluster, model) if model else _only(_candidates(cluster))


def generating_pools(cluster: LiveCluster, model: str) -> list[LivePool]:
    return _generating(every_pool(cluster, model))


def one_generating_pool(cluster: LiveCluster, model: str) -> LivePool:
    return _only(_generating([pool_named(cluster, model)] if model else _candidates(cluster)))


def pool_with_adapter(cluster: LiveCluster, model: str, name: str) -> LivePool:
    """If no pool has the adapter, the only pool that could is chosen: a load may be ahead in its queue."""
    if pool := pool_named(cluster, model) if model else adapter_owner(cluster, name):
        return pool
    if len(pools := [pool for pool in _candidates(cluster) if pool.may_generate]) == 1:
        return pools[0]
    raise RequestError(Code.NOT_FOUND, f"name: no pool has an adapter {name!r}")


def adapter_owner(cluster: LiveCluster, name: str) -> LivePool | None:
    return next((pool for pool in cluster.pools.values() if name in pool.fleet.desired.named_adapters), None)


def _candidates(cluster: LiveCluster) -> list[LivePool]:
    """Just after a restart, a pool may look unused only because its workers and tokenizers are not back."""
    pools = cluster.pools.values() if cluster.expects_rejoins and not cluster.watchers else cluster.served
    return [pool for pool in pools if not pool.retiring] or [cluster.first]


def _generating(pools: list[LivePool]) -> list[LivePool]:
    if generating := [pool for pool in pools if pool.may_generate]:
        return generating
    kinds = ", ".join(f"{pool.name} is of the kind {pool.kind}" for pool in pools)
    raise invalid(f"this call is for a model that generates, and {kinds}")


def _only(pools: list[LivePool]) -> LivePool:
    if len(pools) > 1:
        raise invalid(f"the cluster has several models, so this call needs a model: one of {_listed(pools)}")
    return pools[0]


def _listed(pools: list[LivePool]) -> str:
    return ", ".join(pool.name for pool in pools if pool.name)
