"""One run of the real scheduler, without its gRPC servers and its disk."""

import json
from types import SimpleNamespace

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from shoal.common.errors import SetupError
from shoal.common.settings import SchedulerSettings
from shoal.rpc.calls import CallInterceptor
from shoal.scheduler.control.admin_service import AdminService
from shoal.scheduler.desired_state import ClusterState
from shoal.scheduler.pools.cluster import LiveCluster
from shoal.scheduler.state_file import from_json, to_json
from shoal.telemetry.tracing import Tracing

SETTINGS = SchedulerSettings(max_queue=6, max_batch_size=2)
TRACING = Tracing(TracerProvider(ALWAYS_OFF))


class Refused(Exception):
    """An admin call named a worker that is away, or released a cluster that is not paused."""


class Scheduler:
    """Also stands in for StateFile, so that a dead scheduler writes nothing."""

    path = "state.json"

    def __init__(self, disk):
        self.alive, self._disk = True, disk
        self.cluster = LiveCluster(SETTINGS, self, TRACING, on_crash=lambda: 1 / 0)
        self.fleet = self.cluster.first.fleet
        self.dispatcher = self.fleet.dispatcher
        self._admin = AdminService(self.cluster, CallInterceptor("admin", None, TRACING))

    def read(self):
        return from_json(json.loads(self._disk.text)) if self._disk.text else ClusterState()

    def write(self, state):
        if self._disk.full:
            raise SetupError("the disk is full")
        if self.alive:
            self._disk.text = json.dumps(to_json(state))

    async def call(self, method, request):
        async def abort(code, message, trailers):
            assert code.name in ("NOT_FOUND", "FAILED_PRECONDITION"), message
            assert method != "UpdateWeights", message
            raise Refused

        context = SimpleNamespace(
            invocation_metadata=tuple,
            time_remaining=lambda: None,
            set_trailing_metadata=lambda _: None,
            peer=lambda: "operator",
            abort=abort,
        )
        return await getattr(self._admin, method)(request, context)
