"""Makes tl.dot in Triton's interpreter treat all rows and columns of a tile alike, as a card does.

The interpreter calls BLAS, whose order of summing depends on an element's place in the matrix. A row's bits
would then depend on the rows before it, even in deterministic mode.
"""

from typing import Any

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_dot_in_blas = InterpreterBuilder.create_dot


def install() -> None:
    InterpreterBuilder.create_dot = _dot_in_order


def _dot_in_order(builder: Any, a: Any, b: Any, onto: Any, *precision: Any) -> Any:
    if a.data.dtype.kind != "f":  # Integers have exact sums, and FP8 needs the interpreter's own decoding.
        return _dot_in_blas(builder, a, b, onto, *precision)
    # A long sum from first to last in float32 would be less exact than BLAS's.
    left, right = (np.ascontiguousarray(each.data, np.float64) for each in (a, b))
    product = np.einsum("...ik,...kj->...ij", left, right).astype(onto.data.dtype)
    return TensorHandle(product + onto.data, onto.dtype.scalar)
