"""The inside of a grammar's process: it compiles one constraint, and then follows sequences through it.

The kernel enforces the budgets, so they hold in native code too. A CPU timer kills the process with SIGPROF.
Past the memory limit an allocation fails, and llguidance then aborts.
"""

import itertools
import os
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from mmap import mmap

import psutil

from shoal.common.errors import RequestError
from shoal.worker.grammar import budgets, messages
from shoal.worker.grammar.messages import Advance, Advanced, Compile, Compiled, Failed, Forget, SlowCompile
from shoal.worker.grammar.sandbox.matchers import CompiledGrammar, compile_constraint
from shoal.worker.grammar.sandbox.positions import LexerExhaustedError, Position
from shoal.worker.grammar.sandbox.vocabulary import GrammarVocabulary

_FORCED_TOKENS = 64  # more than a step can use as guesses
_REPLY_DELAY_SECONDS = 0.002  # Replies go out after this long, even if more commands wait.


class Sandbox:
    def __init__(self, connection: socket.socket, vocabulary: GrammarVocabulary, progress: mmap) -> None:
        self._connection, self._incoming = connection, connection.makefile("rb")
        self._vocabulary, self._progress = vocabulary, progress
        self._command_numbers = itertools.count(1)
        self._positions: dict[int, Position] = {}
        self._tokens = 0  # of all its sequences together
        self._most_tokens = -1  # The limit on memory never falls, since freed memory still counts against it.
        self._first_memory = psutil.Process().memory_info().data if sys.platform == "linux" else 0

    def serve(self) -> None:
        """Raises EOFError or OSError once the worker has hung up."""
        self._limit_memory()
        first, *commands = messages.read(self._incoming)
        try:
            grammar = self._compile(first)
        except RequestError as error:
            self._send(Failed.of(error))
            return
        messages.PROGRESS.pack_into(self._progress, 0, 0)
        self._send(Compiled(time.process_time(), grammar.unenforced))
        while True:
            self._execute(grammar, commands)
            commands = messages.read(self._incoming)

    def _execute(self, grammar: CompiledGrammar, commands: list[Advance | Forget]) -> None:
        replies, since = [], time.monotonic()
        for command in commands:
            if isinstance(command, Forget):
                self._forget(command.sequences)
                continue
            messages.PROGRESS.pack_into(self._progress, 0, next(self._command_numbers))
            replies.append(self._advance(grammar, command))
            if time.monotonic() - since > _REPLY_DELAY_SECONDS:
                self._send(*replies)
                replies, since = [], time.monotonic()
        if replies:
            self._send(*replies)

    def _compile(self, command: Compile) -> CompiledGrammar:
        """Compiles on a thread: Linux can lower one thread's priority, and nothing can raise it again."""
        if command.private:
            os.nice(budgets.NICENESS)
        threading.stack_size(budgets.STACK)
        with _cpu_limit(command.cpu_seconds), ThreadPoolExecutor(1) as thread:
            thread_id = thread.submit(threading.get_native_id).result()
            on_schema = partial(self._begin_schema, command.cpu_seconds)
            arguments = self._vocabulary, command.constraint, command.private, command.abandoned, on_schema
            compiling = thread.submit(compile_constraint, *arguments)
            while not compiling.done() and time.process_time() < budgets.QUICK_COMPILE_SECONDS:
                wait([compiling], timeout=0.01)
            if not (compiling.done() or command.private):
                target = thread_id if sys.platform == "linux" else os.getpid()
                os.setpriority(os.PRIO_PROCESS, target, os.nice(0) + budgets.NICENESS)
                self._send(SlowCompile())
            return compiling.result()

    def _begin_schema(self, compile_seconds: float, schema: int) -> None:
        """Records which lenient schema is to blame if the process dies now, and limits that schema's time."""
        seconds = max(1e-3, compile_seconds - time.process_time())
        if schema != messages.EVERY_SCHEMA:
            seconds = min(seconds, budgets.LENIENT_SCHEMA_SECONDS)
        messages.PROGRESS.pack_into(self._progress, 0, schema)
        signal.setitimer(signal.ITIMER_PROF, seconds)

    def _advance(self, grammar: CompiledGrammar, command: Advance) -> Advanced | Failed:
        began = time.thread_time()
        if command.preamble is not None:
            self._forget([command.sequence])
            self._positions[command.sequence] = Position(grammar, command.preamble)
        position = self._positions[command.sequence]
        self._tokens += len(command.tokens)
        self._limit_memory()
        masks = []
        try:
            with _cpu_limit(command.cpu_seconds):
                position.advance(command.tokens)
                forced = position.forced()[:_FORCED_TOKENS]
                if command.wants_masks:
                    masks = [position.allowed(), *position.allowed_ahead(command.guesses)]
        except RequestError as error:
            return Failed.of(error, poisoned=isinstance(error, LexerExhaustedError))
        return Advanced([mask.tobytes() for mask in masks], forced, time.thread_time() - began)

    def _forget(self, sequences: list[int]) -> None:
        for sequence in sequences:
            if position := self._positions.pop(sequence, None):
                self._tokens -= position.length

    def _limit_memory(self) -> None:
        if sys.platform == "linux" and self._tokens > self._most_tokens:  # macOS has no such limit.
            self._most_tokens = self._tokens
            limit = self._first_memory + budgets.PROCESS_MEMORY + budgets.TOKEN_MEMORY * self._tokens
            resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))

    def _send(self, *replies: object) -> None:
        self._connection.sendall(messages.encode(replies))


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
