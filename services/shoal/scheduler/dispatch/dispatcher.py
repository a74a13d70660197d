"""Every request's way through the scheduler: queue, then routing, then a worker's lane.

The scheduler keeps none of a request's output. When a worker is lost or must be emptied, its
requests are returned to their tokenizers, which send them again with the tokens so far.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterable

from shoal.common.errors import Code, RequestError, too_long
from shoal.common.moves import MOVE_REASON, Move
from shoal.common.settings import SchedulerSettings
from shoal.rpc.failures import failure_of
from shoal.scheduler.dispatch.member import Member
from shoal.scheduler.dispatch.queue import Queue
from shoal.scheduler.dispatch.rebalancing import plan_moves
from shoal.scheduler.dispatch.routing import choose, emptiest, holders, takers, takers_among_holders
from shoal.scheduler.dispatch.ticket import Ticket
from shoal.scheduler.dispatch.tokenizer_streams import Origin, Origins
from shoal.telemetry.tracing import Tracing
from shoal.v1.cluster_pb2 import Capacity, Close, Job, Notice, Order, Report, Returned

RETRY_AFTER_SECONDS = 1.0


class Dispatcher:
    def __init__(self, settings: SchedulerSettings, tracer: Tracing) -> None:
        self.members: dict[str, Member] = {}
        self.tickets: dict[int, Ticket] = {}  # queued, at a worker, or returned
        self.queue = Queue()
        self.paused = False
        self.displaced = 0  # requests that a full queue has dropped for ones of higher priority
        self.moves: Counter[Move] = Counter()  # requests that were sent again, by the reason
        self._settings, self._tracing = settings, tracer
        self._by_request_id: dict[str, Ticket] = {}
        self._origins = Origins()
        self._capacity: Capacity | None = None  # None while no worker is present
        self._rebalanced: set[Ticket] = set()  # recalled, and not yet sent again
        self._smallest = 0  # of the present workers' capacities
        self._sized = False  # Otherwise the capacity is only an upper limit.
        self._unpaused_since: float | None = None
        self._give_up_timer: asyncio.TimerHandle | None = None
        self._expecting: asyncio.TimerHandle | None = None

    def connect(self, vocabulary: str) -> Origin:
        return self._origins.connect(vocabulary)

    def disconnect(self, origin: Origin) -> None:
        del self._origins.by_number[origin.number]
        for ticket in [ticket for ticket in self.tickets.values() if ticket.origin is origin]:
            self._remove(ticket, Code.CANCELLED)
        self.dispatch()

    def submit(self, job: Job, origin: Origin) -> None:
        if self._settings.routing == "load":
            job.ClearField("pages")
        ticket = Ticket(job, origin, self._settings.ageing, self._tracing)
        if earlier := self.tickets.get(job.id):
            if self._goes_on_in_place(earlier, ticket):
                return
            self._remove(earlier, None)
        if error := self._never(ticket) or (None if job.resumed else self._not_now(ticket)):
            origin.notices.put(Notice(failure=failure_of(job.id, error)))
            ticket.end(error.code)
            return
        if earlier or (job.resumed and job.output_tokens):
            self._note_move(ticket, earlier)
        self._register(ticket)
        self._enqueue(ticket)
        ticket.enter("queue")
        origin.notices.put(Notice(accepted=job.id))

    def close(self, close: Close) -> None:
        if (ticket := self.tickets.get(close.id)) is None:
            return
        if not close.HasField("completion"):
            self._remove(ticket, Code(close.code) if close.code else None)
        elif ticket.sent and ticket.worker_id:
            self.members[ticket.worker_id].lane.orders.put(Order(close=close))

    def acquit(self, job_id: int) -> None:
        if ticket := self.tickets.get(job_id):
            ticket.alone = False

    def find(self, request_id: str) -> Ticket | None:
        return self._by_request_id.get(request_id)

    def abort(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            ticket.origin.notices.put(Notice(aborted=ticket.id))
            self._remove(ticket, Code.CANCELLED)
        self.dispatch()

    def recall(self, member: Member, reason: Move, tickets: Iterable[Ticket] | None = None) -> None:
        """Takes those requests away from a worker, or all of them. Their tokenizers send them again."""
        lost = reason is Move.WORKER_LOST
        for ticket in list(member.lane.tickets.values() if tickets is None else tickets):
            returned = Returned(
                id=ticket.id, attempt=ticket.job.attempt, lost=lost and ticket.sent, reason=reason
            )
            ticket.origin.notices.put(Notice(returned=returned))
            member.lane.remove(ticket, Code.CANCELLED)
            ticket.recalled_for = reason
            ticket.span.add_event("worker lost" if lost else "recalled", {MOVE_REASON: reason.value})
            ticket.end(Code.UNAVAILABLE if lost else None)

    def drain(self, members: list[Member]) -> None:
        """Moves their requests, but for those that would fail because no remaining worker can hold them."""
        most = max((each.capacity for each in self.members.values() if each.present), default=math.inf)
        for member in members:
            self.recall(member, Move.DRAIN, member.lane.tickets_that_fit(most))

    def report(self, member: Member, report: Report) -> None:
        for delivery in report.deliveries:
            if origin := self._origins.by_number.get(delivery.origin):
                origin.notices.put(Notice(outputs=delivery.outputs))
        member.lane.report(report)
        if self.queue and any(self._takers(ticket, [member]) for ticket in self.queue.heads()):
            self.dispatch()
        if report.leaving and not member.leaving:
            member.leaving = True
            self.members_changed()
        if report.HasField("census"):
            self._rebalance(member)

    def report_stall(self, member: Member, stalled: bool) -> None:
        """Requests wait for a slow load however long it takes, but one that stands still is no worker."""
        if member.stalled != (stalled and not member.settled):
            member.stalled = not member.stalled
            self.members_changed()

    def expect_workers(self, seconds: float) -> None:
        """For that long, a stream waits for a worker with its weights to come back."""

        def stop_expecting() -> None:
            self._expecting = None
            self.dispatch()

        if self._expecting:
            self._expecting.cancel()
        self._expecting = asyncio.get_running_loop().call_later(seconds, stop_expecting)

    def members_changed(self) -> None:
        present = [member for member in self.members.values() if member.present]
        present = [member for member in present if member.sized] or present
        before, self._capacity = (self._capacity, self._smallest, self._sized), None
        self._sized = any(member.sized for member in present)
        self._smallest = min((member.capacity for member in present), default=0)
        if present:
            largest = max(present, key=lambda member: member.capacity)
            self._capacity = Capacity(
                sequence_tokens=largest.capacity,
                vocabulary=largest.identity.vocabulary,
                models=sorted({member.identity.model for member in present}),
            )
        if (self._capacity, self._smallest, self._sized) != before:
            for ticket in list(self.queue):
                if error := self._never(ticket):
                    self._fail(ticket, error)
                else:
                    self._enqueue(ticket)
        if any(member.settled for member in present):
            self._origins.announce_capacity(self._capacity)
        for member in self.members.values():
            if member.leaving:
                self._empty_leaving(member)
        self.dispatch()

    def dispatch(self) -> None:
        """Call it after anything that brings work or makes room."""
        self._origins.announce_can_serve(self._capacity is not None and not self.paused)
        if self.paused:
            self._unpaused_since = None
            return
        self._unpaused_since = self._unpaused_since or time.monotonic()
        queue, members = self.queue, list(self.members.values())
        while (ticket := queue.large.first()) and self._place(ticket, members):
            pass
        if ticket and (kept := emptiest(ticket, members)):
            members.remove(kept)  # Or else smaller requests would take each bit of room as it came.
        while (ticket := queue.main.first()) and self._place(ticket, members):
            pass
        # One that has aged to the front holds up no preemption.
        while (ticket := queue.urgent.first()) and self._place(
            ticket, [member for member in members if not member.lane.has_room(ticket)]
        ):
            pass
        if queue.stranded and not self._give_up_timer:
            self._give_up()

    def _rebalance(self, source: Member) -> None:
        """A move counts towards its target's load only on arrival, so the next round waits for that."""
        if self._settings.rebalance and not (self.paused or self._rebalanced):
            members = list(self.members.values())
            kept = (large := self.queue.large.first()) and emptiest(large, members)  # as in `dispatch`
            for ticket, target, reason in plan_moves(source, [each for each in members if each is not kept]):
                ticket.destination, ticket.left = target.id, (*ticket.left, source.id)
                self._rebalanced.add(ticket)
                self.recall(source, reason, [ticket])

    def _goes_on_in_place(self, earlier: Ticket, ticket: Ticket) -> bool:
        """A tokenizer sends a running request again to start or drop a grammar for its tool calls.

        That is no move. The request keeps its worker, which has its tokens cached, and does not queue again.
        """
        member = self.members[earlier.worker_id] if earlier.worker_id else None
        if member is None or earlier.origin is not ticket.origin or ticket.length > member.capacity:
            return False
        member.lane.replace(earlier, ticket)
        self._remove(earlier, None)
        self._register(ticket)
        return True

    def _register(self, ticket: Ticket) -> None:
        self.tickets[ticket.id] = ticket
        self._by_request_id.setdefault(ticket.job.request_id, ticket)

    def _note_move(self, ticket: Ticket, earlier: Ticket | None) -> None:
        """A tokenizer sends a request again unasked after it has reconnected, or the request has outgrown."""
        reason = Move.SCHEDULER_LOST
        if earlier and earlier.origin is ticket.origin:
            reason, ticket.left = earlier.recalled_for or Move.OUTGROWN, earlier.left
            ticket.destination = earlier.destination
        self.moves[reason] += 1
        ticket.span.set_attribute(MOVE_REASON, reason.value)

    def _empty_leaving(self, member: Member) -> None:
        """It finishes what no other worker can hold. A request without max_tokens may need all it has."""
        tickets = list(member.lane.tickets.values())
        if self._capacity or not self.paused:  # The last worker of a paused cluster would finish nothing.
            most = self._capacity.sequence_tokens if self._capacity else 0
            tickets = [
                each for each in tickets if (each.length if each.is_bounded else member.capacity) <= most
            ]
        self.recall(member, Move.WORKER_LEAVING, tickets)

    def _enqueue(self, ticket: Ticket) -> None:
        fits = self._capacity is not None and ticket.length <= self._capacity.sequence_tokens
        ticket.has_fitted |= fits and self._sized
        self.queue.put(ticket, large=ticket.length > self._smallest, stranded=not fits)

    def _place(self, ticket: Ticket, members: list[Member]) -> bool:
        """Whether it left the queue."""
        if ticket.deadline is not None and ticket.deadline <= time.monotonic():
            self._fail(ticket, RequestError(Code.DEADLINE_EXCEEDED, "the deadline passed in the queue"))
            return True
        if ticket.alone and (cleared := emptiest(ticket, members)):
            self.recall(cleared, Move.ISOLATION)  # It needs the worker only until its first token.
        if not (able := self._takers(ticket, members)):
            return False
        self.queue.discard(ticket)
        chosen = ticket.destination and next((each for each in able if each.id == ticket.destination), None)
        if ticket.destination and not chosen:  # Rebalancing must not try the same again and again.
            ticket.left += (ticket.destination,)
        ticket.destination = None
        (chosen or choose(ticket, able)).lane.add(ticket)
        return True

    def _takers(self, ticket: Ticket, candidates: list[Member]) -> list[Member]:
        """A stream keeps its weights while any worker has them, unless it is suspected of killing workers."""
        if ticket.weights and not ticket.alone:
            same = holders(ticket, everyone := self.members.values())
            if not same and self._expecting:
                return []
            if same and any(each.updating or (each.serving and each not in same) for each in everyone):
                return takers_among_holders(ticket, [each for each in same if each in candidates])
        return takers(ticket, candidates)

    def _give_up(self) -> None:
        """Fails the requests that have waited long enough for a worker, and sets a timer for the next."""
        self._give_up_timer, wait, stranded = None, self._settings.worker_wait, self.queue.stranded
        while self._unpaused_since is not None and (ticket := next(iter(stranded), None)):
            if (left := max(stranded[ticket], self._unpaused_since) + wait - time.monotonic()) > 0:
                self._give_up_timer = asyncio.get_running_loop().call_later(left, self._give_up)
                return
            which = f"that can hold {ticket.length:,} tokens " if self._capacity else ""
            why = "".join(
                f"; {each.id}: {each.problem or 'its load of weights is getting nowhere'}"
                for each in self.members.values()
                if each.problem or each.stalled
            )
            message = f"no worker {which}was available for {wait:g} s (--worker-wait){why}"
            self._fail(ticket, RequestError(Code.UNAVAILABLE, message, reason="NO_WORKER"))

    def _never(self, ticket: Ticket) -> RequestError | None:
        """Why it cannot run in this cluster. One that a worker could once hold waits for such a worker."""
        if self._capacity is None:
            return None
        if ticket.origin.vocabulary != self._capacity.vocabulary:
            message = "the tokenizer and the workers have different vocabularies; give them the same --model"
            return RequestError(Code.UNAVAILABLE, message, reason="MODEL_MISMATCH")
        if not ticket.has_fitted and ticket.length > (most := self._capacity.sequence_tokens):
            prompt = ticket.job.prompt_tokens
            rest = "max_tokens" if ticket.job.HasField("max_tokens") else "the least output"
            return too_long(
                f"prompt ({prompt:,} tokens) and {rest} ({ticket.length - prompt:,}) exceed the {most:,}"
                " tokens that a worker can hold (--kv-cache-tokens, --context-length)"
            )
        return None

    def _not_now(self, ticket: Ticket) -> RequestError | None:
        if (request_id := ticket.job.request_id) in self._by_request_id:
            return RequestError(Code.ALREADY_EXISTS, f"request_id {request_id!r} is still running")
        if self._is_full(ticket):
            self.dispatch()  # Its frame may have brought others that need not wait.
        if self._is_full(ticket) and not self._make_room(ticket):
            return self._queue_full()
        return None

    def _is_full(self, ticket: Ticket, less_requests: int = 0, less_tokens: int = 0) -> bool:
        too_long = self.queue.tokens - less_tokens + ticket.tokens > self._settings.max_queue_tokens
        return len(self.queue) - less_requests >= (1 if too_long else self._settings.max_queue)

    def _make_room(self, ticket: Ticket) -> bool:
        """Drops requests of lower priority from the back of the queue, but only if that is enough."""
        losers, tokens = [], 0
        for each in self.queue.displaceable:
            if each.priority >= ticket.priority or each.rank <= ticket.rank:
                break
            losers.append(each)
            tokens += each.tokens
            if not self._is_full(ticket, len(losers), tokens):
                error = self._queue_full(", and a request of higher priority took this one's place")
                self.displaced += len(losers)
                for loser in losers:
                    loser.span.add_event("displaced")
                    self._fail(loser, error)
                return True
        return False

    def _queue_full(self, consequence: str = "") -> RequestError:
        message = (
            f"the queue is full, with {len(self.queue):,} requests of {self.queue.tokens:,} tokens"
            f" (--max-queue, --max-queue-tokens){consequence}"
        )
        return RequestError(Code.RESOURCE_EXHAUSTED, message, "QUEUE_FULL", RETRY_AFTER_SECONDS)

    def _fail(self, ticket: Ticket, error: RequestError) -> None:
        ticket.origin.notices.put(Notice(failure=failure_of(ticket.id, error)))
        self._remove(ticket, error.code)

    def _remove(self, ticket: Ticket, failure: Code | None) -> None:
        del self.tickets[ticket.id]
        self._rebalanced.discard(ticket)
        if self._by_request_id.get(ticket.job.request_id) is ticket:
            del self._by_request_id[ticket.job.request_id]
        self.queue.discard(ticket)
        if ticket.worker_id:
            self.members[ticket.worker_id].lane.remove(ticket, failure)
        ticket.end(failure)
