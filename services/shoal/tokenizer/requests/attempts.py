"""The attempts at one job. A job is sent again whenever its worker or the scheduler is lost."""

import secrets
import time

from shoal.common.errors import Code, RequestError
from shoal.common.moves import MOVE_REASON
from shoal.rpc.calls import IncomingCall
from shoal.telemetry import tracing
from shoal.v1.cluster_pb2 import Job, Returned
from shoal.v1.inference_pb2 import Diagnostics

# After this many workers have died while running a job, with no progress in between, the job runs alone.
DEATHS_BEFORE_ISOLATION = 2


class Attempts:
    """`diagnostics` are the request's. They learn of each worker that answers, and of each move."""

    def __init__(self, call: IncomingCall, diagnostics: Diagnostics) -> None:
        self.job_id = secrets.randbits(64)
        self.number = 0  # of the current attempt
        self.arrival = time.monotonic()
        self.accepted = False  # whether a scheduler has ever queued the job
        self._call, self._diagnostics = call, diagnostics
        self._move_reason = ""  # why the last attempt ended
        self._worker_id = ""
        self._worker_deaths = 0
        self._progressed = False

    def begin(self, job: Job, reason: str) -> Job:
        """Fills in the fields of `job` that make it the next attempt. `reason` is the last one's `Move`."""
        self._move_reason = reason or self._move_reason
        self.number += 1
        self._progressed = False
        now = time.monotonic()
        job.id, job.attempt, job.age_seconds = self.job_id, self.number, now - self.arrival
        job.traceparent = tracing.traceparent(self._call.span)
        job.resumed, job.alone = self.accepted, self._worker_deaths >= DEATHS_BEFORE_ISOLATION
        if self._call.deadline is not None:
            job.seconds_left = self._call.deadline - now
        return job

    def on_returned(self, returned: Returned, what: str = "this request") -> bool:
        """Returns whether the current attempt has ended. Raises an error about `what` if it kills workers."""
        self._move_reason = returned.reason  # This also labels a newer attempt that was sent meanwhile.
        if returned.attempt != self.number:
            return False
        self._worker_deaths += returned.lost and not self._progressed
        if self._worker_deaths > DEATHS_BEFORE_ISOLATION:
            message = f"{self._worker_deaths} workers died under {what}, the last while it ran alone"
            raise RequestError(Code.INTERNAL, message, reason="KILLS_WORKERS")
        return True

    def note_progress(self) -> None:
        """The job has run without killing its worker, so earlier deaths no longer count against it."""
        self._progressed, self._worker_deaths = True, 0

    def note_worker(self, worker_id: str) -> None:
        if worker_id == self._worker_id:
            return
        if self._worker_id:
            self._diagnostics.moves += 1
            self._call.span.add_event("moved", {"shoal.worker.id": worker_id, MOVE_REASON: self._move_reason})
        self._worker_id = worker_id
        if worker_id not in self._diagnostics.worker_ids:
            self._diagnostics.worker_ids.append(worker_id)
