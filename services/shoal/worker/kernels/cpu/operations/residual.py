"""Operations that only move rows, or add to the residual stream."""

from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.vectors import Pointer, load, store
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, chunk_rows, row_of


class Add(CpuOperation):
    source: Buffer
    target: Buffer

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        for row in chunk_rows(self.rows, chunk):
            source, target = row_of(self.source, row), row_of(self.target, row)
            for at in range(0, self.source.width, LANES):
                store(target + at, load(target + at) + load(source + at))


class Copy(CpuOperation):
    """It also writes a vector of zeros after each row, for a product that reads past the row's width."""

    source: Buffer
    target: Buffer
    narrows: bool = False  # If so, `rows` are the logit rows, and the source has all the step's rows.

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        for row in chunk_rows(self.rows, chunk):
            source = row_of(self.source, self.rows.chosen[row] if self.narrows else row)
            target = row_of(self.target, row)
            for at in range(0, self.source.width, LANES):
                store(target + at, load(source + at))
            store(target + self.source.width, 0.0)
