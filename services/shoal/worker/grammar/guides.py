"""One request's use of its grammar, and the guide of each of its sequences.

A sequence's position in its grammar can always be rebuilt from its tokens, so any process may be lost. A
request starts in the process that all requests with its constraint share. If the request is slow or fails
there, it moves to a private process. Only a failure in a private process is final, so no request fails
because of another.
"""

import itertools
from array import array
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from shoal.common.errors import RequestError
from shoal.v1 import inference_pb2 as pb
from shoal.worker.engine.guide import Guide, MaskReply, MaskRequest
from shoal.worker.engine.step import Ints
from shoal.worker.grammar import budgets
from shoal.worker.grammar.messages import NO_PREAMBLE, SCHEMA_MISMATCH, Advance, Advanced, Failed, Preamble
from shoal.worker.grammar.pool import ProcessPool
from shoal.worker.grammar.process import ExitCause, GrammarProcess

# A replay is sent in chunks, so that other sequences get their turns and the lexer gets new fuel.
_REPLAY_CHUNK_TOKENS = 64
_SMOOTHING = 0.1  # the weight of a new sample in the moving average of mask times


class TurnEnd(NamedTuple):
    """Lets the token that ends a chat's turn end a constrained answer, where the model's stop tokens may."""

    token: int
    stop_ids: Sequence[int]  # the request's

    def applied_to(self, mask: Ints) -> Ints:
        bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
        bits[self.token] = any(bits[each] for each in self.stop_ids if each != self.token)
        return np.packbits(bits, bitorder="little").view(np.int32)


class Grammar:
    """One request's handle on its grammar's process. Use it on the event loop, and close it at the end."""

    def __init__(self, pool: ProcessPool, constraint: pb.Constraint) -> None:
        """Starts compiling a constraint that passed `check_constraint`. Raises its cached refusal, if any."""
        self.pool = pool
        self.error: RequestError | None = None  # Once set, every sequence of the request fails with it.
        self._process = pool.acquire(constraint)
        self._closed = False
        self._sequences: list[int] = []
        self._debt = 0.0  # CPU seconds beyond what its tokens have earned
        self._mask_seconds = 0.0  # a moving average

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
        """Waits for the compile, and lists what lenient schemas leave unenforced. Raises any refusal."""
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
            self._release(self._process)

    # The methods below are for the request's guides.

    def process(self) -> GrammarProcess:
        """The request's process, replaced if it has ended. Raises RequestError if the request failed."""
        if error := self.error or self._process.error:
            raise error
        if (old := self._process).ended:
            self._move(old.private, old.preempted_at)
        return self._process

    def allowance(self, tokens: int) -> float:
        """The CPU seconds that a command with this many tokens may take."""
        if not self.costly:
            return budgets.SHARED_DEBT_SECONDS
        return budgets.MAX_DEBT_SECONDS - self._debt + budgets.TOKEN_SECONDS * max(1, tokens)

    def charge(self, seconds: float, tokens: int, masks: int) -> None:
        earned = tokens * (budgets.TOKEN_SECONDS if self.costly else budgets.SHARED_TOKEN_SECONDS)
        self._debt = max(0.0, self._debt + seconds - earned)
        if masks:
            self._mask_seconds += _SMOOTHING * (seconds / max(masks, tokens) - self._mask_seconds)
        if self._debt >= budgets.MAX_DEBT_SECONDS:
            raise _out_of_time()
        if self._debt > budgets.SHARED_DEBT_SECONDS and not self.costly:
            self._move(private=True)

    def move_after_failure(self, process: GrammarProcess) -> None:
        if process is self._process:  # Otherwise another sequence has already moved the request.
            self.charge(budgets.RESTART_SECONDS, tokens=0, masks=0)
        if process is self._process:
            self._move(private=True)

    def _move(self, private: bool, memory: int = 0) -> None:
        old = self._process
        self._process = self.pool.acquire(old.constraint, private, memory, old.abandoned)
        self._release(old)

    def _release(self, process: GrammarProcess) -> None:
        process.forget(self._sequences)
        self.pool.release(process)


