"""The kernels that treat each row by itself. A chunk is CHUNK_ROWS rows."""

import math

from shoal.worker.kernels.cpu.host import LANES, STREAMS, WIDEST_TILE
from shoal.worker.kernels.cpu.jit import kernel
from shoal.worker.kernels.cpu.records import Record, model_at, rows_at
from shoal.worker.kernels.cpu.tiles import widen_pair
from shoal.worker.kernels.cpu.vectors import (
    Pointer,
    first_lanes,
    float32,
    float64,
    floats,
    fma,
    full,
    ints,
    load,
    store,
    sum_lanes,
)
from shoal.worker.kernels.interface import PAGE_SIZE

CHUNK_ROWS = 16


@kernel
def embed(op: Record, row: int, scratch: Pointer) -> None:
    """A token's embedding is one lane of a panel, which lets a tied model keep a single copy."""
    token = ints(rows_at(op.rows).tokens)[row]
    panel, lane = token // LANES, token % LANES
    target = floats(op.target) + row * op.target_stride
    for pair in range((op.width + 1) // 2):
        plane = panel % WIDEST_TILE * STREAMS + pair % STREAMS
        run = op.weight + (plane * op.groups + panel // WIDEST_TILE) * op.run_bytes
        widen_pair(scratch, op.format, run, pair // STREAMS)
        target[2 * pair], target[2 * pair + 1] = scratch[lane], scratch[LANES + lane]


@kernel
def angles(op: Record, row: int) -> None:
    """The row's cosines, then its sines, for every layer to use."""
    model, position = model_at(op.model), float32(ints(rows_at(op.rows).positions)[row])
    target, half = floats(model.angles) + row * model.head_size, model.turning_pairs
    for at in range(half):
        angle = float64(position * floats(model.frequencies)[at])
        target[at], target[half + at] = math.cos(angle), math.sin(angle)


@kernel
def keep_logit_row(op: Record, row: int) -> None:
    source = floats(op.source) + ints(rows_at(op.rows).chosen)[row] * op.source_stride
    target = floats(op.target) + row * op.target_stride
    for at in range(op.width):
        target[at] = source[at]


@kernel
def norm(source: Pointer, target: Pointer, size: int, scale: Pointer, epsilon: float) -> None:
    squares = full(0.0)
    for at in range(0, size, LANES):
        x = first_lanes(load(source + at), size - at, 0.0)
        squares = fma(x, x, squares)
    factor = float32(1 / math.sqrt(sum_lanes(squares) / size + epsilon))
    for at in range(size):
        target[at] = source[at] * factor * scale[at]


@kernel
def rotate_and_store(op: Record, row: int, kv_head: int, scratch: Pointer) -> None:
    """One KV head and its group of query heads. The queries stay where they are."""
    model = model_at(op.model)
    size, half, heads = model.head_size, model.turning_pairs, model.kv_heads * model.group
    qkv, turn = floats(op.source) + row * op.source_stride, floats(model.angles) + row * size
    slot = ints(rows_at(op.rows).slots)[row]
    keys = head_in_cache(op, kv_head) + slot // PAGE_SIZE * model.page_floats
    values = keys + (PAGE_SIZE * model.padded_head_size + slot % PAGE_SIZE * LANES)

    key, value = qkv + (heads + kv_head) * size, qkv + (heads + model.kv_heads + kv_head) * size
    for member in range(model.group + 1):
        head = qkv + (kv_head * model.group + member) * size if member < model.group else key
        scale = op.weight if member < model.group else op.key_weight
        if scale:
            norm(head, scratch, size, floats(scale), model.norm_epsilon)
        else:
            for at in range(size):
                scratch[at] = head[at]
        for at in range(half):
            head[at] = scratch[at] * turn[at] - scratch[half + at] * turn[half + at]
        for at in range(half):
            head[half + at] = scratch[half + at] * turn[at] + scratch[at] * turn[half + at]
        for at in range(2 * half, size):
            head[at] = scratch[at]
    for at in range(size):
        keys[at * PAGE_SIZE + slot % PAGE_SIZE] = key[at]
    for at in range(0, size, LANES):
        store(values + at * PAGE_SIZE, load(value + at))


@kernel
def head_in_cache(op: Record, kv_head: int) -> Pointer:
    """Where the head's K starts in page 0, for the operation's layer. Its V follows."""
    model = model_at(op.model)
    head_floats = 2 * PAGE_SIZE * model.padded_head_size
    return floats(model.cache) + (op.layer * model.kv_heads + kv_head) * head_floats
