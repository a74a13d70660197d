"""Cases of the operations that take each row by itself. bench.py says what a case is."""

from functools import partial

import numpy as np

from shoal.models.spec import Activation, Mixture, Mlp, QueryGrowth
from shoal.models.weights import MixtureWeights
from tests.worker.kernels.cases.bench import (
    ACTIVATIONS,
    ENCODER_ACTIVATIONS,
    ROWS,
    TOKENS,
    WIDTH,
    sigmoid,
    softmax,
)


def embed(bench, x):
    table, values = bench.table(WIDTH)
    return lambda ops, _: ops.embed(table, 2.5), 2.5 * values[TOKENS]


def embed_positions(bench, x):
    table, values = bench.table(ROWS)
    return lambda ops, rows: ops.embed_positions(table, rows), x + values


def norm(bench, x, centered):
    weights, apply = bench.norm(WIDTH, centered)
    return lambda ops, rows: ops.norm(rows, weights), apply(x)


def add(bench, x):
    matrix, apply = bench.linear(WIDTH, WIDTH)
    return lambda ops, rows: ops.add(ops.project(rows, matrix), rows), x + apply(x)


def project(bench, x, biased, adds):
    (first, apply_first), (second, apply) = bench.linear(37, WIDTH, biased), bench.linear(WIDTH, 37, biased)
    expected = apply(apply_first(x)) + x * adds
    return lambda ops, rows: ops.project(ops.project(rows, first), second, rows if adds else None), expected


def project_up(bench, x, **options):
    mlp, apply = bench.mlp(Mlp(size=37, **options))
    return lambda ops, rows: ops.project(ops.project_up(rows, mlp), mlp.down), apply(x)


def norm_by_heads(bench, x):
    weights, apply = bench.norm(14)
    return lambda ops, rows: ops.norm(rows, weights), apply(x.reshape(ROWS, -1, 14)).reshape(x.shape)


def gate(bench, x, activation, width):
    matrix, apply = bench.linear(width, WIDTH)
    expected = x * (ACTIVATIONS[activation](apply(x)) if activation else apply(x))
    return lambda ops, rows: ops.gate(rows, ops.project(rows, matrix), activation), expected


def scale(bench, x):
    factor, value = bench.vector(1)
    return lambda ops, rows: ops.scale(rows, factor), x * value


