"""Decides which LoRA adapters hold the runner's slots. An adapter is known by its fingerprint.

The slots are due to the first adapters that the sequences name, in order of rank. An adapter that is not
among those keeps its slot while its running sequences last, but starts no new one. So a stream of requests
for the slotted adapters cannot starve an earlier request for another.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from shoal.worker.engine.sequence import Sequence
from shoal.worker.engine.step import NO_ADAPTER


class AdapterLoad(NamedTuple):
    slotted: tuple[str, ...] = ()
    in_use: int = 0  # slots that running sequences use
    waiting_requests: int = 0
    swaps: int = 0


class AdapterAssignment:
    """A slot is free, claimed for an adapter that is being read, or filled. Running sequences pin it."""

    def __init__(self, slot_count: int) -> None:
        self.slot_count = slot_count
        # Asks for an adapter to be read. Whoever reads it calls `fill` later, or `free` if that fails.
        self.on_claim: Callable[[str], object] = lambda _: None
        self.claimed: dict[str, int] = {}
        self.pins: Counter[str] = Counter()  # running sequences
        self.waiting: set[Sequence] = set()  # those that may not start, as `assign` last found
        self.is_stale = False  # whether anything has changed since `assign`
        self.load = AdapterLoad()
        self._filled: OrderedDict[str, int] = OrderedDict()  # the longest unused first
        self._free = list(range(slot_count))  # A heap: using low slots first leaves the rest untouched.
        self._swaps = 0

    def assign(self, sequences: Iterable[Sequence], preempt: Callable[[Sequence], None]) -> None:
        """Claims slots for the adapters that are due one. `sequences` come in order of rank."""
        by_adapter: dict[str, list[Sequence]] = {}
        for sequence in sequences:
            if adapter := sequence.request.adapter:
                by_adapter.setdefault(adapter, []).append(sequence)
        due = dict(list(by_adapter.items())[: self.slot_count])
        for adapter in self.claimed.keys() - due.keys():
            self.free(adapter)
        for adapter, (first, *_) in due.items():
            if adapter in self._filled or adapter in self.claimed:
                continue
            if not self._free and not self._free_idle_slot(due):
                running = (
                    [each for each in own if each.running]
                    for other, own in by_adapter.items()
                    if other in self.pins and other not in due
                )
                victims = max(running, key=lambda own: own[0].rank)
                if victims[0].request.priority >= first.request.priority:
                    break
                for victim in victims:
                    preempt(victim)
                self.free(victims[0].request.adapter)
            self.claimed[adapter] = heapq.heappop(self._free)
            self.on_claim(adapter)
        self.waiting = {
            sequence
            for adapter, own in by_adapter.items()
            if adapter not in due or adapter not in self._filled
            for sequence in own
            if not sequence.running
        }
        self.is_stale = False
        self._note_load()

    def fill(self, adapter: str) -> None:
        """The runner now has the adapter in the slot that was claimed for it."""
        self._filled[adapter] = self.claimed.pop(adapter)
        self._swaps += 1
        self.is_stale = True
        self._note_load()

    def free(self, adapter: str) -> None:
        """Frees the adapter's slot, if it has one that no running sequence uses."""
        for slots in (self.claimed, self._filled):
            if adapter in slots and adapter not in self.pins:
                heapq.heappush(self._free, slots.pop(adapter))
                self.is_stale = True
                self._note_load()

    def forget(self) -> None:
        """For a runner whose slots have been emptied. No sequence may be running."""
        for adapter in [*self.claimed, *self._filled]:
            self.free(adapter)

    def pin(self, sequence: Sequence) -> None:
        sequence.adapter_slot = self._filled[sequence.request.adapter]
        self.pins[sequence.request.adapter] += 1
        self.load = self.load._replace(in_use=len(self.pins))

    def unpin(self, sequence: Sequence) -> None:
        adapter, sequence.adapter_slot = sequence.request.adapter, NO_ADAPTER
        self.pins[adapter] -= 1
        if not self.pins[adapter]:
            del self.pins[adapter]
            self._filled.move_to_end(adapter)
        self.is_stale = True
        self.load = self.load._replace(in_use=len(self.pins))

    def remove(self, sequence: Sequence) -> None:
        """The sequence has left the planner."""
        self.is_stale = True
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            self._note_load()

    def _free_idle_slot(self, due: Container[str]) -> bool:
        idle = next((each for each in self._filled if each not in self.pins and each not in due), None)
        if idle:
            self.free(idle)
        return bool(idle)

    def _note_load(self) -> None:
        waiting = len({each.request.key for each in self.waiting})
        self.load = AdapterLoad(tuple(sorted(self._filled)), len(self.pins), waiting, self._swaps)
