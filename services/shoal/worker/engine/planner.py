"""Decides what each step computes.

There is no prefill phase and no decode phase. Sequences are visited by priority and then by arrival,
and each spends the step's token budget on the gap between the tokens it knows and those computed.

A device runs steps in the order of their launch, so a page that an earlier step still uses may
already be given to a later one.
"""

import bisect
import math
import time
from collections.abc import Collection
from operator import attrgetter

from shoal.worker.engine.adapter_slots import AdapterAssignment
from shoal.worker.engine.batch import NO_INTS, Batch
from shoal.worker.engine.decoding import Decoding, Feed, count_rows
from shoal.worker.engine.kv_cache import KvCache
from shoal.worker.engine.pacing import StepPacer
from shoal.worker.engine.plain_decodes import PlainDecodes
from shoal.worker.engine.recurrence import NO_STEP_STATES, Recurrence
from shoal.worker.engine.sequence import NOT_PLAIN, Sequence
from shoal.worker.engine.step import Runner, Step

# Scoring a prompt takes a whole row of logits for each token, so a step does only this many.
MAX_SCORED_ROWS = 256

_THROTTLED_SHARE = 1 / 8  # of the slots
_RANK = attrgetter("rank")


class Planner:
    def __init__(
        self,
        cache: KvCache,
        decoding: Decoding,
        max_running: int,
        max_step_tokens: int,
        adapter_slots: int = 0,
    ) -> None:
        self.use_cache(cache)
        self.adapters = AdapterAssignment(adapter_slots)
        self.max_running = max_running
        self.max_step_tokens = max_step_tokens
        self.sequences: list[Sequence] = []  # by rank
        self.running: list[Sequence] = []  # the sequences that hold pages, by rank
        self.preemptions = 0
        self._held_back: set[Sequence] = set()  # throttled, and not in `sequences`, so they take no room
        self._decoding = decoding

    def use_cache(self, cache: KvCache) -> None:
        """No sequence may be running."""
        self.cache, self.plain = cache, PlainDecodes(cache)
        self.recurrence = Recurrence(cache) if cache.states.slot_count else None

    def forget_prefixes(self) -> int:
        """Empties the prefix cache, and the draft model's. Returns how many tokens the first had."""
        if draft := self._decoding.draft:
            draft.forget()
        return self.cache.forget()

    @property
    def slots(self) -> int:
        """Every running sequence needs its rows in every step, and on a hybrid model a slot of state."""
        slots = min(self.max_running, max(1, self.max_step_tokens // self._decoding.min_rows))
        return min(slots, self.cache.states.most_running) if self.recurrence else slots

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.sequences, sequence, key=_RANK)
        sequence.plain_lengths = self._decoding.plain_lengths(sequence)
        if self.recurrence:
            self.recurrence.add(sequence)
        if sequence.request.adapter:
            self.adapters.is_stale = True

    def remove(self, sequence: Sequence) -> None:
        if self.recurrence:
            self.recurrence.remove(sequence)
        if sequence in self._held_back:
            self._held_back.remove(sequence)
            return
        self._take_out(sequence)
        if sequence.running:
            self._evict(sequence)

    @property
    def throttled_slots(self) -> int:
        return max(1, int(self.slots * _THROTTLED_SHARE))

    def throttle(self, siblings: list[Sequence]) -> None:
        """Lets only the first few of a request's sequences take up room. The others follow as those end."""
        most = self.throttled_slots
        for sequence in self._held_back.intersection(siblings[:most]):
            self._held_back.remove(sequence)
            self.add(sequence)
        for sequence in siblings[most:]:
            if sequence not in self._held_back:
                if sequence.running:
                    self._preempt(sequence)
                self._take_out(sequence)
                self._held_back.add(sequence)

    def preempt_beyond(self, count: int) -> None:
        while len(self.running) > count:
            self._preempt_last()

    def plan(self, runner: Runner, pacer: StepPacer, awaiting_masks: Collection[Sequence]) -> Batch | None:
        """Sequences that await masks keep their pages and their slots, and delay no other sequence.

        Nor do those that await a slot for their adapter.
        """
        self.preempt_beyond(self.slots)
        if self.adapters.is_stale:
            self.adapters.assign(self.sequences, self._preempt)
        if recurrence := self.recurrence:
            recurrence.begin_step(self.running)
        plain, wants_feeds = self.plain, self._decoding.wants_feeds(self.running, runner)
        if wants_feeds:
            plain.clear()
        grown = self._grow_plain_decodes() if plain.sequences else []
        if self.cache.slides:
            for sequence in self.running:
                if sequence.plain_row == NOT_PLAIN:
                    self.cache.slide(sequence.tables, sequence.computed)
        feeds: list[Feed] = []
        least = self._decoding.min_rows
        budget, draws, scored = max(self.max_step_tokens, least), 0, 0
        if any(each.made for each in self.running):
            budget = min(budget, max(pacer.rows, 2 * least * len(self.running)))
        visited = 0  # running sequences with a feed so far; `least` rows are kept back for each of the others
        admitting = True  # until a sequence gets less than it wants, since no new one may overtake it
        deferred = 0  # sequences that start in the next step, from a snapshot that this one writes
        present = (
            [each for each in self.sequences if each not in awaiting_masks]
            if awaiting_masks
            else self.sequences
        )
        for sequence in self._decoding.eligible(present):
            if sequence.plain_row != NOT_PLAIN or sequence in self.adapters.waiting:
                continue
            if not admitting and visited + len(plain.sequences) >= len(self.running):
                break
            if budget - len(plain.sequences) < least and not self._take_row_from_last(sequence):
                break
            if not wants_feeds and plain.suits(sequence):
                plain.add(sequence)
                continue
            if not sequence.running:
                has_rows = budget // least > len(self.running) - visited or self._outranks_last(sequence)
                fits = not feeds or self._decoding.rows_to_feed(sequence, budget) <= budget
                admitting = admitting and has_rows and fits
                if deferred and len(self.running) + deferred >= self.slots:
                    admitting = False  # The slots that are left belong to the deferred sequences.
                if admitting and recurrence and recurrence.awaits_snapshot(self._cacheable_hashes(sequence)):
                    deferred += 1
                    continue
                admitting = admitting and self._admit(sequence)
                if not admitting:
                    continue
            visited += 1
            offered = budget - least * (len(self.running) - visited)
            if sequence.unscored < len(sequence.request.prompt):
                offered = min(offered, MAX_SCORED_ROWS - scored)
            rows = self._decoding.rows_to_feed(sequence, max(least, offered))
            if rows > least:  # In a windowed group, a prompt's chunk is cut to the pages that are spare.
                reach = self.cache.reach(sequence.tables, len(self.running)) - sequence.computed
                rows = self._decoding.rows_to_feed(sequence, max(least, min(rows, reach)))
            if not self._grow(sequence, sequence.computed + rows):
                rows = 0
            admitting = admitting and rows == self._decoding.pending_rows(sequence)
            if rows:
                feeds.append(feed := self._decoding.feed(sequence, rows, draws))
                sequence.share_pages(self.cache, final_tokens := self._decoding.final_tokens(feed))
                if recurrence and final_tokens:  # A sequence that shares no page keeps no snapshot.
                    recurrence.pass_edges(feed)
                budget -= rows
                scored += len(feed.scored)
                draws += len(feed.scored) + len(feed.drawn)
        for sequence in grown:
            if sequence.plain_row != NOT_PLAIN:  # One that was preempted since will not fill its page.
                sequence.share_pages(self.cache, sequence.known)
        if not (feeds or plain.sequences):
            return None
        return Batch(self._with_guesses(feeds, budget - len(plain.sequences), runner), plain)

    def step(self, batch: Batch) -> Step:
        """For the batch that was planned last."""
        states = self.recurrence.end_step(batch) if self.recurrence else NO_STEP_STATES
        return batch.step(self.cache, *states, batch.adapter_slots() if self.adapters.pins else NO_INTS)

    def _take_out(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)
        if sequence.request.adapter:
            self.adapters.remove(sequence)

    def _grow_plain_decodes(self) -> list[Sequence]:
        """Gives those at a page event. One that might preempt another, or keep a snapshot, gets a feed."""
        plain, cache, grown = self.plain, self.cache, []
        plain.drop_ending()
        has_room = all(pool.available > len(self.running) for pool in cache.pools)
        for sequence in plain.at_page_events():
            if self.recurrence or not has_room:
                plain.remove(sequence)
                continue
            if cache.slides:
                cache.slide(sequence.tables, sequence.computed)
            cache.grow(sequence.tables, sequence.computed + 1)
            grown.append(sequence)
        if grown:
            plain.note_pages(grown)
        return grown

    def _take_row_from_last(self, sequence: Sequence) -> bool:
        """Plain decodes have their rows in advance, so a higher priority may have to take one back."""
        if not self._outranks_last(sequence) or self.running[-1].plain_row == NOT_PLAIN:
            return False
        self.plain.remove(self.running[-1])
        return True

    def _with_guesses(self, feeds: list[Feed], budget: int, runner: Runner) -> list[Feed]:
        recurrence, rows = self.recurrence, count_rows(feeds) + len(self.plain.sequences)
        rows_are_cheap = bool(recurrence) and runner.step_times.row_price(rows, rows) < 0.5

        def grant_rows(feed: Feed, wanted: int) -> int:
            """Rows that the plan left over, on pages that no running sequence is about to need."""
            nonlocal budget
            if recurrence and not (recurrence.borrow_spare(feed.sequence) or rows_are_cheap):
                return 0  # Without a spare slot each right guess is computed twice, which would not pay.
            end = feed.start + len(feed.tokens)
            spare = max(
                0, min(wanted, budget, self.cache.reach(feed.sequence.tables, len(self.running)) - end)
            )
            self._grow(feed.sequence, end + spare)
            budget -= spare
            return spare

        return self._decoding.add_guesses(feeds, rows, runner, grant_rows)

    def _admit(self, sequence: Sequence) -> bool:
        """Gives the sequence its first pages, at the cost of sequences of a lower priority."""
        lower = self.running[bisect.bisect(self.running, (sequence.rank[0], math.inf), key=_RANK) :]
        if len(self.running) - len(lower) >= self.slots:
            return False
        hashes = self._cacheable_hashes(sequence)
        hit = pages_found = self.cache.longest_hit(hashes)
        if self.recurrence:
            hit = self.recurrence.longest_hit(hashes[:pages_found])
        claims = self.cache.claims(hashes[:hit], self._decoding.pending_rows(sequence))
        # A page is kept back for each running sequence, or its next tokens would push this one out.
        for group, shortfall in enumerate(self.cache.shortfalls(claims, len(self.running))):
            if shortfall > sum(len(each.tables[group].held) + 1 for each in lower):
                return False
        while max(self.cache.shortfalls(claims, len(self.running))) > 0 or len(self.running) >= self.slots:
            if not self._outranks_last(sequence):
                return False
            self._preempt_last()
        if self.recurrence and not self.recurrence.admit(sequence, hit, pages_found):
            return False
        sequence.tables = self.cache.allocate(claims)
        sequence.computed, sequence.shared = hit * self.cache.page_size, hit
        sequence.running = True
        if sequence.request.adapter:
            self.adapters.pin(sequence)
        bisect.insort(self.running, sequence, key=_RANK)
        if sequence.admitted_at is None:
            sequence.admitted_at, sequence.cached_tokens = time.monotonic(), sequence.computed
        return True

    def _outranks_last(self, sequence: Sequence) -> bool:
        return bool(self.running) and self.running[-1].request.priority < sequence.request.priority

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        """Preempts later sequences if pages are short. The last running sequence waits instead."""
        while not self.cache.grow(sequence.tables, tokens):
            if self.running[-1] is sequence:
                return False
            self._preempt_last()
        return True

    def _cacheable_hashes(self, sequence: Sequence) -> list[bytes]:
        """Of the pages that the sequence may take from the prefix cache."""
        tokens = self._decoding.cacheable_tokens(sequence)
        if self.recurrence:
            tokens = self.recurrence.cacheable_tokens(sequence, tokens)
        return sequence.page_hashes(tokens, self.cache.page_size)

    def _preempt_last(self) -> None:
        self._preempt(self.running[-1])

    def _preempt(self, sequence: Sequence) -> None:
        self._evict(sequence)
        sequence.unreported_preemptions += 1
        self.preemptions += 1

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if sequence.plain_row != NOT_PLAIN:
            self.plain.remove(sequence)
        self.cache.release(sequence.tables)
        if self.recurrence:
            self.recurrence.evict(sequence)
        if sequence.request.adapter:
            self.adapters.unpin(sequence)
        sequence.running, sequence.tables, sequence.computed = False, [], 0
        sequence.decoding_state = None
        if draft := self._decoding.draft:
            draft.release(sequence)
