"""What `list_operations` and `list_requests` return. admin.proto describes the fields in full."""

from dataclasses import dataclass, field
from datetime import datetime

from shoal.client.results import WorkerResult, loads_older_pickles


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    """Who made a control call. `key_number` counts the admin keys from 1, and is 0 if there are none."""

    address: str
    user_agent: str
    key_number: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Operation:
    """The record of one control call. `caller` is None for the scheduler's own work.

    `state` is "waiting", "running", "succeeded", "failed", "refused" or "abandoned".
    """

    operation_id: str
    method: str
    arguments: dict[str, str] = field(hash=False)
    caller: Caller | None
    state: str
    stage: str
    results: tuple[WorkerResult, ...]
    pending_worker_ids: tuple[str, ...]
    message: str
    arrival_time: datetime
    seconds: float
    waited_seconds: float
    trace_id: str


@loads_older_pickles
@dataclass(frozen=True, slots=True, kw_only=True)
class RequestStatus:
    """`state` is "queued", "starting", "compiling", "waiting", "running" or "moving"."""

    request_id: str
    state: str
    age_seconds: float
    priority: int
    worker_id: str
    output_tokens: int
    trace_id: str
    pool: str = field(default="", compare=False)
    adapter: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestPage:
    """`next_page_token` is empty on the last page."""

    requests: tuple[RequestStatus, ...]
    next_page_token: str
