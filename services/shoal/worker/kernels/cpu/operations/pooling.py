"""Turns the rows of an embedder's input into one."""

from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.vectors import Pointer, load, maximum, store
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, row_of


class PoolRows(CpuOperation):
    """A chunk is one logit row. It takes in the rows from that one to its sequence's end, in order."""

    source: Buffer
    target: Buffer
    takes_maximum: bool  # or else the mean

    @kernel
    def count_chunks(self) -> int:
        return self.rows.count

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        rows, target, width = self.rows, row_of(self.target, chunk), self.source.width
        first, end = rows.chosen[chunk], rows.starts[rows.sequences[chunk] + 1]
        for at in range(0, width, LANES):
            store(target + at, load(row_of(self.source, first) + at))
        for row in range(first + 1, end):
            source = row_of(self.source, row)
            for at in range(0, width, LANES):
                x, pooled = load(source + at), load(target + at)
                # `maximum` keeps only a NaN in its second operand, so x * 0 brings in one from x.
                store(target + at, maximum(x, pooled) + x * 0.0 if self.takes_maximum else pooled + x)
        if not self.takes_maximum:
            for at in range(0, width, LANES):
                store(target + at, load(target + at) / (end - first))
