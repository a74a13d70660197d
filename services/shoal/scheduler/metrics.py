"""The whole cluster's load and membership, for Prometheus."""

from shoal.runtime.metrics import Metrics, batch_recorder
from shoal.scheduler.dispatcher import Dispatcher
from shoal.scheduler.fleet import Fleet
from shoal.v1.admin_pb2 import WorkerState


def measure(dispatcher: Dispatcher, fleet: Fleet) -> Metrics:
    metrics = Metrics("scheduler")
    queue, members = dispatcher.queue, dispatcher.members.values()

    def workers() -> dict[str, float]:
        states = [member.state for member in members]
        return {
            name.removeprefix("WORKER_STATE_").lower(): states.count(state)
            for name, state in WorkerState.items()
            if state
        }

    metrics.gauge("shoal.requests.waiting", "Requests in the cluster's queue.", lambda: len(queue))
    metrics.gauge(
        "shoal.requests.running",
        "Requests that have been given to a worker.",
        lambda: sum(len(member.lane.tickets) for member in members),
    )
    metrics.gauge("shoal.queue.tokens", "Tokens that the queued requests bring.", lambda: queue.tokens)
    metrics.gauge("shoal.paused", "1 while the cluster is paused.", lambda: int(dispatcher.paused))
    metrics.gauge("shoal.workers", "Workers in each state.", workers, label="state")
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
    fleet.on_batch = batch_recorder(metrics, lambda: [member.lane.batcher for member in members])
    return metrics
