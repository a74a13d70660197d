"""The activation functions, on vectors. Products apply them to their sums, and gates to their rows."""

import math
from enum import IntEnum

from shoal.models.spec import CLAMPED_SILU_LIMIT, CLAMPED_SILU_SLOPE
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.vectors import Vector, exp, full, if_at_least, maximum

_GELU_GAIN = 2 * math.sqrt(2 / math.pi)


class Epilogue(IntEnum):
    """What is done with a product's sums. Each activation in models/spec.py is here under the same name."""

    STORE = 0
    ADD = 1  # to the target
    SILU = 2
    GELU_TANH = 3
    SIGMOID = 4
    CLAMPED_SILU = 5  # only with gates


@kernel
def activate(x: Vector, epilogue: int) -> Vector:
    """SiLU and GELU are both x * sigmoid(y), since (1 + tanh(z)) / 2 is sigmoid(2z)."""
    y = _GELU_GAIN * (x + 0.044715 * x * x * x) if epilogue == Epilogue.GELU_TANH else x
    return (full(1.0) if epilogue == Epilogue.SIGMOID else x) / (1.0 + exp(0.0 - y))


@kernel
def activate_gated(gate: Vector, up: Vector, epilogue: int) -> Vector:
    if epilogue != Epilogue.CLAMPED_SILU:
        return activate(gate, epilogue) * up
    limit = CLAMPED_SILU_LIMIT  # The operands are in the order in which a NaN stays a NaN.
    gate, up = if_at_least(gate, limit, limit, gate), maximum(-limit, if_at_least(up, limit, limit, up))
    return gate / (1.0 + exp(-CLAMPED_SILU_SLOPE * gate)) * (up + 1.0)
