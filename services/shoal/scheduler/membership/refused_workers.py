"""The workers that were refused when they asked to join, so that an operator can see them and the reason."""

import logging
import time
from typing import NamedTuple

from shoal.common.release import release_of
from shoal.v1.admin_pb2 import WORKER_STATE_REFUSED, WorkerStatus
from shoal.v1.cluster_pb2 import JoinRequest

log = logging.getLogger(__name__)

# A refused worker asks again within a second, and dialling it back may take ten more to time out.
REMEMBERED_SECONDS = 15.0
MAX_REMEMBERED = 1_000


class _Refusal(NamedTuple):
    status: WorkerStatus
    expires: float  # on time.monotonic()


class RefusedWorkers:
    def __init__(self) -> None:
        self._by_worker_id: dict[str, _Refusal] = {}  # the oldest first

    def add(self, identity: JoinRequest, address: str, reason: str) -> None:
        """Logs the reason once, however often the worker asks."""
        self._expire()
        earlier = self._by_worker_id.pop(identity.worker_id, None)
        if earlier is None or earlier.status.problem != reason:
            log.warning("%s at %s is refused: %s", identity.worker_id, address, reason)
        status = WorkerStatus(
            worker_id=identity.worker_id,
            state=WORKER_STATE_REFUSED,
            problem=reason,
            address=address,
            hostname=identity.hostname,
            device=identity.device,
            shoal_version=release_of(identity.release).version,
        )
        self._by_worker_id[identity.worker_id] = _Refusal(status, time.monotonic() + REMEMBERED_SECONDS)

    def discard(self, worker_id: str) -> None:
        self._by_worker_id.pop(worker_id, None)

    def statuses(self) -> list[WorkerStatus]:
        self._expire()
        return [each.status for each in self._by_worker_id.values()]

    def _expire(self) -> None:
        for worker_id, refusal in list(self._by_worker_id.items()):
            if refusal.expires > time.monotonic() and len(self._by_worker_id) < MAX_REMEMBERED:
                break
            del self._by_worker_id[worker_id]
