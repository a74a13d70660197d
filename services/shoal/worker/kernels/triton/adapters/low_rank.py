"""What the rows' adapters add to one product, as two grouped products.

The shrink multiplies each row by the `down` of its adapter. The expand multiplies that by the `up`. A program
takes one tile of plan.py, and reads in the slot's header (matrix_slots.py) what its adapter has. So
the grid is the same for all adapters, and a program ends at once if its ranks or outputs are not in use.

The shrink's programs each sum a fixed run of the inputs, and the expand adds those sums from first to last.
With no atomics, a row's bits depend only on the tiling: not on its neighbours, nor on its slot's number.
"""

from dataclasses import dataclass

import torch
import triton.language as tl

from shoal.worker.kernels.triton import layout
from shoal.worker.kernels.triton.adapters import matrix_slots, plan
from shoal.worker.kernels.triton.adapters.matrix_slots import HeldMatrix
from shoal.worker.kernels.triton.adapters.plan import LowRankTiling
from shoal.worker.kernels.triton.jit import UNFUSED, ceil_div, kernel, power_of_two, row_stride
from shoal.worker.kernels.triton.layout import RowGroups

_TILE_WORDS = tl.constexpr(layout.ADAPTER_TILE_WORDS)
_SLOT, _FIRST_MEMBER, _MEMBERS = map(tl.constexpr, plan.TILE_FIELDS)
_VECTOR, _RECORD_WORDS = tl.constexpr(matrix_slots.VECTOR), tl.constexpr(matrix_slots.RECORD_WORDS)
_TOTAL_RANK, _UPDATE_COUNT, _RECORDS = map(tl.constexpr, matrix_slots.HEADER_FIELDS)
_FIRST_OUTPUT, _END_OUTPUT, _FIRST_RANK, _RANK, _UP_OFFSET, _SCALE = map(
    tl.constexpr, matrix_slots.RECORD_FIELDS
)
_EXPANDED_RANKS = tl.constexpr(16)  # in one turn of the expand's loop: the fewest that tl.dot takes
_LEAST_STEPS = 2  # of the shrink's loop. With one, it could load nothing ahead.


