"""Which requests leave a worker for another, and why. The dispatcher moves them as it would after a loss.

Each census from a worker (the source) is one round. In a round:

1. A request that waits in the source for lack of room goes to any worker that has room.
2. A request that waits there behind other prompts goes to a new or idle worker that would begin it sooner.
3. A running stream goes to a new or idle worker if all streams together gain more time than they lose
   while its context is computed again.

The last two do not undo what routing chose: they take only requests that were placed before the target could
serve, or that it has sat idle beside.
"""

import math
import time
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from shoal.common.moves import Move
from shoal.scheduler.dispatch.cost_model import GROWTH_TOKENS, Candidate, Workload, same_device, workload_of
from shoal.scheduler.dispatch.member import Member
from shoal.scheduler.dispatch.routing import is_open
from shoal.scheduler.dispatch.ticket import Ticket
from shoal.scheduler.dispatch.worker_channel import IDLE_SECONDS
from shoal.v1.admin_pb2 import REQUEST_STATE_RUNNING, REQUEST_STATE_WAITING

RECENT_SECONDS = 5.0  # A worker counts as new or idle for this long after its first request.
# A new or idle worker starts to take streams if the source's tokens come this many times slower than its own.
IMBALANCE = 1.4
# It goes on taking them until this long after its last move, or after that imbalance has gone.
CATCH_UP_SECONDS = 10.0
# A target is given no more prefill than this at a time, unless one context alone takes longer. So the
# streams whose turn has not come go on at the source.
PAUSE_SECONDS = 3.0
LEAST_GAIN_SECONDS = 1.0  # for a request that waits behind other prompts
DEADLINE_SHARE = 0.1  # the most of a stream's time left that its pause may take


class PlannedMove(NamedTuple):
    ticket: Ticket
    target: Member
    reason: Move


def plan_moves(source: Member, members: list[Member]) -> list[PlannedMove]:
    """For a source whose census has just come. It also renews the targets' `catching_up_until`."""
    now, lane = time.monotonic(), source.lane
    lacks_room = lane.free_sequences < 0 or lane.free_tokens < 0
    peers = [each for each in members if each is not source and _is_peer(each, source)]
    newcomers = [each for each in peers if _is_new_or_idle(each, now)]
    if not (source.serving and (newcomers or (lacks_room and any(_has_slots(each) for each in peers)))):
        return []

    requests = [
        Candidate(ticket, status)
        for ticket in sorted(lane.tickets.values(), key=lambda each: each.rank)
        if (status := lane.status(ticket)) and not ticket.alone
    ]
    own = workload_of(source, source)
    own.sequences = sum(
        each.sequences - each.waiting_sequences
        for each in lane.census.jobs
        if each.state == REQUEST_STATE_RUNNING
    )
    loads = [workload_of(each, source) for each in peers]
    mean_gap = fmean(each.token_gap for each in [own, *loads] if _answers_alike(each.member, source))
    targets = [each for each in loads if each.member in newcomers]
    for load in [own, *targets]:
        load.count_prefill()

    if lacks_room:
        moves = list(_for_room([each for each in requests if each.lacks_room], source, loads))
    else:
        waiting = [each for each in requests if each.status.state == REQUEST_STATE_WAITING]
        moves = list(_to_begin_sooner(waiting, own, targets, now))

    far_behind = [each for each in targets if own.token_gap >= IMBALANCE * each.token_gap > 0]
    catching_up = [each for each in targets if each in far_behind or now < each.member.catching_up_until]
    moves += _to_run_faster([each for each in requests if each.is_decoding], own, catching_up, mean_gap, now)
    chosen = [each.target for each in moves if each.reason is Move.FASTER]
    for member in [*chosen, *(each.member for each in far_behind)]:
        member.catching_up_until = now + CATCH_UP_SECONDS
    return moves


def _for_room(waiting: list[Candidate], source: Member, targets: list[Workload]) -> Iterator[PlannedMove]:
    for request in waiting:
        if able := [each for each in targets if _may_go(request, source, each)]:
            target = min(able, key=lambda each: (request.uncached_tokens(each.member), each.sequences))
            target.take(request)
            yield PlannedMove(request.ticket, target.member, Move.WAITING)


def _to_begin_sooner(
    waiting: list[Candidate], source: Workload, targets: list[Workload], now: float
) -> Iterator[PlannedMove]:
    for request in reversed(waiting):  # The last in line waits for all of the source's prefill.
        first_token_after = [
            (each.prefill_seconds + each.time_to_prefill(request), each)
            for each in targets
            if _may_take_over(request, source.member, each, now)
        ]
        seconds, target = min(first_token_after, key=lambda pair: pair[0], default=(0.0, None))
        if target and seconds + LEAST_GAIN_SECONDS <= source.prefill_seconds:
            target.take(request)
            yield PlannedMove(request.ticket, target.member, Move.WAITING)
        source.prefill_seconds -= source.time_to_prefill(request)  # The next in line is ahead of this one.


