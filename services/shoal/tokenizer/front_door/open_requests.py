"""The life that every request has, in any pool: its id is claimed, it runs, it ends, and it is reported."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

from shoal.common.errors import Code, RequestError
from shoal.rpc.calls import IncomingCall
from shoal.telemetry import logs
from shoal.telemetry.tracing import Tracing
from shoal.tokenizer.cost.background import Background
from shoal.tokenizer.front_door.reporting import IncomingRequest, Request, RequestReporter, RequestState
from shoal.tokenizer.requests.model_choice import ModelChoice

R = TypeVar("R", bound=Request)
S = TypeVar("S", bound=RequestState)


@dataclass(eq=False)
class _Claim:
    """A request's hold on its id, from its arrival until its work is done."""

    state: RequestState | None = None  # None while the request is being encoded
    aborted: bool = False  # whether an abort came meanwhile

    @property
    def is_held(self) -> bool:
        return not (self.state and self.state.done)


class OpenRequests:
    def __init__(self, reporter: RequestReporter, tracing: Tracing, background: Background) -> None:
        self._reporter, self._tracing, self._background = reporter, tracing, background
        self._claims: dict[str, _Claim] = {}  # by request id
        self._draining = False
        self._open_calls = 0
        self._drained = asyncio.Event()

    @asynccontextmanager
    async def run(
        self,
        requests: Sequence[R],
        model: ModelChoice,
        call: IncomingCall,
        prepare: Callable[[R, IncomingCall], Awaitable[S]],
        start: Callable[[S], None],
    ) -> AsyncIterator[list[S]]:
        """No request starts until all are prepared. Leaving the block, for any reason, stops the work."""
        began = time.monotonic()
        with self._counting_call(), ExitStack() as held:
            calls = [call] * len(requests)
            if len(requests) > 1:
                stages = (held.enter_context(self._tracing.stage("prompt", call.span)) for _ in requests)
                calls = [replace(call, span=span) for span in stages]
            arrivals = [IncomingRequest(*pair, model, began) for pair in zip(requests, calls, strict=True)]
            states: list[S] = []
            claims: list[_Claim] = []
            number = 0
            try:
                for number, request in enumerate(requests):
                    await self._yield_periodically(number)
                    claims.append(held.enter_context(self._claiming_id(request)))
                    states.append(await prepare(request, calls[number]))
                    _check_deadline(call)
                for number, (claim, state) in enumerate(zip(claims, states, strict=True)):
                    await self._yield_periodically(number)
                    claim.state = state
                    if claim.aborted:
                        state.abort()
                    else:
                        start(state)
            except BaseException as error:
                _fail_unfinished(states, call)
                if isinstance(error, RequestError):
                    self._reporter.refused(arrivals[number], error)
                    call.failure_logged = True
                raise
            cause: dict[str, str] = {}
            try:
                yield states
            except RequestError as error:
                cause, call.failure_logged = logs.error_fields(error), True
                raise
            finally:
                _fail_unfinished(states, call)
                await self._report_ends(zip(arrivals, states, strict=True), cause)

    def abort(self, request_id: str) -> bool:
        """Returns whether this tokenizer has the request."""
        claim = self._claims.get(request_id)
        if not (claim and claim.is_held):
            return False
        claim.aborted = True
        if claim.state:
            claim.state.abort()
        return True

    async def drain(self) -> None:
        """Refuses new requests, and returns when the open ones have been answered."""
        self._draining = True
        if self._open_calls:
            await self._drained.wait()

    def fail_all(self) -> None:
        for claim in self._claims.values():
            if claim.state:
                claim.state.fail(_shutting_down())

    @contextmanager
    def _counting_call(self) -> Iterator[None]:
        self._open_calls += 1
        try:
            yield
        finally:
            self._open_calls -= 1
            if self._draining and not self._open_calls:
                self._drained.set()

    @contextmanager
    def _claiming_id(self, request: Request) -> Iterator[_Claim]:
        """Gives the request an id if it has none."""
        request_id = request.request_id
        if (earlier := self._claims.get(request_id)) and earlier.is_held:
            raise RequestError(Code.ALREADY_EXISTS, f"request_id {request_id!r} is still running")
        if self._draining:
            raise _shutting_down()
        if not request_id:
            request.request_id = request_id = uuid.uuid4().hex
        self._claims[request_id] = claim = _Claim()
        try:
            yield claim
        finally:
            if self._claims.get(request_id) is claim:  # Once its work was done, the id was free for another.
                del self._claims[request_id]

    async def _report_ends(
        self, ended: Iterator[tuple[IncomingRequest, RequestState]], cause: dict[str, str]
    ) -> None:
        """`cause` has the log fields of the error, if any, that ended the call's unfinished requests."""
        try:
            for number, (arrival, state) in enumerate(ended):
                self._reporter.ended(arrival, state, cause)
                await self._yield_periodically(number)
        except asyncio.CancelledError:  # A caller that has its whole answer may hang up during a yield.
            await self._report_ends(ended, cause)
            raise

    async def _yield_periodically(self, number: int) -> None:
        """Thousands of prompts, each of them quick, would together block the event loop for too long."""
        if number % 16 == 15:
            await self._background.yield_to_loop()


def _check_deadline(call: IncomingCall) -> None:
    if call.deadline is not None and call.deadline <= time.monotonic():
        raise RequestError(Code.DEADLINE_EXCEEDED, "the deadline passed before the request was queued")


def _fail_unfinished(states: Sequence[RequestState], call: IncomingCall) -> None:
    for state in states:
        if not state.done:
            state.fail(RequestError(call.interruption(), "the caller is gone"))


def _shutting_down() -> RequestError:
    return RequestError(Code.UNAVAILABLE, "this tokenizer is shutting down", reason="SHUTTING_DOWN")
