"""Schemes whose codes are small floats: FP8, NVFP4 and MXFP4."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from shoal.checkpoint.quantization.bit_packing import unpack_rows
from shoal.checkpoint.quantization.scheme import Grouping, Scheme, SourcePicker
from shoal.checkpoint.quantized_matrix import BLOCK, DOUBLED_FP4, FP8, GroupValues, QuantizedMatrix
from shoal.checkpoint.safetensors_file import FLOAT_DTYPES
from shoal.checkpoint.tensors import Tensor, powers_of_two, widen
from shoal.models.parameters import Shape

_NVFP4_GROUPS, _MXFP4_GROUPS = Grouping(1, 16), Grouping(1, 32)
_EXPONENT_DTYPES = ("F8_E8M0", "U8")
_E4M3_VALUES = FP8.levels.astype(np.float16)  # exactly


@dataclass(frozen=True, kw_only=True)
class Fp8(Scheme):
    """A byte of E4M3 for each weight. Scales are floats, or bytes that are exponents of 2."""

    bits: int = 8
    label = "fp8"

    def pick(self, sources: SourcePicker, shape: Shape) -> None:
        counts = self.grouping.counts(shape)
        sources.pick("weight", ["F8_E4M3"], shape)
        # Despite its name, weight_scale_inv multiplies the codes, as weight_scale does.
        if sources.dtype_of("weight_scale"):
            sources.pick("weight_scale", [*FLOAT_DTYPES, *_EXPONENT_DTYPES], counts)
        elif sources.dtype_of("weight_scale_inv"):
            sources.pick("weight_scale_inv", [*FLOAT_DTYPES, *_EXPONENT_DTYPES], counts)
        else:
            raise ValueError(f"{sources.picked['weight'].name} has no weight_scale or weight_scale_inv")

    def decode(self, values: Mapping[str, Tensor], shape: Shape) -> QuantizedMatrix:
        suffix = "weight_scale" if "weight_scale" in values else "weight_scale_inv"
        scales = values[suffix]
        if scales.dtype == np.uint8:
            scales = _exponent_scales(scales, 127, suffix)
        return QuantizedMatrix(
            codes=values["weight"],
            coding=FP8,
            group_size=self.grouping.inputs,
            scales=GroupValues(self.grouping.for_each_output(scales, shape[0])),
        )


@dataclass(frozen=True, kw_only=True)
class Nvfp4(Scheme):
    """Two E2M1 codes to a byte, an E4M3 scale for every 16 inputs, and one more scale for the matrix."""

    bits: int = 4
    grouping: Grouping = _NVFP4_GROUPS
    codes: str
    global_scale: str
    global_scale_divides: bool

    @property
    def label(self) -> str:
        return "nvfp4, divided" if self.global_scale_divides else "nvfp4"

    def pick(self, sources: SourcePicker, shape: Shape) -> None:
        sources.pick(self.codes, ["U8"], (shape[0], -(-shape[1] // 2)))
        sources.pick("weight_scale", ["F8_E4M3"], self.grouping.counts(shape))
        sources.pick(self.global_scale, FLOAT_DTYPES, (1,))

    def decode(self, values: Mapping[str, Tensor], shape: Shape) -> QuantizedMatrix:
        if (values["weight_scale"] & 127).max() == 127:
            raise ValueError("has a weight_scale that holds a NaN")
        global_scale = float(widen(values[self.global_scale])[0])
        if self.global_scale_divides and not global_scale >= np.finfo(np.float32).tiny:
            raise ValueError(f"has a {self.global_scale} of {global_scale:g}, which cannot divide its scales")
        factor = (1 / global_scale if self.global_scale_divides else global_scale) / 2  # Levels are doubled.
        factors = np.full((shape[0], -(-shape[1] // BLOCK)), factor, np.float32)
        return QuantizedMatrix(
            codes=unpack_rows(values[self.codes], 4, shape[1]),
            coding=DOUBLED_FP4,
            group_size=16,
            scales=GroupValues(_E4M3_VALUES.take(values["weight_scale"]), factors),
        )


@dataclass(frozen=True, kw_only=True)
class Mxfp4(Scheme):
    """Two E2M1 codes to a byte, and an exponent of 2 for every 32 inputs."""

    bits: int = 4
    grouping: Grouping = _MXFP4_GROUPS
    label = "mxfp4"

    def pick(self, sources: SourcePicker, shape: Shape) -> None:
        sources.pick("weight_packed", ["U8"], (shape[0], -(-shape[1] // 2)))
        sources.pick("weight_scale", _EXPONENT_DTYPES, self.grouping.counts(shape))

    def decode(self, values: Mapping[str, Tensor], shape: Shape) -> QuantizedMatrix:
        # The bias is 1 more than the format's 127, because the levels are doubled.
        scales = _exponent_scales(values["weight_scale"], 128, "weight_scale")
        codes = unpack_rows(values["weight_packed"], 4, shape[1])
        return QuantizedMatrix(codes=codes, coding=DOUBLED_FP4, group_size=32, scales=GroupValues(scales))


def _exponent_scales(exponents: Tensor, bias: int, suffix: str) -> Tensor:
    try:
        return powers_of_two(exponents, bias)
    except ValueError as error:
        raise ValueError(f"has a {suffix} that {error}") from None
