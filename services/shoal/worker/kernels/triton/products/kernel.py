"""The one kernel for products of floats or of quantized weights, in dense layers and in experts.

A program computes a tile of outputs for a tile of rows, as weights times rows transposed. That way round,
decoded weights go from registers straight to the tensor cores, and a few rows need little padding.

With experts, a pair is a row and one of its choices. A program takes some pairs of one expert, and finds that
expert's tensors in a table of addresses.
"""

from dataclasses import dataclass

import triton.language as tl

from shoal.worker.kernels.triton.jit import kernel
from shoal.worker.kernels.triton.products.dequantizing import (
    WeightForm,
    WeightTensors,
    load_columns,
    load_weights,
)
from shoal.worker.kernels.triton.rowwise import gated

_ADDRESSES = tl.constexpr(len(WeightTensors._fields))  # for each expert
# So many tiles of rows cross the matrix together, so that both they and its weights stay in the L2 cache.
_BAND = tl.constexpr(8)


@dataclass(frozen=True, kw_only=True)
class ProductSpec:
    """All that is fixed about a product when it is compiled, but for its tiles."""

    form: WeightForm
    outputs: int  # of one head. With an activation, the matrix has this many gates and then as many ups.
    first_output: int  # among those of all the matrix's parts
    all_outputs: int  # the length of a row of results
    heads: int = 1  # Each has its own run of the inputs, of the weights and of the outputs.
    activation: str | None = None
    adds: bool = False  # to the results that are there
    keeps_float32: bool = False  # for its results
    fp8_block: int = 0  # If rows come as FP8, how many of their inputs share a scale.
    experts: int = 0
    expert_width: int = 0  # a power of 2 that is no less
    chosen: int = 1  # experts, for each row
    takes_pairs: bool = False  # whether x has a row for each pair, whose results its share then weighs

    @property
    def scales_each_step(self) -> bool:
        """With scales for blocks on both sides, each block is summed by itself and then scaled."""
        return bool(self.fp8_block) and not self.form.scales_sums


