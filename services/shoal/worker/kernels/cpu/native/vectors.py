"""What kernels compute with: vectors of LANES floats, and pointers.

Vectors have + - * /, and a number stands for a vector full of it. Nothing here lets LLVM reorder or fuse
arithmetic, so a kernel's sums run exactly as they are written.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from shoal.worker.kernels.cpu.native.host import CONVERTS_FLOAT16, LANES
from shoal.worker.kernels.cpu.native.jit import call, instruction

# These exist only in compiled code.
Vector: TypeAlias = Any
Pointer: TypeAlias = Any  # indexed and advanced in elements, as in C

I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_HALF_WORDS, _BYTES = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.IntType(8), LANES)
CACHE_LINE = 64  # bytes


class _VectorType(types.Type):  # type: ignore[misc]
    def can_convert_from(self, context: Any, other: Any) -> Any:
        return context.can_convert(other, types.float32) if isinstance(other, types.Number) else None


vector = _VectorType(f"float32x{LANES}")
float_pointer, int_pointer = types.CPointer(types.float32), types.CPointer(types.int32)
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def emit_splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return _shuffle(builder, first, [0] * LANES)


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """Fused on every processor that can, and never on one that would have to emulate it."""
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def emit_load(builder: ir.IRBuilder, pointer: ir.Value, kind: ir.Type = FLOATS) -> ir.Value:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=4)


def emit_load_float16(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return _widen_float16(builder, emit_load(builder, pointer, _HALF_WORDS))


def emit_load_e4m3(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """FP8, with a sign, 4 bits of exponent and 3 of fraction. The code of a NaN is read as 480."""
    # In a float16's fields, the bits read as 2**-8 of their value, since the exponent's bias is 8 more.
    shifted = builder.shl(builder.sext(emit_load(builder, pointer, _BYTES), _HALF_WORDS), _HALF_WORDS(7))
    return builder.fmul(_widen_float16(builder, builder.and_(shifted, _HALF_WORDS(0xBF80))), FLOATS(256.0))


def _widen_float16(builder: ir.IRBuilder, halves: ir.Value) -> ir.Value:
    """Every float16 is a float32 too, so both ways give the same numbers."""
    if CONVERTS_FLOAT16:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # A float16 is a sign, 5 bits of exponent with a bias of 15, and 10 bits of fraction.
    bits = builder.zext(halves, WORDS)
    sign = builder.shl(builder.and_(bits, WORDS(0x8000)), WORDS(16))
    magnitude = builder.and_(bits, WORDS(0x7FFF))
    is_finite = builder.icmp_signed("<", magnitude, WORDS(31 << 10))
    exponent_gain = builder.select(is_finite, WORDS((127 - 15) << 23), WORDS((255 - 31) << 23))
    normal = builder.add(builder.shl(magnitude, WORDS(23 - 10)), exponent_gain)
    is_subnormal = builder.icmp_signed("<", magnitude, WORDS(1 << 10))
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(magnitude, FLOATS), FLOATS(2.0**-24)), WORDS)
    return builder.bitcast(builder.or_(builder.select(is_subnormal, subnormal, normal), sign), FLOATS)


def emit_load_bfloat16(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """A bfloat16 is the high half of a float32."""
    bits = builder.zext(emit_load(builder, pointer, _HALF_WORDS), WORDS)
    return builder.bitcast(builder.shl(bits, WORDS(16)), FLOATS)


def emit_round_to_float16(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The bits of the nearest float16, with ties to even. x is within float16's range, or is a NaN."""
    if CONVERTS_FLOAT16:
        return builder.bitcast(builder.fptrunc(x, ir.VectorType(ir.HalfType(), LANES)), _HALF_WORDS)
    return builder.trunc(_round_to_narrow_float(builder, x, 5, 10, nan=0x7E00), _HALF_WORDS)


