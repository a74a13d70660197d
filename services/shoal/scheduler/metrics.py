"""The whole cluster's load and membership, for Prometheus."""

from shoal.common.moves import Move
from shoal.scheduler.desired_state import NO_WEIGHTS
from shoal.scheduler.dispatch.worker_handle import WorkerHandle
from shoal.scheduler.membership.fleet import Fleet
from shoal.telemetry.metrics import Metrics, batch_recorder
from shoal.v1.admin_pb2 import WorkerState

_STATES = {state: name.removeprefix("WORKER_STATE_").lower() for name, state in WorkerState.items() if state}


def measure(fleet: Fleet) -> Metrics:
    metrics, dispatcher = Metrics("scheduler"), fleet.dispatcher
    queue, workers = dispatcher.queue, dispatcher.workers.values()

    def workers_by_state() -> dict[str, float]:
        states = [worker.state for worker in workers] + [each.state for each in fleet.refused.statuses()]
        return {name: states.count(state) for state, name in _STATES.items()}

    metrics.gauge("shoal.requests.waiting", "Requests in the cluster's queue.", lambda: len(queue.jobs))
    metrics.gauge(
        "shoal.requests.running",
        "Requests that have been given to a worker.",
        lambda: sum(len(worker.channel.jobs) for worker in workers),
    )
    metrics.gauge("shoal.queue.tokens", "Tokens that the queued requests bring.", lambda: queue.tokens)
    metrics.gauge("shoal.paused", "1 while the cluster is paused.", lambda: int(dispatcher.paused))
    metrics.gauge("shoal.workers", "Workers in each state.", workers_by_state, label="state")
    metrics.info("shoal_worker", "Each worker's weights and release.", lambda: map(_describe, workers))
    metrics.gauge(
        "shoal.weights.updating",
        "1 while an update is rolling out or returning.",
        lambda: int(fleet.desired.updating),
    )
    metrics.total(
        "shoal.requests.moved",
        "Requests that left their worker and were sent again.",
        lambda: {move.value: dispatcher.moves[move] for move in Move},
        label="reason",
    )
    metrics.total(
        "shoal.requests.displaced",
        "Queued requests that gave their place to a higher priority.",
        lambda: dispatcher.displaced,
    )
    metrics.total(
        "shoal.weights.updates.failed",
        "Updates that stopped because a worker could not load them.",
        lambda: fleet.failed_updates,
    )
    fleet.on_batch = batch_recorder(metrics, lambda: [worker.channel.batcher for worker in workers])
    return metrics


def _describe(worker: WorkerHandle) -> dict[str, str]:
    loaded = worker.loaded_weights or NO_WEIGHTS
    return {
        "worker": worker.id,
        "state": _STATES[worker.state],
        "weights_version": loaded.version,
        "weights_fingerprint": loaded.fingerprint,
        "shoal_version": worker.release.version,
    }
