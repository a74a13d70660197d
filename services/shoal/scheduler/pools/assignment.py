"""The rules by which a worker or a tokenizer's --model finds its pool. These functions change no state.

In a cluster with one model, every worker and tokenizer gets that one pool, however its --model is spelt.
In any other cluster, pools go by name.
"""

from collections.abc import Collection, Sequence

from shoal.common.errors import SetupError
from shoal.common.fingerprints import short
from shoal.scheduler.desired_state import ClusterState, NamedBy, PoolState, WorkerModel
from shoal.v1.cluster_pb2 import JoinRequest

MAX_POOLS = 256
MAX_NAME_LENGTH = 256  # of a name that an operator chooses: a --pool, an adapter's, or one that is moved


def sole_pool(state: ClusterState) -> PoolState | None:
    """The pool of a cluster with one model. None if pools go by name."""
    first, *others = state.pools
    return None if others or state.retired or first.named_by is NamedBy.OPERATOR else first


def check_name(name: str) -> None:
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise ValueError(
            f"must have 1 to {MAX_NAME_LENGTH} printable characters, with no space at either end"
        )


def pool_for_worker(state: ClusterState, worker: JoinRequest, listed: Collection[str]) -> str:
    """The name of the worker's pool, which is new only if it is the worker's --pool. Raises SetupError.

    `listed` has every --model of the connected tokenizers.
    """
    if not worker.pool and (sole := sole_pool(state)):
        return sole.name
    name = worker.pool or worker.model_flag
    if name and state.pool(name):
        return name
    retired = state.retired_pool(name)
    if worker.pool:
        # Another model may reuse a retired name, unless a tokenizer would read the old model's files for it.
        if retired and (retired.knows(worker) or name in listed):
            raise _retired(name)
        _check_new_pool(state, name)
        return name
    if retired:
        raise _retired(name)
    knowing = [each for each in state.pools if each.desired.knows(worker)]
    # A pool from --pool may be a variant of another's checkpoint, so it is the last choice.
    if pool := next((each for each in knowing if each.named_by is not NamedBy.OPERATOR), None):
        return pool.name
    if retired := next((each for each in state.retired if each.knows(worker)), None):
        raise _retired(retired.name)
    if knowing:
        return knowing[0].name
    if retired := state.retired_model(name):
        raise _retired(retired.name)
    raise SetupError(
        f"no pool is named as this worker's --model ({name or 'unknown'}) or knows its checkpoint"
        f" ({short(worker.checkpoint)}); give the tokenizers that --model, or give this worker a --pool. The"
        f" pools are {', '.join(each.name for each in state.pools if each.name)}"
    )


def pool_under_other_name(
    state: ClusterState, name: str, listed: Sequence[str], pool_flags: Collection[str]
) -> PoolState | None:
    """The pool that a tokenizer's --model means though it has another name. None: it means a new pool.

    `name` is one of that tokenizer's `listed`, and no pool has it. `pool_flags` has every worker's --pool.
    """
    if state.retired_pool(name):
        return None
    sole = sole_pool(state)
    for pool in state.pools:
        if pool.listed_as == name and pool.name not in listed:
            return pool
        if pool.name in listed or pool.retiring:
            continue
        is_workers_model = pool.model is not None and pool.model.flag == name
        if pool.named_by is NamedBy.OPERATOR:
            # After MoveName, a tokenizer restarted with the new model's --model means this pool.
            matches = is_workers_model and not pool.listed_as and pool.name in state.moved_names.values()
        elif pool.name in pool_flags or not (pool is sole or pool.named_by is NamedBy.WORKER):
            matches = False
        else:
            matches = len(listed) == 1 or is_workers_model or (not pool.name and name == listed[0])
        if matches:
            return pool
    return None


def check_replacement(pool: PoolState, worker: JoinRequest) -> None:
    """Raises SetupError if this worker should not replace the only model of a cluster without tokenizers.

    Without a tokenizer's flags, the scheduler cannot tell a replacement from a second model. It assumes a
    replacement, unless the worker's model is of another kind or the pool would lose its adapters.
    """
    model = WorkerModel.of(worker)
    is_other_kind = model and pool.model and model.kind is not pool.model.kind
    if not pool.desired.knows(worker) and (is_other_kind or pool.desired.named_adapters):
        raise SetupError(
            f"the cluster's model is {pool.name}, and only a tokenizer's --model can say whether this"
            " worker's replaces it; start a tokenizer, or give this worker a --pool"
        )


def _check_new_pool(state: ClusterState, name: str) -> None:
    try:
        check_name(name)
    except ValueError as error:
        raise SetupError(f"--pool {error}") from None
    if owner := next((each for each in state.pools if name in each.desired.named_adapters), None):
        raise SetupError(f"--pool {name} is the name of an adapter of {owner.name}; choose another")
    check_room(state)


def check_room(state: ClusterState) -> None:
    if len(state.pools) >= MAX_POOLS:
        raise SetupError(f"the cluster has {MAX_POOLS} pools already; `shoal admin retire-model` removes one")


def _retired(name: str) -> SetupError:
    return SetupError(
        f"the pool {name} is retired; stop this worker, give it another --pool, or bring the pool back with"
        f" `shoal admin move-name NAME --model {name}`"
    )
