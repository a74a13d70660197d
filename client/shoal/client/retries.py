"""Whether a failed call is sent again, and after what pause. Nothing here waits or sends."""

import random
import re
import time

from grpc import StatusCode

from shoal.client.errors import Overloaded, ShoalError

FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 2.0

# The program may have seeded the global generator, and with the same seed in each of its processes.
_JITTER = random.SystemRandom()

# gRPC gives the same status code whether or not a call was sent. Only its message tells the two apart.
_NOT_SENT = re.compile(r"failed to connect|all backends failing|errors resolving|resolution failed", re.I)
# What gRPC or a proxy reports for a lost connection. A service's own errors always carry a reason.
_CONNECTION_LOST = (StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.INTERNAL, StatusCode.UNKNOWN)


def was_not_sent(code: StatusCode, grpc_message: str) -> bool:
    return code is StatusCode.UNAVAILABLE and bool(_NOT_SENT.search(grpc_message))


class RetryPolicy:
    """One call's allowance: `retries` failures in a row, and any amount of waiting before its deadline."""

    def __init__(self, retries: int, deadline: float) -> None:
        self.last_failure = ""  # Text only: an exception's traceback would keep a dropped stream running.
        self._retries, self.deadline = retries, deadline
        self._failures = 0
        self._backoff = FIRST_PAUSE_SECONDS
        self._may_hold_id = False  # whether an earlier attempt may still hold the request id

    def progressed(self) -> None:
        """A stream gained a token, so its earlier failures no longer count."""
        self._failures, self._backoff, self.last_failure = 0, FIRST_PAUSE_SECONDS, ""

    def pause_after(self, error: ShoalError) -> float | None:
        """The seconds to wait before the next attempt, or None if this error is final."""
        if not self._retries or not self.is_temporary(error):
            return None
        hint = error.retry_after if isinstance(error, Overloaded) else 0.0
        # The scheduler keeps an attempt's request id until it notices that the attempt's tokenizer is gone.
        only_waiting = error._not_sent or error.code is StatusCode.ALREADY_EXISTS
        self._may_hold_id |= not (error._not_sent or isinstance(error, Overloaded))
        self._failures += not only_waiting
        remaining = max(0.0, self.deadline - time.monotonic())
        if self._failures > self._retries or hint > remaining:
            return None
        # The random part keeps callers that failed together from returning together.
        pause = hint + self._backoff * _JITTER.uniform(0.5, 1)
        self._backoff = min(2 * self._backoff, LONGEST_PAUSE_SECONDS)
        self.last_failure = str(error)
        return min(pause, remaining)

    def is_temporary(self, error: ShoalError) -> bool:
        if error._misconfigured:
            return False
        if error.code is StatusCode.ALREADY_EXISTS:
            return self._may_hold_id
        if error.reason:
            return isinstance(error, Overloaded) or error.code is StatusCode.UNAVAILABLE
        return isinstance(error, Overloaded) or error.code in _CONNECTION_LOST
