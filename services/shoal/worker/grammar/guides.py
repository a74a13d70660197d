"""One request's use of its grammar, and the guide of each of its sequences.

A sequence's place in its grammar can always be rebuilt from its tokens, so any process may be lost. A request
starts in the process that all with its constraint share. If it is slow there, or anything goes wrong, it gets
a new one to itself. Only a failure in such a process is final, so what other requests did never decides it.
"""

import asyncio
import itertools
from array import array
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import numpy as np

from shoal.common.errors import RequestError
from shoal.v1 import inference_pb2 as pb
from shoal.worker.engine.guide import Answer, Guide, Question
from shoal.worker.grammar import budgets
from shoal.worker.grammar.messages import SCHEMA_MISMATCH, Advance, Advanced, Failed
from shoal.worker.grammar.pool import ProcessPool
from shoal.worker.grammar.preamble import NO_PREAMBLE, Preamble
from shoal.worker.grammar.process import Death, GrammarProcess
from shoal.worker.grammar.turn_end import TurnEnd

# A replay goes in slices, so that other sequences get their turns, and the lexer gets new fuel.
_SLICE = 64
_LEARNING_RATE = 0.1


class Inbox:
    """Carries work from any thread to the event loop, which is woken once for all that a step asks."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._work: deque[Callable[[], None]] = deque()
        self._woken = False

    def put(self, work: Callable[[], None]) -> None:
        self._work.append(work)
        if not self._woken:
            self._woken = True
            self._loop.call_soon_threadsafe(self._drain)

    def _drain(self) -> None:
        self._woken = False
        while self._work:
            self._work.popleft()()


class Grammar:
    """Lives on the event loop. It must be closed."""

    def __init__(self, pool: ProcessPool, inbox: Inbox, constraint: pb.Constraint) -> None:
        self.inbox = inbox
        self.error: RequestError | None = None  # It ends all the request's sequences.
        self._pool = pool
        self._process = pool.acquire(constraint)
        self._closed = False
        self._sequences: list[int] = []
        self._debt = 0.0  # CPU seconds beyond what its tokens have earned
        self._mask_seconds = 0.0  # on average

    @property
    def costly(self) -> bool:
        return self._process.private

    @property
    def slow(self) -> bool:
        return self._process.private or self._mask_seconds > budgets.QUICK_MASK_SECONDS

    @property
    def slow_to_move(self) -> bool:
        """Whether another worker would take long to compile it and replay the tokens so far."""
        return self.slow or self._process.compile_seconds > budgets.MOVABLE_COMPILE_SECONDS

    async def compiled(self) -> tuple[str, ...]:
        """Returns what it leaves out of lenient schemas. Raises RequestError if the constraint is refused."""
        while not (process := self.process()).compiled:
            await process.settled.wait()
        return process.unenforced

    def guide(self, preamble: Preamble = NO_PREAMBLE, turn_end: TurnEnd | None = None) -> Guide:
        guide = _Guide(self, preamble, turn_end)
        self._sequences.append(guide.number)
        return guide

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.error = self.error or budgets.failed_midway("its request has ended")
            self._leave(self._process)

    # For its guides.

    def process(self) -> GrammarProcess:
        """One that has not ended. Raises RequestError if the request cannot go on."""
        if error := self.error or self._process.error:
            raise error
        if (old := self._process).ended:
            self._move(old.private, old.preempted_at)
        return self._process

    def allowance(self, tokens: int) -> float:
        """The CPU seconds that an order for so many tokens may take."""
        if not self.costly:
            return budgets.SHARED_DEBT_SECONDS
        return budgets.MAX_DEBT_SECONDS - self._debt + budgets.TOKEN_SECONDS * max(1, tokens)

    def charge(self, seconds: float, tokens: int, masks: int) -> None:
        earned = tokens * (budgets.TOKEN_SECONDS if self.costly else budgets.SHARED_TOKEN_SECONDS)
        self._debt = max(0.0, self._debt + seconds - earned)
        if masks:
            self._mask_seconds += _LEARNING_RATE * (seconds / max(masks, tokens) - self._mask_seconds)
        if self._debt >= budgets.MAX_DEBT_SECONDS:
            raise _out_of_time()
        if self._debt > budgets.SHARED_DEBT_SECONDS and not self.costly:
            self._move(private=True)

    def leave_after_failure(self, process: GrammarProcess) -> None:
        if process is self._process:  # Otherwise another of its sequences has seen to that.
            self.charge(budgets.RESTART_SECONDS, tokens=0, masks=0)
        if process is self._process:
            self._move(private=True)

    def _move(self, private: bool, memory: int = 0) -> None:
        old = self._process
        self._process = self._pool.acquire(old.constraint, private, memory, old.abandoned)
        self._leave(old)

    def _leave(self, process: GrammarProcess) -> None:
        process.forget(self._sequences)
        self._pool.release(process)


class _Guide:
    _numbers = itertools.count()

    def __init__(self, grammar: Grammar, preamble: Preamble, turn_end: TurnEnd | None) -> None:
        self.number = next(self._numbers)
        self._grammar, self._preamble, self._turn_end = grammar, preamble, turn_end
        self._process: GrammarProcess | None = None
        self._known = array("i")  # the tokens that that process has been given
        self._has_failed = False  # since its last answer

    @property
    def slow(self) -> bool:
        return self._grammar.slow

    @property
    def costly(self) -> bool:
        return self._grammar.costly

    def ask(self, question: Question) -> Future[Answer]:
        future: Future[Answer] = Future()
        future.set_running_or_notify_cancel()
        self._grammar.inbox.put(partial(self._go_on, question, future))
        return future

    def _go_on(self, question: Question, future: Future[Answer]) -> None:
        """Sends the next slice of the output to the request's process."""
        try:
            process = self._grammar.process()
        except RequestError as error:
            future.set_exception(error)
            return
        afresh = process is not self._process or question.output[: len(self._known)] != self._known
        start = 0 if afresh else len(self._known)
        self._process, self._known = process, question.output[: start + _SLICE]
        tokens, last = self._known[start:].tolist(), len(self._known) == len(question.output)
        # A guess that is too costly must not end a request which would never have drawn that token.
        guesses = question.guesses if last and (question.needs_guesses or not process.private) else ()
        preamble, masks = self._preamble if afresh else None, question.wants_masks or not last
        seconds = self._grammar.allowance(len(tokens) + len(guesses))
        order = Advance(self.number, preamble, tokens, guesses, masks, seconds)
        process.advance(order, partial(self._take, question, future, process, order))

    def _take(
        self,
        question: Question,
        future: Future[Answer],
        process: GrammarProcess,
        order: Advance,
        reply: Advanced | Failed | Death,
    ) -> None:
        grammar = self._grammar
        try:
            if grammar.error or reply is Death.BYSTANDER:
                pass
            elif isinstance(reply, Advanced):
                grammar.charge(reply.cpu_seconds, len(order.tokens) + len(order.guesses), len(reply.masks))
                if len(self._known) == len(question.output):
                    self._has_failed = False
                    masks = [np.frombuffer(mask, np.int32) for mask in reply.masks]
                    if self._turn_end:
                        masks = [self._turn_end.applied_to(mask) for mask in masks]
                    future.set_result(Answer(masks, reply.forced))
                    return
            elif isinstance(reply, Failed) and reply.reason == SCHEMA_MISMATCH:
                raise reply.error()  # It follows from the tokens alone, so another process would agree.
            elif process.private and (self._has_failed or reply is Death.OUT_OF_TIME):
                raise _error_of(reply)
            else:
                self._has_failed, self._process = True, None
                grammar.leave_after_failure(process)
        except RequestError as error:
            grammar.error = error
        self._go_on(question, future)


def _out_of_time() -> RequestError:
    return budgets.too_costly_midway(
        f"it takes over {budgets.TOKEN_SECONDS * 1000:g} ms of CPU for each token"
    )


def _error_of(reply: Failed | Death) -> RequestError:
    if isinstance(reply, Failed):
        return reply.error()
    if reply is Death.OUT_OF_TIME:
        return _out_of_time()
    if reply is Death.OUT_OF_MEMORY:
        return budgets.too_costly_midway(f"it takes over {budgets.PROCESS_MEMORY >> 20} MiB of memory")
    return budgets.failed_midway("its process was killed twice")
