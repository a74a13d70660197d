"""The steps that a trial runs: a long prompt, a short prompt among decoding sequences, and decoding."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from shoal.checkpoint.tensors import Tensor
from shoal.common.page_hashes import PAGE_SIZE
from shoal.models.spec import ModelSpec
from shoal.worker.engine.step import NO_ADAPTER, NO_STATE, Draw, Ints, PageTables, Sampling, Step
from shoal.worker.kernels.backend import Executor
from shoal.worker.runner.device import Device

MOST_ROWS = 128  # in a step
SEQUENCES = 3
_LOGIT_INTERVAL, _LOGITS_AT_END = 16, 7
# The rows that each sequence feeds in each step. A run of over 32 takes attention's wide tiles.
_STEPS = (*[(MOST_ROWS, 0, 0)] * 4, (100, 3, 0), (1, 1, 40), (1, 1, 1), (3, 1, 0), (1, 1, 1), (1, 0, 0))
_BRIEF_STEPS = ((36, 3, 0), (1, 1, 6), (1, 1, 1))
_WHOLE_STEPS = ((41, 0, 3), (0, MOST_ROWS, 0))  # for an encoder, which feeds each sequence once
_BRIEF_WHOLE_STEPS = ((36, 0, 3), (0, 9, 0))
_ADAPTER_SLOTS = np.array([1, NO_ADAPTER, 0], np.int32)  # by sequence

Place = tuple[int, int]  # a sequence, and a position in it


@dataclass(frozen=True)
class TrialWorkload:
    spec: ModelSpec
    steps: Sequence[Sequence[int]]  # how many rows each sequence feeds in each step
    whole_model: bool  # If so, only some rows have logits, and draws feed the next step, as in serving.
    adapted: bool = False

    @classmethod
    def mixed(cls, spec: ModelSpec, whole_model: bool, brief: bool) -> Self:
        """A `brief` workload is for the slow interpreter. It has too few keys for attention to split many."""
        if spec.feeds_whole_sequences:
            return cls(spec, _BRIEF_WHOLE_STEPS if brief else _WHOLE_STEPS, whole_model)
        steps = _BRIEF_STEPS if brief else _STEPS
        return cls(
            spec, [[count + -count % spec.block_size for count in each] for each in steps], whole_model
        )

    def one_by_one(self, chunk: int = 28) -> Self:
        """The same sequences in another batching: each by itself, and cut elsewhere."""
        chunk = MOST_ROWS if self.spec.feeds_whole_sequences else chunk
        steps = [
            [min(chunk, len(tokens) - start) * (each == number) for each in range(SEQUENCES)]
            for number, tokens in enumerate(self.tokens)
            for start in range(0, len(tokens), chunk)
        ]
        return replace(self, steps=steps)

    @cached_property
    def tokens(self) -> list[Ints]:
        """Of each sequence."""
        rng = np.random.default_rng(0)
        return [
            rng.integers(self.spec.vocab_size, size=each, dtype=np.int32) for each in np.sum(self.steps, 0)
        ]

    @property
    def page_counts(self) -> list[int]:
        return [self._pages.size + 1] * len(self.spec.windows)

    @property
    def state_count(self) -> int:
        return SEQUENCES if self.spec.recurrent else 0

    @property
    def logit_places(self) -> list[Place]:
        """What each row of `run`'s result is for, whatever the batching."""
        every = [(number, at) for number, tokens in enumerate(self.tokens) for at in range(len(tokens))]
        return [each for each in every if self._has_logits(each)]

    def run(self, executor: Executor | Device) -> Tensor:
        logits: dict[Place, Tensor] = {}
        drawn: dict[Place, int] = {}  # the tokens that the last step drew, each with its draw's number
        for places in self._rows_of_steps():
            step = self._step(places, drawn)
            executor.forward(step)
            wanted = [places[row] for row in step.logit_rows]
            logits.update(zip(wanted, executor.logits(), strict=True))
            if self.whole_model and not self.spec.pooling:
                drawn = {(number, at + 1): draw for draw, (number, at) in enumerate(wanted)}
                given = [int(self.tokens[number].take(at, mode="wrap")) for number, at in drawn]
                executor.sample([Draw(Sampling(), given=each) for each in given])()
        return np.array([logits[each] for each in self.logit_places])

    @cached_property
    def _pages(self) -> Ints:
        """Each sequence's, in no order. Page 0 is left out, since padding rows may write to it."""
        most = -(-max(map(len, self.tokens)) // PAGE_SIZE)
        return 1 + np.random.default_rng(0).permutation(SEQUENCES * most).astype(np.int32).reshape(-1, most)

    def _has_logits(self, place: Place) -> bool:
        number, at = place
        if self.spec.pooling:
            return at == 0
        is_late = at >= len(self.tokens[number]) - _LOGITS_AT_END // (1 + number)
        return not self.whole_model or at % _LOGIT_INTERVAL == 0 or is_late

    def _rows_of_steps(self) -> Iterator[list[Place]]:
        for ends, counts in zip(np.cumsum(self.steps, 0).tolist(), self.steps, strict=True):
            yield [
                (each, at) for each in range(SEQUENCES) for at in range(ends[each] - counts[each], ends[each])
            ]

    def _step(self, places: Sequence[Place], drawn: Mapping[Place, int]) -> Step:
        """A sequence keeps its state in the slot of its own number."""
        sequences, positions = np.array(places, np.int32).T.copy()
        running, firsts = np.unique(sequences, return_index=True)
        starts, groups = np.append(firsts, len(places)).astype(np.int32), len(self.spec.windows)
        tokens = [-1 - drawn[each] if each in drawn else self.tokens[each[0]][each[1]] for each in places]
        slots = self._pages[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        step = Step(
            tokens=np.array(tokens, np.int32),
            positions=positions,
            slots=np.tile(slots, (groups, 1)),
            starts=starts,
            page_tables=PageTables.whole(np.tile(self._pages[running], (groups, 1, 1))),
            logit_rows=np.flatnonzero(list(map(self._has_logits, places))).astype(np.int32),
        )
        if self.spec.token_types:
            step = replace(step, token_types=(positions > 1 + 9 * sequences).astype(np.int32))
        if self.adapted:
            step = replace(step, adapter_slots=_ADAPTER_SLOTS[running])
        if not self.state_count:
            return step
        targets = np.full(len(places), NO_STATE, np.int32)
        targets[starts[1:] - 1] = running
        sources = np.where(positions[firsts] > 0, running, NO_STATE).astype(np.int32)
        return replace(step, state_sources=sources, state_targets=targets)
