"""The activation functions, on vectors. Products apply them to their sums, and gates to their rows."""

import math
from enum import IntEnum

from llvmlite import ir

from shoal.models.spec import CLAMPED_SILU_LIMIT, CLAMPED_SILU_SLOPE
from shoal.worker.kernels.cpu.native.host import LANES
from shoal.worker.kernels.cpu.native.jit import call, instruction, kernel
from shoal.worker.kernels.cpu.native.vectors import (
    FLOATS,
    Vector,
    emit_exp2,
    emit_fma,
    emit_maximum,
    emit_polynomial,
    exp,
    full,
    if_at_least,
    maximum,
    vector,
)

_GELU_GAIN = 2 * math.sqrt(2 / math.pi)
# A polynomial for log2 of the normal distribution's tail beyond x, fitted from 0 to _TAIL_END so that x times
# the tail is within 1e-7. The lowest power comes first.
_LOG_TAIL = (
    -0.999999098,
    -1.15114493,
    -0.458934869,
    -0.0532050496,
    7.95374729e-3,
    -7.3231176e-4,
    2.90412112e-5,
)
_TAIL_END = 6.0


class Epilogue(IntEnum):
    """What is done with a product's sums. Each activation in models/spec.py is here under the same name."""

    STORE = 0
    ADD = 1  # to the target
    SILU = 2
    GELU_TANH = 3
    SIGMOID = 4
    CLAMPED_SILU = 5  # only with gates
    GELU = 6
    TANH = 7


@instruction(vector, vector)
def gelu(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The exact GELU is max(x, 0) - |x| * tail(|x|). A NaN stays a NaN."""
    size, end = call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, x), FLOATS(_TAIL_END)
    size = builder.select(builder.fcmp_ordered("<", size, end), size, end)
    tail = emit_exp2(builder, emit_polynomial(builder, _LOG_TAIL, size))
    return emit_fma(builder, builder.fneg(size), tail, emit_maximum(builder, FLOATS(0.0), x))


@kernel
def activate(x: Vector, epilogue: int) -> Vector:
    if epilogue == Epilogue.GELU:
        return gelu(x)
    if epilogue == Epilogue.TANH:
        return 1.0 - 2.0 / (1.0 + exp(x + x))
    # SiLU and the approximate GELU are both x * sigmoid(y), since (1 + tanh(z)) / 2 is sigmoid(2z).
    y = _GELU_GAIN * (x + 0.044715 * x * x * x) if epilogue == Epilogue.GELU_TANH else x
    return (full(1.0) if epilogue == Epilogue.SIGMOID else x) / (1.0 + exp(0.0 - y))


@kernel
def activate_gated(gate: Vector, up: Vector, epilogue: int) -> Vector:
    if epilogue != Epilogue.CLAMPED_SILU:
        return activate(gate, epilogue) * up
    limit = CLAMPED_SILU_LIMIT  # The operands are in the order in which a NaN stays a NaN.
    gate, up = if_at_least(gate, limit, limit, gate), maximum(-limit, if_at_least(up, limit, limit, up))
    return gate / (1.0 + exp(-CLAMPED_SILU_SLOPE * gate)) * (up + 1.0)
