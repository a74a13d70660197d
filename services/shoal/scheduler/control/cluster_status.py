"""GetCluster: what each worker says of itself, and what the scheduler knows of the workers and the pools."""

from datetime import timedelta

from opentelemetry.trace import Span

from shoal.scheduler.control.fanout import SingleFlight, ask_each
from shoal.scheduler.control.targets import every_pool
from shoal.scheduler.desired_state import AdapterRef
from shoal.scheduler.dispatch.scheduled_job import count_requests
from shoal.scheduler.dispatch.worker_handle import WorkerHandle
from shoal.scheduler.membership.fleet import Fleet
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.scheduler.pools.pool import LivePool
from shoal.v1 import admin_pb2 as pb
from shoal.v1.cluster_pb2 import Command, CommandResult

STATUS_SECONDS = 2.0


class ClusterStatus:
    def __init__(self, cluster: LiveCluster) -> None:
        self._cluster = cluster
        self._calls: SingleFlight[CommandResult] = SingleFlight()

    async def get(self, model: str, timeout: float, span: Span) -> pb.GetClusterResponse:
        pools = every_pool(self._cluster, model)
        workers = await self._worker_statuses(pools, timeout, span)
        names = self._cluster.names()
        default = next(iter(names.values()), None)
        statuses = [_pool_status(pool, names) for pool in sorted(pools, key=lambda each: each is not default)]
        first = statuses[0]
        return pb.GetClusterResponse(
            workers=workers + ([] if model else self._cluster.refused.statuses()),
            queued_requests=sum(each.queued_requests for each in statuses),
            paused=first.paused,
            weights_version=first.weights_version,
            weights_fingerprint=first.weights_fingerprint,
            batching=first.batching,
            pools=statuses,
        )

    async def _worker_statuses(
        self, pools: list[LivePool], timeout: float, span: Span
    ) -> list[pb.WorkerStatus]:
        """Concurrent callers share one call to each worker, and each caller waits within its own deadline."""

        async def ask(worker: WorkerHandle, traceparent: str) -> CommandResult:
            command = Command(status=pb.GetClusterRequest(), traceparent=traceparent)
            return await self._calls.run(worker.id, lambda: worker.ask(command, STATUS_SECONDS))

        pool_of = {worker: pool for pool in pools for worker in pool.workers.values()}
        results = await ask_each(pool_of, ask, timeout, self._cluster.tracing, span)
        statuses = []
        for asked, pool in sorted(pool_of.items(), key=lambda pair: pair[0].id):
            if worker := pool.workers.get(asked.id):
                result, identity = results[worker.id], worker.identity
                status = result.status
                status.state = worker.state if result.success else pb.WORKER_STATE_UNRESPONSIVE
                status.worker_id, status.address = worker.id, worker.address
                status.hostname, status.pool = identity.hostname, pool.name
                status.device, status.kv_capacity_tokens = identity.device, identity.kv_capacity_tokens
                status.problem, status.shoal_version = worker.problem, worker.release.version
                statuses.append(status)
        return statuses


def _pool_status(pool: LivePool, names: dict[str, LivePool]) -> pb.PoolStatus:
    desired = pool.fleet.desired
    return pb.PoolStatus(
        name=pool.name,
        served_names=[name for name, each in names.items() if each is pool],
        queued_requests=count_requests(pool.dispatcher.queue.jobs),
        paused=desired.paused,
        weights_version=desired.weights.version,
        weights_fingerprint=desired.weights.fingerprint,
        batching=_batching(pool.fleet),
        adapters=[_adapter_status(each, pool) for _, each in sorted(desired.named_adapters.items())],
    )


def _adapter_status(adapter: AdapterRef, pool: LivePool) -> pb.AdapterStatus:
    status = pb.AdapterStatus(name=adapter.name, source=adapter.source, fingerprint=adapter.fingerprint)
    for worker_id, worker in sorted(pool.workers.items()):
        if adapter.fingerprint in worker.channel.slotted_adapters:
            status.slotted_worker_ids.append(worker_id)
        if problem := worker.adapter_problem(adapter.fingerprint):
            status.problems[worker_id] = problem
    return status


def _batching(fleet: Fleet) -> pb.Batching:
    """A per-worker limit is shown only if Configure has set it, or all workers have the same value."""
    batching = pb.Batching()
    batching.batch_wait_timeout.FromTimedelta(timedelta(seconds=fleet.batch_limit("batch_wait_timeout")))
    for name in ("max_batch_size", "max_batch_tokens", "max_concurrent_batches"):
        setattr(batching, name, int(fleet.batch_limit(name)))
    for name in ("max_step_tokens", "max_running"):
        values = {fleet.worker_limit(name, worker.identity) for worker in fleet.workers.values()}
        if name in fleet.desired.limits or len(values) == 1:
            setattr(batching, name, int(fleet.desired.limits.get(name) or values.pop()))
    return batching
