"""Operations that take each number of a row by itself."""

import math

from shoal.worker.kernels.cpu.activations import Epilogue, activate
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.structs import Floats
from shoal.worker.kernels.cpu.native.vectors import Pointer, exp, float32, full, load, store
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, row_of

_CHUNK_COLUMNS = 4096


class Elementwise(CpuOperation):
    """A chunk is a run of one row's columns, so that threads share even one row of logits.

    The target may be the source itself.
    """

    source: Buffer
    target: Buffer

    @kernel
    def count_chunks(self) -> int:
        return self.rows.count * -(-self.source.width // _CHUNK_COLUMNS)


@kernel
def _row_and_columns(x: Buffer, chunk: int) -> tuple[int, range]:
    row, run = divmod(chunk, -(-x.width // _CHUNK_COLUMNS))
    return row, range(run * _CHUNK_COLUMNS, min((run + 1) * _CHUNK_COLUMNS, x.width), LANES)


class Gate(Elementwise):
    gates: Buffer  # as wide as the source, or with one column for all
    activation: int  # an Epilogue, of which STORE leaves the gates as they are

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        row, columns = _row_and_columns(self.source, chunk)
        source, gates, target = row_of(self.source, row), row_of(self.gates, row), row_of(self.target, row)
        activation, is_shared = self.activation, self.gates.width == 1
        for at in columns:
            gate = full(gates[0]) if is_shared else load(gates + at)
            if activation != Epilogue.STORE:
                gate = activate(gate, activation)
            store(target + at, load(source + at) * gate)


class Scale(Elementwise):
    """Multiplies by a learned `factor`, or else by the growth that models/spec.py gives a row's queries."""

    factor: Floats = None
    growth_rate: float = 0.0
    growth_interval: int = 1

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        row, columns = _row_and_columns(self.source, chunk)
        source, target = row_of(self.source, row), row_of(self.target, row)
        if self.factor:
            factor = self.factor[0]
        else:
            intervals = self.rows.positions[row] // self.growth_interval
            factor = float32(1 + self.growth_rate * math.log(1.0 + intervals))
        for at in columns:
            store(target + at, load(source + at) * factor)


class Cap(Elementwise):
    """limit * tanh(x / limit), where tanh(z) is 1 - 2 / (1 + exp(2z))."""

    limit: float

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        row, columns = _row_and_columns(self.source, chunk)
        source, target, limit = row_of(self.source, row), row_of(self.target, row), self.limit
        for at in columns:
            store(target + at, limit - 2 * limit / (1.0 + exp(load(source + at) * (2 / limit))))
