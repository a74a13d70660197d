"""What an engine reports of itself: how full it is, and how far each request has got."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from shoal.worker.engine.adapter_slots import AdapterLoad
from shoal.worker.engine.planner import Planner
from shoal.worker.engine.sequence import Sequence


class Room(NamedTuple):
    slots: int  # for sequences
    tokens: int  # that those have in all


@dataclass(frozen=True, slots=True)
class EngineLoad:
    stepping: bool = False
    running_requests: int = 0
    waiting_requests: int = 0
    free_slots: int = 0  # this and the next are less what reserved and waiting sequences will take
    free_tokens: int = 0
    used_tokens: int = 0
    cached_tokens: int = 0
    used_states: int = 0  # state slots that sequences hold
    snapshots: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    adapters: AdapterLoad = field(default_factory=AdapterLoad)


class RequestProgress(NamedTuple):
    """How far one request has got."""

    running_sequences: int  # the sequences that hold pages
    waiting_sequences: int
    prefill_tokens: int  # the most that a running sequence has yet to compute before it draws


def describe_load(planner: Planner, requests: int, room: Room, generated: int, stepping: bool) -> EngineLoad:
    cache, running = planner.cache, requests
    if len(planner.running) < len(planner.sequences):
        running = len({sequence.request.key for sequence in planner.running})
    return EngineLoad(
        stepping=stepping,
        running_requests=running,
        waiting_requests=requests - running,
        free_slots=room.slots,
        free_tokens=room.tokens,
        used_tokens=cache.used_tokens,
        cached_tokens=cache.cached_tokens,
        used_states=cache.states.held,
        snapshots=cache.states.cached,
        generated_tokens=generated,
        preemptions=planner.preemptions,
        adapters=planner.adapters.load,
    )


def describe_progress(sequences: list[Sequence], decode_rows: int) -> RequestProgress:
    """Of one request's sequences. Each feeds `decode_rows` rows in a step once its prompt is computed."""
    gaps = [len(each.tokens) - each.computed for each in sequences if each.running]
    return RequestProgress(len(gaps), len(sequences) - len(gaps), max(0, max(gaps, default=0) - decode_rows))


def free_room(planner: Planner, reserved: Collection[Room]) -> Room:
    """What the scheduler may still send, beside the reservations and the sequences that wait."""
    size, waiting = planner.cache.page_size, []
    # Sequences that await adapters must not shut out those that could run now, so up to a batch of them
    # leave room for one more. They still count as load, by which the scheduler compares workers.
    aside = planner.adapters.waiting if len(planner.adapters.waiting) <= planner.slots else ()
    if len(planner.running) < len(planner.sequences):
        waiting = [
            len(each.tokens) + size for each in planner.sequences if not (each.running or each in aside)
        ]
    waiting += [each.tokens for each in reserved]
    free = planner.slots - len(planner.sequences) - sum(each.slots for each in reserved)
    return Room(*planner.cache.room(max(free, min(1, free + len(aside))), len(planner.running), waiting))
