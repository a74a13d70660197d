"""Sends rows to their experts, and brings the results back.

Each row is copied once for each expert that it chose, and the copies are sorted by expert. A product then
takes them a span at a time, so it reads a chosen expert's weights once for all its rows, and no others.
"""

import math

from shoal.worker.engine.step import NO_ADAPTER
from shoal.worker.kernels.cpu.activations import Epilogue, activate
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.structs import Floats, Ints, Struct
from shoal.worker.kernels.cpu.native.vectors import (
    Pointer,
    any_above,
    exp,
    first_lanes,
    fma,
    full,
    if_at_least,
    load,
    max_lane,
    maximum,
    store,
)
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, RowSet, chunk_rows, row_of
from shoal.worker.kernels.noise import LARGEST

_SPAN_ROWS = 48


class Routing(Struct):
    """A mixture's rules, as in models/spec.py, and the memory that its layers use in turn."""

    count: int
    chosen: int
    sigmoid: bool
    normalised: bool
    groups: int
    chosen_groups: int
    scale: float
    choices: Ints  # [rows, chosen]
    weights: Floats  # [rows, chosen]
    places: Ints  # [rows, chosen]: where each choice is among the copies
    cursors: Ints  # [count]
    copies: RowSet
    # The same rows, in spans of one expert and one adapter. In both sets, a copy's adapter slot is the number
    # of its update among [slots, experts], and its sequence is the first copy of its span here.
    runs: RowSet


class Route(CpuOperation):
    """Writes each row's choices and their weights. NaN logits choose real experts, with NaN weights."""

    routing: Routing
    logits: Buffer
    bias: Floats
    scales: Floats  # of each expert's weight

    def scratch_floats(self) -> int:
        return 3 * (self.routing.count + LANES)

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        for row in chunk_rows(self.rows, chunk):
            routing = self.routing
            _route(routing, row, row_of(self.logits, row), self.bias, scratch)
            if self.scales:
                for choice in range(row * routing.chosen, (row + 1) * routing.chosen):
                    routing.weights[choice] *= self.scales[routing.choices[choice]]


class SortByExpert(CpuOperation):
    """Gives each choice its place among the copies, and cuts those into spans of one expert each."""

    routing: Routing
    is_adapted: bool

    @kernel
    def count_chunks(self) -> int:
        return 1

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        routing = self.routing
        copies, choices, cursors = routing.copies, routing.choices, routing.cursors
        copies.count = self.rows.count * routing.chosen
        for expert in range(routing.count):
            cursors[expert] = 0
        for at in range(copies.count):
            cursors[choices[at]] += 1
        first = spans = 0
        for expert in range(routing.count):
            rows, cursors[expert] = cursors[expert], first
            parts = -(-rows // _SPAN_ROWS)
            for part in range(parts):
                copies.spans[spans], copies.chosen[spans] = first + rows * part // parts, expert
                spans += 1
            first += rows
        copies.spans[spans], copies.span_count = first, spans
        for at in range(copies.count):
            routing.places[at] = cursors[choices[at]]
            cursors[choices[at]] += 1
        copies.has_adapters = routing.runs.has_adapters = self.is_adapted and self.rows.has_adapters
        if copies.has_adapters:
            _cut_runs(routing, self.rows)


class Scatter(CpuOperation):
    routing: Routing
    source: Buffer
    copies: Buffer

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        routing = self.routing
        for row in chunk_rows(self.rows, chunk):
            for choice in range(row * routing.chosen, (row + 1) * routing.chosen):
                source, copy = row_of(self.source, row), row_of(self.copies, routing.places[choice])
                for at in range(0, self.source.width, LANES):
                    store(copy + at, load(source + at))


class Gather(CpuOperation):
    """Sums the results in the order of the row's own choices, which no other row can affect."""

    routing: Routing
    results: Buffer
    target: Buffer
    adds: bool  # to what the target holds

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        routing = self.routing
        for row in chunk_rows(self.rows, chunk):
            target, first = row_of(self.target, row), row * routing.chosen
            for choice in range(first, first + routing.chosen):
                result, weight = row_of(self.results, routing.places[choice]), routing.weights[choice]
                for at in range(0, self.results.width, LANES):
                    before = load(target + at) if self.adds or choice > first else full(0.0)
                    store(target + at, fma(load(result + at), weight, before))


@kernel
def _cut_runs(routing: Routing, rows: RowSet) -> None:
    runs, updates = routing.runs, routing.runs.adapter_slots
    runs.count, count = routing.copies.count, 0
    for at in range(runs.count):
        slot = rows.adapter_slots[rows.sequences[at // routing.chosen]]
        updates[routing.places[at]] = (
            slot if slot == NO_ADAPTER else slot * routing.count + routing.choices[at]
        )
    for copy in range(runs.count):
        if copy == 0 or updates[copy] != updates[copy - 1] or copy - runs.spans[count - 1] == _SPAN_ROWS:
            runs.spans[count] = copy
            count += 1
        runs.sequences[copy] = runs.spans[count - 1]
    runs.spans[count], runs.span_count = runs.count, count


@kernel
def _route(routing: Routing, row: int, logits: Pointer, bias: Pointer, scores: Pointer) -> None:
    count = routing.count
    ranking = scores + (count + LANES)  # -inf for an expert that cannot be chosen

    peak, total = logits[0], 0.0
    for expert in range(count):
        peak = max(peak, logits[expert])
    for at in range(0, count, LANES):
        x = load(logits + at)
        store(scores + at, activate(x, Epilogue.SIGMOID) if routing.sigmoid else exp(x - peak))
    for expert in range(count):
        total += scores[expert]
        biased = scores[expert] + bias[expert] if bias else scores[expert]
        ranking[expert] = biased if biased > -LARGEST / 2 else -LARGEST / 2
    if routing.chosen_groups < routing.groups:
        _keep_best_groups(routing, ranking, ranking + count)

    choices, weights = routing.choices + row * routing.chosen, routing.weights + row * routing.chosen
    chosen_total = 1e-20
    for number in range(routing.chosen):
        choices[number] = expert = _take_best(ranking, count)
        chosen_total += scores[expert]
    divisor = chosen_total if routing.normalised else 1.0 if routing.sigmoid else total
    for number in range(routing.chosen):
        weights[number] = scores[choices[number]] / divisor * routing.scale


@kernel
def _keep_best_groups(routing: Routing, ranking: Pointer, sums: Pointer) -> None:
    size = routing.count // routing.groups
    for group in range(routing.groups):
        best = second = -math.inf
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, ranking[expert]), max(second, min(best, ranking[expert]))
        sums[group] = best + second
    for _ in range(routing.chosen_groups):
        _take_best(sums, routing.groups)
    for expert in range(routing.count):
        if sums[expert // size] > -math.inf:
            ranking[expert] = -math.inf


@kernel
def _take_best(values: Pointer, count: int) -> int:
    """The first of the highest values, none of which is a NaN. It is struck out."""
    highest = full(-math.inf)
    for at in range(0, count, LANES):
        highest = maximum(first_lanes(load(values + at), count - at, -math.inf), highest)
    peak, best = max_lane(highest), 0
    while not any_above(if_at_least(load(values + best), peak, 1.0, 0.0), 0.0):
        best += LANES
    while values[best] < peak:
        best += 1
    values[best] = -math.inf
    return best
