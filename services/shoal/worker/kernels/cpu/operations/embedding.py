"""Looks rows up in a table of embeddings."""

from shoal.worker.kernels.cpu.native.host import LANES, STREAMS, WIDEST_TILE
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.vectors import Pointer, float32
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, chunk_rows, row_of
from shoal.worker.kernels.cpu.packing import PackedMatrix
from shoal.worker.kernels.cpu.tiles import widen_pair


class Embed(CpuOperation):
    """An embedding is one lane of a panel of a packed matrix, which lets a tied model keep a single copy."""

    table: PackedMatrix
    target: Buffer
    by_position: bool = False  # If so, the row for each position is added to the target.
    scale: float = 1.0

    def scratch_floats(self) -> int:
        return 2 * LANES

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        table, scale = self.table, float32(self.scale)
        indices = self.rows.positions if self.by_position else self.rows.tokens
        for row in chunk_rows(self.rows, chunk):
            panel, lane, target = indices[row] // LANES, indices[row] % LANES, row_of(self.target, row)
            for pair in range((table.inputs + 1) // 2):
                plane = panel % WIDEST_TILE * STREAMS + pair % STREAMS
                run = table.planes + (plane * table.groups + panel // WIDEST_TILE) * table.run_bytes
                widen_pair(scratch, table.format, run, pair // STREAMS)
                for half in range(2):
                    value, at = scratch[half * LANES + lane] * scale, 2 * pair + half
                    target[at] = target[at] + value if self.by_position else value
