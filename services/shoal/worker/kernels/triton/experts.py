"""A mixture of experts, with no trip to the host.

A pair is a row and one of its choices. Routing lists each expert's pairs, and a program of the grouped
product takes some pairs of one expert. It finds the weights through a table of addresses, so experts are
stored like any other matrix. Quantized experts have a product of their own, which decodes each tile of
weights as it needs it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl

from shoal.models.parameters import MixtureWeights
from shoal.models.spec import Activation
from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton import rowwise
from shoal.worker.kernels.triton.decoding import DESCRIPTOR_WORDS, Form, decode_tile, describe
from shoal.worker.kernels.triton.jit import INFINITY, kernel, pieces, power_of_two

_Layer = MixtureWeights[Linear, torch.Tensor]


class _Routing(NamedTuple):
    counts: torch.Tensor  # [experts]: how many pairs each has
    members: torch.Tensor  # [experts, rows]: its pairs
    pairs: int
    tile: int  # the pairs that one program takes
    tiles: int  # the most that any routing can need


class _FloatProduct:
    """One matrix of each of a layer's experts."""

    def __init__(self, matrices: Sequence[Linear], device: torch.device) -> None:
        self._outputs = matrices[0].outputs
        self._addresses = torch.tensor([each.floats.data_ptr() for each in matrices], device=device)

    def __call__(self, x: torch.Tensor, routing: _Routing, shares: torch.Tensor | None) -> torch.Tensor:
        """A row for each pair: times its share if `shares` is given, and else gated."""
        (count, rows), size = routing.members.shape, self._outputs // (2 if shares is None else 1)
        out = x.new_empty(routing.pairs, size)
        tensors = (x, self._addresses, routing.counts, routing.members, shares, out)
        sizes = (x.shape[1], size, routing.pairs // len(x), count, power_of_two(count))
        tiling = (routing.tile, 64, 128 // x.itemsize)
        _grouped_product[(routing.tiles * pieces(size, 64),)](*tensors, rows, *sizes, *tiling)
        return out


class _QuantizedProduct:
    """The same, where each part of each matrix may have its own form. Like parts share a launch."""

    def __init__(self, matrices: Sequence[Linear], device: torch.device) -> None:
        self._outputs = matrices[0].outputs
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

    def __call__(self, x: torch.Tensor, routing: _Routing, shares: torch.Tensor | None) -> torch.Tensor:
        (count, rows), out = routing.members.shape, x.new_empty(routing.pairs, self._outputs)
        for form, first, size, descriptors in self._launches:
            tensors = (x, descriptors, routing.counts, routing.members, shares, out)
            sizes = (x.shape[1], size, self._outputs, routing.pairs // len(x), count, power_of_two(count))
            grid = (routing.tiles * pieces(size, 32),)
            _decoding_product[grid](*tensors, rows, first, *sizes, routing.tile, 32, 32, *form)
        return rowwise.gate(out, Activation.SILU) if shares is None else out


class GroupedExperts:
    def __init__(self) -> None:
        # By the id of a layer, which the executor keeps alive for as long as this object.
        self._products: dict[int, list[_FloatProduct | _QuantizedProduct]] = {}

    def __call__(self, x: torch.Tensor, logits: torch.Tensor, layer: _Layer) -> torch.Tensor:
        """The weighted sum of each row's experts."""
        experts, rows = layer.spec, len(x)
        count, chosen, width = experts.count, experts.chosen, power_of_two(experts.count)
        pairs, each = rows * chosen, max(1, 512 // width)
        counts = x.new_zeros(count, dtype=torch.int32)
        members, shares = counts.new_empty(count, rows), x.new_empty(pairs, dtype=torch.float32)
        rules = (experts.sigmoid, experts.normalised, experts.groups, experts.chosen_groups, chosen)
        sizes = (count, width, power_of_two(chosen), each)
        _route[(pieces(rows, each),)](
            logits, layer.bias, counts, members, shares, rows, experts.scale, *rules, *sizes
        )

        tile = 16 if pairs <= 16 * count else 128 // x.itemsize
        routing = _Routing(counts, members, pairs, tile, min(pairs, pairs // tile + count))
        up, down = self._products_of(layer, x.device)
        return down(up(x, routing, None), routing, shares).view(rows, chosen, -1).sum(1)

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


@kernel
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    shares: tl.tensor,
    row_count: int,
    scale: float,
    SIGMOID: tl.constexpr,
    NORMALISED: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    CHOSEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHOSEN_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Appends each pair to members[expert], which has counts[expert] of them, and sets shares[pair]."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    ids, ranks = tl.arange(0, WIDTH)[None, :], tl.arange(0, CHOSEN_WIDTH)[None, :]
    x = tl.load(logits + rows * EXPERTS + ids, (rows < row_count) & (ids < EXPERTS), -INFINITY).to(tl.float32)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-x))
    else:
        scores = tl.exp(x - tl.max(x, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    ranking = scores
    if bias is not None:
        ranking += tl.load(bias + ids, ids < EXPERTS, 0)
    # Even a row of NaNs must choose different experts that exist, or it would overrun `members`.
    ranking = tl.where(ids < EXPERTS, tl.where(tl.abs(ranking) < 1e30, ranking, -1e30), -INFINITY)
    if CHOSEN_GROUPS < GROUPS:
        ranking = _keep_best_groups(ranking, ids, ids // (EXPERTS // GROUPS), GROUPS, CHOSEN_GROUPS)

    choices = tl.full([ROWS, CHOSEN_WIDTH], 0, tl.int32)
    weights = tl.full([ROWS, CHOSEN_WIDTH], 0, tl.float32)
    for rank in range(CHOSEN):
        best = tl.argmax(ranking, 1)[:, None]
        choices = tl.where(ranks == rank, best, choices)
        best_score = tl.sum(tl.where(ids == best, scores, 0), 1, keep_dims=True)
        weights = tl.where(ranks == rank, best_score, weights)
        ranking = tl.where(ids == best, -INFINITY, ranking)
    if NORMALISED:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    pairs, real = rows * CHOSEN + ranks, (rows < row_count) & (ranks < CHOSEN)
    places = tl.atomic_add(counts + choices, 1, real, sem="relaxed")
    tl.store(members + choices * row_count + places, pairs, real)
    tl.store(shares + pairs, weights * scale, real)


@kernel
def _keep_best_groups(
    ranking: tl.tensor, ids: tl.tensor, groups: tl.tensor, GROUPS: tl.constexpr, CHOSEN_GROUPS: tl.constexpr
) -> tl.tensor:
    strengths = tl.full(ranking.shape, -INFINITY, tl.float32)  # each expert holds its group's
    for group in range(GROUPS):
        own = tl.where(groups == group, ranking, -INFINITY)
        second = tl.max(tl.where(ids == tl.argmax(own, 1)[:, None], -INFINITY, own), 1)
        strengths = tl.where(groups == group, (tl.max(own, 1) + second)[:, None], strengths)
    kept = tl.full(ranking.shape, -INFINITY, tl.float32)
    for _ in range(CHOSEN_GROUPS):
        strongest = tl.where(ids == tl.argmax(strengths, 1)[:, None], groups, 0)
        inside = groups == tl.sum(strongest, 1, keep_dims=True)
        kept, strengths = tl.where(inside, ranking, kept), tl.where(inside, -INFINITY, strengths)
    return kept


@kernel
def _find_tile(
    counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tile's expert, and its places among that expert's members. A spare tile's expert does not exist."""
    ids = tl.arange(0, WIDTH)
    tiles = (tl.load(counts + ids, ids < EXPERTS, 0) + PAIRS - 1) // PAIRS
    before = tl.cumsum(tiles, 0) <= tile
    places = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * PAIRS + tl.arange(0, PAIRS)[:, None]
    return tl.sum(before.to(tl.int32), 0), places


@kernel
def _grouped_product(
    x: tl.tensor,
    addresses: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    row_count: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SHARING: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """out[pair] is its expert's matrix on x[pair // SHARING]: times its share if given, and else gated."""
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    expert, places = _find_tile(counts, tl.program_id(0) // ACROSS, EXPERTS, WIDTH, PAIRS)
    if expert >= EXPERTS:
        return
    real = places < tl.load(counts + expert)
    pairs = tl.load(members + expert * row_count + places, real, 0).to(tl.int64)
    matrix = tl.multiple_of(tl.load(addresses + expert).to(tl.pointer_type(x.dtype.element_ty)), 16)
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]

    sums, ups = tl.full([PAIRS, COLUMNS], 0, tl.float32), tl.full([PAIRS, COLUMNS], 0, tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inputs = start + tl.arange(0, DEPTH)
        values = tl.load(
            x + pairs // SHARING * INPUTS + inputs[None, :], real & (inputs[None, :] < INPUTS), 0
        )
        at = matrix + columns * INPUTS + inputs[:, None]
        inside = (columns < OUTPUTS) & (inputs[:, None] < INPUTS)
        sums = tl.dot(values, tl.load(at, inside, 0), sums, input_precision="ieee")
        if shares is None:
            ups = tl.dot(values, tl.load(at + OUTPUTS * INPUTS, inside, 0), ups, input_precision="ieee")
    if shares is None:
        sums *= ups / (1 + tl.exp(-sums))
    else:
        sums *= tl.load(shares + pairs, real, 0)
    tl.store(out + pairs * OUTPUTS + columns, sums, real & (columns < OUTPUTS))


@kernel
def _decoding_product(
    x: tl.tensor,
    descriptors: tl.tensor,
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
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    expert, places = _find_tile(counts, tl.program_id(0) // ACROSS, EXPERTS, WIDTH, PAIRS)
    descriptor = descriptors + expert * DESCRIPTOR_WORDS
    if tl.load(descriptor, expert < EXPERTS, 0) == 0:
        return
    real = places < tl.load(counts + expert)
    pairs = tl.load(members + expert * row_count + places, real, 0).to(tl.int64)
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]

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
    if shares is not None:
        sums *= tl.load(shares + pairs, real, 0)
    tl.store(out + pairs * ALL_OUTPUTS + first_output + columns, sums, real & (columns < OUTPUTS))
