"""Attention over pages, in place. A chunk is one KV head, for one span of a sequence's rows.

The span's query heads are the lines of the tiles, so they share each read of K and V. Keys are taken a block
at a time, with a running softmax. Blocks start at fixed positions, and no line's sums take in a key past its
horizon, not even times zero. So a row's result cannot depend on its span, or on what else a page holds.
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

_BLOCK_PAGES = 8
_BLOCK = _BLOCK_PAGES * PAGE_SIZE
_SPAN_LINES = 48
_STATE = 2 * LANES  # per line: its highest score so far, in every lane, then its weights' sum by lane


def span_rows(group: int) -> int:
    return max(1, _SPAN_LINES // group)


def scratch_floats(group: int, padded_head_size: int) -> int:
    return span_rows(group) * group * (2 * padded_head_size + _BLOCK + _STATE)


@kernel
def attend(op: Record, chunk: int, scratch: Pointer) -> None:
    model, rows = model_at(op.model), rows_at(op.rows)
    kv_head, span = chunk // rows.span_count, chunk % rows.span_count
    first = ints(rows.spans)[span]
    count, horizons = ints(rows.spans)[span + 1] - first, ints(rows.horizons) + first
    pages, following = _pages_of(rows, first), min(first + count, rows.count - 1)
    group, size, padded = model.group, model.head_size, model.padded_head_size
    keys, lines = head_in_cache(op, kv_head), count * group

    queries = scratch  # [lines, padded]
    mixed = queries + lines * padded  # [lines, padded]
    scores = mixed + lines * padded  # [lines, _BLOCK]
    states = scores + lines * _BLOCK  # [lines, _STATE]
    for row in range(count):
        source = floats(op.source) + ((first + row) * op.source_stride + kv_head * group * size)
        for member in range(group):
            line = row * group + member
            for at in range(0, padded, LANES):
                store(queries + (line * padded + at), load(source + (member * size + at)) * size**-0.5)
                store(mixed + (line * padded + at), 0.0)
            store(states + line * _STATE, -math.inf)
            store(states + (line * _STATE + LANES), 0.0)

    length, live = horizons[count - 1] + 1, 0
    for start in range(0, length, _BLOCK):
        while horizons[live] < start:
            live += 1
        block, top = pages + start // PAGE_SIZE, live * group
        pages_left = -((start - length) // PAGE_SIZE)
        _score(model, scores + top * _BLOCK, queries + top * padded, lines - top, keys, block, pages_left)
        for row in range(live, count):
            seen = min(horizons[row] + 1 - start, _BLOCK)
            for line in range(row * group, (row + 1) * group):
                _soften(scores + line * _BLOCK, seen, states + line * _STATE, mixed + line * padded, padded)
        # What this thread will likely score next: the next block, or else the next span's first.
        ahead = block + _BLOCK_PAGES, pages_left - _BLOCK_PAGES - 1
        if pages_left <= _BLOCK_PAGES:
            ahead = _pages_of(rows, following), ints(rows.horizons)[following] // PAGE_SIZE
        # The keys that every row sees go through whole tiles, and then each row takes its own last few.
        shared = min(horizons[live] + 1 - start, _BLOCK)
        for row in range(live, count):
            line, seen = row * group, min(horizons[row] + 1 - start, _BLOCK)
            height, done = (lines - top, 0) if row == live else (group, shared)
            if seen > done:
                _mix(
                    model,
                    mixed + line * padded,
                    scores + line * _BLOCK,
                    height,
                    keys,
                    block,
                    done,
                    seen,
                    ahead,
                )

    for row in range(count):
        target = floats(op.target) + ((first + row) * op.target_stride + kv_head * group * size)
        for member in range(group):
            line = row * group + member
            total = sum_lanes(load(states + (line * _STATE + LANES)))
            for at in range(size):
                target[member * size + at] = mixed[line * padded + at] / total


@kernel
def _pages_of(rows: Record, row: int) -> Pointer:
    return ints(rows.page_table) + ints(rows.sequences)[row] * rows.table_width


@kernel
def _score(
    model: Record, scores: Pointer, queries: Pointer, lines: int, keys: Pointer, pages: Pointer, left: int
) -> None:
    """Scores whole pages, of which `left` remain in the sequence. Scores of unused slots are never read."""
    padded, page, end = model.padded_head_size, 0, min(left, _BLOCK_PAGES)
    widest = TILE_PANELS[min(lines, TILE_ROWS)]
    while page < end:
        panels = widest if page + widest <= end else 1
        for line in range(0, lines, TILE_ROWS):
            out, height = scores + (line * _BLOCK + page * PAGE_SIZE), min(TILE_ROWS, lines - line)
            tile = out, _BLOCK, queries + line * padded, padded, height, panels
            key_tile(tile, keys, pages + page, model.page_floats, model.head_size, PAGE_SIZE * padded)
        page += panels


@kernel
def _soften(scores: Pointer, seen: int, state: Pointer, mixed: Pointer, padded: int) -> None:
    """Turns a line's scores into weights, and scales what came before to the new highest score."""
    last = (seen - 1) // LANES * LANES
    store(scores + last, first_lanes(load(scores + last), seen - last, -math.inf))
    highest = before = load(state)
    for at in range(0, seen, LANES):
        highest = maximum(load(scores + at), highest)
    peak, total = max_lane(highest), full(0.0)
    for at in range(0, seen, LANES):
        weights = exp(load(scores + at) - peak)
        store(scores + at, weights)
        total = total + weights
    fade = exp(before - peak)
    store(state, peak)
    store(state + LANES, fma(load(state + LANES), fade, total))
    for at in range(0, padded, LANES):
        store(mixed + at, load(mixed + at) * fade)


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
            out, height = mixed + (line * padded + at), min(TILE_ROWS, lines - line)
            tile = out, padded, weights + line * _BLOCK, _BLOCK, height, panels
            values, coming = keys + PAGE_SIZE * (padded + at), (keys + PAGE_SIZE * at, ahead[0], ahead[1])
            value_tile(tile, values, pages, model.page_floats, first, end, coming)
        at += panels * LANES
