"""Hands a step to the kernels: Python copies it into one array, and a program's first operation unpacks it.

Each step has just flushed the processor's caches, which makes every numpy call slow enough to show in a small
model's speed. Kernels trust their indices, so this is also where a faulty step stops.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.common.page_hashes import PAGE_SIZE
from shoal.worker.engine.step import NO_ADAPTER, NO_STATE, Step
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.structs import Ints
from shoal.worker.kernels.cpu.native.vectors import Pointer
from shoal.worker.kernels.cpu.operations.operation import CpuOperation, RowSet

# The fault, then the counts of rows, sequences, pages per sequence, logit rows, adapter slots and types.
_HEADER = 7
_FAULTS = (
    None,
    "starts that do not ascend from 0 to its number of rows",
    "a token outside the vocabulary",
    "a slot outside the cache",
    "a page outside the cache",
    "a position outside its page table or the context",
    "a sequence whose positions are not consecutive",
    "logit rows that do not ascend within its rows",
    "a sequence whose rows end in mid-block",
    "a state slot outside the cache",
    "an adapter slot that the executor lacks",
    "a token type that the model lacks",
)
_STARTS, _TOKEN, _SLOT, _PAGE, _POSITION, _GAP, _LOGIT_ROW, _MID_BLOCK, _STATE, _ADAPTER, _TOKEN_TYPE = range(
    1, len(_FAULTS)
)


def inbox_size(step: Step, page_tables: NDArray[np.int32]) -> int:
    """The step, and then a last key, a sequence and a span for each row and each logit row."""
    rows = 5 * len(step.tokens) + 4 * len(step.logit_rows)
    optional = (
        len(step.state_sources) + len(step.state_targets) + len(step.adapter_slots) + len(step.token_types)
    )
    return _HEADER + rows + step.slots.size + len(step.starts) + page_tables.size + optional + 2


def post(step: Step, tokens: Ints, page_tables: Ints, inbox: Ints, has_states: bool) -> None:
    groups, sequences, table_width = page_tables.shape
    sizes = step.slots.shape, len(step.positions), len(step.starts)
    expected = (groups, len(tokens)), len(tokens), sequences + 1
    states = len(step.state_sources), len(step.state_targets)
    expected_states = (sequences, len(tokens)) if has_states else (0, 0)
    adapters, token_types = len(step.adapter_slots), len(step.token_types)
    optional_fit = adapters in (0, sequences) and token_types in (0, len(tokens))
    if sizes != expected or states != expected_states or not optional_fit:
        raise ValueError("a step's arrays disagree about its size")
    header = (0, len(tokens), sequences, table_width, len(step.logit_rows), adapters, token_types)
    slots, tables = step.slots.ravel(), page_tables.ravel()
    parts: tuple[Any, ...] = (header, tokens, step.positions, slots, step.starts, tables, step.logit_rows)
    if adapters or token_types:
        parts += step.adapter_slots, step.token_types
    if has_states:
        parts += step.state_sources, step.state_targets
    np.concatenate(parts, out=inbox[: sum(map(len, parts))])


def raise_any_fault(inbox: Ints) -> None:
    if fault := _FAULTS[inbox[0]]:
        raise ValueError(f"a step has {fault}")


class LayOut(CpuOperation):
    """Fills in the set of all rows and the set of logit rows. After a fault, both are empty."""

    logit_rows: RowSet
    inbox: Ints
    cache_groups: int
    page_counts: Ints
    state_count: int
    adapter_slot_count: int
    token_type_count: int
    vocab_size: int
    context_length: int
    block_size: int
    bidirectional: bool
    span_rows: int

    @kernel
    def count_chunks(self) -> int:
        return 1

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        inbox, every, kept = self.inbox, self.rows, self.logit_rows
        every.count, kept.count = inbox[1], inbox[4]
        every.sequence_count = kept.sequence_count = inbox[2]
        every.table_width = kept.table_width = inbox[3]
        every.tokens = inbox + _HEADER
        every.positions = every.tokens + every.count
        every.slots = every.positions + every.count
        every.starts = kept.starts = starts = every.slots + self.cache_groups * every.count
        every.page_tables = kept.page_tables = starts + (every.sequence_count + 1)
        kept.chosen = every.page_tables + self.cache_groups * every.sequence_count * every.table_width
        every.has_adapters = kept.has_adapters = inbox[5] > 0
        every.adapter_slots = kept.adapter_slots = kept.chosen + kept.count
        every.has_token_types, every.token_types = inbox[6] > 0, every.adapter_slots + inbox[5]
        every.state_sources = every.token_types + inbox[6]
        every.state_targets = every.state_sources + every.sequence_count
        every.last_keys = every.state_targets + every.count if self.state_count else every.state_sources
        every.sequences = every.last_keys + every.count
        every.spans = every.sequences + every.count
        kept.last_keys = every.spans + (every.count + 1)
        kept.sequences = kept.last_keys + kept.count
        kept.spans = kept.sequences + kept.count

        inbox[0] = _find_fault(self, starts)
        if inbox[0]:
            every.count = kept.count = every.sequence_count = kept.sequence_count = 0
        for sequence in range(every.sequence_count):
            for row in range(starts[sequence], starts[sequence + 1]):
                every.sequences[row] = sequence
                position = every.positions[starts[sequence + 1] - 1 if self.bidirectional else row]
                every.last_keys[row] = (position // self.block_size + 1) * self.block_size - 1
        for row in range(kept.count):
            kept.last_keys[row] = every.last_keys[kept.chosen[row]]
            kept.sequences[row] = every.sequences[kept.chosen[row]]
        _cut_spans(every, self.span_rows)
        _cut_spans(kept, self.span_rows)


@kernel
def _find_fault(op: LayOut, starts: Pointer) -> int:
    every, positions, chosen = op.rows, op.rows.positions, op.logit_rows.chosen
    if starts[0] != 0 or starts[every.sequence_count] != every.count:
        return _STARTS
    for sequence in range(every.sequence_count):
        if not starts[sequence] <= starts[sequence + 1] <= every.count:
            return _STARTS
        for row in range(starts[sequence], starts[sequence + 1]):
            if not 0 <= every.tokens[row] < op.vocab_size:
                return _TOKEN
            if not 0 <= positions[row] < min(every.table_width * PAGE_SIZE, op.context_length):
                return _POSITION
            if row > starts[sequence] and positions[row] != positions[row - 1] + 1:
                return _GAP
            if row + 1 == starts[sequence + 1] and (positions[row] + 1) % op.block_size:
                return _MID_BLOCK
    table_size = every.sequence_count * every.table_width
    for group in range(op.cache_groups):
        for at in range(group * every.count, (group + 1) * every.count):
            if not 0 <= every.slots[at] < op.page_counts[group] * PAGE_SIZE:
                return _SLOT
        for at in range(group * table_size, (group + 1) * table_size):
            if not 0 <= every.page_tables[at] < op.page_counts[group]:
                return _PAGE
    for at in range(every.sequence_count + every.count if op.state_count else 0):  # The targets follow.
        if not NO_STATE <= every.state_sources[at] < op.state_count:
            return _STATE
    for sequence in range(every.sequence_count if every.has_adapters else 0):
        if not NO_ADAPTER <= every.adapter_slots[sequence] < op.adapter_slot_count:
            return _ADAPTER
    for row in range(every.count if every.has_token_types else 0):
        if not 0 <= every.token_types[row] < op.token_type_count:
            return _TOKEN_TYPE
    for row in range(op.logit_rows.count):
        if not (chosen[row - 1] if row else -1) < chosen[row] < every.count:
            return _LOGIT_ROW
    return 0


@kernel
def _cut_spans(rows: RowSet, most_rows: int) -> None:
    spans, sequences, count = rows.spans, rows.sequences, 0
    for row in range(rows.count):
        if row == 0 or sequences[row] != sequences[row - 1] or row - spans[count - 1] == most_rows:
            spans[count] = row
            count += 1
    spans[count], rows.span_count = rows.count, count
