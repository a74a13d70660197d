"""The causal convolution of each channel along its sequence, with its history in the state slots."""

import numpy as np

from shoal.checkpoint.tensors import Tensor
from shoal.models.weights import ConvolutionWeights
from shoal.worker.engine.step import NO_STATE
from shoal.worker.kernels.cpu.activations import Epilogue, activate
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.structs import Floats, Struct
from shoal.worker.kernels.cpu.native.vectors import Pointer, fma, full, load, store
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, row_of
from shoal.worker.kernels.cpu.states import StatePart, part_in_slot

_CHUNK_CHANNELS = 512


class PackedConvolution(Struct):
    taps: Floats  # [width, channels]
    bias: Floats
    width: int
    channels: int  # padded with zeros to whole vectors
    silu: bool


def pack_convolution(weights: ConvolutionWeights[Tensor]) -> PackedConvolution:
    width, channels = weights.taps.shape
    padding = 0, -channels % LANES
    return PackedConvolution(
        taps=np.pad(weights.taps, ((0, 0), padding)),
        bias=np.pad(np.zeros(channels, np.float32) if weights.bias is None else weights.bias, padding),
        width=width,
        channels=channels + padding[1],
        silu=weights.silu,
    )


class Convolve(CpuOperation):
    """A chunk is a run of channels, for all the rows of one sequence."""

    source: Buffer
    target: Buffer
    weights: PackedConvolution
    history: StatePart

    def scratch_floats(self) -> int:
        return (self.weights.width - 1) * _CHUNK_CHANNELS

    @kernel
    def count_chunks(self) -> int:
        return self.rows.sequence_count * -(-self.weights.channels // _CHUNK_CHANNELS)

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        rows, weights, past = self.rows, self.weights, self.weights.width - 1
        sequence, run = divmod(chunk, chunks // rows.sequence_count)
        channel, first_row = run * _CHUNK_CHANNELS, rows.starts[sequence]
        count = min(_CHUNK_CHANNELS, weights.channels - channel)

        # The history is copied first, since the sequence may write the slot that it came from.
        slot = rows.state_sources[sequence]
        for age in range(past):
            stored = part_in_slot(self.history, slot) + (age * weights.channels + channel)
            for at in range(0, count, LANES):
                store(
                    scratch + (age * _CHUNK_CHANNELS + at),
                    full(0.0) if slot == NO_STATE else load(stored + at),
                )

        for row in range(first_row, rows.starts[sequence + 1]):
            target, sums, slot = (
                row_of(self.target, row) + channel,
                weights.bias + channel,
                rows.state_targets[row],
            )
            for tap in range(weights.width):
                read_row = row - past + tap
                x = row_of(self.source, read_row) + channel
                if read_row < first_row:
                    x = scratch + (read_row - first_row + past) * _CHUNK_CHANNELS
                factors = weights.taps + (tap * weights.channels + channel)
                for at in range(0, count, LANES):
                    store(target + at, fma(load(x + at), load(factors + at), load(sums + at)))
                sums = target
                if slot != NO_STATE and tap:  # The next row's history is this row's inputs but the oldest.
                    stored = part_in_slot(self.history, slot) + ((tap - 1) * weights.channels + channel)
                    for at in range(0, count, LANES):
                        store(stored + at, load(x + at))
            if weights.silu:
                for at in range(0, count, LANES):
                    store(target + at, activate(load(target + at), Epilogue.SILU))
