"""A mixture of experts, with no trip to the host.

A pair is a row and one of its choices. Routing lists each expert's pairs, and a program of the grouped
product takes some pairs of one expert. It finds the weights through a table of addresses, so experts are
stored like any other matrix.
"""

import torch
import triton.language as tl

from shoal.models.parameters import MixtureWeights
from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton.jit import INFINITY, kernel, pieces, power_of_two

_Layer = MixtureWeights[Linear, torch.Tensor]


class GroupedExperts:
    def __init__(self) -> None:
        self._tables: dict[int, list[torch.Tensor]] = {}  # by the address of a layer's first expert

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
        tiles = min(pairs, pairs // tile + count)  # the most that any routing can need
        gate_ups, downs = self._addresses(layer)
        hidden, inner = layer.experts[0].down.weight.shape
        for table, weights, size, sharing in ((gate_ups, None, inner, chosen), (downs, shares, hidden, 1)):
            out = x.new_empty(pairs, size)
            tiling = (tile, 64, 128 // x.itemsize)
            tensors = (x, table, counts, members, weights, out)
            product_sizes = (x.shape[1], size, sharing, count, width)
            _grouped_product[(tiles * pieces(size, 64),)](*tensors, rows, *product_sizes, *tiling)
            x = out
        return x.view(rows, chosen, hidden).sum(1)

    def _addresses(self, layer: _Layer) -> list[torch.Tensor]:
        """Made in a layer's first run, which is never a captured one."""
        first = layer.experts[0].down.weight
        if first.data_ptr() not in self._tables:
            pairs = [(each.up.weight.data_ptr(), each.down.weight.data_ptr()) for each in layer.experts]
            tables = [torch.tensor(each, device=first.device) for each in zip(*pairs, strict=True)]
            self._tables[first.data_ptr()] = tables
        return self._tables[first.data_ptr()]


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
    tile, ids = tl.program_id(0) // ACROSS, tl.arange(0, WIDTH)
    tiles = (tl.load(counts + ids, ids < EXPERTS, 0) + PAIRS - 1) // PAIRS
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * PAIRS + tl.arange(0, PAIRS)[:, None]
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
