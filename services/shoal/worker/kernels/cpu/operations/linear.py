"""Products with packed weights."""

from shoal.worker.kernels.cpu.activations import Epilogue, activate, activate_gated
from shoal.worker.kernels.cpu.integer.packing import RUN_OUTPUTS
from shoal.worker.kernels.cpu.native.host import (
    LANES,
    LATE_FETCH_ROWS,
    STREAMS,
    TILE_PANELS,
    TILE_ROWS,
    WIDEST_TILE,
)
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.vectors import Pointer, load, store
from shoal.worker.kernels.cpu.operations.low_rank import Adaptation, add_updates, is_adapted
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, row_of
from shoal.worker.kernels.cpu.packing import PackedMatrix
from shoal.worker.kernels.cpu.tiles import weight_tile

_COLUMNS = WIDEST_TILE * LANES
assert _COLUMNS == RUN_OUTPUTS, "finish_row serves the integer products too"
_BLOCK_FLOATS = 64 << 10  # a block of x should stay in the second-level cache while the weights stream by
_FEWEST_BLOCK_ROWS = 48  # fewer would wait for the weights
_MOST_BLOCK_ROWS = 192
_PREFETCH_BYTES, _LATE_PREFETCH_BYTES = 2048, 512


class Project(CpuOperation):
    """A chunk is WIDEST_TILE panels of outputs, for one block of rows.

    In a product `by_expert`, the blocks are the rows' spans, and `matrix` is the first expert's. With
    `heads`, it is the first head's, and each head's outputs take whole chunks of the target.
    """

    source: Buffer
    target: Buffer
    matrix: PackedMatrix
    adaptation: Adaptation
    epilogue: int = Epilogue.STORE
    by_expert: bool = False
    heads: int = 1

    def scratch_floats(self) -> int:
        return _MOST_BLOCK_ROWS * _COLUMNS

    @kernel
    def count_chunks(self) -> int:
        block_rows = min(max(_BLOCK_FLOATS // self.matrix.inputs, _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS)
        blocks = self.rows.span_count if self.by_expert else -(-self.rows.count // block_rows)
        return self.heads * blocks * self.matrix.groups

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        every, matrix, stride, head = self.rows, self.matrix, self.source.stride, 0
        if self.heads > 1:
            chunks //= self.heads
            head, chunk = divmod(chunk, chunks)
            matrix = matrix[head]
        block, blocks, group = chunk // matrix.groups, chunks // matrix.groups, chunk % matrix.groups
        first_row, end = every.count * block // blocks, every.count * (block + 1) // blocks
        if self.by_expert:
            first_row, end, matrix = every.spans[block], every.spans[block + 1], matrix[every.chosen[block]]
            if not matrix.planes:  # This expert is quantized.
                return
        rows, run_bytes, plane_bytes = end - first_row, matrix.run_bytes, matrix.groups * matrix.run_bytes
        x = row_of(self.source, first_row) + head * matrix.inputs

        # Tiles are as even as can be, since a short one cannot keep the multipliers busy.
        tiles = -(-rows // TILE_ROWS)
        height, taller = rows // tiles, rows % tiles
        panels = TILE_PANELS[height + (taller > 0)]
        turns = -(-matrix.inputs // (2 * STREAMS))
        # A lone tile prefetches just ahead of itself. Several share out the prefetching of the next panels.
        near = _LATE_PREFETCH_BYTES if rows <= LATE_FETCH_ROWS else _PREFETCH_BYTES
        lead = near if tiles == 1 else run_bytes
        ahead_step = -(-run_bytes // (turns * tiles))
        for panel in range(0, WIDEST_TILE, panels):
            weight = matrix.planes + panel * STREAMS * plane_bytes + group * run_bytes
            row = 0
            for number in range(tiles):
                count = height + (number < taller)
                out = scratch + (row * _COLUMNS + panel * LANES)
                tile = out, _COLUMNS, x + row * stride, stride, count, panels
                ahead = weight + lead + number * turns * ahead_step
                weight_tile(tile, matrix.format, weight, plane_bytes, turns, ahead, ahead_step)
                row += count

        if is_adapted(every, self.adaptation):
            add_updates(every, self.adaptation, first_row, end, group, scratch)
        for row in range(rows):
            target = row_of(self.target, first_row + row) + head * matrix.groups * _COLUMNS
            finish_row(
                matrix.bias, matrix.gated, self.epilogue, scratch + row * _COLUMNS, target, group * _COLUMNS
            )


@kernel
def finish_row(
    bias: Pointer, gated: bool, epilogue: int, sums: Pointer, target: Pointer, column: int
) -> None:
    """Adds the bias to one row's sums, and writes them to the target's row from this column on."""
    if bias:
        for at in range(0, _COLUMNS, LANES):
            store(sums + at, load(sums + at) + load(bias + (column + at)))
    if gated:
        for at in range(0, _COLUMNS, 2 * LANES):
            gate, up = load(sums + at), load(sums + (at + LANES))
            store(target + (column + at) // 2, activate_gated(gate, up, epilogue))
        return
    for at in range(0, _COLUMNS, LANES):
        out, x = target + (column + at), load(sums + at)
        if epilogue == Epilogue.ADD:
            x = load(out) + x
        elif epilogue != Epilogue.STORE:
            x = activate(x, epilogue)
        store(out, x)
