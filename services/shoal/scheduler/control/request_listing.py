"""ListRequests: the dispatchers' requests in pages, oldest first.

Each request has a position, made of its arrival and a key. A page token holds the last position that was
listed, so requests that come and go shift no other request from one page to another.
"""

import asyncio
import hmac
import secrets
import time
from collections.abc import Sequence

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
    def __init__(self) -> None:
        self._secret = secrets.token_bytes(16)
        # A request that moves gets a new job, whose arrival is computed again and differs by the time in
        # transit. So a position is kept from when it was first listed, by the request's key.
        # A listing of one pool must not forget another's, so they are kept by the pool, or by None for all.
        self._positions: dict[str | None, dict[int, int]] = {}
        self._forgetting: asyncio.TimerHandle | None = None
        self._scanning = asyncio.Lock()  # One scan at a time, so that many callers cannot stall the loop.

    async def page(self, dispatchers: Sequence[Dispatcher], size: int, token: str) -> pb.ListRequestsResponse:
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
            positions, request_ids = await self._oldest(dispatchers, size + 1, after, end)
            response, now, used = pb.ListRequestsResponse(), time.monotonic(), 0
            for count, position in enumerate(positions):
                if count == size or used > MAX_PAGE_BYTES:
                    response.next_page_token = self._signed(f"{positions[count - 1]:x}.{end:x}")
                    break
                key = position % 2**_ID_BITS
                if status := _status_of(dispatchers, key, request_ids[key], now):
                    response.requests.append(status)
                    used += status.ByteSize()
            return response

    async def _oldest(
        self, dispatchers: Sequence[Dispatcher], count: int, after: int | None, end: int
    ) -> tuple[list[int], dict[int, str]]:
        """The lowest positions in (after, end], and each key's request id.

        As plain integers and strings, they trigger no garbage collection.
        """
        jobs = [job for each in dispatchers for job in each.jobs.values()]
        scope = dispatchers[0].pool_name if len(dispatchers) == 1 else None
        known = self._positions.get(scope, {})
        current: dict[int, int] = {}
        request_ids: dict[int, str] = {}
        oldest: list[int] = []
        for start in range(0, len(jobs), JOBS_AT_A_TIME):
            for job in jobs[start : start + JOBS_AT_A_TIME]:
                if (key := _key(job)) not in current:
                    current[key] = position = known.get(key) or _position(job.arrival, key)
                    request_ids[key] = job.request_id
                    if (after is None or after < position) and position <= end:
                        oldest.append(position)
            oldest = sorted(oldest)[:count]
            await asyncio.sleep(0)
        self._positions[scope] = current
        if self._forgetting:
            self._forgetting.cancel()
        self._forgetting = asyncio.get_running_loop().call_later(REMEMBERED_SECONDS, self._positions.clear)
        return oldest, request_ids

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


def _key(job: ScheduledJob) -> int:
    """The jobs of one request to embed or rerank share a key, so that it is listed once."""
    return hash(job.request_id) % 2**_ID_BITS if job.has_inputs else job.id


def _position(arrival: float, key: int) -> int:
    return int(arrival * 1e9) << _ID_BITS | key


def _status_of(
    dispatchers: Sequence[Dispatcher], key: int, request_id: str, now: float
) -> pb.RequestStatus | None:
    """None if the request has ended. A request with several jobs is shown by one that is at a worker."""
    for dispatcher in dispatchers:
        jobs = dispatcher.request_ids.jobs.get(request_id, [])
        if own := [job for job in jobs if _key(job) == key and dispatcher.jobs.get(job.id) is job]:
            return _status(dispatcher, min(own, key=lambda job: job.worker_id is None), now)
    return None


def _status(dispatcher: Dispatcher, job: ScheduledJob, now: float) -> pb.RequestStatus:
    proto = job.proto
    status = pb.RequestStatus(
        request_id=job.request_id,
        age_seconds=now - job.arrival,
        priority=job.priority,
        worker_id=job.worker_id or "",
        output_tokens=proto.output_tokens + proto.finished_tokens,
        trace_id=tracing.trace_id(job.span),
        pool=dispatcher.pool_name,
        adapter=proto.adapter_name,
    )
    if job in dispatcher.queue.jobs:
        status.state = pb.REQUEST_STATE_QUEUED
    elif job.worker_id is None:
        status.state = pb.REQUEST_STATE_MOVING
    elif reported := dispatcher.workers[job.worker_id].channel.status(job):
        status.state, status.output_tokens = reported.state, reported.output_tokens
    else:
        status.state = pb.REQUEST_STATE_STARTING
    return status
