"""Which requests leave a worker for another, and why. The dispatcher moves them as it would after a loss.

Each census from a worker (the source) is one round. In a round:

1. A request that waits in the source for lack of room goes to any worker that has room.
2. A request that waits there behind other prompts goes to a new or idle worker that would begin it sooner.
3. A running stream goes to a new or idle worker if all streams together gain more time than they lose
   while its context is computed again.

The last two do not undo what routing chose: they take only requests that were placed before the target could
serve, or that it has sat idle beside. A job of inputs to pool never moves, as it ends within a few steps.
"""

import math
import time
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from shoal.common.moves import Move
from shoal.scheduler.dispatch.cost_model import GROWTH_TOKENS, Candidate, ProjectedLoad, load_of, same_device
from shoal.scheduler.dispatch.routing import accepts
from shoal.scheduler.dispatch.scheduled_job import ScheduledJob
from shoal.scheduler.dispatch.worker_channel import IDLE_SECONDS
from shoal.scheduler.dispatch.worker_handle import WorkerHandle
from shoal.v1.admin_pb2 import REQUEST_STATE_RUNNING, REQUEST_STATE_WAITING

RECENT_SECONDS = 5.0  # A worker counts as new or idle for this long after its first request.
# A new or idle worker starts to take streams if the source's tokens come this many times slower than its own.
IMBALANCE = 1.4
# That worker keeps taking streams until this long after its last move, or after the imbalance has gone.
CATCH_UP_SECONDS = 10.0
# A target is given no more prefill than this at a time, unless one context alone takes longer. So the
# streams whose turn has not come go on at the source.
PAUSE_SECONDS = 3.0
LEAST_GAIN_SECONDS = 1.0  # for a request that waits behind other prompts
DEADLINE_SHARE = 0.1  # the most of a stream's time left that its pause may take


class PlannedMove(NamedTuple):
    job: ScheduledJob
    target: WorkerHandle
    reason: Move


def plan_moves(source: WorkerHandle, workers: list[WorkerHandle]) -> list[PlannedMove]:
    """Plans one round for a source whose census has just come, and renews `catching_up_until` on targets."""
    now, channel = time.monotonic(), source.channel
    lacks_room = channel.free_sequences < 0 or channel.free_tokens < 0
    peers = [each for each in workers if each is not source and _is_peer(each, source)]
    newcomers = [each for each in peers if _is_new_or_idle(each, now)]
    if not (source.serving and (newcomers or (lacks_room and any(_has_slots(each) for each in peers)))):
        return []

    requests = [
        Candidate(job, status)
        for job in sorted(channel.jobs.values(), key=lambda each: each.rank)
        if (status := channel.status(job)) and not (job.isolated or job.has_inputs)
    ]
    own = load_of(source, source)
    own.sequences = sum(
        each.sequences - each.waiting_sequences
        for each in channel.census.jobs
        if each.state == REQUEST_STATE_RUNNING
    )
    loads = [load_of(each, source) for each in peers]
    mean_gap = fmean(each.token_gap for each in [own, *loads] if _same_answers(each.worker, source))
    targets = [each for each in loads if each.worker in newcomers]
    for load in [own, *targets]:
        load.count_prefill()

    if lacks_room:
        moves = list(_moves_for_room([each for each in requests if each.lacks_room], source, loads))
    else:
        waiting = [each for each in requests if each.status.state == REQUEST_STATE_WAITING]
        moves = list(_moves_to_begin_sooner(waiting, own, targets, now))

    far_behind = [each for each in targets if own.token_gap >= IMBALANCE * each.token_gap > 0]
    catching_up = [each for each in targets if each in far_behind or now < each.worker.catching_up_until]
    decoding = [each for each in requests if each.is_decoding]
    moves += _moves_to_run_faster(decoding, own, catching_up, mean_gap, now)
    chosen = [each.target for each in moves if each.reason is Move.FASTER]
    for worker in [*chosen, *(each.worker for each in far_behind)]:
        worker.catching_up_until = now + CATCH_UP_SECONDS
    return moves


def _moves_for_room(
    waiting: list[Candidate], source: WorkerHandle, targets: list[ProjectedLoad]
) -> Iterator[PlannedMove]:
    for request in waiting:
        if eligible := [each for each in targets if _may_move(request, source, each)]:
            target = min(eligible, key=lambda each: (request.uncached_tokens(each.worker), each.sequences))
            target.take(request)
            yield PlannedMove(request.job, target.worker, Move.WAITING)


def _moves_to_begin_sooner(
    waiting: list[Candidate], source: ProjectedLoad, targets: list[ProjectedLoad], now: float
) -> Iterator[PlannedMove]:
    for request in reversed(waiting):  # The last in line waits for all of the source's prefill.
        first_token_after = [
            (each.prefill_seconds + each.time_to_prefill(request), each)
            for each in targets
            if _may_take_over(request, source.worker, each, now)
        ]
        seconds, target = min(first_token_after, key=lambda pair: pair[0], default=(0.0, None))
        if target and seconds + LEAST_GAIN_SECONDS <= source.prefill_seconds:
            target.take(request)
            yield PlannedMove(request.job, target.worker, Move.WAITING)
        source.prefill_seconds -= source.time_to_prefill(request)  # The next request does not wait for this.


