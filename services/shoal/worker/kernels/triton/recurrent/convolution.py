"""A causal depthwise convolution, which keeps each sequence's last inputs in a state slot.

All rows are computed at once. Any row may write the slot that its sequence's first rows read, so one kernel
copies each sequence's history out of its slot, and a second one convolves and writes the slots.
"""

import torch
import triton.language as tl

from shoal.models.weights import ConvolutionWeights
from shoal.worker.kernels.triton.jit import ceil_div, kernel, power_of_two, row_stride
from shoal.worker.kernels.triton.layout import PackedStep
from shoal.worker.kernels.triton.options import KernelOptions
from shoal.worker.kernels.triton.recurrent.runs import RUN_WORDS, load_run

_VALUES = 1024  # for each program
_MOST_CHANNELS = 256  # for each program; its rows then find their neighbours' inputs in the L1 cache


def convolve(
    x: torch.Tensor,
    weights: ConvolutionWeights[torch.Tensor],
    states: torch.Tensor,
    step: PackedStep[torch.Tensor],
    options: KernelOptions,
) -> torch.Tensor:
    """`states` is [slots, taps - 1, channels], oldest first. A padding row's output is left unwritten."""
    (count, channels), run_count = x.shape, len(step.runs) // RUN_WORDS.value
    size = states.shape[1] * channels
    histories, out = states.new_empty(run_count, size), x.new_empty(count, channels)
    _copy_histories[(run_count, ceil_div(size, _VALUES))](states, step.runs, histories, size, _VALUES)
    width = min(power_of_two(channels), _MOST_CHANNELS)
    rows = _VALUES // width
    tensors = (x, weights.taps, weights.bias, histories, step.runs, step.row_runs, step.state_targets)
    sizes = (row_stride(x), channels, len(weights.taps), width, rows)
    _convolve[(ceil_div(count, rows), ceil_div(channels, width))](
        *tensors, states, out, count, weights.silu, *sizes, enable_fp_fusion=not options.deterministic
    )
    return out


@kernel
def _copy_histories(
    states: tl.tensor, runs: tl.tensor, histories: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    run, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    _, length, source = load_run(runs, run)
    inside = (length > 0) & (at < SIZE)
    history = tl.load(states + source * SIZE + at, inside & (source >= 0), 0)
    tl.store(histories + run * SIZE + at, history, inside)


@kernel
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    histories: tl.tensor,
    runs: tl.tensor,
    row_runs: tl.tensor,
    targets: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    count: int,
    SILU: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    run = tl.load(row_runs + rows, rows < count, 0).to(tl.int64)
    first, length, _ = load_run(runs, run)
    real = rows < first + length
    target, inside = tl.load(targets + rows, real, -1).to(tl.int64), real & (channels < CHANNELS)

    sums = tl.full([ROWS, WIDTH], 0, tl.float32)
    for tap in tl.static_range(TAPS):
        row = rows - (TAPS - 1 - tap)
        inputs = tl.load(x + row * ROW_STRIDE + channels, inside & (row >= first), 0).to(tl.float32)
        if tap < TAPS - 1:
            earlier = histories + ((run + 1) * (TAPS - 1) + row - first) * CHANNELS + channels
            inputs = tl.where(row >= first, inputs, tl.load(earlier, inside & (row < first), 0))
        sums += inputs * tl.load(taps + tap * CHANNELS + channels, channels < CHANNELS, 0)
        if tap > 0:
            kept = states + (target * (TAPS - 1) + tap - 1) * CHANNELS + channels
            tl.store(kept, inputs, inside & (target >= 0))
    if bias is not None:
        sums += tl.load(bias + channels, channels < CHANNELS, 0)
    if SILU:
        sums /= 1 + tl.exp(-sums)
    tl.store(out + rows * CHANNELS + channels, sums, inside)
