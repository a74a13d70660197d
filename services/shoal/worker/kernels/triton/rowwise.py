"""The kernels between the products. Each reads and writes the model's type, and computes in float32."""

import torch
import triton.language as tl

from shoal.models.spec import CLAMPED_SILU_LIMIT, CLAMPED_SILU_SLOPE, Activation
from shoal.worker.kernels.triton.jit import kernel, pieces, power_of_two, row_stride

GATE_ACTIVATIONS = (Activation.SILU, Activation.GELU_TANH, Activation.CLAMPED_SILU)

_VALUES = 2048  # for each program
_SILU, _GELU_TANH, _CLAMPED_SILU = (tl.constexpr(each.value) for each in GATE_ACTIVATIONS)
_LIMIT, _SLOPE = tl.constexpr(CLAMPED_SILU_LIMIT), tl.constexpr(CLAMPED_SILU_SLOPE)


def fill_drawn(tokens: torch.Tensor, drawn: torch.Tensor) -> None:
    """Replaces each negative t by drawn[-1 - t]. A failed draw feeds token 0: nobody reads that row."""
    _fill_drawn[(pieces(len(tokens), 256),)](tokens, drawn, len(tokens), drawn.stride(0), 256)


@kernel
def _fill_drawn(tokens: tl.tensor, drawn: tl.tensor, count: int, stride: int, ROWS: tl.constexpr) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = tl.load(tokens + rows, rows < count, 0)
    tl.store(tokens + rows, tl.maximum(tl.load(drawn + (-1 - token) * stride, token < 0, 0), 0), token < 0)


def rms_norm(x: torch.Tensor, scale: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Of each head of x, where a head is as wide as the scale."""
    size, out = len(scale), x.new_empty(x.shape)
    count, width = x.numel() // size, power_of_two(size)
    each, warps = max(1, _VALUES // width), min(max(4, width // 512), 16)
    sizes = (row_stride(x), x.shape[1] // size, size, width, each)
    _rms_norm[(pieces(count, each),)](x, scale, out, count, epsilon, *sizes, num_warps=warps)
    return out


@kernel
def _rms_norm(
    x: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    count: int,
    epsilon: float,
    ROW_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    EACH: tl.constexpr,
) -> None:
    heads = tl.program_id(0).to(tl.int64) * EACH + tl.arange(0, EACH)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    inside = (heads < count) & (columns < SIZE)
    values = tl.load(x + heads // HEADS * ROW_STRIDE + heads % HEADS * SIZE + columns, inside, 0).to(
        tl.float32
    )
    scales = tl.load(scale + columns, columns < SIZE, 0)
    shrink = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + epsilon)
    tl.store(out + heads * SIZE + columns, values * shrink * scales, inside)


def gate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    count, size = len(gate_up), gate_up.shape[1] // 2
    out, width = gate_up.new_empty(count, size), min(power_of_two(size), _VALUES)
    rows = _VALUES // width
    _gate[(pieces(count, rows) * pieces(size, width),)](
        gate_up, out, count, activation.value, size, width, rows
    )
    return out


@kernel
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    count: int,
    ACTIVATION: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (SIZE + WIDTH - 1) // WIDTH
    rows = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % ACROSS * WIDTH + tl.arange(0, WIDTH)[None, :]
    at, inside = gate_up + rows * 2 * SIZE + columns, (rows < count) & (columns < SIZE)
    gates, ups = tl.load(at, inside, 0).to(tl.float32), tl.load(at + SIZE, inside, 0).to(tl.float32)
    gates, logits, ups = gating_factors(gates, ups, ACTIVATION)
    tl.store(out + rows * SIZE + columns, gates / (1 + tl.exp(-logits)) * ups, inside)


@kernel
def gating_factors(
    gates: tl.tensor, ups: tl.tensor, ACTIVATION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Every gated activation is a * sigmoid(b) * c. This gives a, b and c."""
    if ACTIVATION == _CLAMPED_SILU:  # Unlike tl.minimum, these comparisons keep a NaN.
        gates = tl.where(gates > _LIMIT, _LIMIT, gates)
        ups = tl.where(ups > _LIMIT, _LIMIT, tl.where(ups < -_LIMIT, -_LIMIT, ups)) + 1
        logits = _SLOPE * gates
    elif ACTIVATION == _GELU_TANH:  # (1 + tanh(z)) / 2 is sigmoid(2z), and 1.5958 is 2 * sqrt(2 / pi).
        logits = 1.5957691216057308 * (gates + 0.044715 * gates * gates * gates)
    else:
        tl.static_assert(ACTIVATION == _SILU)
        logits = gates
    return gates, logits, ups
