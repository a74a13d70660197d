"""Each row's adapter adds scale * up(down(x)) to a product's sums, before their bias and activation.

These are the two halves of that, and the lists of what each will read. adapted_linear.py schedules them.
"""

from typing import Any, cast

from llvmlite import ir
from numba import types

from shoal.worker.engine.step import NO_ADAPTER
from shoal.worker.kernels.cpu.adapters import NO_UPDATE, PackedUpdates
from shoal.worker.kernels.cpu.low_rank_tiles import DOWN_RANKS, DOWN_ROWS, UP_ROWS, down_tile, up_tile
from shoal.worker.kernels.cpu.native.host import LANES, WIDEST_TILE
from shoal.worker.kernels.cpu.native.jit import instruction, kernel
from shoal.worker.kernels.cpu.native.modules import address_of_ints
from shoal.worker.kernels.cpu.native.structs import Floats, Struct
from shoal.worker.kernels.cpu.native.vectors import I64, Pointer, emit_splat, floats, prefetch
from shoal.worker.kernels.cpu.operations.operation import Buffer, RowSet, row_of
from shoal.worker.kernels.cpu.tiles import FETCH_BYTES

MOST_FETCHES = 4096  # in a list. What they fetch must stay in the second-level cache until it is used.
_COLUMNS = WIDEST_TILE * LANES
_LEAD_ROWS = 4  # A busy memory drops some prefetches, so `up` asks again, so many rows ahead.
_AT_ONCE = LANES  # addresses that one store adds to a list

# A first row, the end of the rows, and a group of WIDEST_TILE panels of outputs.
Patch = tuple[int, int, int]


class Adaptation(Struct):
    """What a product needs to add its rows' adapters."""

    by_slot: PackedUpdates
    reduced: Floats  # [rows, stride]: scale * down(x)
    stride: int


NO_ADAPTATION = Adaptation(by_slot=cast(Any, None), reduced=None, stride=0)


@kernel
def count_adapters(rows: RowSet, adaptation: Adaptation) -> int:
    """Those that change this matrix. An adapter counts again each time that another has come between."""
    count, last_slot = 0, NO_ADAPTER
    for span in range(rows.span_count if rows.has_adapters else 0):
        slot = _slot_of(rows, rows.spans[span])
        if slot != NO_ADAPTER and slot != last_slot and adaptation.by_slot[slot].down_rank:
            count += 1
        last_slot = slot
    return count


@kernel
def share_of(count: int, item: int, items: int, chunk: int, chunks: int) -> tuple[int, int]:
    """Chunks share out some items, evenly and in order. This is one's run of an item's `count` parts."""
    low, high = chunk * items - item * chunks, (chunk + 1) * items - item * chunks
    return count * max(low, 0) // chunks, count * min(high, chunks) // chunks