@kernel
def multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    scale_factors: tl.tensor,
    offsets: tl.tensor,
    offset_factors: tl.tensor,
    input_groups: tl.tensor,
    bias: tl.tensor,
    addresses: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    shares: tl.tensor,
    updates: tl.tensor,
    is_updated: tl.tensor,
    out: tl.tensor,
    row_count: int,
    row_tiles: int,
    split_steps: int,
    SPEC: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The grid is tiles, splits and heads. A split sums `split_steps` runs of DEPTH inputs into out[split].

    With experts, the tensors of weights are any one expert's, and give only the types. `updates` are what
    adapters add to the gates and ups, in the rows that `is_updated` marks.
    """
    FORM: tl.constexpr = SPEC.form
    WRITTEN: tl.constexpr = OUTPUTS if SPEC.activation is None else OUTPUTS // 2
    row_tile, output_tile = _place_in_bands(row_tiles, (SPEC.outputs + WRITTEN - 1) // WRITTEN)
    if SPEC.experts:
        expert, rows, real = _find_pairs(counts, members, row_count, row_tile, SPEC, ROWS)
        own = addresses + expert * _ADDRESSES
        if tl.load(own, expert < SPEC.experts, 0) == 0:  # a spare tile, or an expert of another form
            return
        codes = _pointer_like(codes, own)
        if levels is not None:
            levels = _pointer_like(levels, own + 1)
        if scales is not None:
            scales = _pointer_like(scales, own + 2)
        if scale_factors is not None:
            scale_factors = _pointer_like(scale_factors, own + 3)
        if offsets is not None:
            offsets = _pointer_like(offsets, own + 4)
        if offset_factors is not None:
            offset_factors = _pointer_like(offset_factors, own + 5)
        if input_groups is not None:
            input_groups = _pointer_like(input_groups, own + 6)
        if bias is not None:
            bias += expert * (SPEC.all_outputs * OUTPUTS // WRITTEN)
    else:
        rows = row_tile * ROWS + tl.arange(0, ROWS)
        real = rows < row_count
    if SPEC.fp8_block:  # Casting the loaded values instead would take them through registers.
        x, codes = x.to(tl.pointer_type(tl.float8e4nv)), codes.to(tl.pointer_type(tl.float8e4nv))
    head, sources = tl.program_id(2), rows if SPEC.takes_pairs else rows // SPEC.chosen
    outputs = (head * SPEC.outputs + _matrix_rows(output_tile * WRITTEN, SPEC, OUTPUTS)).to(tl.int64)[:, None]
    x_rows = x + (sources[:, None] * SPEC.heads + head).to(tl.int64) * FORM.inputs
    tensors = (codes, levels, scales, scale_factors, offsets, offset_factors, input_groups)

    sums, first = tl.full([OUTPUTS, ROWS], 0, tl.float32), tl.program_id(1) * split_steps
    for step in range(first, tl.minimum(first + split_steps, (FORM.inputs + DEPTH - 1) // DEPTH)):
        inputs = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        inside = real[:, None] if FORM.inputs % DEPTH == 0 else real[:, None] & (inputs < FORM.inputs)
        values = tl.load(x_rows + inputs, inside, 0.0)
        if SPEC.fp8_block:
            weights = load_columns(codes + outputs * FORM.row_length, step, DEPTH, FORM.row_length)
        else:
            weights = load_weights(tensors, outputs, step, FORM, DEPTH, values.dtype)
        if SPEC.scales_each_step:
            tl.static_assert(SPEC.fp8_block == DEPTH)
            row_scales = tl.load(x_scales + step + sources * FORM.groups, real, 0)[None, :]
            output_scales = tl.load(scales + outputs * FORM.groups + step).to(tl.float32)
            sums += tl.dot(weights, values.T) * output_scales * row_scales
        else:
            sums = tl.dot(weights, values.T, sums, input_precision="ieee")

    if FORM.scales_sums:
        sums *= tl.load(scales + outputs).to(tl.float32)
        if SPEC.fp8_block:
            sums *= tl.load(x_scales + sources, real, 0)[None, :]
    if bias is not None:
        sums += tl.load(bias + SPEC.first_output + outputs).to(tl.float32)
    if SPEC.activation is not None:
        gates, ups = tl.split(tl.permute(tl.reshape(sums, OUTPUTS // 16, 2, 8, ROWS), 0, 2, 3, 1))
        if updates is not None:
            own_outputs = output_tile * WRITTEN + tl.arange(0, WRITTEN)[:, None]
            own_updates = updates + rows[None, :].to(tl.int64) * (2 * SPEC.outputs) + own_outputs
            updated = tl.load(is_updated + rows, real, False)[None, :] & (own_outputs < SPEC.outputs)
            gates += tl.reshape(tl.load(own_updates, updated, 0.0), OUTPUTS // 16, 8, ROWS)
            ups += tl.reshape(tl.load(own_updates + SPEC.outputs, updated, 0.0), OUTPUTS // 16, 8, ROWS)
        ACTIVATION: tl.constexpr = SPEC.activation  # Triton 3.6 cannot pass a plain string.
        sums = tl.reshape(gated(gates, ups, ACTIVATION), WRITTEN, ROWS)
    if shares is not None:
        sums *= tl.load(shares + rows, real, 0)[None, :]
    columns = output_tile * WRITTEN + tl.arange(0, WRITTEN)[:, None]
    starts = (tl.program_id(1) * row_count + rows[None, :]).to(tl.int64) * SPEC.all_outputs
    at = out + starts + (SPEC.first_output + head * SPEC.outputs + columns)
    wanted, results = real[None, :] & (columns < SPEC.outputs), sums.to(out.dtype.element_ty)
    if SPEC.adds:
        results = results.to(tl.float32) + tl.load(at, wanted, 0)
    tl.store(at, results, wanted)


@kernel
def _place_in_bands(row_tiles: tl.tensor, ACROSS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's tile of rows, and its tile of outputs."""
    first, place = tl.program_id(0) // (_BAND * ACROSS) * _BAND, tl.program_id(0) % (_BAND * ACROSS)
    height = tl.minimum(row_tiles - first, _BAND)
    return first + place % height, place // height


@kernel
def _find_pairs(
    counts: tl.tensor,
    members: tl.tensor,
    row_count: tl.tensor,
    tile: tl.tensor,
    SPEC: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its pairs, and which of them are real. A spare tile's expert does not exist."""
    ids = tl.arange(0, SPEC.expert_width)
    tiles = (tl.load(counts + ids, ids < SPEC.experts, 0) + PAIRS - 1) // PAIRS
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    places = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * PAIRS + tl.arange(0, PAIRS)
    real = places < tl.load(counts + expert, expert < SPEC.experts, 0)
    return expert, tl.load(members + expert * row_count + places, real, 0), real


@kernel
def _pointer_like(example: tl.tensor, address: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(example.dtype), 16)


@kernel
def _matrix_rows(first: tl.tensor, SPEC: tl.constexpr, OUTPUTS: tl.constexpr) -> tl.tensor:
    """The rows of weights for the outputs from `first` on. Past the last output, its row repeats."""
    places = tl.arange(0, OUTPUTS)
    if SPEC.activation is None:
        rows = tl.minimum(first + places, SPEC.outputs - 1)
    else:  # 8 gates alternate with their ups, because tensor cores give one thread the sums that are 8 apart.
        rows = tl.minimum(first + places // 16 * 8 + places % 8, SPEC.outputs - 1)
        rows += places // 8 % 2 * SPEC.outputs
    return rows
