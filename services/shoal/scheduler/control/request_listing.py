"""ListRequests: the dispatcher's jobs in pages, oldest first.

Each request has a position, made of its arrival and its job's id. A page token holds the last position that
was listed, so requests that come and go shift no other request from one page to another.
"""

import asyncio
import hmac
import secrets
import time

from shoal.common.errors import invalid
from shoal.scheduler.dispatch.dispatcher import Dispatcher
from shoal.scheduler.dispatch.scheduled_job import ScheduledJob
from shoal.telemetry import tracing
from shoal.v1 import admin_pb2 as pb

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1_000
MAX_PAGE_BYTES = 2**21  # gRPC's clients refuse 4 MiB by default, and request ids may be long.
JOBS_AT_A_TIME = 2_000  # A scan yields to the event loop after this many, so that streams keep flowing.
REMEMBERED_SECONDS = 600.0

_ID_BITS = 64


class RequestListing:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._secret = secrets.token_bytes(16)
        # A request that moves gets a new job, whose arrival is computed again and differs by the time in
        # transit. So a position is kept from when it was first listed, by job id.
        self._positions: dict[int, int] = {}
        self._forgetting: asyncio.TimerHandle | None = None
        self._scanning = asyncio.Lock()  # Many callers together hold the loop no longer than one does.

    async def page(self, size: int, token: str) -> pb.ListRequestsResponse:
        if not 0 <= size <= MAX_PAGE_SIZE:
            raise invalid(
                f"page_size ({size}) must be between 1 and {MAX_PAGE_SIZE:,}, or 0 for {DEFAULT_PAGE_SIZE}"
            )
        size = size or DEFAULT_PAGE_SIZE
        # The end is fixed by the first page, or a slow reader of a busy cluster would never reach it.
        after, end = (
            self._read_token(token) if token else (None, _position(time.monotonic(), 2**_ID_BITS - 1))
        )
        async with self._scanning:
            positions = await self._oldest(size + 1, after, end)
            response, now, used = pb.ListRequestsResponse(), time.monotonic(), 0
            for count, position in enumerate(positions):
                if count == size or used > MAX_PAGE_BYTES:
                    response.next_page_token = self._signed(f"{positions[count - 1]:x}.{end:x}")
                    break
                if job := self._dispatcher.jobs.get(position % 2**_ID_BITS):
                    response.requests.append(status := self._status(job, now))
                    used += status.ByteSize()
            return response

    async def _oldest(self, count: int, after: int | None, end: int) -> list[int]:
        """The lowest positions in (after, end]. As plain integers, they trigger no garbage collection."""
        jobs, known = list(self._dispatcher.jobs.values()), self._positions
        current: dict[int, int] = {}
        oldest: list[int] = []
        for start in range(0, len(jobs), JOBS_AT_A_TIME):
            part = {
                each.id: known.get(each.id) or _position(each.arrival, each.id)
                for each in jobs[start : start + JOBS_AT_A_TIME]
            }
            current.update(part)
            oldest += [each for each in part.values() if (after is None or after < each) and each <= end]
            oldest = sorted(oldest)[:count]
            await asyncio.sleep(0)
        self._positions = current
        if self._forgetting:
            self._forgetting.cancel()
        self._forgetting = asyncio.get_running_loop().call_later(REMEMBERED_SECONDS, current.clear)
        return oldest

    def _status(self, job: ScheduledJob, now: float) -> pb.RequestStatus:
        proto = job.proto
        status = pb.RequestStatus(
            request_id=proto.request_id,
            age_seconds=now - job.arrival,
            priority=job.priority,
            worker_id=job.worker_id or "",
            output_tokens=proto.output_tokens + proto.finished_tokens,
            trace_id=tracing.trace_id(job.span),
        )
        if job in self._dispatcher.queue.jobs:
            status.state = pb.REQUEST_STATE_QUEUED
        elif job.worker_id is None:
            status.state = pb.REQUEST_STATE_MOVING
        elif reported := self._dispatcher.workers[job.worker_id].channel.status(job):
            status.state, status.output_tokens = reported.state, reported.output_tokens
        else:
            status.state = pb.REQUEST_STATE_STARTING
        return status

    def _read_token(self, token: str) -> tuple[int, int]:
        """The signature catches a truncated token, and one from an earlier scheduler with another clock."""
        body = token.rpartition(".")[0]
        if self._signed(body) != token:
            raise invalid(
                "page_token is not a next_page_token that this scheduler has given since it started;"
                " list again without one"
            )
        after, end = body.split(".")
        return int(after, 16), int(end, 16)

    def _signed(self, body: str) -> str:
        return f"{body}.{hmac.digest(self._secret, body.encode(), 'sha256').hex()[:16]}"


def _position(arrival: float, job_id: int) -> int:
    return int(arrival * 1e9) << _ID_BITS | job_id
