"""Adds each row's adapter to a product: scale * up(down(x)).

`down` is an operation of its own, before the product. The product adds `up` to each chunk of its sums, before
their bias and activation.
"""

from shoal.worker.engine.step import NO_ADAPTER
from shoal.worker.kernels.cpu.adapters import NO_UPDATE, PackedUpdates
from shoal.worker.kernels.cpu.low_rank_tiles import DOWN_RANKS, DOWN_ROWS, UP_ROWS, down_tile, up_tile
from shoal.worker.kernels.cpu.native.host import LANES, WIDEST_TILE
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.structs import Floats, Struct
from shoal.worker.kernels.cpu.native.vectors import Pointer
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, RowSet, row_of

_COLUMNS = WIDEST_TILE * LANES
_FEW_SPANS, _RANK_SHARES = 8, 4


class Adaptation(Struct):
    """What a product needs to add its rows' adapters. Without `reduced`, no adapter changes the matrix."""

    by_slot: PackedUpdates
    reduced: Floats  # [rows, stride]: scale * down(x)
    stride: int


class ProjectDown(CpuOperation):
    """A chunk is one span of a sequence's rows. If spans are few, it is a share of one span's ranks."""

    source: Buffer
    adaptation: Adaptation

    @kernel
    def count_chunks(self) -> int:
        spans = self.rows.span_count
        return spans * _RANK_SHARES if spans < _FEW_SPANS else spans

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        rows, x, adaptation, shares = self.rows, self.source, self.adaptation, chunks // self.rows.span_count
        span, share = divmod(chunk, shares)
        row, end = rows.spans[span], rows.spans[span + 1]
        slot = slot_of(rows, row)
        if slot == NO_ADAPTER:
            return
        updates, stride = adaptation.by_slot[slot], adaptation.stride
        tiles = updates.down_rank // DOWN_RANKS
        while row < end:
            height, reduced = DOWN_ROWS if end - row >= DOWN_ROWS else 1, adaptation.reduced + row * stride
            for tile in range(tiles * share // shares, tiles * (share + 1) // shares):
                down_tile(
                    (reduced, stride),
                    (row_of(x, row), x.stride),
                    height,
                    x.width,
                    updates.format,
                    updates.down,
                    tile * DOWN_RANKS,
                    updates.scales,
                )
            for at in range(updates.down_rank, updates.reduced_width if share == 0 else 0):
                for below in range(height):
                    reduced[below * stride + at] = 0
            row += height


@kernel
def is_adapted(rows: RowSet, adaptation: Adaptation) -> bool:
    return rows.has_adapters != 0 and bool(adaptation.reduced)


@kernel
def slot_of(rows: RowSet, row: int) -> int:
    slot: int = rows.adapter_slots[rows.sequences[row]]
    return slot


@kernel
def add_updates(
    rows: RowSet, adaptation: Adaptation, first: int, end: int, group: int, sums: Pointer
) -> None:
    """`sums` is [end - first, _COLUMNS], for one group of WIDEST_TILE panels."""
    row, panel, stride = first, group * WIDEST_TILE, adaptation.stride
    while row < end:
        last = row + UP_ROWS - 1
        height = UP_ROWS if last < end and rows.sequences[last] == rows.sequences[row] else 1
        slot = slot_of(rows, row)
        if slot != NO_ADAPTER and changes_group(adaptation.by_slot[slot], group):
            updates = adaptation.by_slot[slot]
            up_tile(
                (sums + (row - first) * _COLUMNS, _COLUMNS),
                (adaptation.reduced + row * stride, stride),
                # A panel without an update has weights of zero, so it may read any ranks.
                (max(updates.first_ranks[panel], 0), max(updates.first_ranks[panel + 1], 0)),
                height,
                updates.up_rank,
                updates.format,
                updates.up + panel * updates.panel_bytes,
            )
        row += height


@kernel
def changes_group(updates: PackedUpdates, group: int) -> bool:
    firsts = updates.first_ranks + group * WIDEST_TILE
    return updates.up_rank > 0 and (firsts[0] != NO_UPDATE or firsts[1] != NO_UPDATE)
