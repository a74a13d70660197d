"""A step as one array of int32, padded to a shape, so that one copy takes it to the device.

Each cache group has a plan of its attention, which attention/plan.py describes. Padding rows have no slot and
are in no work item. Padding items have no rows, and padding merges have nothing to merge.

A model with recurrent state also gets runs: a run is all the rows of one sequence. Padding rows are in no
run, and padding runs have no rows.

A model that pools every row also gets the end of each logit row's sequence, which is 0 for padding. A step
with adapters gets its rows and its logit rows in groups, which adapters/plan.py describes. Padding tiles have
no rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from shoal.worker.engine.step import Ints, Step

Array = TypeVar("Array", Ints, torch.Tensor)

NO_SLOT = -1
ITEM_WORDS, MERGE_WORDS = 7, 3
# A run is its first row, its number of rows, and the state slot that it starts from.
RUN_WORDS = 3
ADAPTER_TILE_WORDS = 3
_SLOTS, _FIRST_PLAN = 2, 15  # which of a step's arrays
_NO_WORDS = np.empty(0, np.int32)


class PlanShape(NamedTuple):
    """How many work items of each kind a plan has room for, and how many merges."""

    narrow: int
    wide: int
    merges: int


class StepShape(NamedTuple):
    """All that the host knows of a step while it launches kernels."""

    cache_groups: int
    rows: int
    logit_rows: int
    runs: int  # 0 for a model without recurrent state
    plans: tuple[PlanShape, ...] = ()  # for each cache group
    has_token_types: bool = False
    has_pooled_ends: bool = False
    adapter_tiles: int = 0  # 0 for a step without adapters
    logit_adapter_tiles: int = 0


@dataclass(frozen=True)
class Plan(Generic[Array]):
    narrow: Array
    wide: Array
    merges: Array


@dataclass(frozen=True)
class RowGroups(Generic[Array]):
    members: Array
    tiles: Array
    row_slots: Array  # [rows]: one more than each row's slot, so that padding has none


@dataclass(frozen=True)
class PackedStep(Generic[Array]):
    tokens: Array
    positions: Array
    slots: Array  # [rows, cache groups], flat
    logit_rows: Array
    runs: Array
    row_runs: Array  # [rows]: the number of each row's run
    state_targets: Array
    token_types: Array
    pooled_ends: Array  # [logit rows]
    groups: RowGroups[Array]
    logit_groups: RowGroups[Array]
    plans: list[Plan[Array]]


def unpack(words: Array, shape: StepShape) -> PackedStep[Array]:
    parts: list[Array] = [words[span] for span in _spans(shape)]
    tokens, positions, slots, logit_rows, runs, row_runs, targets, types, ends = parts[:9]
    groups = RowGroups(*parts[9:12]), RowGroups(*parts[12:15])
    plans = [Plan(*parts[at : at + 3]) for at in range(_FIRST_PLAN, len(parts), 3)]
    return PackedStep(
        tokens, positions, slots, logit_rows, runs, row_runs, targets, types, ends, *groups, plans
    )


def blank(shape: StepShape) -> Ints:
    """A step that is all padding."""
    spans = _spans(shape)
    words = np.zeros(spans[-1].stop, np.int32)
    words[spans[_SLOTS]] = NO_SLOT
    return words


def pack(
    step: Step, plans: Sequence[Plan[Ints]], shape: StepShape, groups: Sequence[RowGroups[Ints]] = ()
) -> Ints:
    """The cache groups become the last axis, so that a group's entries are at a fixed stride.

    A step with adapters has `groups`: of its rows, and of its logit rows.
    """
    sources = [
        step.tokens,
        step.positions,
        step.slots.T,
        step.logit_rows,
        *_list_runs(step),
        step.state_targets,
        step.token_types if shape.has_token_types else _NO_WORDS,
        _list_pooled_ends(step) if shape.has_pooled_ends else _NO_WORDS,
    ]
    grouped = [part for each in groups for part in (each.members, each.tiles, each.row_slots)]
    sources += grouped or [_NO_WORDS] * 6
    for plan in plans:
        sources += plan.narrow, plan.wide, plan.merges
    words = blank(shape)
    for span, source in zip(_spans(shape), sources, strict=True):
        if source.size:
            words[span][: source.size] = source.ravel()
    return words


def _list_runs(step: Step) -> tuple[Ints, Ints]:
    """The runs, and each row's run. The longest come first, or they would run alone at the end."""
    if not len(step.state_sources):
        return step.state_sources, step.state_sources
    lengths = np.diff(step.starts)
    order = np.argsort(-lengths, kind="stable")
    runs = np.stack([step.starts[:-1], lengths, step.state_sources], axis=1)[order]
    return runs, np.repeat(np.argsort(order).astype(np.int32), lengths)


def _list_pooled_ends(step: Step) -> Ints:
    """Where each logit row's sequence ends."""
    return step.starts[step.starts.searchsorted(step.logit_rows, "right")]


@lru_cache(maxsize=256)
def _spans(shape: StepShape) -> list[slice]:
    """They start at multiples of 16 bytes: Triton would compile a kernel again for any other address."""
    state_rows = shape.rows if shape.runs else 0
    sizes = [shape.rows, shape.rows, shape.rows * shape.cache_groups, shape.logit_rows]
    sizes += shape.runs * RUN_WORDS, state_rows, state_rows
    sizes += shape.rows * shape.has_token_types, shape.logit_rows * shape.has_pooled_ends
    for rows, tiles in ((shape.rows, shape.adapter_tiles), (shape.logit_rows, shape.logit_adapter_tiles)):
        sizes += rows if tiles else 0, tiles * ADAPTER_TILE_WORDS, rows if tiles else 0
    for plan in shape.plans:
        sizes += plan.narrow * ITEM_WORDS, plan.wide * ITEM_WORDS, plan.merges * MERGE_WORDS
    starts = accumulate((size + -size % 4 for size in sizes), initial=0)
    return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
