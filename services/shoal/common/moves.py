"""The reasons for which a request leaves a worker and goes on at another."""

from enum import StrEnum

MOVE_REASON = "shoal.move.reason"  # the attribute of spans and their events


class Move(StrEnum):
    """Traces and metrics show these values."""

    WORKER_LOST = "worker_lost"
    WORKER_LEAVING = "worker_leaving"  # after SIGTERM
    SCHEDULER_LOST = "scheduler_lost"  # Its tokenizer connected again, to this scheduler or a new one.
    DRAIN = "drain"
    PAUSE = "pause"
    UPDATE = "update"
    ISOLATION = "isolation"  # A request that is suspected of killing workers needed the worker to itself.
    OUTGROWN = "outgrown"  # It has no max_tokens, and reached the most that its worker can hold.
    WAITING = "waiting"  # It waited inside its worker, and another had room.
    FASTER = "faster"  # It was running, and a new or idle worker saves more than the move costs.