def emit_round_to_e4m3(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The code of the nearest FP8 value, with ties to even. x rounds to at most 448 in size, or is a NaN."""
    return builder.trunc(_round_to_narrow_float(builder, x, 4, 3, nan=0x7F), _BYTES)


def _round_to_narrow_float(
    builder: ir.IRBuilder, x: ir.Value, exponent_bits: int, fraction_bits: int, nan: int
) -> ir.Value:
    bias, sign_place = (1 << exponent_bits - 1) - 1, exponent_bits + fraction_bits
    bits = builder.bitcast(x, WORDS)
    sign = builder.shl(builder.lshr(bits, WORDS(31)), WORDS(sign_place))
    magnitude = builder.and_(bits, WORDS(0x7FFF_FFFF))
    normal = _drop_bits(builder, builder.sub(magnitude, WORDS((127 - bias) << 23)), 23 - fraction_bits)
    # Floats from `rounder` up are as far apart as the narrow type's subnormals. So adding it rounds to those.
    rounder = FLOATS(2.0 ** (1 - bias - fraction_bits + 23))
    shifted = builder.bitcast(builder.fadd(builder.bitcast(magnitude, FLOATS), rounder), WORDS)
    subnormal = builder.and_(shifted, WORDS((1 << sign_place) - 1))
    is_subnormal = builder.icmp_signed("<", magnitude, WORDS((127 + 1 - bias) << 23))
    number = builder.or_(builder.select(is_subnormal, subnormal, normal), sign)
    return builder.select(builder.fcmp_unordered("uno", x, x), WORDS(nan), number)


def emit_round_to_bfloat16(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The bits of the nearest bfloat16, with ties to even."""
    number = _drop_bits(builder, builder.bitcast(x, WORDS), 16)
    return builder.trunc(
        builder.select(builder.fcmp_unordered("uno", x, x), WORDS(0x7FC0), number), _HALF_WORDS
    )


def _drop_bits(builder: ir.IRBuilder, bits: ir.Value, count: int) -> ir.Value:
    """Shifts right, rounding to the nearest and ties to even."""
    is_odd = builder.and_(builder.lshr(bits, WORDS(count)), WORDS(1))
    return builder.lshr(builder.add(bits, builder.add(is_odd, WORDS((1 << count - 1) - 1))), WORDS(count))


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value, read_once: bool = False) -> None:
    place, locality = builder.bitcast(pointer, ir.IntType(8).as_pointer()), I32(0 if read_once else 3)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), place, I32(0), locality, I32(1))


def emit_distant_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Into the second-level cache, for data that is not needed soon."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


def emit_store(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)


def emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _shuffle(builder: ir.IRBuilder, value: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(value, value, ir.VectorType(I32, len(lanes))(list(lanes)))


def _fold(builder: ir.IRBuilder, value: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    while (half := value.type.count // 2) > 0:
        low, high = _shuffle(builder, value, range(half)), _shuffle(builder, value, range(half, 2 * half))
        value = combine(builder, low, high)
    return builder.extract_element(value, I32(0))


def emit_sum_lanes(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _fold(builder, x, ir.IRBuilder.fadd)


def emit_transpose(builder: ir.IRBuilder, square: list[ir.Value]) -> list[ir.Value]:
    """Of LANES vectors. Zipping the upper with the lower rotates the bits of (vector, lane) by one place."""
    half = LANES // 2
    zips = [WORDS([first + at // 2 + at % 2 * LANES for at in range(LANES)]) for first in (0, half)]
    for _ in range(half.bit_length()):
        square = [
            builder.shuffle_vector(square[at], square[half + at], lanes)
            for at in range(half)
            for lanes in zips
        ]
    return square


def _cast_number(context: Any, builder: ir.IRBuilder, source: Any, _: Any, value: ir.Value) -> ir.Value:
    return emit_splat(builder, context.cast(builder, value, source, types.float32))


def _define_operator(operation: Any, emit: Callable[..., ir.Value]) -> None:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(context.cast(builder, value, kind, vector) for value, kind in pairs))

    type_callable(operation)(lambda _: lambda a, b: vector if vector in (a, b) else None)
    for kinds in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(operation, *kinds)(generate)


lower_cast(types.Number, _VectorType)(_cast_number)
_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
type_callable(operator.add)(lambda _: lambda a, b: a if isinstance(a, types.CPointer) else None)
lower_builtin(operator.add, types.CPointer, types.Integer)(
    lambda context, builder, signature, values: builder.gep(values[0], values[1:])
)

load = instruction(vector, float_pointer)(lambda builder, pointer: emit_load(builder, pointer))
store = instruction(types.void, float_pointer, vector)(emit_store)
fma = instruction(vector, vector, vector, vector)(emit_fma)
maximum = instruction(vector, vector, vector)(emit_maximum)
sum_lanes = instruction(types.float32, vector)(emit_sum_lanes)
float32 = instruction(types.float32, types.float32)(lambda builder, number: number)
float64 = instruction(types.float64, types.float64)(lambda builder, number: number)


@instruction(float_pointer, types.int64)
def floats(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, F32.as_pointer())


@instruction(types.void, float_pointer, types.int64)
def prefetch(builder: ir.IRBuilder, start: ir.Value, count: ir.Value) -> None:
    """Asks for `count` floats without waiting for them. The memory need not exist."""
    with cgutils.for_range_slice(builder, I64(0), count, I64(CACHE_LINE // 4)) as (at, _):
        emit_prefetch(builder, builder.gep(start, [at]))


@instruction(types.void, types.int64, vector)
def store_low_bytes(builder: ir.IRBuilder, place: ir.Value, x: ir.Value) -> None:
    """The lowest byte of each lane. Once INTEGER_ROUNDER has been added to a float, that is the integer."""
    low = builder.trunc(builder.bitcast(x, WORDS), _BYTES)
    builder.store(low, builder.inttoptr(place, _BYTES.as_pointer()), align=1)


@instruction(types.void, types.int64, vector)
def store_e4m3(builder: ir.IRBuilder, place: ir.Value, x: ir.Value) -> None:
    builder.store(emit_round_to_e4m3(builder, x), builder.inttoptr(place, _BYTES.as_pointer()), align=1)


@instruction(types.void, float_pointer, types.int64, float_pointer, types.int64)
def transpose(
    builder: ir.IRBuilder, out: ir.Value, out_stride: ir.Value, x: ir.Value, x_stride: ir.Value
) -> None:
    """A square of LANES rows."""
    square = [emit_load(builder, builder.gep(x, [builder.mul(x_stride, I64(row))])) for row in range(LANES)]
    for row, value in enumerate(emit_transpose(builder, square)):
        emit_store(builder, builder.gep(out, [builder.mul(out_stride, I64(row))]), value)


@instruction(vector, vector)
def full(builder: ir.IRBuilder, number: ir.Value) -> ir.Value:
    return number


@instruction(types.float32, vector)
def max_lane(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _fold(builder, x, emit_maximum)


@instruction(vector, vector, types.int32, vector)
def first_lanes(builder: ir.IRBuilder, x: ir.Value, count: ir.Value, rest: ir.Value) -> ir.Value:
    """x in the first `count` lanes, and `rest` in the others."""
    inside = builder.icmp_signed("<", WORDS(list(range(LANES))), emit_splat(builder, count))
    return builder.select(inside, x, rest)


@instruction(vector, vector, vector, vector, vector)
def if_at_least(builder: ir.IRBuilder, x: ir.Value, floor: ir.Value, yes: ir.Value, no: ir.Value) -> ir.Value:
    """Lane by lane. A NaN is not at least anything."""
    return builder.select(builder.fcmp_ordered(">=", x, floor), yes, no)


@instruction(types.boolean, vector, vector)
def any_above(builder: ir.IRBuilder, x: ir.Value, floor: ir.Value) -> ir.Value:
    bits = builder.bitcast(builder.fcmp_ordered(">", x, floor), ir.IntType(LANES))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


@instruction(vector, vector)
def exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Within 3e-7. It is 0 below -87 and stops growing at 88, and NaN stays NaN."""
    vanishes = builder.fcmp_ordered("<", x, FLOATS(-87.0))
    x = emit_maximum(builder, FLOATS(-87.0), x)
    x = builder.select(builder.fcmp_ordered("<", FLOATS(88.0), x), FLOATS(88.0), x)
    # x = n ln 2 + r. Adding 1.5 * 2**23 rounds to a whole n, and leaves n + 127 in the low bits.
    rounder = FLOATS(1.5 * 2**23 + 127)
    shifted = emit_fma(builder, x, FLOATS(1 / math.log(2)), rounder)
    n = builder.fsub(shifted, rounder)
    coarse_ln2 = 355 / 512  # so short that its product with n is exact
    r = emit_fma(builder, n, FLOATS(coarse_ln2 - math.log(2)), emit_fma(builder, n, FLOATS(-coarse_ln2), x))
    series = FLOATS(1 / math.factorial(6))
    for power in reversed(range(6)):
        series = emit_fma(builder, series, r, FLOATS(1 / math.factorial(power)))
    two_to_n = builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), FLOATS)
    return builder.select(vanishes, FLOATS(0.0), builder.fmul(series, two_to_n))


# 2 ** x from -0.5 to 0.5, with the least greatest relative error. The lowest power comes first.
_POWER_OF_TWO = (1.00000007, 0.693146967, 0.240221196, 0.0555071328, 0.00967554685, 0.00132764876)


def emit_polynomial(builder: ir.IRBuilder, coefficients: Sequence[float], x: ir.Value) -> ir.Value:
    total = FLOATS(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = emit_fma(builder, total, x, FLOATS(coefficient))
    return total


def emit_exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """2 ** x within 2e-7, in half of the instructions of `exp`. x must be from -126 to 127, or a NaN."""
    rounder = FLOATS(1.5 * 2**23 + 127)
    shifted = builder.fadd(x, rounder)
    fraction = builder.fsub(x, builder.fsub(shifted, rounder))
    whole_power = builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), FLOATS)
    return builder.fmul(emit_polynomial(builder, _POWER_OF_TWO, fraction), whole_power)
