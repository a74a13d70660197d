"""Runs a draft model over its own copies of sequences, with a KV cache of its own."""

import math
from array import array
from dataclasses import replace
from typing import Protocol

import numpy as np

from shoal.worker.engine.batch import NO_INTS, Batch
from shoal.worker.engine.decoding import DrawResult, Feed, NextToken
from shoal.worker.engine.kv_cache import CacheGroup, KvCache
from shoal.worker.engine.plain_decodes import PlainDecodes
from shoal.worker.engine.recurrence import NO_STEP_STATES, StepStates
from shoal.worker.engine.sequence import Sequence
from shoal.worker.engine.step import NO_STATE, NO_TOKEN, Runner

_NEXT_TOKEN = NextToken()
_STATES_PER_SEQUENCE = 2


class DraftRunner(Runner, Protocol):
    vocab_size: int
    context_length: int
    cache_groups: tuple[CacheGroup, ...]
    state_count: int
    max_running: int
    max_step_tokens: int


class DraftSequence(Sequence):
    """A served sequence's confirmed tokens, and then the draft's guesses.

    It keeps the request's seed and sampling, so that both models draw with the same noise. It has no grammar
    and no adapter.
    """

    def __init__(self, served: Sequence, vocab_size: int) -> None:
        # Two models of one vocabulary may pad it to different sizes.
        self._vocab_size, request = vocab_size, served.request
        bias = tuple((token, value) for token, value in request.sampling.logit_bias if token < vocab_size)
        own_request = replace(
            request,
            prompt=self._in_vocabulary(request.prompt),
            sampling=replace(request.sampling, logit_bias=bias),
            stop_ids=tuple(token for token in request.stop_ids if token < vocab_size),
            scoring=None,
        )
        super().__init__(own_request, served.completion)
        self.confirmed = len(self.tokens)
        # With recurrent layers: a slot for the state after confirmed tokens, and one for that after guesses.
        self.state_slots: list[int] = []

    def follow(self, tokens: "array[int]", known: int) -> list[bool]:
        """Takes in the served sequence's new tokens. Says whether each guess was right, up to a wrong one."""
        new, outcomes = tokens[self.confirmed : known], []
        for guess, token in zip(self.tokens[self.confirmed :], new, strict=False):
            outcomes.append(guess == token)
            if guess != token:
                break
        # A right guess's K and V stand, but a state cannot be cut back. The last token is fed for its logits.
        reusable = 0 if self.state_slots else max(0, min(sum(outcomes), len(new) - 1))
        self.computed = min(self.computed, self.confirmed + reusable)
        self.tokens[self.confirmed :] = self._in_vocabulary(new)
        self.confirmed = len(self.tokens)
        return outcomes

    def _in_vocabulary(self, tokens: "array[int]") -> "array[int]":
        if max(tokens, default=0) < self._vocab_size:
            return tokens
        return array("i", [token if token < self._vocab_size else 0 for token in tokens])


