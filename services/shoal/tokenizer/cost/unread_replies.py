"""Bounds the memory that gRPC holds for callers that have not read their replies yet.

A Python server cannot take a message back. gRPC keeps it until the caller reads it or leaves, even after
the call is aborted. So a deadline frees only what has not been written, and the rest has a budget.
"""

import asyncio
from contextlib import ExitStack

from shoal.common.errors import Code, RequestError
from shoal.rpc.calls import Context
from shoal.tokenizer.cost.background import SMALL_BYTES
from shoal.tokenizer.cost.budget import Budget, Reservation

WRITE_SECONDS = 300  # for one message of a stream; gRPC does not say how much of it has been sent


class UnreadReplies:
    """Large unread messages may take at most half of the budget for accepted requests."""

    def __init__(self, accepted: Budget) -> None:
        self._accepted = accepted
        self._unread = Budget("replies that callers have not read", accepted.size // 2)

    def reply(self, message: bytes, context: Context) -> bytes:
        """Counts a call's only reply until the call ends."""
        if len(message) > SMALL_BYTES:
            try:
                reservations = self._reserve(len(message))
            except RequestError:
                del message  # The refusal's traceback would keep it, uncounted, until a full collection.
                raise
            _release_at_end(reservations, context)
        return message

    async def write(self, message: bytes, context: Context) -> None:
        """Sends a message of a stream. Raises TimeoutError if the caller does not take it in time."""
        reservations = self._reserve(len(message)) if len(message) > SMALL_BYTES else ExitStack()
        try:
            async with asyncio.timeout(WRITE_SECONDS):
                await context.write(message)
        except BaseException:
            _release_at_end(reservations, context)
            raise
        reservations.close()

    def _reserve(self, size: int) -> ExitStack:
        """Reserves room in both budgets or in neither. Closing the result gives it back."""
        with ExitStack() as reservations:
            for budget in (self._unread, self._accepted):
                reservations.enter_context(Reservation(budget)).resize(2 * size)  # gRPC makes a copy.
            return reservations.pop_all()


def unread_error() -> RequestError:
    message = f"a message of this stream was not read within {WRITE_SECONDS} s"
    return RequestError(Code.RESOURCE_EXHAUSTED, message, reason="UNREAD")


def _release_at_end(reservations: ExitStack, context: Context) -> None:
    context.add_done_callback(lambda _: reservations.close())  # type: ignore[arg-type]
