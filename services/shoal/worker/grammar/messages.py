"""What the worker and a grammar's process say to each other: pickles, over a socket that only they hold.

The worker sends commands and gets replies. Both travel in lists, since waking the other side costs more than
an ordinary mask.
"""

import asyncio
import pickle
import struct
from typing import Any, BinaryIO, NamedTuple

from shoal.common.errors import Code, RequestError
from shoal.v1 import inference_pb2 as pb

_LENGTH = struct.Struct("<I")

# How many `Advance` commands a process has begun. The count is in memory shared with the fork server, since
# unsent replies die with the process, and the worker must know which command killed it.
# During the compile, the same memory holds the number of the current lenient schema, counted from 1.
PROGRESS = struct.Struct("<Q")
EVERY_SCHEMA = 1 << 32  # in place of a schema's number: all the schemas together

SCHEMA_MISMATCH = "SCHEMA_MISMATCH"  # the reason with which a finished document fails its check


class Preamble(NamedTuple):
    """What an output may hold before its constrained text. By default, the grammar holds from the start."""

    # The output is free until this text has appeared, and may not stop before.
    reasoning_end: str = ""
    # If set, reasoning_end applies only to an output that opens with this text.
    reasoning_start: str = ""
    # A space at the start of the first token is no part of the text, so the grammar does not see it.
    leading_space: bool = False
    # The grammar does not see this many of the first tokens.
    skipped_tokens: int = 0


NO_PREAMBLE = Preamble()


class Compile(NamedTuple):
    """The first command. Its reply is `Compiled` or `Failed`, and `SlowCompile` may come before that."""

    constraint: pb.Constraint
    private: bool  # The process serves one request, at low priority.
    cpu_seconds: float
    abandoned: frozenset[int]  # the lenient schemas that killed earlier processes, by number


class Advance(NamedTuple):
    """Feeds tokens to a sequence, or starts one. Its reply is `Advanced` or `Failed`."""

    sequence: int
    preamble: Preamble | None  # With a preamble, the sequence starts again from its first token.
    tokens: list[int]
    guesses: tuple[int, ...]
    wants_masks: bool
    cpu_seconds: float  # The process is killed if it takes more.


class Forget(NamedTuple):
    """Drops the positions of these sequences. This command has no reply."""

    sequences: list[int]


class SlowCompile(NamedTuple):
    """The compile has passed QUICK_COMPILE_SECONDS, and goes on at low priority."""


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
    poisoned: bool = False  # The process can no longer be trusted with any sequence.

    @classmethod
    def of(cls, error: RequestError, poisoned: bool = False) -> "Failed":
        return cls(error.code, str(error), error.reason, poisoned)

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
    """Like `read`, for the event loop."""
    header = await stream.readexactly(_LENGTH.size)
    return pickle.loads(await stream.readexactly(*_LENGTH.unpack(header)))
