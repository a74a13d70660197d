"""Divides a step's attention into work items of about equal size, whatever the sequences' lengths.

A tile is some neighbouring rows of one sequence. Wide tiles suit prompts, and narrow ones decoding. A work
item is a tile with a range of its keys, and most tiles are one item. A tile with more than its share of the
step's keys is split into several. Those leave partial results, and each of its rows is listed for a merge.

Splitting adds a bounded number of items, so the size of a plan does not depend on the contexts.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.worker.engine.step import Ints, Step
from shoal.worker.kernels.triton.jit import ceil_div
from shoal.worker.kernels.triton.layout import ITEM_WORDS, MERGE_WORDS, Plan, PlanShape

# The words of a work item. Its first row's partial result goes to PARTIAL. Each row has PARTIALS of them in
# all, which is 0 for a tile that is not split.
FIRST_ROW, ROWS, TABLE, KEYS_BEGIN, KEYS_END, PARTIAL, PARTIALS = ITEM_FIELDS = range(ITEM_WORDS)

_MERGED_FIELDS = np.array([FIRST_ROW, PARTIAL, PARTIALS])
_Numbers = NDArray[np.integer[Any]]
_NO_ITEMS, _NO_MERGES = np.zeros((0, ITEM_WORDS), np.int32), np.zeros((0, MERGE_WORDS), np.int32)


class TileKind(NamedTuple):
    rows: int
    unit: int  # Keys are split only at multiples of this position.
    least_share: int  # in units; a smaller item would cost more to merge than it saves
    busy_items: int  # how many items keep the device busy, and the most that splitting adds


class AttentionTiles(NamedTuple):
    """As work items, before any is split."""

    narrow: Ints
    wide: Ints


class AttentionPlanner:
    """For the layers of one cache group, which see the same keys."""

    def __init__(
        self,
        narrow: TileKind,
        wide: TileKind | None,
        *,
        window: int | None,
        block_size: int,
        bidirectional: bool,
        most_partials: int,
        partial_for_each_unit: bool,
    ) -> None:
        """Unless `partial_for_each_unit`, an item leaves one partial result for each of its rows."""
        self.narrow, self.wide, self._window, self._block_size = narrow, wide, window, block_size
        self._bidirectional = bidirectional
        self._most_partials, self._partial_for_each_unit = most_partials, partial_for_each_unit
        self._longest_narrow_run = max(32, 2 * block_size)

    def cut(self, step: Step, table_starts: Ints) -> AttentionTiles:
        runs = step.starts[:-1], step.starts[1:], table_starts
        if self.wide and (is_wide := runs[1] - runs[0] > self._longest_narrow_run).any():
            return AttentionTiles(
                self._cut(step.positions, self.narrow, *(each[~is_wide] for each in runs)),
                self._cut(step.positions, self.wide, *(each[is_wide] for each in runs)),
            )
        return AttentionTiles(self._cut(step.positions, self.narrow, *runs), _NO_ITEMS)

    def most_wide_tiles(self, rows: int) -> int:
        """In any step of that many rows. Each long run may end in a tile that is not full."""
        runs = rows // (self._longest_narrow_run + 1)
        return min(rows, rows // self.wide.rows + runs) if self.wide and runs else 0

    def shape(self, rows: int, narrow_tiles: int, wide_tiles: int) -> PlanShape:
        """Room for the plan of any step with no more rows and tiles than these."""
        wide = self._most_items(self.wide, wide_tiles) if self.wide else 0
        return PlanShape(self._most_items(self.narrow, narrow_tiles), wide, rows)

    def plan(self, tiles: AttentionTiles) -> Plan[Ints]:
        narrow, merges = self._split(tiles.narrow, self.narrow, 0)
        if not (self.wide and len(tiles.wide)):
            return Plan(narrow, _NO_ITEMS, merges)
        wide, wide_merges = self._split(tiles.wide, self.wide, int(merges[:, -1].sum()))
        return Plan(narrow, wide, np.concatenate([merges, wide_merges]))

    def _most_items(self, kind: TileKind, tiles: int) -> int:
        most_parts = kind.busy_items + 1
        if self._window and not self._bidirectional:
            most_parts = ceil_div(self._window + kind.rows, kind.unit) + 1
        return min(tiles + kind.busy_items, tiles * most_parts)

    def _cut(self, positions: Ints, kind: TileKind, first: Ints, run_ends: Ints, tables: Ints) -> Ints:
        """The tiles of the runs whose rows go from `first` up to `run_ends`."""
        rows = run_ends - first
        if rows.max(initial=0) > kind.rows:
            runs, number = _repeat(-(-rows // kind.rows))
            first, run_ends, tables = first[runs] + number * kind.rows, run_ends[runs], tables[runs]
            rows = np.minimum(run_ends - first, kind.rows)
        tiles, first_positions = np.zeros((len(first), ITEM_WORDS), np.int32), positions[first]
        tiles[:, FIRST_ROW], tiles[:, ROWS], tiles[:, TABLE] = first, rows, tables
        ends = first_positions + rows
        if self._bidirectional:
            ends = positions[run_ends - 1] + 1
        elif self._block_size > 1:  # A row sees the rest of its block, as far as the sequence goes.
            ends = np.minimum(ends + -ends % self._block_size, positions[run_ends - 1] + 1)
        tiles[:, KEYS_END] = ends
        if self._window:
            tiles[:, KEYS_BEGIN] = np.maximum(first_positions - (self._window - 1), 0)
        return tiles

    def _split(self, tiles: Ints, kind: TileKind, used_partials: int) -> tuple[Ints, Ints]:
        """The work items and the merges. The longest items come first, or they would run alone at the end."""
        if not len(tiles):
            return _NO_ITEMS, _NO_MERGES
        first_units = tiles[:, KEYS_BEGIN] // kind.unit
        units = (tiles[:, KEYS_END] + (kind.unit - 1)) // kind.unit - first_units
        chosen, parts = _choose_splits(units, kind)
        if not len(chosen):
            return _longest_first(tiles, units), _NO_MERGES

        split = tiles.take(chosen, axis=0)
        partials = units[chosen] if self._partial_for_each_unit else parts
        needs, room = partials * split[:, ROWS], self._most_partials - used_partials
        if (ends := needs.cumsum())[-1] > room:  # The tiles with most partial results stay whole.
            order = needs.argsort(kind="stable")
            order = order[needs[order].cumsum() <= room]
            chosen, split, parts = chosen[order], split[order], parts[order]
            partials, needs = partials[order], needs[order]
            ends = needs.cumsum()
        split[:, PARTIAL], split[:, PARTIALS] = ends - needs + used_partials, partials

        owners, part = _repeat(parts)
        items, sources, count = split.take(owners, axis=0), chosen[owners], parts[owners]
        whole, first_unit = units[sources], first_units[sources]
        low, high = whole * part // count, whole * (part + 1) // count
        items[:, KEYS_BEGIN] = np.maximum(items[:, KEYS_BEGIN], (first_unit + low) * kind.unit)
        items[:, KEYS_END] = np.minimum(items[:, KEYS_END], (first_unit + high) * kind.unit)
        items[:, PARTIAL] += low if self._partial_for_each_unit else part

        units[chosen] = 0  # This sorts the split tiles last, where they are dropped.
        items = _longest_first(np.concatenate([tiles, items]), np.concatenate([units, high - low]))
        return items[: len(items) - len(chosen)], _list_merges(split)


def _choose_splits(units: Ints, kind: TileKind) -> tuple[_Numbers, _Numbers]:
    """Which tiles to split, and into how many parts. `units` is how many each tile has.

    A tile is split if it has twice the mean, or if it would still be running when the device has emptied.
    """
    total = int(units.sum())
    mean, even_share = total / len(units), total / kind.busy_items
    most = max(1.5 * kind.least_share, min(2 * mean, 1.5 * even_share))
    (long,) = (units > int(most)).nonzero()
    if not len(long):
        return long, long
    # The last of these keeps the added items within the plan's room.
    lengths = units[long]
    share = max(kind.least_share, min(mean, even_share), int(lengths.sum()) / kind.busy_items)
    parts = (lengths / share + 0.5).astype(np.intp)
    is_split = parts > 1
    return long[is_split], parts[is_split]


def _list_merges(split: Ints) -> Ints:
    """For each row of the split tiles: the row, its first partial result, and how many it has."""
    merges = split.take(_MERGED_FIELDS, axis=1)
    if split[:, ROWS].max(initial=0) > 1:
        owners, row = _repeat(split[:, ROWS])
        merges = merges.take(owners, axis=0)
        merges[:, 0] += row
        merges[:, 1] += row * merges[:, 2]
    return merges


def _longest_first(items: Ints, units: _Numbers) -> Ints:
    # numpy has a radix sort for 16 bits. The order only affects speed, so longer items may tie.
    return items.take((-np.minimum(units, 2**15 - 1)).astype(np.int16).argsort(kind="stable"), axis=0)


def _repeat(counts: _Numbers) -> tuple[_Numbers, _Numbers]:
    """Repeats each index by its count, and numbers the copies: [2, 1] gives [0, 0, 1] and [0, 1, 0]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - owners.searchsorted(owners)
