"""The two kinds of failure that a service reports: to its operator, and to a caller."""

from enum import IntEnum


class SetupError(Exception):
    """A setting, port or checkpoint cannot be used. The message is one line that says why."""


class Code(IntEnum):
    """The gRPC statuses in use, by their numbers, so that policy code needs no grpc."""

    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class RequestError(Exception):
    """Ends one call with a status. The message says what was wrong and what would work."""

    def __init__(self, code: Code, message: str, reason: str = "", retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason or code.name
        self.retry_after = retry_after


def invalid(message: str) -> RequestError:
    return RequestError(Code.INVALID_ARGUMENT, message)


def too_long(message: str) -> RequestError:
    """The request does not fit the context. Callers match the reason, and then shorten their history."""
    return RequestError(Code.INVALID_ARGUMENT, message, reason="CONTEXT_LENGTH_EXCEEDED")
