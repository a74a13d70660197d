"""The reasons for which a request leaves a worker and goes on at another."""

from enum import StrEnum

MOVE_REASON = "shoal.move.reason"  # the attribute of spans and their events


class Move(StrEnum):
    """Traces and metrics show these values."""

    WORKER_LOST = "worker_lost"
    WORKER_LEAVING = "worker_leaving"  # after SIGTERM
    SCHEDULER_LOST = "scheduler_lost"  # The tokenizer reconnected, to this scheduler or a new one.
    DRAIN = "drain"
    PAUSE = "pause"
    UPDATE = "update"
    ISOLATION = "isolation"  # A request that is suspected of killing workers needed the worker to itself.
    OUTGROWN = "outgrown"  # The request has no max_tokens, and reached the most that its worker can hold.
    ADAPTER_LOST = "adapter_lost"  # The worker's copy of the request's adapter was deleted or damaged.
    WAITING = "waiting"  # The request waited inside its worker, and another worker had room.
    FASTER = "faster"  # The request was running, and a new or idle worker saves more than the move costs.
