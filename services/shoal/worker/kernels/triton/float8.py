"""FP8 (E4M3) inside kernels. Tensors hold its codes as uint8, because Triton has no such type before sm_89.

A code is a sign, four bits of exponent and three of fraction. There is no infinity, and 0x7F is NaN.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from shoal.worker.kernels.triton.jit import kernel

E4M3_MAX = tl.constexpr(448.0)

_NAN_CODE = tl.constexpr(0x7F)
_LEAST_NORMAL = tl.constexpr(2.0**-6)
_SUBNORMAL_ROUNDER = tl.constexpr(2.0**14)  # Near it, float32's step is 2 ** -9, as that of subnormals is.


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _card_converts() -> bool:
    """The interpreter's own casts round ties away from zero, and lose NaNs."""
    return not triton.knobs.runtime.interpret and bool(cuda_capability_geq(8, 9))


@kernel
def widen_e4m3(codes: tl.tensor) -> tl.tensor:
    """From uint8 to float16, which holds every value exactly. So does bfloat16."""
    if _card_converts():
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # In float16's fields the bits read as 2 ** -8 of their value, since the exponent's bias is 8 more.
        wide = codes.to(tl.uint16)
        size = wide & 0x7F
        bits = (wide & 0x80) << 8 | tl.where(size == _NAN_CODE, 0xFF, size).to(tl.uint16) << 7
        values = bits.to(tl.float16, bitcast=True) * 256
    return values


@kernel
def round_to_e4m3(values: tl.tensor) -> tl.tensor:
    """From float32 to the uint8 code of the nearest value, with ties to even, and at most E4M3_MAX in size.

    Integer arithmetic gives the same codes on every card and in the interpreter.
    """
    size = tl.minimum(tl.abs(values), E4M3_MAX)
    bits = size.to(tl.int32, bitcast=True)
    # 20 bits of the fraction go, and the exponent's bias falls from 127 to 7.
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (size + _SUBNORMAL_ROUNDER).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(values != values, _NAN_CODE, tl.where(size < _LEAST_NORMAL, subnormal, normal))
    return (codes | values.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)