class DraftPasses:
    """No sequence is preempted here. One that finds no room gets no guesses."""

    def __init__(self, runner: DraftRunner) -> None:
        self.runner = runner
        self.cache = KvCache(runner.cache_groups, runner.state_count)
        self._no_plain_decodes = PlainDecodes(self.cache)
        self._holders = 0  # sequences that have pages

    def backlog(self, sequence: DraftSequence) -> int:
        """The rows that the sequence must feed before it can draw."""
        if sequence.tables:
            return len(sequence.tokens) - sequence.computed
        return len(sequence.tokens) - len(self._cached_hashes(sequence)) * self.cache.page_size

    def has_room_for(self, sequence: DraftSequence) -> bool:
        if sequence.tables:
            return True
        cache, states = self.cache, self.cache.states
        claims = cache.claims(self._cached_hashes(sequence), len(sequence.tokens))
        return (
            self._holders < self.runner.max_running
            and max(cache.shortfalls(claims, kept_back=self._holders + 1)) <= 0
            and (not states.slot_count or states.slot_count - states.held >= _STATES_PER_SEQUENCE)
        )

    def run(self, sequences: list[DraftSequence]) -> tuple[int, dict[DraftSequence, DrawResult]]:
        """One pass. Returns its rows, and the guess of each sequence that it brought up to date."""
        feeds: dict[DraftSequence, Feed] = {}
        rows = 0
        for sequence in sorted(sequences, key=lambda each: len(each.tokens) - each.computed):
            if rows < self.runner.max_step_tokens and (feed := self._feed(sequence, rows)):
                feeds[sequence] = feed
                rows += len(feed.tokens)
        self.cache.take_changes(everything=False)  # Nobody routes by these, and they would pile up.
        if not feeds:
            return 0, {}
        batch = Batch(list(feeds.values()), self._no_plain_decodes)
        self.runner.forward(batch.step(self.cache, *self._state_slots(feeds, rows), NO_INTS))
        draws = [
            draw._replace(wants_confidence=True)
            for feed in batch.feeds
            for draw in _NEXT_TOKEN.draws(feed, [])
        ]
        drawn, guesses = self.runner.sample(draws)(), {}
        for number, sequence in enumerate(each for each, feed in feeds.items() if feed.drawn):
            token, confidence = drawn.tokens[number], drawn.confidences[number]
            if token == NO_TOKEN or not math.isfinite(confidence):
                token, confidence = 0, 0.0  # As a guess like any other, it teaches that the draft is broken.
            sequence.tokens[-1], guesses[sequence] = token, DrawResult(token, None, confidence)
        return rows, guesses

    def release(self, sequence: DraftSequence) -> None:
        if not sequence.tables:
            return
        self.cache.release(sequence.tables)
        for slot in sequence.state_slots:
            self.cache.states.release(slot)
        sequence.tables, sequence.state_slots, sequence.computed = [], [], 0
        self._holders -= 1

    def _feed(self, sequence: DraftSequence, rows_taken: int) -> Feed | None:
        cache = self.cache
        if not (sequence.tables or self._admit(sequence)):
            return None
        if cache.slides:  # A wrong guess will take the sequence back to its confirmed tokens.
            cache.slide(sequence.tables, min(sequence.computed, sequence.confirmed))
        end = min(len(sequence.tokens), cache.reach(sequence.tables, kept_back=0))
        if end <= sequence.computed:
            self.release(sequence)  # Otherwise a full cache could stall every sequence in it.
            return None
        rows = min(end - sequence.computed, self.runner.max_step_tokens - rows_taken)
        cache.grow(sequence.tables, sequence.computed + rows)
        feed = _NEXT_TOKEN.feed(sequence, rows, first_draw=0)
        if not sequence.state_slots:  # Without snapshots of the state, no other sequence could use the pages.
            sequence.share_pages(cache, min(sequence.computed, sequence.confirmed))
        return feed

    def _admit(self, sequence: DraftSequence) -> bool:
        if not self.has_room_for(sequence):
            return False
        cache, hashes = self.cache, self._cached_hashes(sequence)
        if cache.states.slot_count:
            slots = (cache.states.take_spare() for _ in range(_STATES_PER_SEQUENCE))
            sequence.state_slots = [slot for slot in slots if slot is not None]
        sequence.tables = cache.allocate(cache.claims(hashes, len(sequence.tokens)))
        sequence.computed, sequence.shared = len(hashes) * cache.page_size, len(hashes)
        self._holders += 1
        return True

    def _cached_hashes(self, sequence: DraftSequence) -> list[bytes]:
        """Of the sequence's longest prefix in the cache. A draft with recurrent layers caches none."""
        hashes = sequence.page_hashes(sequence.confirmed - 1, self.cache.page_size)
        return hashes[: self.cache.longest_hit(hashes)]

    def _state_slots(self, feeds: dict[DraftSequence, Feed], rows: int) -> StepStates:
        if not self.cache.states.slot_count:
            return NO_STEP_STATES
        sources, targets, last_row = [], np.full(rows, NO_STATE, np.int32), -1
        for sequence, feed in feeds.items():
            confirmed_slot, guessed_slot = sequence.state_slots
            source = confirmed_slot if feed.start <= sequence.confirmed else guessed_slot
            sources.append(source if feed.start else NO_STATE)
            last_row += len(feed.tokens)
            targets[last_row] = confirmed_slot if sequence.computed <= sequence.confirmed else guessed_slot
        return StepStates(np.array(sources, np.int32), targets)