def _moves_to_run_faster(
    streams: list[Candidate], source: ProjectedLoad, targets: list[ProjectedLoad], mean_gap: float, now: float
) -> Iterator[PlannedMove]:
    def best_first(stream: Candidate) -> tuple[int, float]:
        """Most tokens left per token of context first, in powers of two. Ties go in the queue's order."""
        return -round(math.log2(max(1, stream.tokens_left) / stream.context_tokens)), stream.job.rank

    targets = [each for each in targets if not _is_busy_with_earlier_moves(each, source)]
    for stream in sorted(streams, key=best_first):
        if source.token_gap <= mean_gap:  # Keep the targets' room for workers that are slower than average.
            return
        eligible = [each for each in targets if _may_take_over(stream, source.worker, each, now)]
        gains = [
            (_gain(stream, source, each), each)
            for each in eligible
            if _benefits_the_stream(stream, source, each, now)
        ]
        gain, target = max(gains, key=lambda pair: pair[0], default=(0.0, None))
        if target and gain > 0:
            source.sequences -= stream.status.sequences
            target.take(stream)
            yield PlannedMove(stream.job, target.worker, Move.FASTER)


def _is_busy_with_earlier_moves(target: ProjectedLoad, source: ProjectedLoad) -> bool:
    """A target on another kind of device is measured as it decodes, so it first finishes its prefill."""
    return target.is_compiling or (
        target.prefill_seconds > 0 and not same_device(target.worker, source.worker)
    )


def _benefits_the_stream(stream: Candidate, source: ProjectedLoad, target: ProjectedLoad, now: float) -> bool:
    """Whether the stream itself would run faster, after a pause that stays short for it and for others."""
    pause = target.prefill_seconds + target.time_to_prefill(stream)
    time_left = math.inf if stream.job.deadline is None else stream.job.deadline - now
    is_measured = (
        same_device(target.worker, source.worker) or target.worker.channel.census.rates.decode_seconds > 0
    )
    return (
        target.gap_with(stream.status.sequences) < source.token_gap
        and (is_measured or not target.sequences)  # One stream shows how fast the target is.
        and (pause <= PAUSE_SECONDS or not target.prefill_seconds)
        and pause <= DEADLINE_SHARE * time_left
        and stream.job.rank >= target.last_rank  # Otherwise it would overtake streams that are pausing.
    )


def _gain(stream: Candidate, source: ProjectedLoad, target: ProjectedLoad) -> float:
    """The seconds that the move saves, added up over the streams of both workers."""
    sequences, prefill = stream.status.sequences, target.time_to_prefill(stream)
    saved_per_token = -source.added_delay(-sequences) - target.added_delay(sequences)
    # The prefill holds up every stream of the target, and the moved one also loses a step at the source.
    cost = prefill * (target.sequences + sequences) + source.token_gap * sequences
    return saved_per_token * stream.tokens_left - cost


def _is_new_or_idle(worker: WorkerHandle, now: float) -> bool:
    return now < max(worker.channel.last_idle(now) + RECENT_SECONDS, worker.catching_up_until)


def _may_take_over(request: Candidate, source: WorkerHandle, target: ProjectedLoad, now: float) -> bool:
    placed = request.job.queued_at + request.job.waited
    routing_is_outdated = placed < max(
        target.worker.in_sync_at, target.worker.channel.last_idle(now) - IDLE_SECONDS
    )
    return routing_is_outdated and not request.status.costly_grammar and _may_move(request, source, target)


def _may_move(request: Candidate, source: WorkerHandle, target: ProjectedLoad) -> bool:
    job, worker = request.job, target.worker
    if not worker.has_adapter_of(job):
        return False
    # Only an empty worker takes back a request that it gave away, and only one that would otherwise wait.
    is_waiting = request.status.state == REQUEST_STATE_WAITING
    if worker.id in job.avoided_workers and (target.sequences or not is_waiting):
        return False
    if request.status.output_tokens and not _same_answers(worker, source):
        return False
    needed = job.length
    if not job.is_bounded:
        expected = (
            job.proto.prompt_tokens + request.status.longest_output + request.tokens_left + GROWTH_TOKENS
        )
        needed = min(expected, source.capacity)
    return worker.capacity >= needed and target.has_room(request) and accepts(worker, job)


def _is_peer(worker: WorkerHandle, source: WorkerHandle) -> bool:
    same_weights = worker.target_weights == source.target_weights
    return worker.serving and same_weights and worker.release == source.release


def _same_answers(one: WorkerHandle, other: WorkerHandle) -> bool:
    return one.identity.answer_settings == other.identity.answer_settings


def _has_slots(worker: WorkerHandle) -> bool:
    return worker.channel.free_sequences > 0 and worker.channel.free_tokens > 0