class _Guide:
    """Answers the engine's questions about one sequence. Any thread may call `ask`."""

    _numbers = itertools.count()

    def __init__(self, grammar: Grammar, preamble: Preamble, turn_end: TurnEnd | None) -> None:
        self.number = next(self._numbers)
        self._grammar, self._preamble, self._turn_end = grammar, preamble, turn_end
        self._process: GrammarProcess | None = None
        self._sent = array("i")  # the tokens that `_process` has been sent
        self._has_failed = False  # since its last answer

    @property
    def slow(self) -> bool:
        return self._grammar.slow

    @property
    def costly(self) -> bool:
        return self._grammar.costly

    def ask(self, question: MaskRequest) -> Future[MaskReply]:
        future: Future[MaskReply] = Future()
        future.set_running_or_notify_cancel()
        self._grammar.pool.inbox.put(partial(self._send_next, question, future))
        return future

    def _send_next(self, question: MaskRequest, future: Future[MaskReply]) -> None:
        """Sends the next chunk of the output to the request's process."""
        try:
            process = self._grammar.process()
        except RequestError as error:
            future.set_exception(error)
            return
        restart = process is not self._process or question.output[: len(self._sent)] != self._sent
        start = 0 if restart else len(self._sent)
        self._process, self._sent = process, question.output[: start + _REPLAY_CHUNK_TOKENS]
        tokens, last = self._sent[start:].tolist(), len(self._sent) == len(question.output)
        # A guess that is too costly must not end a request which would never have drawn that token.
        guesses = question.guesses if last and (question.needs_guesses or not process.private) else ()
        preamble, masks = self._preamble if restart else None, question.wants_masks or not last
        seconds = self._grammar.allowance(len(tokens) + len(guesses))
        command = Advance(self.number, preamble, tokens, guesses, masks, seconds)
        process.advance(command, partial(self._on_reply, question, future, process, command))

    def _on_reply(
        self,
        question: MaskRequest,
        future: Future[MaskReply],
        process: GrammarProcess,
        command: Advance,
        reply: Advanced | Failed | ExitCause,
    ) -> None:
        """Settles the future, or else sends the next chunk or a retry."""
        grammar = self._grammar
        try:
            if grammar.error or reply is ExitCause.UNRELATED:
                pass  # `_send_next` raises the error, or replays the tokens in a new process.
            elif isinstance(reply, Advanced):
                tokens = len(command.tokens) + len(command.guesses)
                grammar.charge(reply.cpu_seconds, tokens, len(reply.masks))
                if len(self._sent) == len(question.output):
                    self._has_failed = False
                    masks = [np.frombuffer(mask, np.int32) for mask in reply.masks]
                    if self._turn_end:
                        masks = [self._turn_end.applied_to(mask) for mask in masks]
                    future.set_result(MaskReply(masks, reply.forced))
                    return
            elif isinstance(reply, Failed) and reply.reason == SCHEMA_MISMATCH:
                raise reply.error()  # A mismatch depends only on the tokens, so a retry would repeat it.
            elif process.private and (self._has_failed or reply is ExitCause.OUT_OF_TIME):
                raise _error_of(reply)
            else:
                self._has_failed, self._process = True, None
                grammar.move_after_failure(process)
        except RequestError as error:
            grammar.error = error
        self._send_next(question, future)


def _out_of_time() -> RequestError:
    milliseconds = budgets.TOKEN_SECONDS * 1000
    return budgets.too_costly_midway(f"it takes over {milliseconds:g} ms of CPU for each token")


def _error_of(reply: Failed | ExitCause) -> RequestError:
    if isinstance(reply, Failed):
        return reply.error()
    if reply is ExitCause.OUT_OF_TIME:
        return _out_of_time()
    if reply is ExitCause.OUT_OF_MEMORY:
        return budgets.too_costly_midway(f"it takes over {budgets.PROCESS_MEMORY >> 20} MiB of memory")
    return budgets.failed_midway("its process was killed twice")
