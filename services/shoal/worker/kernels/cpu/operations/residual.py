"""Operations that only move the residual stream's rows, or add to them."""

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


class KeepLogitRows(CpuOperation):
    source: Buffer
    target: Buffer

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        for row in chunk_rows(self.rows, chunk):
            source, target = row_of(self.source, self.rows.chosen[row]), row_of(self.target, row)
            for at in range(0, self.source.width, LANES):
                store(target + at, load(source + at))