@dataclass(frozen=True)
class ShrunkRows:
    """A matrix's update for one step, between the shrink and the expand."""

    sums: torch.Tensor  # [members, splits, the most total rank], in float32
    slots: HeldMatrix
    groups: RowGroups[torch.Tensor]
    tiling: LowRankTiling
    dtype: torch.dtype  # of the slots' weights. A router's results have another.

    def expand_onto(self, out: torch.Tensor) -> torch.Tensor:
        self._launch(out, None)
        return out

    def expand_apart(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """For a product that applies its activation itself: the updates, and which rows have been written."""
        updates = self.sums.new_empty(len(self.sums), self.slots.layout.outputs, dtype=dtype)
        is_updated = self.sums.new_zeros(len(self.sums), dtype=torch.bool)
        self._launch(updates, is_updated)
        return updates, is_updated

    def _launch(self, out: torch.Tensor, is_updated: torch.Tensor | None) -> None:
        sizes, tiling, groups = self.slots.layout, self.tiling, self.groups
        assert out.shape == (len(self.sums), sizes.outputs), (out.shape, sizes)
        weights = self.slots.words.view(self.dtype)
        tensors = (self.sums, self.slots.words, weights, groups.members, groups.tiles, out, is_updated)
        constants = (sizes, row_stride(out), power_of_two(sizes.most_updates), self.sums.shape[1])
        _expand[(len(groups.tiles) // layout.ADAPTER_TILE_WORDS, ceil_div(sizes.outputs, tiling.outputs))](
            *tensors, *constants, tiling.rows, tiling.outputs, num_warps=4, num_stages=1, **UNFUSED
        )


def shrink(
    x: torch.Tensor, slots: HeldMatrix, groups: RowGroups[torch.Tensor], tiling: LowRankTiling
) -> ShrunkRows:
    sizes, tiles = slots.layout, len(groups.tiles) // layout.ADAPTER_TILE_WORDS
    assert x.shape[1] == sizes.inputs, (x.shape, sizes)
    steps = max(_LEAST_STEPS, ceil_div(sizes.inputs, tiling.depth * tiling.splits))
    splits = ceil_div(sizes.inputs, tiling.depth * steps)
    sums = x.new_empty(len(x), splits, sizes.most_total_rank, dtype=torch.float32)
    tensors = (x, slots.words, groups.members, groups.tiles, sums)
    constants = (sizes, row_stride(x), splits, steps, tiling.rows, tiling.ranks, tiling.depth)
    _shrink[(tiles, ceil_div(sizes.most_total_rank, tiling.ranks), splits)](
        *tensors, *constants, num_warps=4, num_stages=3, **UNFUSED
    )
    return ShrunkRows(sums, slots, groups, tiling, x.dtype)


@kernel
def _shrink(
    x: tl.tensor,
    slots: tl.tensor,
    members: tl.tensor,
    tiles: tl.tensor,
    shrunk: tl.tensor,
    LAYOUT: tl.constexpr,
    X_STRIDE: tl.constexpr,
    SPLITS: tl.constexpr,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The grid is tiles, runs of RANKS and splits. A split sums STEPS runs of DEPTH inputs."""
    header, count, places, real = _load_tile(tiles, slots, LAYOUT, ROWS)
    total_rank = tl.load(header + _TOTAL_RANK) * _VECTOR
    if (count == 0) | (tl.program_id(1) * RANKS >= total_rank):
        return
    ranks = tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    x_rows = x + tl.load(members + places, real, 0).to(tl.int64)[:, None] * X_STRIDE
    downs = (header + LAYOUT.header_words).to(x.dtype) + ranks[:, None] * LAYOUT.inputs
    sums = tl.full([ROWS, RANKS], 0, tl.float32)
    for step in range(STEPS):
        inputs = (tl.program_id(2) * STEPS + step) * DEPTH + tl.arange(0, DEPTH)[None, :]
        values = tl.load(x_rows + inputs, real[:, None] & (inputs < LAYOUT.inputs), 0.0)
        weights = tl.load(downs + inputs, (ranks[:, None] < total_rank) & (inputs < LAYOUT.inputs), 0.0)
        sums = tl.dot(values, weights.T, sums, input_precision="ieee")
    at = shrunk + (places[:, None] * SPLITS + tl.program_id(2)) * LAYOUT.most_total_rank + ranks[None, :]
    tl.store(at, sums, real[:, None] & (ranks[None, :] < total_rank))


@kernel
def _expand(
    shrunk: tl.tensor,
    slots: tl.tensor,
    slot_weights: tl.tensor,
    members: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    is_updated: tl.tensor,
    LAYOUT: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    UPDATES: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """The grid is tiles and runs of OUTPUTS. A run may hold outputs of several updates, or of none.

    It adds to `out`. With `is_updated` it writes instead, and marks, each row whose adapter has any update.
    `slot_weights` gives only the type.
    """
    header, count, places, real = _load_tile(tiles, slots, LAYOUT, ROWS)
    start, update_count = tl.program_id(1) * OUTPUTS, tl.load(header + _UPDATE_COUNT)
    numbers = tl.arange(0, UPDATES)
    records, exists = header + _RECORDS + numbers * _RECORD_WORDS, numbers < update_count
    lowest = tl.sum((exists & (tl.load(records + _END_OUTPUT, exists, 0) <= start)).to(tl.int32))
    end = tl.sum((exists & (tl.load(records + _FIRST_OUTPUT, exists, 0) < start + OUTPUTS)).to(tl.int32))
    if (count == 0) | (lowest == end if is_updated is None else update_count == 0):
        return
    rows, columns = tl.load(members + places, real, 0), start + tl.arange(0, OUTPUTS)
    weights = (header + LAYOUT.header_words).to(slot_weights.dtype)
    own_shrunk = shrunk + places[:, None] * (SPLITS * LAYOUT.most_total_rank)
    sums = tl.full([ROWS, OUTPUTS], 0, tl.float32)
    for number in range(lowest, end):
        record = header + _RECORDS + number * _RECORD_WORDS
        first_output, rank = tl.load(record + _FIRST_OUTPUT), tl.load(record + _RANK) * _VECTOR
        is_own = (columns >= first_output) & (columns < tl.load(record + _END_OUTPUT))
        ups = weights + tl.load(record + _UP_OFFSET) * _VECTOR + (columns - first_output)[:, None] * rank
        terms = own_shrunk + tl.load(record + _FIRST_RANK) * _VECTOR
        scale = tl.load(record + _SCALE).to(tl.float32, bitcast=True)
        for turn in range((rank + _EXPANDED_RANKS - 1) // _EXPANDED_RANKS):
            ranks = turn * _EXPANDED_RANKS + tl.arange(0, _EXPANDED_RANKS)[None, :]
            up = tl.load(ups + ranks, is_own[:, None] & (ranks < rank), 0.0)
            low = tl.full([ROWS, _EXPANDED_RANKS], 0, tl.float32)
            for split in tl.static_range(SPLITS):
                low += tl.load(
                    terms + split * LAYOUT.most_total_rank + ranks, real[:, None] & (ranks < rank), 0.0
                )
            sums = tl.dot((low * scale).to(up.dtype), up.T, sums, input_precision="ieee")
    at = out + rows.to(tl.int64)[:, None] * OUT_STRIDE + columns[None, :]
    wanted = real[:, None] & (columns[None, :] < LAYOUT.outputs)
    if is_updated is None:
        sums += tl.load(at, wanted, 0.0)
    else:
        tl.store(is_updated + rows, True, real & (start == 0))
    tl.store(at, sums, wanted)


@kernel
def _load_tile(
    tiles: tl.tensor, slots: tl.tensor, LAYOUT: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's slot, its number of rows, their places among the members, and which places are real."""
    tile, numbers = tiles + tl.program_id(0) * _TILE_WORDS, tl.arange(0, ROWS)
    header, count = slots + tl.load(tile + _SLOT).to(tl.int64) * LAYOUT.words, tl.load(tile + _MEMBERS)
    return header, count, tl.load(tile + _FIRST_MEMBER).to(tl.int64) + numbers, numbers < count
