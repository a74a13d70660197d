"""Sends rows to their experts, and brings the results back.

Each row is copied once for each expert that it chose, and the copies are sorted by expert. A product then
takes them a span at a time, so it reads a chosen expert's weights once for all its rows, and no others.
"""

import math

from shoal.worker.kernels.cpu.host import LANES
from shoal.worker.kernels.cpu.jit import kernel
from shoal.worker.kernels.cpu.records import Record, router_at, rows_at
from shoal.worker.kernels.cpu.vectors import Pointer, exp, floats, fma, ints, load, store
from shoal.worker.kernels.noise import LARGEST

_SPAN_ROWS = 48


def scratch_floats(expert_count: int) -> int:
    return 3 * (expert_count + LANES)


@kernel
def route(op: Record, row: int, scratch: Pointer) -> None:
    """Writes the row's choices and their weights. NaN logits choose real experts, with NaN weights."""
    router, logits = router_at(op.router), floats(op.source) + row * op.source_stride
    count, scores = router.count, scratch
    merits = scores + (count + LANES)  # -inf for an expert that cannot be chosen

    peak, total = logits[0], 0.0
    for expert in range(count):
        peak = max(peak, logits[expert])
    for at in range(0, count, LANES):
        x = load(logits + at)
        store(scores + at, 1.0 / (1.0 + exp(0.0 - x)) if router.sigmoid else exp(x - peak))
    for expert in range(count):
        total += scores[expert]
        merit = scores[expert] + floats(op.bias)[expert] if op.bias else scores[expert]
        merits[expert] = merit if merit > -LARGEST / 2 else -LARGEST / 2
    if router.chosen_groups < router.groups:
        _keep_best_groups(router, merits, merits + count)

    choices, weights = (
        ints(router.choices) + row * router.chosen,
        floats(router.weights) + row * router.chosen,
    )
    chosen_total = 1e-20
    for number in range(router.chosen):
        choices[number] = expert = _take_best(merits, count)
        chosen_total += scores[expert]
    divisor = chosen_total if router.normalised else 1.0 if router.sigmoid else total
    for number in range(router.chosen):
        weights[number] = scores[choices[number]] / divisor * router.scale


@kernel
def _keep_best_groups(router: Record, merits: Pointer, sums: Pointer) -> None:
    size = router.count // router.groups
    for group in range(router.groups):
        best = second = -math.inf
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, merits[expert]), max(second, min(best, merits[expert]))
        sums[group] = best + second
    for _ in range(router.chosen_groups):
        _take_best(sums, router.groups)
    for expert in range(router.count):
        if sums[expert // size] > -math.inf:
            merits[expert] = -math.inf


@kernel
def _take_best(values: Pointer, count: int) -> int:
    best = 0
    for at in range(count):
        if values[at] > values[best]:
            best = at
    values[best] = -math.inf
    return best


@kernel
def sort_by_expert(op: Record) -> None:
    """Gives each choice its place among the copies, and cuts those into spans of one expert each."""
    router = router_at(op.router)
    copies, choices, cursors = rows_at(router.copies), ints(router.choices), ints(router.cursors)
    copies.count = rows_at(op.rows).count * router.chosen
    for expert in range(router.count):
        cursors[expert] = 0
    for at in range(copies.count):
        cursors[choices[at]] += 1
    first = spans = 0
    for expert in range(router.count):
        rows, cursors[expert] = cursors[expert], first
        parts = -(-rows // _SPAN_ROWS)
        for part in range(parts):
            ints(copies.spans)[spans], ints(copies.chosen)[spans] = first + rows * part // parts, expert
            spans += 1
        first += rows
    ints(copies.spans)[spans], copies.span_count = first, spans
    for at in range(copies.count):
        ints(router.places)[at] = cursors[choices[at]]
        cursors[choices[at]] += 1


@kernel
def scatter(op: Record, row: int) -> None:
    router, source = router_at(op.router), floats(op.source) + row * op.source_stride
    for choice in range(row * router.chosen, (row + 1) * router.chosen):
        target = floats(op.target) + ints(router.places)[choice] * op.target_stride
        for at in range(0, op.width, LANES):
            store(target + at, load(source + at))


@kernel
def gather(op: Record, row: int) -> None:
    """Adds the results in the order of the row's own choices, which no other row can affect."""
    router, target = router_at(op.router), floats(op.target) + row * op.target_stride
    for choice in range(row * router.chosen, (row + 1) * router.chosen):
        source = floats(op.source) + ints(router.places)[choice] * op.source_stride
        for at in range(0, op.width, LANES):
            store(target + at, fma(load(source + at), floats(router.weights)[choice], load(target + at)))
