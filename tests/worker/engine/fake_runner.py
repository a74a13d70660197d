"""A model that can be checked by hand: the next token depends on a hash of all that attention would read."""

import random
import zlib
from array import array
from collections import Counter

import numpy as np

from shoal.common.page_hashes import salt_for
from shoal.worker.engine.decoding import NextToken
from shoal.worker.engine.kv_cache import CacheGroup, KvCache
from shoal.worker.engine.loop import Engine
from shoal.worker.engine.planner import Planner
from shoal.worker.engine.sequence import Request, Sequence
from shoal.worker.engine.step import NO_ADAPTER, NO_STATE, NO_TOKEN, Drawn, Score
from shoal.worker.engine.step_times import StepTimes
from shoal.worker.kernels.page_tables import HostPageTables

PAGE = 4
CONTEXT = 1 << 20
VOCABULARY = 23
POISON = 99  # Makes the logits useless.
# An adapter is a number from 1 on. It marks what its rows store, and adds itself to the completion's index.
ADAPTER_MARK = 256


def state_of(tokens):
    state = 0
    for token in tokens:
        state = zlib.crc32(bytes([token]), state)
    return state


def next_token(context, completion):
    """It often repeats itself, so that guesses are right and wrong by turns."""
    state = state_of(context)
    return context[-3] if state % 7 and len(context) > 3 else (state // 7 + completion) % VOCABULARY


def proposal(state, completion, position, block_pass):
    """For a diffusion model: a token, and a confidence below 0.999."""
    bits = random.Random(f"{state} {completion} {position} {block_pass}")
    return bits.randrange(VOCABULARY), bits.uniform(0.001, 0.999)


def expected(prompt, count, completion=0, stop_ids=()):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and (len(tokens) == len(prompt) or tokens[-1] not in stop_ids):
        tokens.append(next_token(tokens, completion))
    return tokens[len(prompt) :]


class FakeRunner:
    """Keeps tokens where a model keeps K and V, so a wrong page gives a wrong answer."""

    def __init__(self, groups, overlaps, block_size, cheap_rows, state_count):
        self.overlaps, self._block_size, self.cheap_rows = overlaps, block_size, cheap_rows
        self.step_times = StepTimes.linear(cheap_rows)
        self._groups, self._caches = groups, [np.full(each.page_count * PAGE, POISON) for each in groups]
        self._states = [[POISON]] * state_count  # Each holds the tokens that it has taken in.
        self.rows, self.state_writes, self.moves = [], 0, 0
        self.adapters = {NO_ADAPTER: 0}  # by slot
        self._drawn, self._kept_tables = [], HostPageTables(len(groups), PAGE)

    def forward(self, step):
        self.rows.append(len(step.tokens))
        self._tables = self._kept_tables.update(step)
        tokens = [token if token >= 0 else self._drawn[-1 - token] for token in step.tokens]
        assert not len(step.adapter_slots) or max(step.adapter_slots) != NO_ADAPTER
        own = [self.adapters[slot] for slot in step.adapter_slots] or 0 * step.starts[1:]
        adapters = np.repeat(own, np.diff(step.starts))
        tokens = (tokens + ADAPTER_MARK * adapters).tolist()
        for cache, slots in zip(self._caches, step.slots, strict=True):
            assert len(set(slots)) == len(slots)
            cache[slots] = tokens
        self._adapters = adapters[step.logit_rows].tolist()
        self._contexts = [
            [token - ADAPTER_MARK * adapter for token in self._read(step, row, 0)]
            for row, adapter in zip(step.logit_rows, self._adapters, strict=True)
        ]
        for context in self._contexts:
            assert 0 <= min(context) <= max(context) < ADAPTER_MARK, "a row read another adapter's pages"
        for group in range(1, len(self._groups)):
            for row in range(len(tokens)):
                assert self._read(step, row, group) == self._read(step, row, 0)[-self._groups[group].window :]
        if self._states:
            self._recur(step, tokens)
        else:
            assert len(step.state_sources) == len(step.state_targets) == 0

    def _recur(self, step, tokens):
        """Each sequence must start from the state of just the tokens that its pages hold."""
        owners = np.searchsorted(step.starts, range(len(tokens)), "right") - 1
        written = [(slot, owners[row]) for row, slot in enumerate(step.state_targets) if slot != NO_STATE]
        writers = dict(written)
        assert len(writers) == len(written), "a slot is written twice"
        self.state_writes += len(written)
        for number, source in enumerate(step.state_sources):
            assert writers.get(source, number) == number, "a slot is read while another sequence writes it"
            self.moves += source != NO_STATE and source not in writers
            state, rows = [] if source == NO_STATE else self._states[source], step.starts[number : number + 2]
            for row in range(*rows):
                state = [*state, tokens[row]]
                if (target := step.state_targets[row]) != NO_STATE:
                    self._states[target] = state
            assert state == self._read(step, rows[1] - 1, 0)

    def _read(self, step, row, group):
        pages = self._tables[group, np.searchsorted(step.starts, row, "right") - 1]
        end = (step.positions[row] // self._block_size + 1) * self._block_size
        seen = np.arange(max(0, end - self._groups[group].window), end)
        return self._caches[group][pages[seen // PAGE] * PAGE + seen % PAGE].tolist()

    def sample(self, draws):
        tokens, scores, confidences = [], {}, []
        for number, (draw, context) in enumerate(zip(draws, self._contexts, strict=True)):
            state, completion = state_of(context), draw.completion + self._adapters[number]
            token = draw.given if draw.given != NO_TOKEN else next_token(context, completion)
            if draw.wants_confidence:
                token, confidence = proposal(state, completion, draw.position, draw.block_pass)
                confidences.append(confidence)
            if draw.allowed is not None:
                token = int(draw.allowed[0]).bit_length() - 1  # NO_TOKEN if none is allowed
            tokens.append(NO_TOKEN if POISON in context else token)
            if draw.scoring:
                scores[number] = Score(state, [], [])
        self._drawn = [max(0, token) for token in tokens]
        return lambda: Drawn(tokens, scores, confidences)


class Bench:
    """An engine with its outputs gathered by (key, completion)."""

    def __init__(
        self,
        pages=64,
        max_running=8,
        max_step_tokens=32,
        overlaps=False,
        decoding=None,
        block_size=1,
        cheap_rows=64,
        stream_delay=0,
        windows=(),
        states=0,
        adapter_slots=0,
    ):
        """`windows` adds cache groups, each as its window and its pages. `states` makes a hybrid."""
        groups = [CacheGroup(PAGE, CONTEXT, *each) for each in ((CONTEXT, pages), *windows)]
        self.runner = FakeRunner(groups, overlaps, block_size, cheap_rows, states)
        self.cache = KvCache(groups, states)
        decoding = decoding or NextToken()
        self.draft = decoding.draft
        self.planner = Planner(self.cache, decoding, max_running, max_step_tokens, adapter_slots)
        self.adapters, self.claims = self.planner.adapters, []
        self.adapters.on_claim = self.claims.append
        self.engine = Engine(self.runner, self.planner, decoding, stream_delay)
        self.wakes = 0
        self.engine.wake = lambda: setattr(self, "wakes", self.wakes + 1)
        self.outputs = {}
        self.finished = []
        self._keys = 0

    def add(self, prompt, max_tokens, n=1, output=(), sequence=None, adapter=0, **fields):
        self._keys += 1
        if adapter:
            fields |= {"adapter": str(adapter), "salt": salt_for("", str(adapter))}
        request = Request(self._keys, array("i", prompt), max_tokens, **{"arrival": self._keys, **fields})
        for completion in range(n):
            self.engine.add(Sequence(request, completion, output, **(sequence or {})))
        return request.key

    def turn(self):
        def publish(outputs, load):
            self.load = load
            for output in outputs:
                self.outputs.setdefault((output.key, output.completion), []).append(output)
                if output.finish:
                    self.finished.append(output.key)

        return self.engine.run_once(publish)

    def fill_slots(self):
        """Reads every adapter that the engine has asked for. False if it has asked for none."""
        asked = bool(self.claims)
        while self.claims:
            if (slot := self.adapters.claimed.get(adapter := self.claims.pop())) is not None:
                self.runner.adapters[slot] = int(adapter)
                self.adapters.fill(adapter)
        return asked

    def run(self):
        for _ in range(20_000):
            if not (self.turn() | self.fill_slots()):
                assert not self.planner.sequences, "the engine is stuck"
                self.audit_pages()
                return
        raise AssertionError("the engine never finishes")

    def audit_pages(self):
        """Every page and state slot is either available or held by a running sequence."""
        for group, pool in enumerate(self.cache.pools):
            held = {page for sequence in self.planner.running for page in sequence.tables[group].held}
            assert len(held) + pool.available == pool.page_count, "a page leaked"
        states = [sequence.state for sequence in self.planner.running if sequence.state]
        slots = [slot for state in states for slot in (state.slot, state.spare) if slot != NO_STATE]
        assert len(set(slots)) == len(slots) == self.cache.states.held, "a state slot leaked"
        pins = Counter(each.request.adapter for each in self.planner.running if each.request.adapter)
        assert pins == self.adapters.pins, "an adapter's slot leaked"
        if self.draft and not self.planner.running:
            cache = self.draft.passes.cache
            assert cache.used_tokens == cache.states.held == 0, "the draft model kept a page or a slot"

    def tokens(self, key, completion=0):
        return [token for output in self.outputs.get((key, completion), ()) for token in output.tokens]

    def cached(self, key):
        return next(output.prefill.cached_tokens for output in self.outputs[key, 0] if output.prefill)
