"""The worker's side of one grammar's process. It lives on the event loop, and never blocks it."""

import asyncio
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

import psutil

from shoal.common.constraints import field_of
from shoal.common.errors import Code, RequestError
from shoal.v1 import inference_pb2 as pb
from shoal.worker.grammar import budgets, messages
from shoal.worker.grammar.forks import Fork, Forks
from shoal.worker.grammar.messages import Advance, Advanced, Compile, Compiled, Failed, Forget, Heavy

_MEASURE_AFTER_SECONDS = 0.02  # of CPU time, in which a process cannot grow by much
_COPIED_PAGES = 3 << 20  # of the fork server's, by writing to them. A fork's size does not show those.


class Death(Enum):
    """Why an order got no reply."""

    OUT_OF_TIME = auto()
    OUT_OF_MEMORY = auto()  # or of stack
    UNEXPLAINED = auto()  # Something else killed the process while it worked on this order.
    BYSTANDER = auto()  # The process ended for a reason that has nothing to do with this order.


_DEATHS = {
    -signal.SIGPROF: Death.OUT_OF_TIME,
    **dict.fromkeys([-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS], Death.OUT_OF_MEMORY),
}

OnReply = Callable[[Advanced | Failed | Death], None]


class GrammarProcess:
    """It takes orders from the moment it is made, and answers each exactly once, in order."""

    def __init__(
        self, key: bytes, constraint: pb.Constraint, private: bool, memory: int, abandoned: frozenset[int]
    ) -> None:
        self.key, self.constraint, self.private = key, constraint, private
        self.users = 0  # requests
        self.compiled = self.ended = False
        self.compile_seconds = 0.0  # of CPU time
        self.unenforced: tuple[str, ...] = ()  # what the grammar leaves out of its lenient schemas
        self.abandoned = abandoned  # the lenient schemas that are too costly to compile, by number
        self.preempted_at = 0  # the memory to wait for, if it was ended to free some for others
        self.heavy = private or memory > 0  # whether it is known to be slow to start
        self.error: RequestError | None = None  # what every request that uses it must end with
        self.memory = memory  # beyond what it started with; until it has grown that far, what it will need
        self.settled = asyncio.Event()  # It has compiled, or it has ended.
        self._needs = memory
        self._tokens: dict[int, int] = {}  # by sequence
        self._open: deque[OnReply] = deque()
        self._answered = 0
        self._outgoing: list[object] = []
        self._writer: asyncio.StreamWriter | None = None
        self._usage: tuple[psutil.Process, int] | None = None  # with its first size
        self._unmeasured_seconds = 0.0
        self._heard_at = time.monotonic()

    @property
    def heavy_memory(self) -> int:
        """What counts towards HEAVY_MEMORY: all that a long compile takes, and then what is not ordinary."""
        if self.heavy and not self.compiled:
            return self.memory
        ordinary = budgets.ORDINARY_MEMORY + budgets.TOKEN_MEMORY * sum(self._tokens.values())
        return max(0, self.memory - ordinary)

    @property
    def silent_seconds(self) -> float:
        """For how long it has owed a reply."""
        return time.monotonic() - self._heard_at if self._open or not self.compiled else 0.0

    def advance(self, order: Advance, on_reply: OnReply) -> None:
        if self.compiled and not self._open:
            self._heard_at = time.monotonic()
        kept = self._tokens[order.sequence] if order.preamble is None else 0
        self._tokens[order.sequence] = kept + len(order.tokens)
        self._open.append(on_reply)
        self._send(order)

    def forget(self, sequences: list[int]) -> None:
        if known := [each for each in sequences if self._tokens.pop(each, None) is not None]:
            self._send(Forget(known))

    def measure(self) -> None:
        """Updates `memory`, if it may have grown."""
        working = self.silent_seconds > _MEASURE_AFTER_SECONDS
        if self._usage and (working or self._unmeasured_seconds > _MEASURE_AFTER_SECONDS):
            (process, first), self._unmeasured_seconds = self._usage, 0.0
            with suppress(psutil.Error):
                needs = self._needs if working else 0
                self.memory = max(needs, _own_memory(process) - first)
                if sys.platform != "linux" and self.heavy_memory > budgets.PROCESS_MEMORY:
                    process.send_signal(signal.SIGABRT)  # Only Linux has a limit that would have stopped it.

    def preempt(self) -> None:
        """A compile is still growing, so it starts again only with room for twice its size."""
        self.preempted_at = min(budgets.PROCESS_MEMORY, self.memory * (1 if self.compiled else 2))
        self.end()

    def end(self, error: RequestError | None = None) -> None:
        """Without an error, its sequences can go on in another process."""
        if not self.ended:
            self.ended, self.error = True, error
            if self._writer:
                self._writer.transport.abort()
            self._abandon_orders({})

    async def run(self, forks: Forks, cpu_seconds: float, leave_quick_lane: Callable[[], object]) -> None:
        """Returns once the process has gone."""
        try:
            fork = await forks.start()
        except RequestError as error:
            self.end(error)
            return
        except (OSError, EOFError) as error:
            self.end(RequestError(Code.INTERNAL, f"no process could start for the grammar: {error!r}"))
            return
        try:
            with suppress(OSError, EOFError, psutil.Error):
                await self._converse(fork, cpu_seconds, leave_quick_lane)
        finally:
            if self._writer:
                self._writer.transport.abort()
            else:
                fork.connection.close()
        status, begun = await forks.end(fork)
        death = _DEATHS.get(status, Death.UNEXPLAINED)
        if self.compiled and not self.ended:
            self.ended = True
            # If it died between orders, the next takes the blame, so that no request starts again for ever.
            self._abandon_orders({max(0, begun - self._answered - 1): death})
        elif not self.ended and begun and death is not Death.UNEXPLAINED:
            # A lenient schema is never refused. Its requests start again in a process that leaves it out.
            too_many = len(self.abandoned) >= budgets.ABANDONED_SCHEMAS
            self.abandoned |= {messages.EVERY_SCHEMA if too_many else begun}
            self.end()
        elif not self.ended:
            self.end(_compile_error(field_of(self.constraint), death, cpu_seconds))

    async def _converse(self, fork: Fork, cpu_seconds: float, leave_quick_lane: Callable[[], object]) -> None:
        process = psutil.Process(fork.pid)
        self._usage = process, _own_memory(process) - _COPIED_PAGES
        reader, self._writer = await asyncio.open_unix_connection(sock=fork.connection)
        order = Compile(self.constraint.SerializeToString(), self.private, cpu_seconds, self.abandoned)
        self._outgoing.insert(0, order)
        self._flush()
        while not self.ended:
            for reply in await messages.receive(reader):
                if not self.ended:
                    self._take(reply, leave_quick_lane)

    def _take(
        self, reply: Advanced | Heavy | Compiled | Failed, leave_quick_lane: Callable[[], object]
    ) -> None:
        self._heard_at = time.monotonic()
        match reply:
            case Advanced():
                self._unmeasured_seconds += reply.cpu_seconds
                self._answered += 1
                self._open.popleft()(reply)
            case Heavy():
                self.heavy = True
                leave_quick_lane()
            case Compiled():
                self.compiled, self._unmeasured_seconds = True, float("inf")
                self.compile_seconds, self.unenforced = reply.cpu_seconds, reply.unenforced
                self.settled.set()
                leave_quick_lane()
            case Failed() if not self.compiled:
                self.end(reply.error())
            case Failed():
                self._answered += 1
                on_reply = self._open.popleft()
                if reply.spoiled:
                    self.end()
                on_reply(reply)

    def _abandon_orders(self, blamed: dict[int, Death]) -> None:
        """`blamed` is by place among the open orders."""
        self.settled.set()
        orders, self._open = self._open, deque()
        for number, on_reply in enumerate(orders):
            on_reply(blamed.get(number, Death.BYSTANDER))

    def _send(self, message: object) -> None:
        """A step's orders go out together, so that the process is woken once."""
        if not self._outgoing:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outgoing.append(message)

    def _flush(self) -> None:
        if self._outgoing and self._writer and not self._writer.is_closing():
            self._writer.write(messages.encode(self._outgoing))
            self._outgoing.clear()


def _own_memory(process: psutil.Process) -> int:
    """Without the libraries' code, where the system tells that apart."""
    sizes = process.memory_info()
    return int(sizes.rss - (sizes.shared if sys.platform == "linux" else 0))


def _compile_error(field: str, death: Death, cpu_seconds: float) -> RequestError:
    if death is Death.OUT_OF_TIME:
        message = f"{field} took more than {cpu_seconds:g} s to compile; simplify it"
        return RequestError(Code.DEADLINE_EXCEEDED, message, reason="GRAMMAR_TIMEOUT")
    if death is Death.OUT_OF_MEMORY:
        cause = f"compiling it overflows the stack or {budgets.PROCESS_MEMORY >> 20} MiB of memory"
        return budgets.too_costly(f"{field} cannot be enforced: it is too large: {cause}")
    return RequestError(
        Code.INTERNAL, f"the process that compiled {field} was killed", reason="GRAMMAR_FAILED"
    )
