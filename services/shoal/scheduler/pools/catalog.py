"""What each tokenizer is told to serve, and how far it has followed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from shoal.scheduler.pools.pool import LivePool
from shoal.v1.cluster_pb2 import Catalog, CatalogPool, CatalogReport, ServedName


@dataclass(eq=False)
class CatalogWatcher:
    """One tokenizer's WatchCatalog stream."""

    peer: str
    report: CatalogReport
    aliases: dict[str, LivePool] = field(default_factory=dict)  # each --model that is not its pool's own name
    catalog: Catalog = field(default_factory=Catalog)  # the latest

    @property
    def listed(self) -> dict[str, str]:
        """The served name of each --model, in the order of the flags."""
        return {each.pool: each.served_name or each.pool for each in self.report.listed}

    def name_for(self, pool: LivePool) -> str:
        """The name by which this tokenizer knows the pool.

        A request's `pinned_model` holds this name, so a pool from --pool has the same one at every tokenizer.
        """
        if pool.state.listed_as:
            return pool.name
        return next((name for name, each in self.aliases.items() if each is pool), pool.name)


def served_names(
    pools: Sequence[LivePool], watchers: Sequence[CatalogWatcher], moved: Mapping[str, str]
) -> dict[str, LivePool]:
    """Where each name leads, as the first of the watchers sees it. The first name is the default.

    A pool has the name that this tokenizer gives it, or else another tokenizer's, or else its own.
    A name that was moved keeps its place in the order.
    """
    by_name = {pool.name: pool for pool in pools if pool.name}
    names: dict[str, LivePool | None] = {}  # None: the name's pool is retired
    named: set[LivePool | None] = set()
    for watcher in watchers:
        for model, served_name in watcher.listed.items():
            pool = by_name.get(model) or watcher.aliases.get(model)
            if pool is None or pool not in named:
                names[served_name] = names.get(served_name) or pool
                named.add(pool)
    for pool in by_name.values():
        if pool not in named:
            names[pool.name] = names.get(pool.name) or pool
    names.update((name, by_name.get(pool)) for name, pool in moved.items())
    return {name: pool for name, pool in names.items() if pool in pools and pool and not pool.retiring}


def catalog_for(watcher: CatalogWatcher, pools: Sequence[LivePool], names: Mapping[str, LivePool]) -> Catalog:
    """Leaves out a pool whose model this tokenizer cannot locate, by its own flags or a worker's report."""
    catalog, listed, taken = Catalog(), watcher.listed, set(names)
    pool_names = {pool: watcher.name_for(pool) for pool in pools if not pool.withdrawn}
    pool_names = {pool: name for pool, name in pool_names.items() if name in listed or pool.state.model}
    for pool, name in pool_names.items():
        entry = CatalogPool(name=name)
        if (flag := pool.state.listed_as) and watcher.aliases.get(flag) is pool:
            entry.listed_as = flag
        if model := pool.state.model:
            entry.source.CopyFrom(model.message())
            entry.kind = model.kind.number()
        for adapter in pool.fleet.desired.adapters:
            entry.adapters.append(adapter.message())
            if pool.retiring or adapter.name in taken:  # A tokenizer's flags may have taken the name since.
                entry.adapters[-1].name = ""
            taken.add(entry.adapters[-1].name)
        catalog.pools.append(entry)
    catalog.names.extend(
        ServedName(name=name, pool=pool_names[pool]) for name, pool in names.items() if pool in pool_names
    )
    return catalog
