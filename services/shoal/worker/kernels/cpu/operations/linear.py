"""Products with packed weights."""

from shoal.worker.kernels.cpu.activations import Epilogue, activate, activate_gated, gelu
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
from shoal.worker.kernels.cpu.operations.low_rank import NO_ADAPTATION, Adaptation, add_updates
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, RowSet, row_of
from shoal.worker.kernels.cpu.packing import PackedMatrix
from shoal.worker.kernels.cpu.tiles import (
    FEWEST_FETCHING_ROWS,
    fetching_weight_tile,
    weight_tile,
)

GROUP_COLUMNS = WIDEST_TILE * LANES
assert GROUP_COLUMNS == RUN_OUTPUTS == 2 * LANES, "finish_rows serves the integer products too"
_BLOCK_FLOATS = 64 << 10  # a block of x should stay in the second-level cache while the weights stream by
_FEWEST_BLOCK_ROWS = 48  # fewer would wait for the weights
_MOST_BLOCK_ROWS = 192
_PREFETCH_BYTES, _LATE_PREFETCH_BYTES = 2048, 576
SUMS_FLOATS = _MOST_BLOCK_ROWS * GROUP_COLUMNS

_Rows = tuple[Pointer, int, int]  # the first, the stride, and how many


class Project(CpuOperation):
    """A chunk is WIDEST_TILE panels of outputs, for one block of rows.

    In a product `by_expert`, the blocks are the rows' spans, and `matrix` is the first expert's. With
    `heads`, it is the first head's, and each head's outputs take whole chunks of the target.
    """

    source: Buffer
    target: Buffer
    matrix: PackedMatrix
    epilogue: int = Epilogue.STORE
    by_expert: bool = False
    heads: int = 1
    is_adapted: bool = False  # only by expert; adapted_linear.py has the products by one matrix
    adaptation: Adaptation = NO_ADAPTATION

    def scratch_floats(self) -> int:
        return SUMS_FLOATS

    @kernel
    def count_chunks(self) -> int:
        blocks = self.rows.span_count if self.by_expert else count_blocks(self.rows, self.matrix)
        return self.heads * blocks * self.matrix.groups

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        every, matrix, head = self.rows, self.matrix, 0
        if self.heads > 1:
            chunks //= self.heads
            head, chunk = divmod(chunk, chunks)
            matrix = matrix[head]
        block, blocks, group = chunk // matrix.groups, chunks // matrix.groups, chunk % matrix.groups
        first, end = every.count * block // blocks, every.count * (block + 1) // blocks
        if self.by_expert:
            first, end, matrix = every.spans[block], every.spans[block + 1], matrix[every.chosen[block]]
            if not matrix.planes:  # This expert is quantized.
                return
        x = row_of(self.source, first) + head * matrix.inputs
        multiply_group(matrix, group, (x, self.source.stride, end - first), scratch, 0, 0)
        if self.is_adapted and every.has_adapters:
            add_updates(every, self.adaptation, (first, end, group), scratch)
        target = row_of(self.target, first) + head * matrix.groups * GROUP_COLUMNS
        finish_rows(
            matrix.bias,
            matrix.gated,
            self.epilogue,
            scratch,
            (target, self.target.stride, end - first),
            group,
        )


@kernel
def count_blocks(rows: RowSet, matrix: PackedMatrix) -> int:
    return -(-rows.count // min(max(_BLOCK_FLOATS // matrix.inputs, _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS))


@kernel
def multiply_group(
    matrix: PackedMatrix, group: int, source: _Rows, sums: Pointer, fetches: int, fetch_count: int
) -> None:
    """Leaves [rows, GROUP_COLUMNS] at `sums`. Meanwhile it prefetches from the addresses in a list."""
    (x, stride, rows), run_bytes, plane_bytes = source, matrix.run_bytes, matrix.groups * matrix.run_bytes
    # Tiles are as even as can be, since a short one cannot keep the multipliers busy.
    tiles = -(-rows // TILE_ROWS)
    height, taller = rows // tiles, rows % tiles
    panels = TILE_PANELS[height + (taller > 0)]
    turns = -(-matrix.inputs // (2 * STREAMS))
    # A lone tile prefetches just ahead of itself. Several share out the prefetching of the next panels.
    near = _LATE_PREFETCH_BYTES if rows <= LATE_FETCH_ROWS else _PREFETCH_BYTES
    lead = near if tiles == 1 else run_bytes
    ahead_step = -(-run_bytes // (turns * tiles))
    calls_left = tiles * WIDEST_TILE // panels if fetch_count else 0
    for panel in range(0, WIDEST_TILE, panels):
        weight = matrix.planes + panel * STREAMS * plane_bytes + group * run_bytes
        row = 0
        for number in range(tiles):
            count = height + (number < taller)
            tile = (
                sums + (row * GROUP_COLUMNS + panel * LANES),
                GROUP_COLUMNS,
                x + row * stride,
                stride,
                count,
                panels,
            )
            ahead = weight + lead + number * turns * ahead_step
            weights = matrix.format, weight, plane_bytes, turns, ahead, ahead_step
            if fetch_count and count >= FEWEST_FETCHING_ROWS:
                share = -(-fetch_count // calls_left)
                fetching_weight_tile(tile, weights, fetches, share)
                fetches, fetch_count, calls_left = fetches + 8 * share, fetch_count - share, calls_left - 1
            else:
                weight_tile(tile, weights)
            row += count


@kernel
def finish_rows(bias: Pointer, gated: bool, epilogue: int, sums: Pointer, target: _Rows, group: int) -> None:
    """Adds the bias to one group's sums, and writes them."""
    (first, stride, rows), column = target, group * GROUP_COLUMNS
    if bias:
        left, right = load(bias + column), load(bias + (column + LANES))
        for at in range(0, rows * GROUP_COLUMNS, GROUP_COLUMNS):
            store(sums + at, load(sums + at) + left)
            store(sums + (at + LANES), load(sums + (at + LANES)) + right)
    if gated:
        for row in range(rows):
            gate, up = load(sums + row * GROUP_COLUMNS), load(sums + (row * GROUP_COLUMNS + LANES))
            store(first + (row * stride + column // 2), activate_gated(gate, up, epilogue))
        return
    if epilogue == Epilogue.GELU:  # In a loop of its own, its many constants stay in registers.
        for at in range(0, rows * GROUP_COLUMNS, LANES):
            store(sums + at, gelu(load(sums + at)))
    elif epilogue != Epilogue.STORE and epilogue != Epilogue.ADD:
        for at in range(0, rows * GROUP_COLUMNS, LANES):
            store(sums + at, activate(load(sums + at), epilogue))
    for row in range(rows):
        for at in range(0, GROUP_COLUMNS, LANES):
            out, x = first + (row * stride + column + at), load(sums + (row * GROUP_COLUMNS + at))
            store(out, load(out) + x if epilogue == Epilogue.ADD else x)
