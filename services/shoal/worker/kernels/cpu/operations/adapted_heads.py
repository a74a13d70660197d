"""What the rows' adapters add to a product by heads. No activation follows one, so this comes afterwards."""

from shoal.worker.engine.step import NO_ADAPTER
from shoal.worker.kernels.cpu.adapters import PackedUpdates
from shoal.worker.kernels.cpu.low_rank_tiles import DOWN_RANKS, down_tile, up_tile
from shoal.worker.kernels.cpu.native.host import LANES, WIDEST_TILE
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.vectors import Pointer
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, row_of


class UpdateHeads(CpuOperation):
    """A chunk is one head of one span. In the target, each head's outputs take whole groups of panels."""

    source: Buffer
    target: Buffer
    entries: PackedUpdates  # [slots, heads]
    heads: int
    most_rank: int

    def scratch_floats(self) -> int:
        return self.most_rank + DOWN_RANKS

    @kernel
    def count_chunks(self) -> int:
        rows = self.rows
        for sequence in range(rows.sequence_count if rows.has_adapters else 0):
            slot = rows.adapter_slots[sequence]
            if slot != NO_ADAPTER and self.entries[slot * self.heads].down_rank:
                return self.heads * rows.span_count
        return 0

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        rows = self.rows
        head, span = divmod(chunk, rows.span_count)
        slot = rows.adapter_slots[rows.sequences[rows.spans[span]]]
        if slot == NO_ADAPTER or not self.entries[slot * self.heads].down_rank:
            return
        own, reduced = self.entries[slot * self.heads + head], (scratch, 0)
        inputs, outputs = self.source.width // self.heads, self.target.width // self.heads
        for row in range(rows.spans[span], rows.spans[span + 1]):
            x, out = row_of(self.source, row) + head * inputs, row_of(self.target, row) + head * outputs
            for rank in range(0, own.down_rank, DOWN_RANKS):
                down_tile(reduced, (x, 0), 1, inputs, own.format, own.down, rank, own.scales)
            for panel in range(0, outputs // LANES, WIDEST_TILE):
                up = own.up + panel * own.panel_bytes
                up_tile((out + panel * LANES, 0), reduced, (0, 0), 1, own.up_rank, own.format, up, up)
