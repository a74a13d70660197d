"""What gRPC holds for callers that have not read it yet.

A Python server cannot take a message back. gRPC keeps it until the caller reads it or leaves, even after
the call is aborted. So a deadline frees only what has not been written, and the rest has a budget.
"""

import asyncio

from shoal.common.errors import Code, RequestError
from shoal.rpc.calls import Context
from shoal.tokenizer.cost.background import SMALL_BYTES
from shoal.tokenizer.cost.budget import Budget, Share

WRITE_SECONDS = 300  # for one message of a stream; gRPC does not say how much of it has gone


class Sending:
    """Large messages may take half of the budget for accepted requests, and never the other half."""

    def __init__(self, accepted: Budget) -> None:
        self._accepted = accepted
        self._unread = Budget("replies that callers have not read", accepted.size // 2)

    def reply(self, message: bytes, context: Context) -> bytes:
        """Counts a call's only reply until the call ends."""
        if len(message) > SMALL_BYTES:
            try:
                self._release_at_end(self._count(len(message)), context)
            except RequestError:
                del message  # The refusal's traceback would keep it, uncounted, until a full collection.
                raise
        return message

    async def write(self, message: bytes, context: Context) -> None:
        """Sends a message of a stream. Raises TimeoutError if the caller does not take it in time."""
        shares = self._count(len(message)) if len(message) > SMALL_BYTES else []
        try:
            async with asyncio.timeout(WRITE_SECONDS):
                await context.write(message)
        except BaseException:
            self._release_at_end(shares, context)
            raise
        _release(shares)

    def _count(self, size: int) -> list[Share]:
        shares = [Share(self._unread), Share(self._accepted)]
        try:
            for share in shares:
                share.resize(2 * size)  # gRPC makes a copy.
        except RequestError:
            _release(shares)
            raise
        return shares

    @staticmethod
    def _release_at_end(shares: list[Share], context: Context) -> None:
        context.add_done_callback(lambda _: _release(shares))  # type: ignore[arg-type]


def unread_error() -> RequestError:
    message = f"a message of this stream was not read within {WRITE_SECONDS} s"
    return RequestError(Code.RESOURCE_EXHAUSTED, message, reason="UNREAD")


def _release(shares: list[Share]) -> None:
    for share in shares:
        share.resize(0)
