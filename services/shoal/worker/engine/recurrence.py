"""Plans the recurrent state of a hybrid model: which slot each sequence reads in a step, and which it writes.

K and V can be cut back to any token, and a state cannot. So a sequence's own slot takes only the state after
its certain rows: those that no wrong guess or late mask can take back. The state after the other rows goes to
a spare slot, if one is free. Where that slot turns out wrong or there was none, the sequence feeds the rows
since its own state again in the next step.
"""

from typing import NamedTuple

import numpy as np

from shoal.worker.engine.batch import Batch
from shoal.worker.engine.decoding import Feed
from shoal.worker.engine.kv_cache import KvCache
from shoal.worker.engine.sequence import Sequence
from shoal.worker.engine.snapshot_policy import SnapshotPolicy
from shoal.worker.engine.state_pool import Purpose, SequenceState
from shoal.worker.engine.step import NO_STATE, Ints


class StepStates(NamedTuple):
    """As a `Step` has them."""

    sources: Ints
    targets: Ints


NO_STEP_STATES = StepStates(np.empty(0, np.int32), np.empty(0, np.int32))


class Recurrence:
    """For each step: `begin_step`, then `admit` and `pass_edges` for its sequences, then `end_step`."""

    def __init__(self, cache: KvCache) -> None:
        self._cache, self._pool, self._page_size = cache, cache.states, cache.page_size
        self._policy = SnapshotPolicy(cache.page_size)
        self._fallbacks: list[tuple[Feed, int]] = []  # with their edges; they get the slots that are left
        self._snapshots: dict[Sequence, list[tuple[int, int]]] = {}  # the step's: positions and slots

    def add(self, sequence: Sequence) -> None:
        prompt_tokens = self.cacheable_tokens(sequence, len(sequence.request.prompt) - 1)
        self._policy.add_waiting(sequence, prompt_tokens)

    def remove(self, sequence: Sequence) -> None:
        self._policy.remove_waiting(sequence)

    def cacheable_tokens(self, sequence: Sequence, with_pages_alone: int) -> int:
        """A snapshot is lent for one step only, so a sequence's first feed must have a certain row."""
        return max(0, with_pages_alone - (sequence.guidance is not None))

    def longest_hit(self, hashes: list[bytes]) -> int:
        """In pages: the longest prefix that has a snapshot. `hashes` is the longest hit among the pages."""
        for edge in range(len(hashes), 0, -1):
            # A windowed group may have the pages for a longer hit, and not for this one.
            if hashes[edge - 1] in self._pool and self._cache.longest_hit(hashes[:edge]) == edge:
                return edge
        return 0

    def awaits_snapshot(self, hashes: list[bytes]) -> bool:
        """Whether the best snapshot for a sequence with these pages can be read only after this step."""
        if not self._pool.being_written:
            return False
        hit = self.longest_hit(hashes[: self._cache.longest_hit(hashes)])
        return hit > 0 and hashes[hit - 1] in self._pool.being_written

    def admit(self, sequence: Sequence, hit: int, pages_found: int) -> bool:
        """Starts the sequence from the snapshot at edge `hit`. False if there is no slot for it yet."""
        source = self._pool.read(sequence.hashes[hit - 1], sequence.request.key) if hit else NO_STATE
        if (slot := self._pool.take()) is None:
            return False
        sequence.state = SequenceState(slot, hit * self._page_size, source, parting_edge=pages_found)
        self._policy.remove_waiting(sequence)
        return True

    def evict(self, sequence: Sequence) -> None:
        state, sequence.state = _state(sequence), None
        self._pool.release(state.slot)
        if state.spare != NO_STATE:
            self._pool.release(state.spare)
        if (edge := self._policy.prompt_edge(sequence)) in range(1, len(sequence.hashes) + 1):
            self._pool.refresh(sequence.hashes[edge - 1], Purpose.PROMPT)  # It aged while the answer grew.

    def begin_step(self, running: list[Sequence]) -> None:
        """Takes each sequence back to its last state. By now its guesses and masks have been judged."""
        self._pool.begin_step()
        self._fallbacks, self._snapshots = [], {}
        for sequence in running:
            state = _state(sequence)
            if state.spare != NO_STATE:
                if state.position < state.spare_position <= sequence.computed:
                    state.slot, state.spare, state.position = state.spare, state.slot, state.spare_position
                self._pool.release(state.spare)
                state.spare, state.spare_position = NO_STATE, 0
            sequence.computed, state.source = state.position, state.slot if state.position else NO_STATE

    def pass_edges(self, feed: Feed) -> None:
        """Plans the feed's snapshots. An edge at the end of the certain rows is left to the next feed."""
        state, size = _state(feed.sequence), self._page_size
        state.position = _certain_end(feed)
        first = feed.start + (state.source != state.slot)  # A new sequence has no state of its own to keep.
        for edge in range(-(-first // size), -(-state.position // size)):
            purpose = self._policy.purpose_at(feed.sequence, edge)
            if purpose is Purpose.FALLBACK:
                self._fallbacks.append((feed, edge))
            elif purpose is not None:
                self._snapshot(feed, edge, purpose)

    def borrow_spare(self, sequence: Sequence) -> bool:
        """Whether the sequence has a spare slot for this step."""
        state = _state(sequence)
        if state.spare == NO_STATE and (slot := self._pool.take_spare()) is not None:
            state.spare = slot
        return state.spare != NO_STATE

    def end_step(self, batch: Batch) -> StepStates:
        """For the step as it will run, with its guesses."""
        for feed, edge in self._fallbacks:
            self._snapshot(feed, edge, Purpose.FALLBACK)
        sources, targets, rows = [], np.full(batch.rows, NO_STATE, np.int32), 0
        for feed in batch.feeds:
            state, end = _state(feed.sequence), feed.start + len(feed.tokens)
            row_before = rows - feed.start - 1  # The state at position p comes after row `row_before + p`.
            sources.append(state.source)
            if state.position > feed.start:
                targets[row_before + state.position] = state.slot
            for position, slot in self._snapshots.get(feed.sequence, ()):
                targets[row_before + position] = slot
            # The spare stops at the next edge, or a run of right guesses would skip every edge's snapshot.
            furthest = min(end, state.position + -state.position % self._page_size)
            if furthest > state.position and self.borrow_spare(feed.sequence):
                targets[row_before + furthest], state.spare_position = state.spare, furthest
            rows += len(feed.tokens)
        if (
            batch.plain
        ):  # Each of these rows is certain and at no page's edge, so it only updates its own slot.
            states = list(map(_state, batch.plain.sequences))
            for state in states:
                state.position += 1
            sources += [state.source for state in states]
            targets[rows:] = [state.slot for state in states]
        return StepStates(np.array(sources, np.int32), targets)

    def _snapshot(self, feed: Feed, edge: int, purpose: Purpose) -> None:
        sequence, state, pool = feed.sequence, _state(feed.sequence), self._pool
        page_hash, position = sequence.hashes[edge - 1], edge * self._page_size
        if purpose is Purpose.ANSWER:
            self._retire_earlier_edges(sequence, edge)
        if pool.refresh(page_hash, purpose) or (slot := pool.take_for_snapshot(purpose)) is None:
            return
        if position == feed.start:  # The state is there already, so the sequence moves on to the new slot.
            state.slot, slot = slot, state.slot
        else:
            self._snapshots.setdefault(sequence, []).append((position, slot))
        pool.keep(slot, page_hash, purpose, sequence.request.key, written=position == feed.start)

    def _retire_earlier_edges(self, sequence: Sequence, edge: int) -> None:
        """An answer keeps its last two edges. A tool call's second attempt may start before the very last."""
        if edge - 2 > len(sequence.request.prompt) // self._page_size:
            self._pool.drop_fallback(sequence.hashes[edge - 3])
        if edge > 1:
            self._pool.demote_answer(sequence.hashes[edge - 2])


def _state(sequence: Sequence) -> SequenceState:
    assert sequence.state, "only a running sequence has a state"
    return sequence.state


def _certain_end(feed: Feed) -> int:
    """The position up to which the rows of a feed without guesses stand. A late mask takes back the last."""
    return feed.start + len(feed.tokens) - bool(feed.drawn and feed.sequence.guidance)
