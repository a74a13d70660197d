"""FP8 (E4M3) inside kernels. Tensors hold its codes as uint8, because Triton has no such type before sm_89.

A code is a sign, four bits of exponent and three of fraction. There is no infinity, and 0x7F is NaN.
"""

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from shoal.worker.kernels.triton.jit import INFINITY, UNFUSED, ceil_div, kernel, power_of_two

E4M3_MAX = tl.constexpr(448.0)

_NAN_CODE = tl.constexpr(0x7F)
_LEAST_NORMAL = tl.constexpr(2.0**-6)
_SUBNORMAL_ROUNDER = tl.constexpr(2.0**14)  # Near it, float32's step is 2 ** -9, as that of subnormals is.
_VALUES = 2048  # for each program


def has_fp8_products() -> bool:
    """Whether tensor cores multiply FP8. The interpreter stands for a card whose do."""
    return bool(triton.knobs.runtime.interpret or cuda_capability_geq(8, 9))


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _card_converts() -> bool:
    """The interpreter's own casts round ties away from zero, and lose NaNs."""
    return not triton.knobs.runtime.interpret and bool(cuda_capability_geq(8, 9))


@kernel
def widen_e4m3(codes: tl.tensor, KEEPS_NAN: tl.constexpr = True) -> tl.tensor:
    """From uint8 to float16, which holds every value exactly. So does bfloat16.

    Before sm_89, finding the NaNs takes half of the work.
    """
    if _card_converts():
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # In float16's fields the bits read as 2 ** -8 of their value, since the exponent's bias is 8 more.
        # Widening as int8 copies the sign upwards, and the mask clears the copy that lands in the exponent.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7).to(tl.uint16, bitcast=True) & 0xBF80
        if KEEPS_NAN:
            bits = tl.where(codes & 0x7F == _NAN_CODE, bits | 0x4000, bits)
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


def round_rows(x: torch.Tensor, block: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes of contiguous rows, and a scale for each block of each row. No row affects another."""
    (rows, inputs), width = x.shape, power_of_two(block)
    blocks, each = ceil_div(inputs, block), max(1, _VALUES // width)
    codes, scales = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(rows, blocks, dtype=torch.float32)
    warps, count = min(max(4, width // 512), 32), rows * blocks
    _round_rows[(ceil_div(count, each),)](
        x, codes, scales, count, inputs, block, width, each, num_warps=warps, **UNFUSED
    )
    return codes, scales


@kernel
def _round_rows(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: int,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    EACH: tl.constexpr,
) -> None:
    """A program takes EACH blocks."""
    BLOCKS: tl.constexpr = (INPUTS + BLOCK - 1) // BLOCK
    items = tl.program_id(0) * EACH + tl.arange(0, EACH)[:, None]
    inputs = items % BLOCKS * BLOCK + tl.arange(0, WIDTH)[None, :]
    at, inside = (items // BLOCKS).to(tl.int64) * INPUTS + inputs, (items < count) & (inputs < INPUTS)
    tl.static_assert(BLOCKS == 1 or BLOCK == WIDTH)
    values = tl.load(x + at, inside, 0).to(tl.float32)
    # tl.max would pass over a NaN. The floor keeps the inverse of a scale finite.
    peak = tl.max(tl.where(values == values, tl.abs(values), INFINITY), 1, keep_dims=True)
    scale = tl.maximum(peak, 1e-30) * (1 / E4M3_MAX)
    # A card's plain division may be off in its last bit. Values of 16 bits often fall on a tie between two
    # codes, which that bit would then decide.
    tl.store(codes + at, round_to_e4m3(values * tl.div_rn(1.0, scale)), inside)
    tl.store(scales + items, scale, items < count)
