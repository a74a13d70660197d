"""The whole cluster's load and membership, for Prometheus."""

from shoal.common.moves import Move
from shoal.scheduler.desired_state import Stage, Weights
from shoal.scheduler.dispatch.dispatcher import Dispatcher
from shoal.scheduler.dispatch.member import Member
from shoal.scheduler.membership.fleet import Fleet
from shoal.telemetry.metrics import Metrics, batch_recorder
from shoal.v1.admin_pb2 import WorkerState

_STATES = {state: name.removeprefix("WORKER_STATE_").lower() for name, state in WorkerState.items() if state}


def measure(dispatcher: Dispatcher, fleet: Fleet) -> Metrics:
    metrics = Metrics("scheduler")
    queue, members = dispatcher.queue, dispatcher.members.values()

    def workers() -> dict[str, float]:
        states = [member.state for member in members] + [each.state for each in fleet.refusals.statuses()]
        return {name: states.count(state) for state, name in _STATES.items()}

    def updating() -> int:
        update = fleet.desired.update
        return int(update is not None and update.stage is not Stage.STOPPED)

    metrics.gauge("shoal.requests.waiting", "Requests in the cluster's queue.", lambda: len(queue))
    metrics.gauge(
        "shoal.requests.running",
        "Requests that have been given to a worker.",
        lambda: sum(len(member.lane.tickets) for member in members),
    )
    metrics.gauge("shoal.queue.tokens", "Tokens that the queued requests bring.", lambda: queue.tokens)
    metrics.gauge("shoal.paused", "1 while the cluster is paused.", lambda: int(dispatcher.paused))
    metrics.gauge("shoal.workers", "Workers in each state.", workers, label="state")
    metrics.info("shoal_worker", "Each worker's weights and release.", lambda: map(_describe, members))
    metrics.gauge("shoal.weights.updating", "1 while an update is rolling out or returning.", updating)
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
    fleet.on_batch = batch_recorder(metrics, lambda: [member.lane.batcher for member in members])
    return metrics


def _describe(member: Member) -> dict[str, str]:
    held = member.held or Weights()
    return {
        "worker": member.id,
        "state": _STATES[member.state],
        "weights_version": held.version,
        "weights_fingerprint": held.fingerprint,
        "shoal_version": member.release.version,
    }
