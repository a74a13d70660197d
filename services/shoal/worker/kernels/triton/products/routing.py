"""Chooses each row's experts, with no trip to the host. A pair is a row and one of its choices."""

from typing import NamedTuple

import torch
import triton.language as tl

from shoal.models.weights import MixtureWeights
from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton.jit import INFINITY, UNFUSED, ceil_div, kernel, power_of_two


class RoutedPairs(NamedTuple):
    counts: torch.Tensor  # [experts]: how many pairs each has
    members: torch.Tensor  # [experts, rows]: its pairs
    shares: torch.Tensor  # [pairs]: the weight of each one's output


def route(
    logits: torch.Tensor,
    real_rows: torch.Tensor,
    layer: MixtureWeights[Linear, torch.Tensor],
    choices: torch.Tensor | None = None,
) -> RoutedPairs:
    """`logits` is [rows, experts] in float32, and lacks the router's bias. Only `real_rows` are routed.

    If there are `choices`, [rows, chosen], each pair's expert is written there too.
    """
    spec, rows, width = layer.spec, len(logits), power_of_two(layer.spec.count)
    counts, each = logits.new_zeros(spec.count, dtype=torch.int32), max(1, 512 // width)
    routing = RoutedPairs(counts, counts.new_empty(spec.count, rows), logits.new_empty(rows * spec.chosen))
    vectors = (layer.router.bias, layer.bias, layer.expert_scales)
    rules = (spec.sigmoid, spec.normalised, spec.groups, spec.chosen_groups, spec.chosen)
    sizes = (spec.count, width, power_of_two(spec.chosen), each)
    _route[(ceil_div(rows, each),)](
        logits, real_rows, *vectors, *routing, choices, rows, spec.scale, *rules, *sizes, **UNFUSED
    )
    return routing


@kernel
def _route(
    logits: tl.tensor,
    real_rows: tl.tensor,
    logit_bias: tl.tensor,
    ranking_bias: tl.tensor,
    expert_scales: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    shares: tl.tensor,
    pair_experts: tl.tensor,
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
    if logit_bias is not None:
        x += tl.load(logit_bias + ids, ids < EXPERTS, 0).to(tl.float32)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-x))
    else:
        scores = tl.exp(x - tl.max(x, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    ranking = scores
    if ranking_bias is not None:
        ranking += tl.load(ranking_bias + ids, ids < EXPERTS, 0)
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
    weights *= scale
    if expert_scales is not None:
        weights *= tl.load(expert_scales + choices)
    pairs, real = rows * CHOSEN + ranks, tl.load(real_rows + rows, rows < row_count, False) & (ranks < CHOSEN)
    places = tl.atomic_add(counts + choices, 1, real, sem="relaxed")
    tl.store(members + choices * row_count + places, pairs, real)
    tl.store(shares + pairs, weights, real)
    if pair_experts is not None:
        tl.store(pair_experts + pairs, choices, real)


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
