"""GetCluster's list of workers: what each says of itself, and what the scheduler knows of it."""

from opentelemetry.trace import Span

from shoal.scheduler.control.fanout import SingleFlight, ask_each
from shoal.scheduler.dispatch.worker_handle import WorkerHandle
from shoal.scheduler.membership.fleet import Fleet
from shoal.v1 import admin_pb2 as pb
from shoal.v1.cluster_pb2 import Command, CommandResult

STATUS_SECONDS = 2.0


class WorkerStatuses:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._in_flight: SingleFlight[CommandResult] = SingleFlight()

    async def ask(self, timeout: float, span: Span) -> list[pb.WorkerStatus]:
        """Concurrent callers share one call to each worker, and each caller waits for its own `timeout`."""

        async def call(worker: WorkerHandle, traceparent: str) -> CommandResult:
            command = Command(status=pb.GetClusterRequest(), traceparent=traceparent)
            return await self._in_flight.run(worker.id, lambda: worker.ask(command, STATUS_SECONDS))

        workers = self._fleet.workers
        results = await ask_each(workers.values(), call, timeout, self._fleet.tracing, span)
        statuses = []
        for worker_id, result in sorted(results.items()):
            if worker := workers.get(worker_id):
                status, identity = result.status, worker.identity
                status.state = worker.state if result.success else pb.WORKER_STATE_UNRESPONSIVE
                status.worker_id, status.address = worker_id, worker.address
                status.hostname = identity.hostname
                status.device, status.kv_capacity_tokens = identity.device, identity.kv_capacity_tokens
                status.problem, status.shoal_version = worker.problem, worker.release.version
                statuses.append(status)
        return statuses + self._fleet.refused.statuses()
