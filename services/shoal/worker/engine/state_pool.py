"""The state slots of a model with recurrent layers: which are taken, and which hold snapshots.

A snapshot is the recurrent state at a page's edge. It is found by that page's hash, as the page is.
"""

import heapq
import math
from collections import OrderedDict
from dataclasses import dataclass
from enum import IntEnum

from shoal.worker.engine.step import NO_STATE

_SNAPSHOT_SHARE = 1 / 4  # of the slots. Sequences never take these, so load alone cannot empty the cache.
_SPARE_SHARE = 1 / 8  # of the slots. These stay free, so that guesses never evict a snapshot.
_FALLBACK_SHARE = 1 / 8  # of the slots, at most. A host pays for a slot's memory only once it is written.
_ONE_PROMPT_OF_FALLBACKS = 12


class Purpose(IntEnum):
    """Why a snapshot is kept, from the least likely to be used to the most."""

    FALLBACK = 0  # in case a later prompt parts from this sequence just after it
    ANSWER = 1  # the last edge of an answer
    PROMPT = 2  # a little before a prompt's end
    SHARED = 3  # more than one request has had this prefix


# When slots are short, the purposes divide them in these proportions. Each evicts its own longest unused
# snapshot, so a stream of one-off prompts cannot push out a shared one, nor old shared ones a new chat.
_WEIGHTS = {Purpose.FALLBACK: 1, Purpose.ANSWER: 2, Purpose.PROMPT: 4, Purpose.SHARED: 4}


def most_running(slot_count: int) -> int:
    return slot_count - int(slot_count * _SNAPSHOT_SHARE)


def slots_to_run(sequences: int) -> int:
    """A number of slots that lets so many sequences run."""
    return math.ceil(sequences / (1 - _SNAPSHOT_SHARE))


@dataclass(slots=True)
class SequenceState:
    """A running sequence's slots. A position is a number of tokens, counted from the prompt's start."""

    slot: int  # its own
    position: int  # of the state in `slot`, once the steps in flight have run
    source: int  # what its next rows start from: `slot`, a snapshot or NO_STATE
    parting_edge: int  # how many of its pages the prefix cache had: there it parts from earlier prompts
    spare: int = NO_STATE  # borrowed for one step, for the state after rows that may be taken back
    spare_position: int = 0  # 0 if the step does not write the spare


@dataclass(slots=True)
class _Snapshot:
    slot: int
    purpose: Purpose
    request_key: int  # of the request that made it


class StatePool:
    """A slot is free, a sequence's, or a snapshot. A snapshot that the planned step uses is never evicted."""

    def __init__(self, slot_count: int) -> None:
        self.slot_count, self.most_running = slot_count, most_running(slot_count)
        self._spares = int(slot_count * _SPARE_SHARE)
        self._most_fallbacks = max(_ONE_PROMPT_OF_FALLBACKS, int(slot_count * _FALLBACK_SHARE))
        self._free = list(range(slot_count))  # A heap: using low slots first leaves the rest untouched.
        self._snapshots: dict[bytes, _Snapshot] = {}
        # The hashes of each purpose's snapshots, the longest unused first.
        self._queues: dict[Purpose, OrderedDict[bytes, None]] = {each: OrderedDict() for each in Purpose}
        self._in_step: set[bytes] = set()  # read or written by the step that is being planned
        self.being_written: set[bytes] = set()  # by that step, so only later steps can read them

    @property
    def cached(self) -> int:
        return len(self._snapshots)

    @property
    def held(self) -> int:
        return self.slot_count - len(self._free) - len(self._snapshots)

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._snapshots

    def begin_step(self) -> None:
        self._in_step.clear()
        self.being_written.clear()

    def take(self) -> int | None:
        """A slot for a sequence to run in. None if the sequence has to wait for the next step."""
        # Snapshots that this step writes can be evicted in the next, which is better than losing shared ones.
        last_resort = Purpose.PROMPT if self.being_written else None
        slot = self._take_or_evict(None, last_resort)
        return self.take_spare() if slot is None else slot

    def take_for_snapshot(self, purpose: Purpose) -> int | None:
        """None if the snapshots that would have to go are worth more."""
        return self._take_or_evict(purpose, purpose)

    def take_spare(self) -> int | None:
        return heapq.heappop(self._free) if self._free else None

    def release(self, slot: int) -> None:
        heapq.heappush(self._free, slot)

    def keep(self, slot: int, page_hash: bytes, purpose: Purpose, request_key: int, *, written: bool) -> None:
        """Makes a slot a snapshot. Unless it is `written` already, the planned step writes it."""
        self._snapshots[page_hash] = _Snapshot(slot, purpose, request_key)
        self._queues[purpose][page_hash] = None
        self._in_step.add(page_hash)
        if not written:
            self.being_written.add(page_hash)

    def read(self, page_hash: bytes, request_key: int) -> int:
        """The slot of a snapshot from which a sequence starts in this step."""
        snapshot = self._snapshots[page_hash]
        self.refresh(page_hash, snapshot.purpose if snapshot.request_key == request_key else Purpose.SHARED)
        self._in_step.add(page_hash)
        return snapshot.slot

    def refresh(self, page_hash: bytes, purpose: Purpose) -> bool:
        """Counts a snapshot as just used, for this purpose or its own if that is higher. False if missing."""
        if (snapshot := self._snapshots.get(page_hash)) is None:
            return False
        self._requeue(page_hash, max(purpose, snapshot.purpose))
        return True

    def demote_answer(self, page_hash: bytes) -> None:
        """For an answer that has grown past this edge."""
        if page_hash in self._queues[Purpose.ANSWER]:
            self._requeue(page_hash, Purpose.FALLBACK)

    def drop_fallback(self, page_hash: bytes) -> None:
        if page_hash in self._queues[Purpose.FALLBACK] and page_hash not in self._in_step:
            self.release(self._evict(page_hash))

    def forget(self) -> None:
        """Drops every snapshot. Sequences keep their slots."""
        for page_hash in list(self._snapshots):
            self.release(self._evict(page_hash))

    def _take_or_evict(self, wanted_for: Purpose | None, last_resort: Purpose | None) -> int | None:
        """Evicts from the purpose that is furthest over its share, and from none behind `last_resort`."""
        if len(self._queues[Purpose.FALLBACK]) >= self._most_fallbacks:
            slot = self._evict_oldest(Purpose.FALLBACK)
            if slot is not None or wanted_for is Purpose.FALLBACK:
                return slot
        if len(self._free) > self._spares:
            return heapq.heappop(self._free)

        def crowding(purpose: Purpose) -> float:
            return (len(self._queues[purpose]) + (purpose is wanted_for)) / _WEIGHTS[purpose]

        for purpose in sorted(Purpose, key=crowding, reverse=True):
            if (slot := self._evict_oldest(purpose)) is not None or purpose is last_resort:
                return slot
        return None

    def _evict_oldest(self, purpose: Purpose) -> int | None:
        oldest = next((each for each in self._queues[purpose] if each not in self._in_step), None)
        return None if oldest is None else self._evict(oldest)

    def _evict(self, page_hash: bytes) -> int:
        snapshot = self._snapshots.pop(page_hash)
        del self._queues[snapshot.purpose][page_hash]
        return snapshot.slot

    def _requeue(self, page_hash: bytes, purpose: Purpose) -> None:
        snapshot = self._snapshots[page_hash]
        del self._queues[snapshot.purpose][page_hash]
        snapshot.purpose, self._queues[purpose][page_hash] = purpose, None
