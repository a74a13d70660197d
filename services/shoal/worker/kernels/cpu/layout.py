"""Hands a step to the kernels: Python copies it into one array, and a program's first operation unpacks it.

Each step has just flushed the processor's caches, which makes every numpy call slow enough to show in a small
model's speed. Kernels trust their indices, so this is also where a faulty step stops.
"""

from typing import Any

import numpy as np

from shoal.worker.engine.step import Ints, Step
from shoal.worker.kernels.cpu.jit import kernel
from shoal.worker.kernels.cpu.records import Record, model_at, rows_at
from shoal.worker.kernels.cpu.vectors import ints
from shoal.worker.kernels.interface import PAGE_SIZE

_HEADER = 5  # the fault, then the numbers of rows, sequences, pages per sequence and logit rows
_FAULTS = (
    None,
    "starts that do not ascend from 0 to its number of rows",
    "a token outside the vocabulary",
    "a slot outside the cache",
    "a page outside the cache",
    "a position outside its page table",
    "a sequence whose positions are not consecutive",
    "logit rows that do not ascend within its rows",
    "a sequence whose rows end in mid-block",
)
_STARTS, _TOKEN, _SLOT, _PAGE, _POSITION, _GAP, _LOGIT_ROW, _MID_BLOCK = range(1, len(_FAULTS))


def inbox_size(step: Step) -> int:
    """The step, then a horizon, a sequence and a span for each row and each logit row."""
    return (
        _HEADER
        + 6 * len(step.tokens)
        + len(step.starts)
        + step.page_table.size
        + 4 * len(step.logit_rows)
        + 2
    )


def post(step: Step, tokens: Ints, inbox: Ints) -> None:
    sequences, table_width = step.page_table.shape
    if not len(tokens) == len(step.positions) == len(step.slots) or len(step.starts) != sequences + 1:
        raise ValueError("a step's arrays disagree about its size")
    header = (0, len(tokens), sequences, table_width, len(step.logit_rows))
    parts: tuple[Any, ...] = (
        header,
        tokens,
        step.positions,
        step.slots,
        step.starts,
        step.page_table.ravel(),
        step.logit_rows,
    )
    np.concatenate(parts, out=inbox[: sum(map(len, parts))])


def raise_any_fault(inbox: Ints) -> None:
    if fault := _FAULTS[inbox[0]]:
        raise ValueError(f"a step has {fault}")


@kernel
def lay_out(op: Record) -> None:
    """Fills in the records of all rows and of the logit rows. After a fault, both are empty."""
    inbox, every, kept = ints(op.source), rows_at(op.rows), rows_at(op.target)
    every.count, every.table_width, kept.table_width, kept.count = inbox[1], inbox[3], inbox[3], inbox[4]
    sequence_count, row_bytes, kept_bytes = inbox[2], 4 * every.count, 4 * kept.count
    every.tokens = op.source + 4 * _HEADER
    every.positions = every.tokens + row_bytes
    every.slots = every.positions + row_bytes
    starts = every.slots + row_bytes
    every.page_table = kept.page_table = starts + 4 * (sequence_count + 1)
    kept.chosen = every.page_table + 4 * sequence_count * every.table_width
    every.horizons = kept.chosen + kept_bytes
    every.sequences = every.horizons + row_bytes
    every.spans = every.sequences + row_bytes
    kept.horizons = every.spans + row_bytes + 4
    kept.sequences = kept.horizons + kept_bytes
    kept.spans = kept.sequences + kept_bytes

    model = model_at(op.model)
    inbox[0] = _find_fault(model, every, kept, starts, sequence_count)
    if inbox[0]:
        every.count, kept.count, sequence_count = 0, 0, 0
    for sequence in range(sequence_count):
        for row in range(ints(starts)[sequence], ints(starts)[sequence + 1]):
            ints(every.sequences)[row] = sequence
            ints(every.horizons)[row] = (
                ints(every.positions)[row] // model.block_size + 1
            ) * model.block_size - 1
    for row in range(kept.count):
        ints(kept.horizons)[row] = ints(every.horizons)[ints(kept.chosen)[row]]
        ints(kept.sequences)[row] = ints(every.sequences)[ints(kept.chosen)[row]]
    _cut_spans(every, model.span_rows)
    _cut_spans(kept, model.span_rows)


@kernel
def _find_fault(model: Record, every: Record, kept: Record, starts_address: int, sequence_count: int) -> int:
    starts, positions, chosen = ints(starts_address), ints(every.positions), ints(kept.chosen)
    if starts[0] != 0 or starts[sequence_count] != every.count:
        return _STARTS
    for sequence in range(sequence_count):
        if not starts[sequence] <= starts[sequence + 1] <= every.count:
            return _STARTS
        for row in range(starts[sequence], starts[sequence + 1]):
            if not 0 <= ints(every.tokens)[row] < model.vocab_size:
                return _TOKEN
            if not 0 <= ints(every.slots)[row] < model.page_count * PAGE_SIZE:
                return _SLOT
            if not 0 <= positions[row] < every.table_width * PAGE_SIZE:
                return _POSITION
            if row > starts[sequence] and positions[row] != positions[row - 1] + 1:
                return _GAP
            if row + 1 == starts[sequence + 1] and (positions[row] + 1) % model.block_size:
                return _MID_BLOCK
    for at in range(sequence_count * every.table_width):
        if not 0 <= ints(every.page_table)[at] < model.page_count:
            return _PAGE
    for row in range(kept.count):
        if not (chosen[row - 1] if row else -1) < chosen[row] < every.count:
            return _LOGIT_ROW
    return 0


@kernel
def _cut_spans(rows: Record, most_rows: int) -> None:
    spans, sequences, count = ints(rows.spans), ints(rows.sequences), 0
    for row in range(rows.count):
        if row == 0 or sequences[row] != sequences[row - 1] or row - spans[count - 1] == most_rows:
            spans[count] = row
            count += 1
    spans[count], rows.span_count = rows.count, count