@kernel
def items_of(items: int, chunk: int, chunks: int) -> range:
    """Those of which the chunk has a share."""
    return range(chunk * items // chunks, -(-(chunk + 1) * items // chunks))


@kernel
def reduce_rows(rows: RowSet, adaptation: Adaptation, x: Buffer, chunk: int, chunks: int) -> None:
    """Computes a share of scale * down(x). The chunks share out the spans, and each span's ranks."""
    stride = adaptation.stride
    for span in items_of(rows.span_count, chunk, chunks):
        row, end = rows.spans[span], rows.spans[span + 1]
        slot = _slot_of(rows, row)
        if slot == NO_ADAPTER:
            continue
        updates = adaptation.by_slot[slot]
        low, high = share_of(updates.down_rank // DOWN_RANKS, span, rows.span_count, chunk, chunks)
        while row < end and low < high:
            height, reduced = DOWN_ROWS if end - row >= DOWN_ROWS else 1, adaptation.reduced + row * stride
            places = (reduced, stride), (row_of(x, row), x.stride)
            for rank in range(low * DOWN_RANKS, high * DOWN_RANKS, DOWN_RANKS):
                down_tile(*places, height, x.width, updates.format, updates.down, rank, updates.scales)
            for at in range(updates.down_rank, updates.reduced_width if low == 0 else 0):
                for below in range(height):
                    reduced[below * stride + at] = 0
            row += height


@kernel
def list_downs(rows: RowSet, adaptation: Adaptation, chunk: int, chunks: int, fetches: int) -> int:
    """Lists the addresses of what `reduce_rows` will read, in pieces of FETCH_BYTES, and counts them."""
    count = 0
    for span in items_of(rows.span_count, chunk, chunks):
        slot = _slot_of(rows, rows.spans[span])
        if slot != NO_ADAPTER:
            updates = adaptation.by_slot[slot]
            low, high = share_of(updates.down_rank // DOWN_RANKS, span, rows.span_count, chunk, chunks)
            size = DOWN_RANKS * updates.rank_bytes
            prefetch(updates.scales + low * DOWN_RANKS, (high - low) * DOWN_RANKS)
            count = _append(fetches, count, updates.down + low * size, (high - low) * size)
    return count


@kernel
def add_updates(rows: RowSet, adaptation: Adaptation, patch: Patch, sums: Pointer) -> None:
    """Adds `up` of the reduced rows. `sums` is the patch's, [rows, _COLUMNS]."""
    first, end, group = patch
    row, panel, stride = first, group * WIDEST_TILE, adaptation.stride
    while row < end:
        last, slot = row + UP_ROWS - 1, _slot_of(rows, row)
        height = UP_ROWS if last < end and rows.sequences[last] == rows.sequences[row] else 1
        if slot != NO_ADAPTER and _changes_group(adaptation.by_slot[slot], group):
            next_slot = _slot_of(rows, min(row + _LEAD_ROWS, end - 1))
            updates, coming = (
                adaptation.by_slot[slot],
                adaptation.by_slot[slot if next_slot == NO_ADAPTER else next_slot],
            )
            up_tile(
                (sums + (row - first) * _COLUMNS, _COLUMNS),
                (adaptation.reduced + row * stride, stride),
                # A panel without an update has weights of zero, so it may read any ranks.
                (max(updates.first_ranks[panel], 0), max(updates.first_ranks[panel + 1], 0)),
                height,
                updates.up_rank,
                updates.format,
                updates.up + panel * updates.panel_bytes,
                coming.up + panel * coming.panel_bytes if coming.up else updates.up,
            )
        row += height


@kernel
def list_ups(rows: RowSet, adaptation: Adaptation, patch: Patch, fetches: int, count: int) -> int:
    """Appends what `add_updates` will read to a list of `count` addresses, and gives the new count."""
    (first, end, group), last_slot = patch, NO_ADAPTER
    for row in range(first, end):
        slot = _slot_of(rows, row)
        if slot != NO_ADAPTER and slot != last_slot and _changes_group(adaptation.by_slot[slot], group):
            updates = adaptation.by_slot[slot]
            size = WIDEST_TILE * updates.panel_bytes
            count = _append(fetches, count, updates.up + group * size, size)
            prefetch(floats(address_of_ints(updates.first_ranks + (group * WIDEST_TILE + LANES))), 1)
        last_slot = slot
    return count


@kernel
def _slot_of(rows: RowSet, row: int) -> int:
    slot: int = rows.adapter_slots[rows.sequences[row]]
    return slot


@kernel
def _changes_group(updates: PackedUpdates, group: int) -> bool:
    firsts = updates.first_ranks + group * WIDEST_TILE
    return updates.up_rank > 0 and (firsts[0] != NO_UPDATE or firsts[1] != NO_UPDATE)


@kernel
def _append(fetches: int, count: int, start: int, size: int) -> int:
    """It may write up to _AT_ONCE - 1 more addresses than it counts."""
    added = min(-(-size // FETCH_BYTES), MOST_FETCHES - _AT_ONCE - count)
    for at in range(0, added, _AT_ONCE):
        _store_addresses(fetches + 8 * (count + at), start + at * FETCH_BYTES)
    return count + added


@instruction(types.void, types.int64, types.int64)
def _store_addresses(builder: ir.IRBuilder, place: ir.Value, first: ir.Value) -> None:
    addresses = ir.VectorType(I64, _AT_ONCE)
    offsets = addresses([at * FETCH_BYTES for at in range(_AT_ONCE)])
    values = builder.add(emit_splat(builder, first), offsets)
    builder.store(values, builder.inttoptr(place, addresses.as_pointer()), align=8)
