"""A step as one array of int32, padded to a shape, so that one copy takes it to the device.

Attention is planned here too, as tiles: a tile is some neighbouring rows of one sequence. Wide tiles suit
prefill, and narrow ones decoding. Padding rows have no slot and are in no tile, and padding
tiles have no rows.

A model with recurrent state also gets runs: a run is all the rows of one sequence. Padding rows are in no
run, and padding runs have no rows.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from shoal.worker.engine.step import Ints, Step

Array = TypeVar("Array", Ints, torch.Tensor)

NO_SLOT = -1
# A tile is its first row, its number of rows, where its sequence's pages start, and where its keys end.
TILE_WORDS = 4
# A run is its first row, its number of rows, and the state slot that it starts from.
RUN_WORDS = 3


class StepShape(NamedTuple):
    """All that the host knows of a step while it launches kernels."""

    cache_groups: int
    rows: int
    logit_rows: int
    narrow: int
    wide: int
    runs: int  # 0 for a model without recurrent state
    splits_keys: bool = False  # whether several programs may share a narrow tile's keys


@dataclass(frozen=True)
class PackedStep(Generic[Array]):
    tokens: Array
    positions: Array
    slots: Array  # [rows, cache groups], flat
    logit_rows: Array
    narrow: Array
    wide: Array
    runs: Array
    row_runs: Array  # [rows]: the number of each row's run
    state_targets: Array


def unpack(words: Array, shape: StepShape) -> PackedStep[Array]:
    return PackedStep(
        *(words[at : at + size] for at, size in zip(_starts(shape), _sizes(shape), strict=False))
    )


def blank(shape: StepShape) -> Ints:
    """A step that is all padding."""
    words = np.zeros(_starts(shape)[-1], np.int32)
    unpack(words, shape).slots[:] = NO_SLOT
    return words


def pack(step: Step, narrow: Ints, wide: Ints, shape: StepShape) -> Ints:
    """The cache groups become the last axis, so that a group's entries are at a fixed stride."""
    words, slots = blank(shape), step.slots.T
    targets = vars(unpack(words, shape)).values()
    states = (*_list_runs(step), step.state_targets)
    sources = (step.tokens, step.positions, slots, step.logit_rows, narrow, wide, *states)
    for target, source in zip(targets, sources, strict=True):
        target[: source.size] = source.ravel()
    return words


def cut_tiles(
    step: Step, table_starts: Ints, chosen: NDArray[np.bool_], tile_rows: int, block_size: int
) -> Ints:
    """The chosen sequences' tiles. Those with most keys come first, or they would run alone at the end."""
    if not len(sequences := np.flatnonzero(chosen)):
        return np.zeros((0, TILE_WORDS), np.int32)
    starts, ends = step.starts[sequences], step.starts[sequences + 1]
    counts = -((starts - ends) // tile_rows)
    owners = np.repeat(np.arange(len(sequences)), counts)
    first = starts[owners] + (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * tile_rows
    last = np.minimum(first + tile_rows, ends[owners]) - 1
    block_ends = (step.positions[last] // block_size + 1) * block_size
    keys = np.minimum(block_ends, step.positions[ends[owners] - 1] + 1)
    tiles = np.stack([first, last + 1 - first, table_starts[sequences[owners]], keys], axis=1)
    return tiles[np.argsort(-keys, kind="stable")].astype(np.int32)


def _list_runs(step: Step) -> tuple[Ints, Ints]:
    """The runs, and each row's run. The longest come first, or they would run alone at the end."""
    if not len(step.state_sources):
        return step.state_sources, step.state_sources
    lengths = np.diff(step.starts)
    order = np.argsort(-lengths, kind="stable")
    runs = np.stack([step.starts[:-1], lengths, step.state_sources], axis=1)[order]
    return runs, np.repeat(np.argsort(order).astype(np.int32), lengths)


def _sizes(shape: StepShape) -> list[int]:
    return [
        shape.rows,
        shape.rows,
        shape.rows * shape.cache_groups,
        shape.logit_rows,
        shape.narrow * TILE_WORDS,
        shape.wide * TILE_WORDS,
        shape.runs * RUN_WORDS,
        shape.rows if shape.runs else 0,
        shape.rows if shape.runs else 0,
    ]


def _starts(shape: StepShape) -> list[int]:
    """Multiples of 16 bytes: Triton would compile a kernel again for any other address."""
    return list(accumulate((size + -size % 4 for size in _sizes(shape)), initial=0))
