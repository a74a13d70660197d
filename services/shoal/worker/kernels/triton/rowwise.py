"""The kernels between the products. Each reads and writes the model's type, and computes in float32."""

import math

import torch
import triton.language as tl

from shoal.models.spec import CLAMPED_SILU_LIMIT, CLAMPED_SILU_SLOPE, Activation
from shoal.models.weights import NormWeights
from shoal.worker.kernels.triton.jit import UNFUSED, ceil_div, kernel, power_of_two, row_stride

_VALUES = 2048  # for each program
_SILU, _CLAMPED_SILU = tl.constexpr(Activation.SILU.value), tl.constexpr(Activation.CLAMPED_SILU.value)
_GELU_TANH, _SIGMOID = tl.constexpr(Activation.GELU_TANH.value), tl.constexpr(Activation.SIGMOID.value)
_GELU, _TANH = tl.constexpr(Activation.GELU.value), tl.constexpr(Activation.TANH.value)
_LIMIT, _SLOPE = tl.constexpr(CLAMPED_SILU_LIMIT), tl.constexpr(CLAMPED_SILU_SLOPE)


def fill_drawn(tokens: torch.Tensor, drawn: torch.Tensor) -> None:
    """Replaces each negative t by drawn[-1 - t]. A failed draw feeds token 0, whose row is not used."""
    _fill_drawn[(ceil_div(len(tokens), 256),)](tokens, drawn, len(tokens), drawn.stride(0), 256)


@kernel
def _fill_drawn(tokens: tl.tensor, drawn: tl.tensor, count: int, stride: int, ROWS: tl.constexpr) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = tl.load(tokens + rows, rows < count, 0)
    tl.store(tokens + rows, tl.maximum(tl.load(drawn + (-1 - token) * stride, token < 0, 0), 0), token < 0)


