"""Each pool's load and membership, for Prometheus. The label `model` has the pool's name."""

from collections.abc import Callable, Iterator, Mapping

from opentelemetry.metrics import CallbackT, Observation

from shoal.common.moves import Move
from shoal.scheduler.desired_state import NO_WEIGHTS
from shoal.scheduler.dispatch.scheduled_job import count_requests
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.scheduler.pools.pool import LivePool
from shoal.telemetry.metrics import Metrics, batch_recorder
from shoal.v1.admin_pb2 import WORKER_STATE_REFUSED, WorkerState

_STATES = {state: name.removeprefix("WORKER_STATE_").lower() for name, state in WorkerState.items() if state}

# A pool's one value, or one for each value of a second label.
PoolReading = Callable[[LivePool], float | Mapping[str, float]]


def measure(cluster: LiveCluster) -> Metrics:
    metrics = Metrics("scheduler")

    def gauge(name: str, description: str, read: PoolReading) -> None:
        metrics.meter.create_observable_gauge(name, [_observer(cluster, read)], description=description)

    def total(name: str, description: str, read: PoolReading, label: str = "") -> None:
        metrics.meter.create_observable_counter(
            name, [_observer(cluster, read, label)], description=description
        )

    def refused_workers(_: object) -> list[Observation]:
        return [Observation(len(cluster.refused.statuses()), {"model": "", "state": "refused"})]

    gauge(
        "shoal.requests.waiting",
        "Requests in the queue.",
        lambda pool: count_requests(pool.dispatcher.queue.jobs),
    )
    gauge(
        "shoal.requests.running",
        "Requests that have been given to a worker.",
        lambda pool: count_requests(job for job in pool.dispatcher.jobs.values() if job.worker_id),
    )
    gauge(
        "shoal.queue.tokens",
        "Tokens that the queued requests bring.",
        lambda pool: pool.dispatcher.queue.tokens,
    )
    gauge("shoal.paused", "1 while the pool is paused.", lambda pool: int(pool.dispatcher.paused))
    metrics.meter.create_observable_gauge(
        "shoal.workers",
        [_observer(cluster, _workers_by_state, "state"), refused_workers],
        description="Workers in each state.",
    )
    metrics.info("shoal_worker", "Each worker's weights and release.", lambda: _describe_workers(cluster))
    gauge(
        "shoal.weights.updating",
        "1 while an update is rolling out or returning.",
        lambda pool: int(pool.fleet.desired.updating),
    )
    gauge("shoal.adapters", "Adapters that have a name.", lambda pool: len(pool.fleet.desired.named_adapters))
    gauge(
        "shoal.adapter.problems",
        "Named adapters that a worker cannot get, summed over the workers.",
        _problems,
    )
    total(
        "shoal.requests.moved",
        "Requests that left their worker and were sent again.",
        lambda pool: {move.value: pool.dispatcher.moves[move] for move in Move},
        label="reason",
    )
    total(
        "shoal.requests.displaced",
        "Queued requests that gave their place to a higher priority.",
        lambda pool: pool.dispatcher.displaced,
    )
    total(
        "shoal.weights.updates.failed",
        "Updates that stopped because a worker could not load them.",
        lambda pool: pool.fleet.failed_updates,
    )
    record_batch = batch_recorder(
        metrics,
        lambda: [worker.channel.batcher for pool in cluster.served for worker in pool.workers.values()],
    )

    def record_batches_of(pool: LivePool) -> None:
        pool.fleet.on_batch = record_batch

    cluster.for_each_pool(record_batches_of)
    return metrics


def _observer(cluster: LiveCluster, read: PoolReading, label: str = "") -> CallbackT:
    def observe(_: object) -> Iterator[Observation]:
        for pool in cluster.served:
            if isinstance(value := read(pool), Mapping):
                yield from (
                    Observation(each, {"model": pool.name, label: key}) for key, each in value.items()
                )
            else:
                yield Observation(value, {"model": pool.name})

    return observe


def _workers_by_state(pool: LivePool) -> dict[str, float]:
    states = [worker.state for worker in pool.workers.values()]
    return {name: states.count(state) for state, name in _STATES.items() if state != WORKER_STATE_REFUSED}


def _problems(pool: LivePool) -> int:
    adapters = pool.fleet.desired.named_adapters.values()
    return sum(
        bool(worker.adapter_problem(each.fingerprint))
        for worker in pool.workers.values()
        for each in adapters
    )


def _describe_workers(cluster: LiveCluster) -> Iterator[dict[str, str]]:
    for pool in cluster.served:
        for worker in pool.workers.values():
            loaded = worker.loaded_weights or NO_WEIGHTS
            yield {
                "model": pool.name,
                "worker": worker.id,
                "state": _STATES[worker.state],
                "weights_version": loaded.version,
                "weights_fingerprint": loaded.fingerprint,
                "shoal_version": worker.release.version,
            }
