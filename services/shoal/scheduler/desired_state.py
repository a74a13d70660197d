"""The state that the cluster should be in, as plain values. state.json stores these fields by name."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum

from shoal.common.fingerprints import is_known_as, short
from shoal.v1 import cluster_pb2
from shoal.v1.inference_pb2 import ModelKind

# The range of each field of admin.proto's Batching. The wait is in seconds.
LIMIT_RANGES = {
    "max_batch_size": (1, 2**31 - 1),
    "max_batch_tokens": (1, 2**31 - 1),
    "batch_wait_timeout": (0, 60),
    "max_concurrent_batches": (1, 2**31 - 1),
    "max_step_tokens": (1, 131_072),
    "max_running": (1, 65_536),
}


@dataclass(frozen=True)
class WeightsRef:
    source: str  # a hub name or a folder; empty means each worker's own --model
    fingerprint: str
    version: str

    @classmethod
    def of(cls, message: cluster_pb2.Weights) -> "WeightsRef | None":
        return cls(message.source, message.fingerprint, message.version) if message.fingerprint else None

    def message(self) -> cluster_pb2.Weights:
        return cluster_pb2.Weights(**asdict(self))

    def __str__(self) -> str:
        contents = short(self.fingerprint)
        return contents if self.version == contents else f"{self.version} ({contents})"


NO_WEIGHTS = WeightsRef("", "", "")


class UpdateStage(StrEnum):
    ROLLING = "rolling"  # Workers are swapping to the new weights.
    RETURNING = "returning"  # A worker failed to load them, and those that had swapped are going back.
    STOPPED = "stopped"  # The workers could not all go back, so each keeps its weights until the next update.


@dataclass(frozen=True)
class Update:
    """An unfinished update of the weights. It is saved, so that a restarted scheduler can continue it."""

    stage: UpdateStage
    away_from: WeightsRef  # the old weights while rolling, and the new ones while returning


@dataclass(frozen=True)
class AdapterRef:
    name: str  # empty while it is being loaded, and once it has been replaced or unloaded
    source: str
    fingerprint: str

    def message(self) -> cluster_pb2.Adapter:
        return cluster_pb2.Adapter(name=self.name, source=self.source, fingerprint=self.fingerprint)


@dataclass(frozen=True)
class DesiredState:
    """What every worker of one pool should have."""

    checkpoint: str  # the fingerprint of the checkpoint that the pool was started from
    weights: WeightsRef  # that checkpoint's own, or those of its latest update
    paused: bool
    released: bool  # The workers have freed their memory, after ReleaseMemory.
    limits: Mapping[str, int | float]  # only those that Configure has set
    update: Update | None = None
    adapters: tuple[AdapterRef, ...] = ()  # in the order of their loading

    @property
    def updating(self) -> bool:
        return self.update is not None and self.update.stage is not UpdateStage.STOPPED

    @property
    def named_adapters(self) -> dict[str, AdapterRef]:
        return {each.name: each for each in self.adapters if each.name}

    def knows(self, worker: cluster_pb2.JoinRequest) -> bool:
        """Whether the worker started from the pool's checkpoint or its weights, or has been in the pool."""
        known = [self.checkpoint, self.weights.fingerprint]
        known += [self.update.away_from.fingerprint] if self.update else []
        was_member = bool(self.checkpoint) and worker.cluster_checkpoint == self.checkpoint
        return was_member or any(is_known_as(worker.checkpoint, each) for each in known)

    def configured(self, limits: Mapping[str, float], reset: bool) -> "DesiredState":
        return replace(self, limits={**({} if reset else self.limits), **limits})

    def starting_from(self, checkpoint: str) -> "DesiredState":
        """Updates and adapters belong to the earlier checkpoint. A pause and the limits do not."""
        weights = WeightsRef("", checkpoint, short(checkpoint))
        return replace(self, checkpoint=checkpoint, weights=weights, update=None, adapters=())


INITIAL_STATE = DesiredState("", NO_WEIGHTS, paused=False, released=False, limits={})


class PoolKind(StrEnum):
    GENERATOR = "generator"
    EMBEDDER = "embedder"
    RERANKER = "reranker"

    def number(self) -> ModelKind.ValueType:
        return ModelKind.Value(f"MODEL_KIND_{self.name}")


