"""The scheduler's settings."""

from dataclasses import dataclass

from shoal.common.settings.flags import flag
from shoal.common.settings.shared import DEFAULT_SCHEDULER, PublicSettings


@dataclass(frozen=True, kw_only=True)
class SchedulerSettings(PublicSettings):
    admin_listen: str = flag("127.0.0.1:50052", "Where AdminService listens.", "HOST:PORT", key="admin_key")
    admin_key: str | None = flag(
        None, "The key that callers of AdminService must show. Repeat it to accept more.", "KEY", repeats=True
    )
    scheduler_listen: str = flag(
        DEFAULT_SCHEDULER,
        "Where the scheduler listens for the other services.",
        "HOST:PORT",
        key="cluster_key",
    )
    max_queue: int = flag(10_000, "The most requests that wait in the queue.", "N", least=1)
    max_queue_tokens: int = flag(50_000_000, "The most prompt tokens that wait in the queue.", "N", least=1)
    routing: str = flag(
        "cache", "Weigh cached prefixes against load, or load alone.", choices=("cache", "load")
    )
    rebalance: bool = flag(True, "Move waiting requests and running streams to workers with time for them.")
    ageing: float = flag(60.0, "How long a wait is worth one level of priority.", "SECONDS", least=0.001)
    worker_wait: float = flag(120.0, "How long a request waits with no worker present.", "SECONDS", least=0)
    max_batch_size: int = flag(32, "The most requests in one batch to a worker.", "N", least=1)
    max_batch_tokens: int = flag(16_384, "The most prompt tokens in one batch.", "N", least=1)
    batch_wait_timeout: float = flag(
        0.002, "How long a batch may wait to fill while its worker is busy.", "SECONDS", least=0
    )
    max_concurrent_batches: int = flag(2, "Batches sent to a worker that it has not started.", "N", least=1)
    state_dir: str | None = flag(
        None, "Where weights, pause and limits are remembered. Unset: the user's state folder.", "FOLDER"
    )
