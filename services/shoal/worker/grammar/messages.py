"""What the worker and a grammar's process say to each other: pickles, over a socket that only they hold.

Messages travel in lists, since waking the other side costs more than an ordinary mask.
"""

import asyncio
import pickle
import struct
from typing import Any, BinaryIO, NamedTuple

from shoal.common.errors import Code, RequestError
from shoal.worker.grammar.preamble import Preamble

_LENGTH = struct.Struct("<I")

# How many `Advance` orders a process has begun. It keeps this in memory that the fork server shares, since
# the replies that it has gathered die with it, and the worker must know which order killed it.
# While it compiles, the same memory holds the number of the lenient schema that it works on, counted from 1.
BEGUN = struct.Struct("<Q")
EVERY_SCHEMA = 1 << 32  # in place of such a number

SCHEMA_MISMATCH = "SCHEMA_MISMATCH"  # the reason with which a finished document fails its check


class Compile(NamedTuple):
    """The first message. Its reply is `Compiled` or `Failed`, and `Heavy` may come before that."""

    constraint: bytes
    private: bool  # The process serves one request, at low priority.
    cpu_seconds: float
    abandoned: frozenset[int]  # the lenient schemas that killed earlier processes, by number


class Advance(NamedTuple):
    """Moves a sequence on, or starts one. Its reply is `Advanced` or `Failed`."""

    sequence: int
    preamble: Preamble | None  # Unless None, the sequence starts afresh.
    tokens: list[int]
    guesses: tuple[int, ...]
    wants_masks: bool
    cpu_seconds: float  # The process is killed if it takes more.


class Forget(NamedTuple):
    """It has no reply."""

    sequences: list[int]


class Heavy(NamedTuple):
    """The compile is no quick one, and goes on at low priority."""


class Compiled(NamedTuple):
    cpu_seconds: float
    unenforced: tuple[str, ...]  # what the grammar leaves out of its lenient schemas


class Advanced(NamedTuple):
    masks: list[bytes]
    forced: list[int]
    cpu_seconds: float


class Failed(NamedTuple):
    code: Code
    message: str
    reason: str
    spoiled: bool = False  # The process can no longer be trusted with any sequence.

    @classmethod
    def of(cls, error: RequestError, spoiled: bool = False) -> "Failed":
        return cls(error.code, str(error), error.reason, spoiled)

    def error(self) -> RequestError:
        return RequestError(self.code, self.message, self.reason)


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def read(stream: BinaryIO) -> Any:
    """Raises EOFError once the other end has gone."""
    if not (header := stream.read(_LENGTH.size)):
        raise EOFError
    return pickle.loads(stream.read(*_LENGTH.unpack(header)))


async def receive(stream: asyncio.StreamReader) -> Any:
    """The same on an event loop."""
    header = await stream.readexactly(_LENGTH.size)
    return pickle.loads(await stream.readexactly(*_LENGTH.unpack(header)))