@dataclass(frozen=True)
class WorkerModel:
    """What a pool's workers report of their model. It is saved, so it is known while none is connected."""

    flag: str  # their --model, as it was written
    source: str  # that model as `hub.pinned` names it, so that it always means the same files
    kind: PoolKind
    block_size: int | None = None
    mask_token_id: int | None = None

    @classmethod
    def of(cls, worker: cluster_pb2.JoinRequest) -> "WorkerModel | None":
        """None for a worker of an earlier release, which does not say."""
        source = worker.source
        if not source.model:
            return None
        return cls(
            worker.model_flag,
            source.model,
            next((each for each in PoolKind if each.number() == worker.kind), PoolKind.GENERATOR),
            source.block_size if source.HasField("block_size") else None,
            source.mask_token_id if source.HasField("mask_token_id") else None,
        )

    def message(self) -> cluster_pb2.ModelSource:
        return cluster_pb2.ModelSource(
            model=self.source, block_size=self.block_size, mask_token_id=self.mask_token_id
        )


class NamedBy(StrEnum):
    """Where a pool's name came from."""

    WORKER = "worker"  # its first worker's --model, if any. That name lasts until a tokenizer gives one.
    TOKENIZER = "tokenizer"  # a tokenizer's --model
    OPERATOR = "operator"  # a worker's --pool. Every tokenizer serves the pool, whatever its flags list.


@dataclass(frozen=True)
class PoolState:
    name: str
    named_by: NamedBy
    desired: DesiredState
    model: WorkerModel | None = None
    retiring: bool = False  # No name leads to the pool, and it is forgotten once its requests have ended.
    listed_as: str | None = None  # for a pool from --pool: the tokenizers' --model that has come to mean it


@dataclass(frozen=True)
class RetiredPool:
    """What is kept of a retired pool, so that its workers and tokenizers do not bring it back."""

    name: str
    checkpoint: str
    last_weights: str  # their fingerprint
    listed_as: str | None = None

    def knows(self, worker: cluster_pb2.JoinRequest) -> bool:
        weights = WeightsRef("", self.last_weights, "")
        return replace(INITIAL_STATE, checkpoint=self.checkpoint, weights=weights).knows(worker)


@dataclass(frozen=True)
class ClusterState:
    """It always has a pool. That of a new cluster has no name yet."""

    pools: tuple[PoolState, ...] = (PoolState("", NamedBy.WORKER, INITIAL_STATE),)
    moved_names: Mapping[str, str] = field(default_factory=dict)  # each name that MoveName set, and its pool
    retired: tuple[RetiredPool, ...] = ()  # the oldest first
    # What a new pool starts with: the pause and the limits of the calls that named no model.
    new_pools: DesiredState = INITIAL_STATE

    def pool(self, name: str) -> PoolState | None:
        return next((each for each in self.pools if each.name == name), None)

    def retired_pool(self, name: str) -> RetiredPool | None:
        return next((each for each in self.retired if each.name == name), None)

    def retired_model(self, flag: str) -> RetiredPool | None:
        """The retired pool that a --model used to mean."""
        return next((each for each in self.retired if flag in (each.name, each.listed_as)), None)

    def with_pool(self, pool: PoolState) -> "ClusterState":
        """Replaces the pool of that name, or adds it as the last. Its name is then no longer retired."""
        pools = {each.name: each for each in self.pools} | {pool.name: pool}
        retired = tuple(each for each in self.retired if each.name != pool.name)
        return replace(self, pools=tuple(pools.values()), retired=retired)

    def renamed(self, old: str, new: str, named_by: NamedBy) -> "ClusterState":
        pools = (
            replace(each, name=new, named_by=named_by) if each.name == old else each for each in self.pools
        )
        moved = {name: new if pool == old else pool for name, pool in self.moved_names.items()}
        return replace(self, pools=tuple(pools), moved_names=moved)


def check_limits(limits: Mapping[str, float]) -> None:
    for name, value in limits.items():
        least, most = LIMIT_RANGES[name]
        if not least <= value <= most:
            raise ValueError(f"{name} ({value:g}) must be between {least} and {most:,}")