def norm(x: torch.Tensor, weights: NormWeights[torch.Tensor]) -> torch.Tensor:
    """Of each head of x, where a head is as wide as the scale."""
    size, out = len(weights.scale), x.new_empty(x.shape)
    count, width = x.numel() // size, power_of_two(size)
    each, warps = max(1, _VALUES // width), min(max(4, width // 512), 16)
    rule = (weights.spec.epsilon, weights.spec.centered)
    sizes = (row_stride(x), x.shape[1] // size, size, width, each)
    _norm[(ceil_div(count, each),)](
        x, weights.scale, weights.bias, out, count, *rule, *sizes, num_warps=warps, **UNFUSED
    )
    return out


@kernel
def _norm(
    x: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: int,
    epsilon: float,
    CENTERED: tl.constexpr,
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
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / SIZE, 0)
    normed = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + epsilon) * scales
    if bias is not None:
        normed += tl.load(bias + columns, columns < SIZE, 0)
    tl.store(out + heads * SIZE + columns, normed, inside)


def gate(
    gates: torch.Tensor, ups: torch.Tensor | None, activation: Activation, out: torch.Tensor | None = None
) -> torch.Tensor:
    """The activation of the gates, times any ups. One column of gates may serve all columns of ups."""
    count, size = (gates if ups is None else ups).shape
    out, width = gates.new_empty(count, size) if out is None else out, min(power_of_two(size), _VALUES)
    rows = _VALUES // width
    strides = (row_stride(gates), gates.shape[1] < size, 0 if ups is None else row_stride(ups))
    _gate[(ceil_div(count, rows) * ceil_div(size, width),)](
        gates, ups, out, count, activation.value, *strides, size, width, rows, **UNFUSED
    )
    return out


def gate_halves(
    gate_up: torch.Tensor, activation: Activation, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Each row has its gates, and then its ups."""
    size = gate_up.shape[1] // 2
    return gate(gate_up[:, :size], gate_up[:, size:], activation, out)


@kernel
def _gate(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    count: int,
    ACTIVATION: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    ONE_GATE: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, columns, inside = _find_tile(count, SIZE, WIDTH, ROWS)
    if ONE_GATE:
        logits = tl.load(gates + rows * GATE_STRIDE, rows < count, 0)
    else:
        logits = tl.load(gates + rows * GATE_STRIDE + columns, inside, 0)
    factors = 1.0 if ups is None else tl.load(ups + rows * UP_STRIDE + columns, inside, 0).to(tl.float32)
    tl.store(out + rows * SIZE + columns, gated(logits.to(tl.float32), factors, ACTIVATION), inside)


@kernel
def gated(gates: tl.tensor, ups: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == _GELU:  # 0.7071 is 1 / sqrt(2).
        results = 0.5 * gates * (1 + tl.erf(0.7071067811865476 * gates)) * ups
    elif ACTIVATION == _TANH:
        results = (2 / (1 + tl.exp(-2 * gates)) - 1) * ups
    else:
        results = _gated_by_sigmoid(gates, ups, ACTIVATION)
    return results


@kernel
def _gated_by_sigmoid(gates: tl.tensor, ups: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Each of these activations is some factor times a sigmoid."""
    if ACTIVATION == _CLAMPED_SILU:  # Unlike tl.minimum, these comparisons keep a NaN.
        gates = tl.where(gates > _LIMIT, _LIMIT, gates)
        ups = tl.where(ups > _LIMIT, _LIMIT, tl.where(ups < -_LIMIT, -_LIMIT, ups)) + 1
        factors, logits = gates, gates * _SLOPE
    elif ACTIVATION == _GELU_TANH:  # (1 + tanh(z)) / 2 is sigmoid(2z), and 1.5958 is 2 * sqrt(2 / pi).
        factors, logits = gates, 1.5957691216057308 * (gates + 0.044715 * gates * gates * gates)
    elif ACTIVATION == _SIGMOID:
        factors, logits = 1.0, gates
    else:
        tl.static_assert(ACTIVATION == _SILU)
        factors, logits = gates, gates
    return factors / (1 + tl.exp(-logits)) * ups


def sum_terms(
    terms: torch.Tensor,
    out: torch.Tensor,
    adds: bool,
    bias: torch.Tensor | None = None,
    real_rows: torch.Tensor | None = None,
) -> None:
    """Sums [rows, terms, size] over its terms, in their order. A row that is not real has no terms."""
    count, term_count, size = terms.shape
    width = min(power_of_two(size), _VALUES // 4)  # Steps of few rows need more programs.
    rows = _VALUES // 4 // width
    # In vectors where they can be, so that the kernel knows the strides' alignment but not their values.
    vector = math.gcd(size, 8)
    strides = (terms.stride(0) // vector, terms.stride(1) // vector, vector, row_stride(out))
    _sum_terms[(ceil_div(count, rows) * ceil_div(size, width),)](
        terms, bias, real_rows, out, count, term_count, *strides, adds, size, width, rows
    )


@kernel
def _sum_terms(
    terms: tl.tensor,
    bias: tl.tensor,
    real_rows: tl.tensor,
    out: tl.tensor,
    count: int,
    term_count: int,
    row_vectors: int,
    term_vectors: int,
    VECTOR: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ADDS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, columns, inside = _find_tile(count, SIZE, WIDTH, ROWS)
    real = inside if real_rows is None else inside & tl.load(real_rows + rows, rows < count, False)
    sums = tl.full([ROWS, WIDTH], 0, tl.float32)
    for term in tl.range(term_count, loop_unroll_factor=4):
        sums += tl.load(terms + (rows * row_vectors + term * term_vectors) * VECTOR + columns, real, 0)
    if bias is not None:
        sums += tl.load(bias + columns, columns < SIZE, 0)
    at = out + rows * OUT_STRIDE + columns
    if ADDS:
        sums += tl.load(at, inside, 0)
    tl.store(at, sums, inside)


@kernel
def _find_tile(
    count: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows and columns of [count, SIZE], and which of them exist."""
    ACROSS: tl.constexpr = (SIZE + WIDTH - 1) // WIDTH
    rows = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % ACROSS * WIDTH + tl.arange(0, WIDTH)[None, :]
    return rows, columns, (rows < count) & (columns < SIZE)
