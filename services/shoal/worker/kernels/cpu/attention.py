"""Attention over pages, in place. A chunk is one KV head, for one span of a sequence's rows.

The span's query heads are the lines of the tiles, so they share each read of K and V. Keys are taken in
stretches that start at fixed positions. Each stretch gives a line a part, and its parts are folded in order.
No sum takes in a key past its line's horizon, not even times zero. So a row's result cannot depend on its
span, or on what else a page holds.

A few rows with a long context would leave threads idle. Then each stretch is a chunk of its own, and a
second operation does the folding, to the same bits.
"""

import math

from shoal.worker.kernels.cpu.host import LANES, TILE_PANELS, TILE_ROWS
from shoal.worker.kernels.cpu.jit import kernel
from shoal.worker.kernels.cpu.records import Record, model_at, rows_at
from shoal.worker.kernels.cpu.rowwise import head_in_cache
from shoal.worker.kernels.cpu.tiles import key_tile, value_tile
from shoal.worker.kernels.cpu.vectors import (
    Pointer,
    exp,
    first_lanes,
    floats,
    fma,
    full,
    ints,
    load,
    max_lane,
    maximum,
    store,
    sum_lanes,
)
from shoal.worker.kernels.interface import PAGE_SIZE

_STRETCH_PAGES = 8
_STRETCH = _STRETCH_PAGES * PAGE_SIZE
_SPAN_LINES = 48
_FEW_ROWS, _FEW_SPANS = 16, 4
# A part is its highest score in every lane, its weights' sum by lane, and then the weighted values.
_TOTAL, _MIXED = LANES, 2 * LANES


