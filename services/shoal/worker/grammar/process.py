"""The worker's side of one grammar's process. All of this runs on the event loop, and never blocks it."""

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
from shoal.worker.grammar.messages import Advance, Advanced, Compile, Compiled, Failed, Forget, SlowCompile

_MEASURE_AFTER_SECONDS = 0.02  # of CPU time, in which a process cannot grow by much
_COPIED_PAGES = 3 << 20  # the fork server's pages that a fork copies on write, which its RSS does not show


class ExitCause(Enum):
    """Why a command got no reply."""

    OUT_OF_TIME = auto()
    OUT_OF_MEMORY = auto()  # or of stack
    UNEXPLAINED = auto()  # Something else killed the process while it worked on this command.
    UNRELATED = auto()  # The process ended for a reason that has nothing to do with this command.


_CAUSES = {
    -signal.SIGPROF: ExitCause.OUT_OF_TIME,
    **dict.fromkeys([-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS], ExitCause.OUT_OF_MEMORY),
}

OnReply = Callable[[Advanced | Failed | ExitCause], None]


class GrammarProcess:
    """Accepts commands even before its process has started, and answers each exactly once, in order."""

    def __init__(
        self, key: bytes, constraint: pb.Constraint, private: bool, memory: int, abandoned: frozenset[int]
    ) -> None:
        self.key, self.constraint, self.private = key, constraint, private
        self.users = 0  # how many requests hold this process
        self.compiled = self.ended = False
        self.compile_seconds = 0.0  # of CPU time
        self.unenforced: tuple[str, ...] = ()  # what the grammar leaves out of its lenient schemas
        self.abandoned = abandoned  # the lenient schemas that are too costly to compile, by number
        self.preempted_at = 0  # after a preemption, the memory that must be free before a successor starts
        self.slow_to_start = private or memory > 0
        self.error: RequestError | None = None  # what every request that uses it must end with
        self.memory = memory  # bytes gained since the fork, or the expected need while it is still growing
        self.settled = asyncio.Event()  # set once the process has compiled or ended
        self._expected_memory = memory
        self._tokens: dict[int, int] = {}  # how many tokens each sequence has had
        self._open: deque[OnReply] = deque()  # the callbacks of unanswered commands
        self._answered = 0
        self._outgoing: list[object] = []
        self._writer: asyncio.StreamWriter | None = None
        self._usage: tuple[psutil.Process, int] | None = None  # the OS process, and its size at the fork
        self._unmeasured_seconds = 0.0
        self._last_reply_at = time.monotonic()

    @property
    def excess_memory(self) -> int:
        """What counts towards EXCESS_MEMORY: all of a slow compile's, then what exceeds the ordinary."""
        if self.slow_to_start and not self.compiled:
            return self.memory
        ordinary = budgets.ORDINARY_MEMORY + budgets.TOKEN_MEMORY * sum(self._tokens.values())
        return max(0, self.memory - ordinary)

    @property
    def in_quick_compile(self) -> bool:
        """Whether it has yet to compile, and does so at the engine's priority."""
        return not (self.slow_to_start or self.compiled)

    @property
    def silent_seconds(self) -> float:
        """For how long the worker has been waiting for a reply."""
        return time.monotonic() - self._last_reply_at if self._open or not self.compiled else 0.0

    def advance(self, command: Advance, on_reply: OnReply) -> None:
        if self.compiled and not self._open:
            self._last_reply_at = time.monotonic()
        kept = self._tokens[command.sequence] if command.preamble is None else 0
        self._tokens[command.sequence] = kept + len(command.tokens)
        self._open.append(on_reply)
        self._send(command)

    def forget(self, sequences: list[int]) -> None:
        if known := [each for each in sequences if self._tokens.pop(each, None) is not None]:
            self._send(Forget(known))

    def measure(self) -> None:
        """Updates `memory`, if it may have grown."""
        working = self.silent_seconds > _MEASURE_AFTER_SECONDS
        if self._usage and (working or self._unmeasured_seconds > _MEASURE_AFTER_SECONDS):
            (process, first), self._unmeasured_seconds = self._usage, 0.0
            with suppress(psutil.Error):
                expected = self._expected_memory if working else 0
                self.memory = max(expected, _own_memory(process) - first)
                if sys.platform != "linux" and self.excess_memory > budgets.PROCESS_MEMORY:
                    process.send_signal(signal.SIGABRT)  # Only Linux has a limit that would have stopped it.

    def preempt(self) -> None:
        """A compile is still growing, so it starts again only with room for twice its size."""
        self.preempted_at = min(budgets.PROCESS_MEMORY, self.memory * (1 if self.compiled else 2))
        self.end()

    def end(self, error: RequestError | None = None) -> None:
        """Stops the process. Unless there is an `error`, its sequences can go on in another process."""
        if not self.ended:
            self.ended, self.error = True, error
            if self._writer:
                self._writer.transport.abort()
            self._fail_open_commands({})

    async def run(self, forks: Forks, cpu_seconds: float, free_slot: Callable[[], object]) -> None:
        """Forks the process and serves it until it has gone. Then blames the command or schema at fault."""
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
                await self._exchange(fork, cpu_seconds, free_slot)
        finally:
            if self._writer:
                self._writer.transport.abort()
            else:
                fork.connection.close()
        status, progress = await forks.end(fork)
        cause = _CAUSES.get(status, ExitCause.UNEXPLAINED)
        if self.compiled and not self.ended:
            self.ended = True
            # If it died between commands, the next one is blamed, so that no request retries for ever.
            self._fail_open_commands({max(0, progress - self._answered - 1): cause})
        elif not self.ended and progress and cause is not ExitCause.UNEXPLAINED:
            # A lenient schema is never refused. Its requests start again in a process that leaves it out.
            too_many = len(self.abandoned) >= budgets.ABANDONED_SCHEMAS
            self.abandoned |= {messages.EVERY_SCHEMA if too_many else progress}
            self.end()
        elif not self.ended:
            self.end(_compile_error(field_of(self.constraint), cause, cpu_seconds))

    async def _exchange(self, fork: Fork, cpu_seconds: float, free_slot: Callable[[], object]) -> None:
        process = psutil.Process(fork.pid)
        self._usage = process, _own_memory(process) - _COPIED_PAGES
        reader, self._writer = await asyncio.open_unix_connection(sock=fork.connection)
        self._outgoing.insert(0, Compile(self.constraint, self.private, cpu_seconds, self.abandoned))
        self._flush()
        while not self.ended:
            for reply in await messages.receive(reader):
                if not self.ended:
                    self._on_reply(reply, free_slot)

    def _on_reply(
        self, reply: Advanced | SlowCompile | Compiled | Failed, free_slot: Callable[[], object]
    ) -> None:
        self._last_reply_at = time.monotonic()
        match reply:
            case Advanced():
                self._unmeasured_seconds += reply.cpu_seconds
                self._answered += 1
                self._open.popleft()(reply)
            case SlowCompile():
                self.slow_to_start = True
                free_slot()
            case Compiled():
                self.compiled, self._unmeasured_seconds = True, float("inf")
                self.compile_seconds, self.unenforced = reply.cpu_seconds, reply.unenforced
                self.settled.set()
                free_slot()
            case Failed() if not self.compiled:
                self.end(reply.error())
            case Failed():
                self._answered += 1
                on_reply = self._open.popleft()
                if reply.poisoned:
                    self.end()
                on_reply(reply)

    def _fail_open_commands(self, blamed: dict[int, ExitCause]) -> None:
        """Answers every open command with a cause. `blamed` is keyed by index among those commands."""
        self.settled.set()
        commands, self._open = self._open, deque()
        for number, on_reply in enumerate(commands):
            on_reply(blamed.get(number, ExitCause.UNRELATED))

    def _send(self, message: object) -> None:
        """A step's commands go out together, so that the process is woken once."""
        if not self._outgoing:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outgoing.append(message)

    def _flush(self) -> None:
        if self._outgoing and self._writer and not self._writer.is_closing():
            self._writer.write(messages.encode(self._outgoing))
            self._outgoing.clear()


def _own_memory(process: psutil.Process) -> int:
    """Resident memory, less the libraries' shared code where the system reports that."""
    sizes = process.memory_info()
    return int(sizes.rss - (sizes.shared if sys.platform == "linux" else 0))


def _compile_error(field: str, cause: ExitCause, cpu_seconds: float) -> RequestError:
    if cause is ExitCause.OUT_OF_TIME:
        message = f"{field} took more than {cpu_seconds:g} s to compile; simplify it"
        return RequestError(Code.DEADLINE_EXCEEDED, message, reason="GRAMMAR_TIMEOUT")
    if cause is ExitCause.OUT_OF_MEMORY:
        problem = f"compiling it overflows the stack or {budgets.PROCESS_MEMORY >> 20} MiB of memory"
        return budgets.too_costly(f"{field} cannot be enforced: it is too large: {problem}")
    message = f"the process that compiled {field} was killed"
    return RequestError(Code.INTERNAL, message, reason="GRAMMAR_FAILED")
