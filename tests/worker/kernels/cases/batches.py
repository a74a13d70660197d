"""Cases whose step has three sequences: encoders, pooling and adapters. bench.py says what a case is."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from shoal.common.pooling import PoolingMode
from shoal.models.spec import Activation, Mlp, Pooling
from shoal.models.weights import MlpWeights
from shoal.worker.engine.step import NO_ADAPTER
from tests.worker.kernels.cases.bench import ACTIVATIONS, PLAIN, ROWS, TOKENS, WIDTH, softmax
from tests.worker.models.driving import Feed, make_step

RUNS = list(pairwise([0, 9, 10, ROWS]))  # each sequence's rows
PAGES = [[4], [1], [3, 0, 2]]
FIRST_POOLED = [2, 9, 10]  # each sequence's logit row, in a case that `narrows`
SLOTS = [1, NO_ADAPTER, 0]
ROW_SLOTS = np.repeat(SLOTS, [end - start for start, end in RUNS])
TOKEN_TYPES = (np.arange(ROWS, dtype=np.int32) // 7) % 2


def batch_step(case):
    options = case.keywords
    feeds = [
        Feed(TOKENS[start:end], 0, pages, [first - start] if options.get("narrows") else None, slot)
        for (start, end), pages, first, slot in zip(RUNS, PAGES, FIRST_POOLED, SLOTS, strict=True)
    ]
    step = make_step(*feeds)
    if "spec" not in options:
        return step
    types = TOKEN_TYPES if "token_types" in options["spec"] else step.token_types
    return replace(step, adapter_slots=step.adapter_slots[:0], token_types=types)


def embed_token_types(bench, x, spec):
    table, values = bench.table(spec["token_types"])
    return lambda ops, rows: ops.embed_token_types(table, rows), x + values[TOKEN_TYPES]


def pool_rows(bench, x, spec, narrows):
    mode, (matrix, apply) = spec["pooling"].mode, bench.linear(WIDTH, WIDTH)
    reduce = {PoolingMode.MEAN: np.mean, PoolingMode.MAX: np.max}[mode]
    pooled = np.array([reduce(x[first:end], 0) for first, (_, end) in zip(FIRST_POOLED, RUNS, strict=True)])
    return lambda ops, rows: ops.project(ops.pool_rows(rows, mode), matrix), apply(pooled)


def attend_both_ways(bench, x, spec, attention, narrows=False):
    heads, size = attention.heads, attention.head_size
    (qkv, apply_qkv), (output, apply) = (
        bench.linear(attention.qkv_size, WIDTH),
        bench.linear(WIDTH, heads * size),
    )

    def attended(rows):
        by_head = apply_qkv(rows).reshape(len(rows), -1, size).swapaxes(0, 1)
        q, keys_and_values = np.split(by_head, [heads])
        k, v = np.split(np.repeat(keys_and_values, attention.group_size, 0), 2)
        return (softmax(q @ k.swapaxes(1, 2) * attention.scale) @ v).swapaxes(0, 1).reshape(len(rows), -1)

    def run(ops, rows):
        queries = ops.rotate_and_store(ops.project(rows, qkv), 0, None)
        return ops.project(ops.attend(queries, 0, None, narrows), output)

    expected = apply(np.concatenate([attended(x[start:end]) for start, end in RUNS]))
    return run, expected[FIRST_POOLED] if narrows else expected


def adapted_mlp(bench, x, gated, narrows=False):
    """The slots' updates differ in their ranks, and in the outputs that they leave out."""
    spec, kept = Mlp(size=37, gated=gated, bias=True), FIRST_POOLED if narrows else slice(None)
    outputs = spec.size * (1 + gated)
    up_runs = [[(0, 5, 3), (5, 30, 20), (33, outputs, 1)], [(outputs - 37, outputs, 8)]]
    up, apply_up = bench.adapted_linear(outputs, WIDTH, up_runs, gated)
    down, apply_down = bench.adapted_linear(WIDTH, spec.size, [[], [(0, WIDTH, 17)]])

    def run(ops, rows):
        rows = ops.keep_logit_rows(rows) if narrows else rows
        return ops.project(ops.project_up(rows, MlpWeights(spec, up, down)), down, rows)

    gates, ups = np.split(apply_up(x, ROW_SLOTS), [spec.size], 1)
    activated = ACTIVATIONS[Activation.SILU](gates) * (ups if gated else 1)
    return run, (x + apply_down(activated, ROW_SLOTS))[kept]


ENCODER = {"spec": {"bidirectional": True}, "attention": replace(PLAIN, kv_heads=PLAIN.heads, rope=None)}
BATCH_CASES = {
    "embed_token_types": partial(embed_token_types, spec={"token_types": 2}),
    **{
        f"pool_rows, {mode}": partial(pool_rows, spec={"pooling": Pooling(mode=mode)}, narrows=True)
        for mode in (PoolingMode.MEAN, PoolingMode.MAX)
    },
    "attend both ways": partial(attend_both_ways, **ENCODER),
    "attend both ways, logit rows": partial(attend_both_ways, **ENCODER, narrows=True),
    "attend both ways, shared keys": partial(
        attend_both_ways, spec=ENCODER["spec"], attention=replace(PLAIN, rope=None)
    ),
    "adapters": partial(adapted_mlp, gated=False),
    "adapters, gated": partial(adapted_mlp, gated=True),
    "adapters, logit rows": partial(adapted_mlp, gated=True, narrows=True),
}