def span_rows(group: int) -> int:
    return max(1, _SPAN_LINES // group)


def scratch_floats(group: int, padded_head_size: int) -> int:
    return span_rows(group) * group * (3 * padded_head_size + _STRETCH + 2 * _MIXED)


def parts_shape(context_length: int, heads: int, padded_head_size: int) -> tuple[int, ...]:
    return -(-context_length // _STRETCH), _FEW_ROWS * heads, _MIXED + padded_head_size


@kernel
def count_stretches(op: Record) -> int:
    """How many chunks each span and KV head make."""
    rows = rows_at(op.rows)
    stretches: int = -(-rows.table_width // _STRETCH_PAGES)
    is_small = rows.count <= _FEW_ROWS and rows.span_count <= _FEW_SPANS
    return stretches if is_small and 2 < stretches <= model_at(op.model).most_stretches else 1


@kernel
def attend(op: Record, chunk: int, scratch: Pointer) -> None:
    model, rows, stretches = model_at(op.model), rows_at(op.rows), count_stretches(op)
    stretch, kv_head, span = (
        chunk % stretches,
        chunk // stretches // rows.span_count,
        chunk // stretches % rows.span_count,
    )
    first = ints(rows.spans)[span]
    count, horizons = ints(rows.spans)[span + 1] - first, ints(rows.horizons) + first
    pages, following = _pages_of(rows, first), min(first + count, rows.count - 1)
    group, size, padded = model.group, model.head_size, model.padded_head_size
    keys, lines, stride = head_in_cache(op, kv_head), count * group, _MIXED + padded

    queries = scratch  # [lines, padded]
    scores = queries + lines * padded  # [lines, _STRETCH]
    folded = scores + lines * _STRETCH  # [lines, stride]
    parts = folded + lines * stride if stretches == 1 else _parts_of(op, stretch, kv_head, first)
    for row in range(count):
        source = floats(op.source) + ((first + row) * op.source_stride + kv_head * group * size)
        for member in range(group):
            for at in range(0, padded, LANES):
                scaled = load(source + (member * size + at)) * size**-0.5
                store(queries + ((row * group + member) * padded + at), scaled)

    length, live = horizons[count - 1] + 1, 0
    for start in range(stretch * _STRETCH, length, stretches * _STRETCH):
        while horizons[live] < start:
            live += 1
        here, top = pages + start // PAGE_SIZE, live * group
        pages_left = -((start - length) // PAGE_SIZE)
        _score(model, scores + top * _STRETCH, queries + top * padded, lines - top, keys, here, pages_left)
        for row in range(live, count):
            seen = min(horizons[row] + 1 - start, _STRETCH)
            for line in range(row * group, (row + 1) * group):
                _soften(scores + line * _STRETCH, seen, parts + line * stride, stride)
        # What this thread will likely score next: the next stretch, or else the next span's first.
        ahead = here + _STRETCH_PAGES, pages_left - _STRETCH_PAGES - 1
        if pages_left <= _STRETCH_PAGES:
            ahead = _pages_of(rows, following), ints(rows.horizons)[following] // PAGE_SIZE
        # The keys that every row sees go through whole tiles, and then each row takes its own last few.
        shared = min(horizons[live] + 1 - start, _STRETCH)
        for row in range(live, count):
            line, seen = row * group, min(horizons[row] + 1 - start, _STRETCH)
            height, done = (lines - top, 0) if row == live else (group, shared)
            if seen > done:
                mixed, weights = parts + (line * stride + _MIXED), scores + line * _STRETCH
                _mix(model, mixed, weights, height, keys, here, done, seen, ahead)
        if stretches == 1:
            for line in range(top, lines):
                _fold(folded + line * stride, parts + line * stride, stride, start == 0)

    if stretches == 1:
        for line in range(lines):
            _write(op, first + line // group, kv_head * group + line % group, folded + line * stride)


@kernel
def fold_stretches(op: Record, chunk: int, folded: Pointer) -> None:
    """A chunk is one KV head of one row."""
    model, rows = model_at(op.model), rows_at(op.rows)
    kv_head, row, stride = chunk // rows.count, chunk % rows.count, _MIXED + model.padded_head_size
    for member in range(model.group):
        for stretch in range(ints(rows.horizons)[row] // _STRETCH + 1):
            _fold(folded, _parts_of(op, stretch, kv_head, row) + member * stride, stride, stretch == 0)
        _write(op, row, kv_head * model.group + member, folded)


@kernel
def _parts_of(op: Record, stretch: int, kv_head: int, row: int) -> Pointer:
    model = model_at(op.model)
    line = ((stretch * model.kv_heads + kv_head) * rows_at(op.rows).count + row) * model.group
    return floats(model.parts) + line * (_MIXED + model.padded_head_size)


@kernel
def _fold(folded: Pointer, part: Pointer, stride: int, is_first: bool) -> None:
    if is_first:
        for at in range(0, stride, LANES):
            store(folded + at, load(part + at))
        return
    peak = maximum(load(part), load(folded))
    old, new = exp(load(folded) - peak), exp(load(part) - peak)
    store(folded, peak)
    for at in range(_TOTAL, stride, LANES):
        store(folded + at, fma(load(folded + at), old, load(part + at) * new))


@kernel
def _write(op: Record, row: int, head: int, folded: Pointer) -> None:
    size, total = model_at(op.model).head_size, sum_lanes(load(folded + _TOTAL))
    target = floats(op.target) + (row * op.target_stride + head * size)
    for at in range(size):
        target[at] = folded[_MIXED + at] / total


@kernel
def _pages_of(rows: Record, row: int) -> Pointer:
    return ints(rows.page_table) + ints(rows.sequences)[row] * rows.table_width


@kernel
def _score(
    model: Record, scores: Pointer, queries: Pointer, lines: int, keys: Pointer, pages: Pointer, left: int
) -> None:
    """Scores whole pages, of which `left` remain in the sequence. Scores of unused slots are never read."""
    padded, page, end = model.padded_head_size, 0, min(left, _STRETCH_PAGES)
    widest = TILE_PANELS[min(lines, TILE_ROWS)]
    while page < end:
        panels = widest if page + widest <= end else 1
        for line in range(0, lines, TILE_ROWS):
            out, height = scores + (line * _STRETCH + page * PAGE_SIZE), min(TILE_ROWS, lines - line)
            tile = out, _STRETCH, queries + line * padded, padded, height, panels
            key_tile(tile, keys, pages + page, model.page_floats, model.head_size, PAGE_SIZE * padded)
        page += panels


@kernel
def _soften(scores: Pointer, seen: int, part: Pointer, stride: int) -> None:
    """Turns a line's scores into weights, and starts its part."""
    last = (seen - 1) // LANES * LANES
    store(scores + last, first_lanes(load(scores + last), seen - last, -math.inf))
    highest = full(-math.inf)
    for at in range(0, seen, LANES):
        highest = maximum(load(scores + at), highest)
    peak, total = max_lane(highest), full(0.0)
    for at in range(0, seen, LANES):
        weights = exp(load(scores + at) - peak)
        store(scores + at, weights)
        total = total + weights
    store(part, peak)
    store(part + _TOTAL, total)
    for at in range(_MIXED, stride, LANES):
        store(part + at, 0.0)


@kernel
def _mix(
    model: Record,
    mixed: Pointer,
    weights: Pointer,
    lines: int,
    keys: Pointer,
    pages: Pointer,
    first: int,
    end: int,
    ahead: tuple[Pointer, int],
) -> None:
    padded, at = model.padded_head_size, 0
    widest = TILE_PANELS[min(lines, TILE_ROWS)]
    while at < padded:
        panels = widest if at + widest * LANES <= padded else 1
        for line in range(0, lines, TILE_ROWS):
            out, height = mixed + (line * (_MIXED + padded) + at), min(TILE_ROWS, lines - line)
            tile = out, _MIXED + padded, weights + line * _STRETCH, _STRETCH, height, panels
            values, coming = keys + PAGE_SIZE * (padded + at), (keys + PAGE_SIZE * at, ahead[0], ahead[1])
            value_tile(tile, values, pages, model.page_floats, first, end, coming)
        at += panels * LANES