def _to_run_faster(
    streams: list[Candidate], source: Workload, targets: list[Workload], mean_gap: float, now: float
) -> Iterator[PlannedMove]:
    def best_first(stream: Candidate) -> tuple[int, float]:
        """By roughly how much is left for each token of context. Like streams go in the targets' order."""
        return -round(math.log2(max(1, stream.tokens_left) / stream.context_tokens)), stream.ticket.rank

    targets = [each for each in targets if not _is_busy_with_earlier_moves(each, source)]
    for stream in sorted(streams, key=best_first):
        if source.token_gap <= mean_gap:  # The targets' room is for the workers that are slower than most.
            return
        able = [each for each in targets if _may_take_over(stream, source.member, each, now)]
        gains = [
            (_gain(stream, source, each), each)
            for each in able
            if _suits_the_stream(stream, source, each, now)
        ]
        gain, target = max(gains, key=lambda pair: pair[0], default=(0.0, None))
        if target and gain > 0:
            source.sequences -= stream.status.sequences
            target.take(stream)
            yield PlannedMove(stream.ticket, target.member, Move.FASTER)


def _is_busy_with_earlier_moves(target: Workload, source: Workload) -> bool:
    """A target on another kind of device is measured as it decodes, so it first finishes its prefill."""
    return target.is_compiling or (
        target.prefill_seconds > 0 and not same_device(target.member, source.member)
    )


def _suits_the_stream(stream: Candidate, source: Workload, target: Workload, now: float) -> bool:
    """Whether the stream itself would run faster, after a pause that stays short for it and for others."""
    pause = target.prefill_seconds + target.time_to_prefill(stream)
    time_left = math.inf if stream.ticket.deadline is None else stream.ticket.deadline - now
    is_measured = (
        same_device(target.member, source.member) or target.member.lane.census.rates.decode_seconds > 0
    )
    return (
        target.gap_with(stream.status.sequences) < source.token_gap
        and (is_measured or not target.sequences)  # One stream shows how fast the target is.
        and (pause <= PAUSE_SECONDS or not target.prefill_seconds)
        and pause <= DEADLINE_SHARE * time_left
        and stream.ticket.rank >= target.last_rank  # Otherwise it would overtake streams that are pausing.
    )


def _gain(stream: Candidate, source: Workload, target: Workload) -> float:
    """The seconds that the move saves, added up over the streams of both workers."""
    sequences, prefill = stream.status.sequences, target.time_to_prefill(stream)
    saved_per_token = -source.added_delay(-sequences) - target.added_delay(sequences)
    # The prefill holds up every stream of the target, and the moved one also loses a step at the source.
    cost = prefill * (target.sequences + sequences) + source.token_gap * sequences
    return saved_per_token * stream.tokens_left - cost


def _is_new_or_idle(member: Member, now: float) -> bool:
    return now < max(member.lane.last_idle(now) + RECENT_SECONDS, member.catching_up_until)


def _may_take_over(request: Candidate, source: Member, target: Workload, now: float) -> bool:
    placed = request.ticket.queued_at + request.ticket.waited
    routing_is_outdated = placed < max(
        target.member.settled_at, target.member.lane.last_idle(now) - IDLE_SECONDS
    )
    return routing_is_outdated and not request.status.costly_grammar and _may_go(request, source, target)


def _may_go(request: Candidate, source: Member, target: Workload) -> bool:
    ticket, member = request.ticket, target.member
    # Only an empty worker takes back a request that it gave away, and only one that would otherwise wait.
    if member.id in ticket.left and (target.sequences or request.status.state != REQUEST_STATE_WAITING):
        return False
    if request.status.output_tokens and not _answers_alike(member, source):
        return False
    needed = ticket.length
    if not ticket.is_bounded:
        expected = (
            ticket.job.prompt_tokens + request.status.longest_output + request.tokens_left + GROWTH_TOKENS
        )
        needed = min(expected, source.capacity)
    return member.capacity >= needed and target.has_room(request) and is_open(member, ticket)


def _is_peer(member: Member, source: Member) -> bool:
    return member.serving and member.weights == source.weights and member.release == source.release


def _answers_alike(one: Member, other: Member) -> bool:
    return one.identity.answer_settings == other.identity.answer_settings


def _has_slots(member: Member) -> bool:
    return member.lane.free_sequences > 0 and member.lane.free_tokens > 0
