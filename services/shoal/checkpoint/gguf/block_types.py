"""GGUF's tensor types, and how each quantized one becomes a QuantizedMatrix without any rounding.

A row of a quantized tensor is a series of blocks. A block has the codes of 32 weights and a scale, or in the
K-quants the codes of 256 weights, a small integer scale for each group of them, and a factor for those
scales. The `gguf` package decodes only to float32, which takes up to twelve times the memory.

This is most of a worker's start-up, so it avoids what is slow in numpy: loops over a short axis. Arithmetic
is done on whole contiguous arrays, and runs of bytes are moved whole.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.quantized_matrix import DOUBLED_FP4, INT4, INT8, Coding, GroupValues, QuantizedMatrix
from shoal.checkpoint.tensors import Tensor, powers_of_two

Bytes = NDArray[np.uint8]
Scales = tuple[GroupValues, GroupValues | None]  # the scales and the offsets, in the order of the blocks

FLOAT_TYPES = ("F32", "F16", "BF16")
# By their numbers in a file. Those that are not supported are here so that a message can name them.
TYPE_NAMES = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    9: "Q8_1",
    10: "Q2_K",
    11: "Q3_K",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    20: "IQ4_NL",
    21: "IQ3_S",
    22: "IQ2_S",
    23: "IQ4_XS",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    30: "BF16",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
    41: "Q1_0",
}

_IQ4 = Coding(4, table=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
# In weights. A larger slab would leave the processor's cache between passes. A smaller one means more calls
# of numpy, and after each of them a reading thread must wait for the GIL.
_SLAB = 1 << 20


@dataclass(frozen=True)
class BlockType:
    weights: int  # in a block
    layout: np.dtype[Any]  # of a block's bytes
    coding: Coding
    group_size: int
    write_codes: Callable[[Tensor, Bytes], object]  # from an array of blocks, into a byte for each weight
    read_scales: Callable[[Tensor], Scales]

    def loaded_size(self, weights: int, keeps_factors: bool = True) -> int:
        """Once loaded, a K-quant's small scales take a byte each, and every other number takes two.

        Small scales that have been multiplied by their factors take four.
        """
        fields, groups = self.layout.names or (), weights // self.group_size
        numbers = 2 if "offset" in fields or "minimum_factor" in fields else 1
        each = 2 * groups
        if "factor" in fields:
            each = groups + 2 * weights // self.weights if keeps_factors else 4 * groups
        return weights * self.coding.bits // 8 + numbers * each

    def decode(self, rows: Bytes) -> QuantizedMatrix:
        """`rows` has the bytes of each row of a matrix."""
        blocks = rows.reshape(-1).view(self.layout)
        codes, step = np.empty((len(blocks), self.weights), np.uint8), _SLAB // self.weights
        for start in range(0, len(blocks), step):
            self.write_codes(blocks[start : start + step], codes[start : start + step].reshape(-1))
        scales, offsets = self.read_scales(blocks)
        return QuantizedMatrix(
            codes=codes.reshape(len(rows), -1),
            coding=self.coding,
            group_size=self.group_size,
            scales=_by_row(scales, len(rows)),
            offsets=_by_row(offsets, len(rows)) if offsets else None,
        )


def _by_row(numbers: GroupValues, rows: int) -> GroupValues:
    factors = None if numbers.factors is None else numbers.factors.reshape(rows, -1)
    return GroupValues(numbers.values.reshape(rows, -1), factors)


def _gather(blocks: Tensor, field: str) -> Bytes:
    """One field of every block, as contiguous bytes."""
    return blocks[field].copy().view(np.uint8)


def _unpack(packed: Bytes, bits: int, run: int, out: Bytes | None = None) -> Bytes:
    """A byte for each value of `bits` bits.

    Each `run` bytes hold the first `run` values in their lowest bits, the next `run` above those, and so on.
    """
    per_byte = 8 // bits
    planes = np.empty((per_byte, len(packed)), np.uint8)  # a row for each place within a byte
    word = np.uint16 if len(packed) % 4 else np.uint32  # numpy shifts words faster than it shifts bytes.
    np.bitwise_and(packed, (1 << bits) - 1, out=planes[0])
    for place in range(1, per_byte):
        np.right_shift(packed.view(word), place * bits, out=planes[place].view(word))
    planes[1:] &= (1 << bits) - 1
    out = np.empty(planes.size, np.uint8) if out is None else out
    # In its default mode, `take` would write to a buffer first.
    planes.reshape(-1, run).take(_interleaving(per_byte, len(packed) // run), 0, out.reshape(-1, run), "clip")
    return out


@lru_cache(maxsize=32)
def _interleaving(planes: int, runs: int) -> NDArray[np.intp]:
    """The first run of every plane, then the second of every plane, and so on."""
    return np.arange(planes * runs).reshape(planes, runs).T.flatten()


def _add_high_bits(low: Bytes, high: Bytes, low_bits: int) -> None:
    high *= 1 << low_bits
    low |= high


def _nibbles(blocks: Tensor, codes: Bytes) -> None:
    _unpack(_gather(blocks, "low"), 4, 16, codes)


def _q5_codes(blocks: Tensor, codes: Bytes) -> None:
    _nibbles(blocks, codes)
    _add_high_bits(codes, np.unpackbits(_gather(blocks, "high"), bitorder="little"), 4)


def _q8_codes(blocks: Tensor, codes: Bytes) -> None:
    halves = codes.view("V16").reshape(-1, 2)  # numpy has no quick copy of longer elements.
    halves[:, 0], halves[:, 1] = blocks["first_half"], blocks["second_half"]
    codes ^= 0x80  # The file has signed bytes, and this adds 128.


def _q2_k_codes(blocks: Tensor, codes: Bytes) -> None:
    _unpack(_gather(blocks, "low"), 2, 32, codes)


def _q3_k_codes(blocks: Tensor, codes: Bytes) -> None:
    _q2_k_codes(blocks, codes)
    _add_high_bits(codes, _unpack(_gather(blocks, "high"), 1, 32), 2)


def _q4_k_codes(blocks: Tensor, codes: Bytes) -> None:
    _unpack(_gather(blocks, "low"), 4, 32, codes)


def _q5_k_codes(blocks: Tensor, codes: Bytes) -> None:
    _q4_k_codes(blocks, codes)
    _add_high_bits(codes, _unpack(_gather(blocks, "high"), 1, 32), 4)


def _q6_k_codes(blocks: Tensor, codes: Bytes) -> None:
    _unpack(_gather(blocks, "low"), 4, 64, codes)
    _add_high_bits(codes, _unpack(_gather(blocks, "high"), 2, 32), 4)


def _scale(blocks: Tensor) -> Scales:
    return GroupValues(blocks["scale"].copy()), None


def _scale_and_offset(blocks: Tensor) -> Scales:
    return GroupValues(blocks["scale"].copy()), GroupValues(blocks["offset"].copy())


def _mxfp4_scale(blocks: Tensor) -> Scales:
    """The file has the exponent of 2 ** (exponent - 127). Half of that goes with the doubled codes."""
    return GroupValues(powers_of_two(blocks["exponent"], 128)), None


def _with_factors(blocks: Tensor, scales: Tensor, minimums: Tensor | None = None) -> Scales:
    """A K-quant subtracts its minimums, so as offsets their factors are negated."""
    scaled = GroupValues(scales.view(np.int8), blocks["factor"].astype(np.float32))
    if minimums is None:
        return scaled, None
    return scaled, GroupValues(minimums.view(np.int8), -blocks["minimum_factor"].astype(np.float32))


def _q2_k_scales(blocks: Tensor) -> Scales:
    both = _gather(blocks, "scales")
    return _with_factors(blocks, both & 15, both >> 4)


def _six_bit_scales(blocks: Tensor, low_run: int, high_run: int) -> Scales:
    scales = _unpack(_gather(blocks, "low_scales"), 4, low_run)
    _add_high_bits(scales, _unpack(_gather(blocks, "high_scales"), 2, high_run), 4)
    return _with_factors(blocks, scales - 32)


def _q4_k_scales(blocks: Tensor) -> Scales:
    """Eight scales and eight minimums of 6 bits, in three words of four bytes.

    The first four scales are the low 6 bits of the first word's bytes. The last four have their low 4 bits in
    the third word, and their high 2 bits at the top of the first. The minimums use the second word likewise.
    """
    first, second, third = blocks["scales"].T.copy()

    def eight(own: Tensor, shared: Tensor) -> Bytes:
        halves = np.empty((len(own), 2), np.uint32)
        halves[:, 0], halves[:, 1] = own & 0x3F3F3F3F, (shared & 0x0F0F0F0F) | (own >> 2 & 0x30303030)
        return halves.view(np.uint8)

    return _with_factors(blocks, eight(first, third), eight(second, third >> 4))


def _layout(**fields: str) -> np.dtype[Any]:
    """A float16 is "f2", and 16 bytes are "V16". `low` and `high` hold those bits of the codes."""
    return np.dtype(list(fields.items()))


BLOCK_TYPES = {
    "Q8_0": BlockType(
        32, _layout(scale="f2", first_half="V16", second_half="V16"), INT8, 32, _q8_codes, _scale
    ),
    "Q4_0": BlockType(32, _layout(scale="f2", low="V16"), INT4, 32, _nibbles, _scale),
    "Q4_1": BlockType(
        32, _layout(scale="f2", offset="f2", low="V16"), Coding(4), 32, _nibbles, _scale_and_offset
    ),
    "Q5_0": BlockType(
        32, _layout(scale="f2", high="V4", low="V16"), Coding(5, zero=16), 32, _q5_codes, _scale
    ),
    "Q5_1": BlockType(
        32,
        _layout(scale="f2", offset="f2", high="V4", low="V16"),
        Coding(5),
        32,
        _q5_codes,
        _scale_and_offset,
    ),
    "Q2_K": BlockType(
        256,
        _layout(scales="V16", low="V64", factor="f2", minimum_factor="f2"),
        Coding(2),
        16,
        _q2_k_codes,
        _q2_k_scales,
    ),
    "Q3_K": BlockType(
        256,
        _layout(high="V32", low="V64", low_scales="V8", high_scales="V4", factor="f2"),
        Coding(3, zero=4),
        16,
        _q3_k_codes,
        lambda blocks: _six_bit_scales(blocks, low_run=8, high_run=4),
    ),
    "Q4_K": BlockType(
        256,
        _layout(factor="f2", minimum_factor="f2", scales="3u4", low="V128"),
        Coding(4),
        32,
        _q4_k_codes,
        _q4_k_scales,
    ),
    "Q5_K": BlockType(
        256,
        _layout(factor="f2", minimum_factor="f2", scales="3u4", high="V32", low="V128"),
        Coding(5),
        32,
        _q5_k_codes,
        _q4_k_scales,
    ),
    "Q6_K": BlockType(
        256,
        _layout(low="V128", high="V64", scales="V16", factor="f2"),
        Coding(6, zero=32),
        16,
        _q6_k_codes,
        lambda blocks: _with_factors(blocks, _gather(blocks, "scales")),
    ),
    "IQ4_NL": BlockType(32, _layout(scale="f2", low="V16"), _IQ4, 32, _nibbles, _scale),
    "IQ4_XS": BlockType(
        256,
        _layout(factor="f2", high_scales="V2", low_scales="V4", low="V128"),
        _IQ4,
        32,
        _nibbles,
        lambda blocks: _six_bit_scales(blocks, low_run=1, high_run=1),
    ),
    "MXFP4": BlockType(32, _layout(exponent="u1", low="V16"), DOUBLED_FP4, 32, _nibbles, _mxfp4_scale),
}
