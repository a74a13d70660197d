"""RMSNorm and LayerNorm."""

import math

from shoal.checkpoint.tensors import Tensor
from shoal.models.weights import NormWeights
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.structs import Floats, Struct
from shoal.worker.kernels.cpu.native.vectors import Pointer, first_lanes, float32, fma, full, load, sum_lanes
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, chunk_rows, row_of


class PackedNorm(Struct):
    """With a bias, it is a LayerNorm. With no scale either, it stands for no norm at all."""

    scale: Floats = None
    bias: Floats = None
    epsilon: float = 0.0


def pack_norm(weights: NormWeights[Tensor]) -> PackedNorm:
    return PackedNorm(scale=weights.scale, bias=weights.bias, epsilon=weights.spec.epsilon)


class Normalize(CpuOperation):
    source: Buffer
    target: Buffer
    norm: PackedNorm
    head_size: int  # Each run of so many columns is normed by itself.

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        for row in chunk_rows(self.rows, chunk):
            source, target = row_of(self.source, row), row_of(self.target, row)
            for at in range(0, self.source.width, self.head_size):
                normalize(self.norm, source + at, target + at, self.head_size)


@kernel
def normalize(norm: PackedNorm, source: Pointer, target: Pointer, size: int) -> None:
    scale, bias, mean = norm.scale, norm.bias, float32(0)
    if bias:
        total = full(0.0)
        for at in range(0, size, LANES):
            total = total + first_lanes(load(source + at), size - at, 0.0)
        mean = float32(sum_lanes(total) / size)
    squares = full(0.0)
    for at in range(0, size, LANES):
        x = first_lanes(load(source + at) - mean, size - at, 0.0)
        squares = fma(x, x, squares)
    factor = float32(1 / math.sqrt(sum_lanes(squares) / size + norm.epsilon))
    for at in range(size):
        target[at] = (source[at] - mean) * factor * scale[at]
    if bias:
        for at in range(size):
            target[at] += bias[at]
