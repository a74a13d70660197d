"""The experts of a mixture, as two grouped products.

A pair is a row and one of its choices. Routing lists each expert's pairs, and a program of the grouped
product takes a tile: some pairs of one expert. It finds the weights through a table of addresses, so experts
are stored like any other matrix. Quantized experts have a product of their own, which decodes each tile of
weights as it needs it.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
import triton.language as tl

from shoal.models.spec import Activation
from shoal.models.weights import MixtureWeights
from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton import rowwise
from shoal.worker.kernels.triton.decoding import DESCRIPTOR_WORDS, Form, decode_tile, describe
from shoal.worker.kernels.triton.jit import kernel, pieces, power_of_two
from shoal.worker.kernels.triton.routing import Routing, route
from shoal.worker.kernels.triton.rowwise import gating_factors

_Layer = MixtureWeights[Linear, torch.Tensor]


class _FloatProduct:
    """One matrix of each of a layer's experts."""

    def __init__(self, matrices: Sequence[Linear], device: torch.device) -> None:
        self._outputs, self._biases = matrices[0].outputs, _stack_biases(matrices)
        self._addresses = torch.tensor([each.floats.data_ptr() for each in matrices], device=device)

    def __call__(self, x: torch.Tensor, routing: Routing, activation: Activation | None) -> torch.Tensor:
        """A row for each pair: gated if an activation is given, and else times the pair's share."""
        (count, rows), size = routing.members.shape, self._outputs // (2 if activation else 1)
        out, (tile, tiles) = x.new_empty(len(routing.shares), size), _plan_tiles(routing, x.itemsize)
        tensors = (x, self._addresses, self._biases, *routing, out)
        sizes = (x.shape[1], size, len(out) // len(x), count, power_of_two(count))
        _grouped_product[(tiles * pieces(size, 64),)](
            *tensors, rows, activation and activation.value, *sizes, tile, 64, 128 // x.itemsize
        )
        return out


class _QuantizedProduct:
    """The same, where each part of each matrix may have its own form. Like parts share a launch."""

    def __init__(self, matrices: Sequence[Linear], device: torch.device) -> None:
        self._outputs, self._biases = matrices[0].outputs, _stack_biases(matrices)
        # For each form and run of outputs, each expert's descriptor: zeros if it has no such part.
        tables: dict[tuple[Form, int, int], list[list[int]]]
        tables = defaultdict(lambda: [[0] * DESCRIPTOR_WORDS.value] * len(matrices))
        for expert, matrix in enumerate(matrices):
            first = 0
            for part in matrix.parts:
                form, descriptor = describe(part)
                tables[form, first, part.shape[0]][expert] = descriptor
                first += part.shape[0]
        self._launches = [(*key, torch.tensor(table, device=device)) for key, table in tables.items()]

    def __call__(self, x: torch.Tensor, routing: Routing, activation: Activation | None) -> torch.Tensor:
        (count, rows), out = routing.members.shape, x.new_empty(len(routing.shares), self._outputs)
        (tile, tiles), shares = _plan_tiles(routing, x.itemsize), None if activation else routing.shares
        for form, first, size, descriptors in self._launches:
            tensors = (x, descriptors, self._biases, routing.counts, routing.members, shares, out)
            sizes = (x.shape[1], size, self._outputs, len(out) // len(x), count, power_of_two(count))
            _decoding_product[(tiles * pieces(size, 32),)](*tensors, rows, first, *sizes, tile, 32, 32, *form)
        return rowwise.gate(out, activation) if activation else out


class GroupedExperts:
    def __init__(self) -> None:
        # By the id of a layer, which the executor keeps alive for as long as this object.
        self._products: dict[int, list[_FloatProduct | _QuantizedProduct]] = {}

    def __call__(self, x: torch.Tensor, logits: torch.Tensor, layer: _Layer) -> torch.Tensor:
        """The weighted sum of each row's experts. x is contiguous."""
        routing, (up, down) = route(logits, layer), self._products_of(layer, x.device)
        outputs = down(up(x, routing, layer.spec.activation), routing, None)
        return outputs.view(len(x), layer.spec.chosen, -1).sum(1)

    def _products_of(self, layer: _Layer, device: torch.device) -> list[_FloatProduct | _QuantizedProduct]:
        """Made in a layer's first run, which is never a captured one."""
        if id(layer) not in self._products:
            self._products[id(layer)] = [
                (_QuantizedProduct if any(each.is_quantized for each in matrices) else _FloatProduct)(
                    matrices, device
                )
                for matrices in ([each.up for each in layer.experts], [each.down for each in layer.experts])
            ]
        return self._products[id(layer)]


def _stack_biases(matrices: Sequence[Linear]) -> torch.Tensor | None:
    biases = [each.bias for each in matrices if each.bias is not None]
    return torch.stack(biases) if biases else None


def _plan_tiles(routing: Routing, itemsize: int) -> tuple[int, int]:
    """How many pairs one program takes, and the most tiles that any routing can need."""
    pairs, experts = len(routing.shares), len(routing.counts)
    tile = 16 if pairs <= 16 * experts else 128 // itemsize
    return tile, min(pairs, pairs // tile + experts)


@kernel
def _find_work(
    counts: tl.tensor,
    members: tl.tensor,
    row_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The expert, the pairs, which pairs are real, and the columns. A spare tile's expert does not exist."""
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile, ids = tl.program_id(0) // ACROSS, tl.arange(0, WIDTH)
    tiles = (tl.load(counts + ids, ids < EXPERTS, 0) + PAIRS - 1) // PAIRS
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    places = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * PAIRS + tl.arange(0, PAIRS)[:, None]
    real = places < tl.load(counts + expert, expert < EXPERTS, 0)
    pairs = tl.load(members + expert * row_count + places, real, 0).to(tl.int64)
    return expert, pairs, real, tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@kernel
def _grouped_product(
    x: tl.tensor,
    addresses: tl.tensor,
    biases: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    row_count: int,
    ACTIVATION: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SHARING: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """out[pair] is its expert's matrix on x[pair // SHARING]: gated, or without an activation weighted."""
    expert, pairs, real, columns = _find_work(
        counts, members, row_count, OUTPUTS, EXPERTS, WIDTH, PAIRS, COLUMNS
    )
    if expert >= EXPERTS:
        return
    matrix = tl.multiple_of(tl.load(addresses + expert).to(tl.pointer_type(x.dtype.element_ty)), 16)

    sums, ups = tl.full([PAIRS, COLUMNS], 0, tl.float32), tl.full([PAIRS, COLUMNS], 0, tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inputs = start + tl.arange(0, DEPTH)
        values = tl.load(
            x + pairs // SHARING * INPUTS + inputs[None, :], real & (inputs[None, :] < INPUTS), 0
        )
        at = matrix + columns * INPUTS + inputs[:, None]
        inside = (columns < OUTPUTS) & (inputs[:, None] < INPUTS)
        sums = tl.dot(values, tl.load(at, inside, 0), sums, input_precision="ieee")
        if ACTIVATION is not None:
            ups = tl.dot(values, tl.load(at + OUTPUTS * INPUTS, inside, 0), ups, input_precision="ieee")
    if biases is not None:
        bias = biases + expert * OUTPUTS * (1 if ACTIVATION is None else 2) + columns
        sums += tl.load(bias, columns < OUTPUTS, 0)
        if ACTIVATION is not None:
            ups += tl.load(bias + OUTPUTS, columns < OUTPUTS, 0)
    if ACTIVATION is not None:
        sums, logits, ups = gating_factors(sums, ups, ACTIVATION)
        sums *= ups / (1 + tl.exp(-logits))
    else:
        sums *= tl.load(shares + pairs, real, 0)
    tl.store(out + pairs * OUTPUTS + columns, sums, real & (columns < OUTPUTS))


@kernel
def _decoding_product(
    x: tl.tensor,
    descriptors: tl.tensor,
    biases: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    row_count: int,
    first_output: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ALL_OUTPUTS: tl.constexpr,
    SHARING: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    HAS_SCALE_FACTORS: tl.constexpr,
    OFFSET_TYPE: tl.constexpr,
    HAS_OFFSET_FACTORS: tl.constexpr,
    HAS_INPUT_GROUPS: tl.constexpr,
) -> None:
    """OUTPUTS columns of out[pair] are its expert's part on x[pair // SHARING], times any share."""
    expert, pairs, real, columns = _find_work(
        counts, members, row_count, OUTPUTS, EXPERTS, WIDTH, PAIRS, COLUMNS
    )
    descriptor = descriptors + expert * DESCRIPTOR_WORDS
    if tl.load(descriptor, expert < EXPERTS, 0) == 0:
        return

    sums = tl.full([PAIRS, COLUMNS], 0, tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inputs = start + tl.arange(0, DEPTH)
        values = tl.load(
            x + pairs // SHARING * INPUTS + inputs[None, :], real & (inputs[None, :] < INPUTS), 0
        )
        # Past the matrix's edges, the last weights repeat. They meet zeros, or their sums are not stored.
        weights = decode_tile(
            descriptor,
            tl.minimum(columns, OUTPUTS - 1),
            tl.minimum(inputs, INPUTS - 1)[:, None],
            x.dtype.element_ty,
            BITS,
            GROUP_SIZE,
            SCALE_TYPE,
            HAS_SCALE_FACTORS,
            OFFSET_TYPE,
            HAS_OFFSET_FACTORS,
            HAS_INPUT_GROUPS,
        )
        sums = tl.dot(values, weights, sums, input_precision="ieee")
    if biases is not None:
        sums += tl.load(biases + expert * ALL_OUTPUTS + first_output + columns, columns < OUTPUTS, 0)
    if shares is not None:
        sums *= tl.load(shares + pairs, real, 0)
    tl.store(out + pairs * ALL_OUTPUTS + first_output + columns, sums, real & (columns < OUTPUTS))