def scale_queries(bench, x):
    expected = x * (1 + 0.3 * np.log(1 + np.arange(ROWS)[:, None] // 9))
    return lambda ops, rows: ops.scale_queries(rows, QueryGrowth(rate=0.3, interval=9)), expected


def cap(bench, x):
    """The rows are so wide that a back end may divide them."""
    (wide, widen), (narrow, apply) = bench.linear(4201, WIDTH, gain=3), bench.linear(WIDTH, 4201, gain=0.5)
    expected = apply(2.5 * np.tanh(widen(x) / 2.5))
    return lambda ops, rows: ops.project(ops.cap(ops.project(rows, wide), 2.5), narrow), expected


def project_heads(bench, x, heads, inputs, outputs):
    (first, apply_first), (last, apply_last) = (
        bench.linear(3 + heads * inputs, WIDTH),
        bench.linear(WIDTH, heads * outputs),
    )
    matrices, apply = bench.head_matrices(heads, outputs, inputs)

    def run(ops, rows):
        view = ops.columns(ops.project(rows, first), 3, 3 + heads * inputs)
        return ops.project(ops.project_heads(view, matrices, heads), last)

    return run, apply_last(apply(apply_first(x)[:, 3:]))


def columns(bench, x):
    """Neighbouring views are read and overwritten, and none of them harms the next."""
    (wide, widen), (linear, apply) = bench.linear(5 + 5 * WIDTH, WIDTH), bench.linear(WIDTH, WIDTH)
    (weights, normed), (factor, value) = bench.norm(WIDTH), bench.vector(1)

    def run(ops, rows):
        outer = ops.columns(ops.project(rows, wide), 2, 2 + 5 * WIDTH)
        a, b, c, d, e = (ops.columns(outer, at * WIDTH, (at + 1) * WIDTH) for at in range(5))
        total = ops.add(ops.scale(a, factor), b)
        total = ops.add(ops.project(e, linear, c), total)
        return ops.add(ops.gate(ops.norm(d, weights), e, Activation.SIGMOID), total)

    a, b, c, d, e = np.split(widen(x)[:, 2:-3], 5, 1)
    return run, a * value + b + c + apply(e) + normed(d) * sigmoid(e)


def held_results(bench, x):
    """Several results of the same operations are in use at once."""
    norms, linears = [bench.norm(WIDTH) for _ in range(3)], [bench.linear(WIDTH, WIDTH) for _ in range(3)]

    def run(ops, rows):
        normed = [ops.norm(rows, weights) for weights, _ in norms]
        for projected in [
            ops.project(each, matrix) for each, (matrix, _) in zip(normed, linears, strict=True)
        ]:
            rows = ops.add(projected, rows)
        return rows

    return run, x + sum(apply(normed(x)) for (_, normed), (_, apply) in zip(norms, linears, strict=True))


def mix_experts(bench, x, adds, count=6, chosen=2, **options):
    spec = Mixture(count=count, chosen=chosen, mlp_size=21, **options)
    router, route = bench.linear(count, WIDTH, spec.linear_biases)
    experts = [bench.mlp(spec.expert) for _ in range(count)]
    bias, biases = bench.vector(count) if spec.biased else (None, 0)
    scale, scales = bench.vector(count) if spec.expert_scales else (None, 1)
    router_norm, normed = bench.norm(WIDTH) if spec.own_norms else (None, lambda x: x)
    scores = (sigmoid if spec.sigmoid else softmax)(route(normed(x)))
    ranking = (scores + biases).reshape(ROWS, spec.groups, -1)
    strengths = np.sort(ranking)[..., -2:].sum(2)
    ranking[strengths < np.sort(strengths)[:, [-spec.chosen_groups]]] = -np.inf
    ranking = ranking.reshape(ROWS, -1)
    weights = scores * (ranking >= np.sort(ranking)[:, [-spec.chosen]])
    weights *= scales * spec.scale / (weights.sum(1, keepdims=True) if spec.normalised else 1)
    expected = x * adds + sum(weights[:, [at]] * apply(x) for at, (_, apply) in enumerate(experts))
    mixture = MixtureWeights(spec, router, bias, [each for each, _ in experts], scale)

    def run(ops, rows):
        routed_by = ops.norm(rows, router_norm) if router_norm else None
        return ops.mix_experts(rows, mixture, rows if adds else None, routed_by)

    return run, expected


GROUPED = {"sigmoid": True, "biased": True, "groups": 3, "chosen_groups": 2, "scale": 2.5}
ROW_CASES = {
    "embed": partial(embed),
    "embed_positions": partial(embed_positions),
    "RMSNorm": partial(norm, centered=False),
    "LayerNorm": partial(norm, centered=True),
    "add": partial(add),
    "project": partial(project, biased=False, adds=False),
    "project onto, biased": partial(project, biased=True, adds=True),
    **{
        f"project_up, {activation}{', gated' * gated}": partial(
            project_up, activation=activation, gated=gated, bias=not gated
        )
        for activation in (Activation.SILU, Activation.GELU_TANH)
        for gated in (True, False)
    },
    **{
        f"project_up, {activation}": partial(project_up, activation=activation, gated=False, bias=True)
        for activation in ENCODER_ACTIVATIONS
    },
    "experts, softmax": partial(mix_experts, adds=False, normalised=False),
    "experts, in groups": partial(mix_experts, adds=True, normalised=True, **GROUPED),
    "experts, clamped, with biases": partial(
        mix_experts, adds=True, normalised=True, activation=Activation.CLAMPED_SILU, linear_biases=True
    ),
    "experts, GELU, scaled, routed by other rows": partial(
        mix_experts,
        adds=False,
        normalised=True,
        activation=Activation.GELU_TANH,
        expert_scales=True,
        own_norms=True,
    ),
    "project_up, clamped": partial(project_up, activation=Activation.CLAMPED_SILU, bias=True),
    "project_heads": partial(project_heads, heads=3, inputs=13, outputs=37),
    "project_heads, whole tiles": partial(project_heads, heads=3, inputs=24, outputs=64),
    "RMSNorm by heads": partial(norm_by_heads),
    **{f"gate, {each}": partial(gate, activation=each, width=WIDTH) for each in (*ACTIVATIONS, None)},
    "gate, one column": partial(gate, activation=Activation.SIGMOID, width=1),
    "scale": partial(scale),
    "scale_queries": partial(scale_queries),
    "cap": partial(cap),
    "columns": partial(columns),
    "results that are held": partial(held_results),
}
