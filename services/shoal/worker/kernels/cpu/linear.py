"""Products with packed weights. A chunk is WIDEST_TILE panels of outputs, for one block of rows.

In a product over experts, the blocks are the rows' spans, and each has its own matrix.
"""

from shoal.worker.kernels.cpu.host import LANES, LATE_FETCH_ROWS, STREAMS, TILE_PANELS, TILE_ROWS, WIDEST_TILE
from shoal.worker.kernels.cpu.jit import kernel
from shoal.worker.kernels.cpu.records import OPERATION, Kind, Record, operation_at, rows_at
from shoal.worker.kernels.cpu.tiles import weight_tile
from shoal.worker.kernels.cpu.vectors import Pointer, exp, floats, ints, load, store

_COLUMNS = WIDEST_TILE * LANES
_BLOCK_FLOATS = 64 << 10  # a block of x should stay in the second-level cache while the weights stream by
_FEWEST_BLOCK_ROWS = 48  # fewer would wait for the weights
_MOST_BLOCK_ROWS = 192
_PREFETCH_BYTES, _LATE_PREFETCH_BYTES = 2048, 512
_OPERATION_BYTES = OPERATION.itemsize

SCRATCH_FLOATS = _MOST_BLOCK_ROWS * _COLUMNS


@kernel
def count_projection_chunks(op: Record) -> int:
    block_rows = min(max(_BLOCK_FLOATS // op.width, _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS)
    blocks = rows_at(op.rows).span_count if op.experts else -(-rows_at(op.rows).count // block_rows)
    chunks: int = blocks * op.groups
    return chunks


@kernel
def project(op: Record, chunk: int, chunks: int, sums: Pointer) -> None:
    block, blocks, group = chunk // op.groups, chunks // op.groups, chunk % op.groups
    every, matrix = rows_at(op.rows), op
    first_row, end = every.count * block // blocks, every.count * (block + 1) // blocks
    if op.experts:
        first_row, end = ints(every.spans)[block], ints(every.spans)[block + 1]
        matrix = operation_at(op.experts + ints(every.chosen)[block] * _OPERATION_BYTES)
    rows, run_bytes, plane_bytes = end - first_row, matrix.run_bytes, matrix.groups * matrix.run_bytes
    x = floats(op.source) + first_row * op.source_stride

    # Tiles are as even as can be, since a short one cannot keep the multipliers busy.
    tiles = -(-rows // TILE_ROWS)
    height, taller = rows // tiles, rows % tiles
    panels = TILE_PANELS[height + (taller > 0)]
    turns = -(-op.width // (2 * STREAMS))
    # A lone tile prefetches just ahead of itself. Several share out the prefetching of the next panels.
    near = _LATE_PREFETCH_BYTES if rows <= LATE_FETCH_ROWS else _PREFETCH_BYTES
    lead = near if tiles == 1 else run_bytes
    ahead_step = -(-run_bytes // (turns * tiles))
    for panel in range(0, WIDEST_TILE, panels):
        weight = matrix.weight + panel * STREAMS * plane_bytes + group * run_bytes
        row = 0
        for number in range(tiles):
            count = height + (number < taller)
            out = sums + (row * _COLUMNS + panel * LANES)
            tile = out, _COLUMNS, x + row * op.source_stride, op.source_stride, count, panels
            ahead = weight + lead + number * turns * ahead_step
            weight_tile(tile, matrix.format, weight, plane_bytes, turns, ahead, ahead_step)
            row += count

    _finish(op, sums, first_row, rows, group * _COLUMNS)


@kernel
def _finish(op: Record, sums: Pointer, first_row: int, rows: int, column: int) -> None:
    """Adds the bias, and writes sums [rows, _COLUMNS] to the target in the operation's way."""
    for row in range(rows):
        own, target = sums + row * _COLUMNS, floats(op.target) + (first_row + row) * op.target_stride
        if op.bias:
            for at in range(0, _COLUMNS, LANES):
                store(own + at, load(own + at) + load(floats(op.bias) + (column + at)))
        if op.kind == Kind.PROJECT_GATED:
            for at in range(0, _COLUMNS, 2 * LANES):
                gate, up = load(own + at), load(own + (at + LANES))
                store(target + (column + at) // 2, gate / (1.0 + exp(0.0 - gate)) * up)
        else:
            for at in range(0, _COLUMNS, LANES):
                out = target + (column + at)
                store(out, load(out) + load(own + at) if op.kind == Kind.PROJECT_ONTO else load(own + at))
