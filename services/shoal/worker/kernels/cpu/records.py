"""What Python hands to kernels. Fields are counts, or addresses of memory that Python keeps alive."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, TypeAlias

import numba
import numpy as np
from numba.core import datamodel

from shoal.worker.kernels.cpu.jit import instruction

Record: TypeAlias = Any


class Kind(IntEnum):
    EMBED = 0
    ANGLES = 1
    NORM = 2
    PROJECT = 3
    PROJECT_GATED = 4
    PROJECT_ONTO = 5
    ROTATE_AND_STORE = 6
    ATTEND = 7
    KEEP_LOGIT_ROWS = 8
    SAMPLE = 9
    LAY_OUT = 10
    ROUTE = 11
    SORT_BY_EXPERT = 12
    SCATTER = 13
    GATHER = 14
    FOLD_STRETCHES = 15


class Format(IntEnum):
    BFLOAT16 = 0
    FLOAT16 = 1
    FLOAT32 = 2


def _record(integers: str, reals: str = "") -> np.dtype[np.void]:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f8") for name in reals.split()]
    return np.dtype(fields, align=True)


# One kernel call. `source` and `target` are float32 [rows, stride], of which `width` columns are read.
# `weight` is a matrix in planes of [groups, run_bytes], or a norm's scale. `key_weight` is the keys' norm.
# LAY_OUT goes from a step's inbox to its logit rows' record, and SAMPLE's target is its draws.
# A product over experts has `experts`, an operation for each, from which it takes the matrix.
OPERATION = _record(
    "kind model rows source source_stride target target_stride width"
    " weight format groups run_bytes bias key_weight layer router experts"
)

# What is the same in every step. The cache is [pages, layers, kv_heads, 2, PAGE_SIZE * padded_head_size],
# where K is [head_size, PAGE_SIZE] and V is [padded_head_size / LANES, PAGE_SIZE, LANES].
MODEL = _record(
    "cache page_count page_floats vocab_size kv_heads group head_size padded_head_size span_rows"
    " block_size turning_pairs frequencies angles parts most_stretches",
    "norm_epsilon",
)

# The rows that an operation covers: all of a step's, or its logit rows, which are `chosen` from those.
# Span s is the rows from spans[s] to spans[s + 1], which are of one sequence and attend together.
# A row's horizon is the last position that it sees.
ROWS = _record(
    "count tokens positions horizons slots chosen sequences page_table table_width spans span_count"
)

# The fields of models/experts.py, and one layer's routing. `choices`, `weights` and `places` are
# [rows, chosen]. `copies` is the ROWS that the experts cover, where span s has `chosen` one expert.
ROUTER = _record(
    "count chosen sigmoid normalised groups chosen_groups choices weights places cursors copies", "scale"
)

# `top` is -1 when no score is wanted, and `allowed_words` is -1 without a mask. A coldness of 0 is greedy.
DRAW = _record(
    "token top as_sampled top_ids top_logprobs first_key second_key top_k"
    " bias bias_count banned banned_count allowed allowed_words history history_length prompt_length"
    " wants_confidence",
    "coldness top_p min_p repetition_penalty frequency_penalty presence_penalty logprob confidence",
)


def make_record(dtype: np.dtype[np.void], **fields: float) -> np.ndarray[Any, Any]:
    """An array of one. Fields that are not given are 0."""
    record = np.zeros(1, dtype)
    for name, value in fields.items():
        record[name] = value
    return record


def address(array: np.ndarray[Any, Any] | None) -> int:
    return 0 if array is None else int(array.ctypes.data)


def _record_at(dtype: np.dtype[np.void]) -> Callable[..., Record]:
    kind = numba.from_dtype(dtype)
    pointer = datamodel.default_manager[kind].get_value_type()
    return instruction(kind, numba.int64)(lambda builder, place: builder.inttoptr(place, pointer))


operation_at, model_at, rows_at, router_at, draw_at = map(_record_at, (OPERATION, MODEL, ROWS, ROUTER, DRAW))
