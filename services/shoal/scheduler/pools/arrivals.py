"""What happens to the pools when a worker joins, or a tokenizer connects or leaves.

`assignment.py` says which pool each of them means. This module makes or renames that pool to suit.
"""

import logging
from dataclasses import replace

from shoal.common.errors import SetupError
from shoal.scheduler.desired_state import NamedBy, PoolState, WorkerModel
from shoal.scheduler.dispatch.worker_handle import Ask, WorkerHandle
from shoal.scheduler.pools import assignment
from shoal.scheduler.pools.catalog import CatalogWatcher
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.scheduler.pools.pool import LivePool
from shoal.v1.cluster_pb2 import CatalogReport, JoinRequest

log = logging.getLogger(__name__)


def admit_worker(
    cluster: LiveCluster, identity: JoinRequest, address: str, ask: Ask
) -> tuple[LivePool, WorkerHandle]:
    """Finds or makes the worker's pool, and adds the worker to its fleet. Raises SetupError."""
    if any(identity.worker_id in pool.workers for pool in cluster.pools.values()):
        raise SetupError(f"another worker has the --worker-id {identity.worker_id}")
    name = assignment.pool_for_worker(cluster.state, identity, _listed_models(cluster))
    if name not in cluster.pools:
        _add_pool_for_flag(cluster, name)
    pool = cluster.pools[name]
    is_alone = not (cluster.watchers or pool.workers or pool.dispatcher.tokenizers.has_early_release)
    if is_alone and not identity.pool and (sole := assignment.sole_pool(cluster.state)):
        assignment.check_replacement(sole, identity)
    checkpoint, was_empty = pool.fleet.desired.checkpoint, not pool.workers
    worker = pool.fleet.admit(identity, address, ask)
    cluster.refused.discard(worker.id)
    has_new_model = pool.fleet.desired.checkpoint != checkpoint and assignment.sole_pool(cluster.state)
    needs_name = not pool.name or (has_new_model and not (cluster.watchers or identity.pool))
    if needs_name and identity.model_flag:
        cluster.rename(pool, identity.model_flag, NamedBy.WORKER)
    if (model := WorkerModel.of(identity)) and (was_empty or not pool.state.model):
        pool.adopt(replace(pool.state, model=model))
    _rename_and_save(cluster)
    return pool, worker


def connect_tokenizer(cluster: LiveCluster, peer: str, report: CatalogReport) -> CatalogWatcher:
    """Finds or makes the pool of each of a tokenizer's --model flags. Raises SetupError."""
    watcher = CatalogWatcher(peer, report)
    listed = list(watcher.listed)
    workers = (worker for pool in cluster.pools.values() for worker in pool.workers.values())
    pool_flags = {worker.identity.pool for worker in workers} - {""}
    before = state = cluster.state
    for name in listed:
        if saved := state.pool(name):
            state = state.with_pool(replace(saved, named_by=NamedBy.TOKENIZER))
        elif (other := assignment.pool_under_other_name(before, name, listed, pool_flags)) and (
            cluster.pools[other.name] not in watcher.aliases.values()
        ):
            watcher.aliases[name] = cluster.pools[other.name]
            if other.named_by is NamedBy.OPERATOR:
                state = state.with_pool(replace(other, listed_as=name))
        elif retired := state.retired_model(name):
            log.warning("the tokenizer at %s lists a retired pool", peer, extra={"pool": retired.name})
        else:
            assignment.check_room(state)
            state = state.with_pool(PoolState(name, NamedBy.TOKENIZER, state.new_pools))
    cluster.adopt(state)
    cluster.watchers.append(watcher)
    own = {pool.name: pool for name in listed if (pool := cluster.listed_pool(watcher, name))}
    cluster.pools = own | cluster.pools  # The pools take the order of this tokenizer's flags.
    _rename_and_save(cluster)
    _warn_of_moved_names(cluster, watcher)
    return watcher


def disconnect_tokenizer(cluster: LiveCluster, watcher: CatalogWatcher) -> None:
    cluster.watchers.remove(watcher)
    if not cluster.first.fleet.closing:
        _rename_and_save(cluster)


def _listed_models(cluster: LiveCluster) -> set[str]:
    """Every --model of the connected tokenizers."""
    return {name for watcher in cluster.watchers for name in watcher.listed}


def _add_pool_for_flag(cluster: LiveCluster, name: str) -> None:
    """For a worker's --pool. A new cluster starts with one empty, nameless pool, which takes the name."""
    if not (cluster.first.name or cluster.first.fleet.desired.checkpoint):
        cluster.rename(cluster.first, name, NamedBy.OPERATOR)
    else:
        state = cluster.state
        cluster.save(state.with_pool(PoolState(name, NamedBy.OPERATOR, state.new_pools)))


def _rename_and_save(cluster: LiveCluster) -> None:
    """A pool whose name no tokenizer lists takes the name that one does list, unless --pool named it."""
    listed = _listed_models(cluster)
    for watcher in cluster.watchers:
        for name, pool in watcher.aliases.items():
            may_be_renamed = pool.state.named_by is not NamedBy.OPERATOR and pool.name not in listed
            if may_be_renamed and name not in cluster.pools:
                cluster.rename(pool, name, NamedBy.TOKENIZER)
    cluster.save_if_possible()


def _warn_of_moved_names(cluster: LiveCluster, watcher: CatalogWatcher) -> None:
    """MoveName outlives the flags that it overrode, and may keep a later --model from being served."""
    moved_names = cluster.state.moved_names
    for model, name in watcher.listed.items():
        pool, moved_to = cluster.listed_pool(watcher, model), moved_names.get(name)
        if pool and moved_to not in (None, pool.name):
            message = (
                "the tokenizer at %s would serve %s as %s, but that name has been moved to the pool %s"
                " and needs workers there; `shoal admin move-name %s --model %s` moves it"
            )
            log.warning(message, watcher.peer, model, name, moved_to, name, pool.name)
