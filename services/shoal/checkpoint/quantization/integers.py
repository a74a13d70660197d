"""Schemes whose codes are integers: compressed-tensors' two, GPTQ and AWQ.

In each of them, weight = (code - zero point of its group) * scale of its group.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.quantization.bit_packing import unpack_awq, unpack_rows, words_for
from shoal.checkpoint.quantization.scheme import Scheme, SourcePicker
from shoal.checkpoint.quantized_matrix import Coding, GroupValues, QuantizedMatrix
from shoal.checkpoint.safetensors_file import FLOAT_DTYPES
from shoal.checkpoint.tensors import Tensor, widen
from shoal.models.parameters import Shape

_INDEX_DTYPES = ("I32", "I64")


@dataclass(frozen=True, kw_only=True)
class CompressedIntegers(Scheme):
    """Signed codes, in a byte each, or shifted to unsigned and packed along the inputs in 32-bit words."""

    packed: bool
    symmetric: bool
    reordered: bool  # whether it needs a weight_g_idx, which gives each input's group

    @property
    def label(self) -> str:
        return "pack-quantized" if self.packed else "int-quantized"

    @property
    def has_zero_points(self) -> bool:
        return not self.symmetric

    def pick(self, sources: SourcePicker, shape: Shape) -> None:
        (outputs, inputs), (rows, groups) = shape, self.grouping.counts(shape)
        if self.packed:
            sources.pick("weight_packed", ["I32"], (outputs, words_for(inputs, self.bits)))
            sources.pick("weight_shape", _INDEX_DTYPES, (2,))
        else:
            sources.pick("weight", ["I8"], shape)
        sources.pick("weight_scale", FLOAT_DTYPES, (rows, groups))
        # Zero points are packed along the outputs, but not by every version or for every grouping.
        if self.packed and sources.dtype_of("weight_zero_point") == "I32":
            sources.pick("weight_zero_point", ["I32"], (words_for(rows, self.bits), groups))
        else:
            sources.pick("weight_zero_point", ["I8"], (rows, groups), required=not self.symmetric)
        sources.pick("weight_g_idx", _INDEX_DTYPES, (inputs,), required=self.reordered)

    def decode(self, values: Mapping[str, Tensor], shape: Shape) -> QuantizedMatrix:
        outputs, inputs = shape
        if not self.packed:
            codes = self._unsigned(values["weight"], "a code")
        elif (declared := values["weight_shape"].tolist()) == [outputs, inputs]:
            codes = unpack_rows(values["weight_packed"], self.bits, inputs)
        else:
            raise ValueError(f"has a weight_shape of {declared}, but the config needs {list(shape)}")
        scales, zeros = values["weight_scale"], values.get("weight_zero_point")
        if zeros is not None:
            if zeros.dtype == np.int8:
                zeros = self._unsigned(zeros, "a weight_zero_point")
            else:
                zeros = unpack_rows(zeros.T, self.bits, len(scales)).T
            zeros = self.grouping.for_each_output(zeros, outputs)
        matrix = _integer_matrix(self, codes, self.grouping.for_each_output(scales, outputs), zeros)
        groups = values.get("weight_g_idx")
        if groups is None or (groups == -1).all():  # -1 is what the tool fills it with until it has an order.
            return matrix
        return _with_input_groups(matrix, groups, "weight_g_idx")

    def _unsigned(self, signed: Tensor, what: str) -> NDArray[np.uint8]:
        unsigned = signed.view(np.uint8)
        unsigned += 1 << self.bits - 1
        if self.bits < 8 and unsigned.max() >> self.bits:
            raise ValueError(f"has {what} that does not fit in {self.bits} bits")
        return unsigned


@dataclass(frozen=True, kw_only=True)
class Gptq(Scheme):
    """Transposed tensors. Codes are packed along the inputs, and zero points along the outputs."""

    zeros_less_one: bool  # The format's first version stores each zero point less 1.
    reordered: bool  # whether it needs a g_idx, which gives each input's group
    has_zero_points = True

    @property
    def label(self) -> str:
        return "gptq" if self.zeros_less_one else "gptq_v2"

    def pick(self, sources: SourcePicker, shape: Shape) -> None:
        (outputs, inputs), (_, groups) = shape, self.grouping.counts(shape)
        sources.pick("qweight", ["I32"], (words_for(inputs, self.bits), outputs))
        sources.pick("scales", FLOAT_DTYPES, (groups, outputs))
        sources.pick("qzeros", ["I32"], (groups, words_for(outputs, self.bits)))
        sources.pick("g_idx", _INDEX_DTYPES, (inputs,), required=self.reordered)

    def decode(self, values: Mapping[str, Tensor], shape: Shape) -> QuantizedMatrix:
        words = values["qzeros"]
        if self.zeros_less_one and self.bits != 3:
            # GPTQModel subtracts the ones from whole words, so a zero point of 0 borrows from its neighbour.
            words += 0xFFFF_FFFF // ((1 << self.bits) - 1)
        zeros = unpack_rows(words, self.bits, shape[0])
        if self.zeros_less_one and self.bits == 3:
            zeros += 1
            zeros &= 7
        codes = unpack_rows(values["qweight"].T, self.bits, shape[1])
        matrix = _integer_matrix(self, codes, values["scales"].T.copy(), zeros.T)
        return _with_input_groups(matrix, values["g_idx"], "g_idx") if "g_idx" in values else matrix


@dataclass(frozen=True, kw_only=True)
class Awq(Scheme):
    """AWQ's GEMM layout: transposed tensors, with codes and zero points packed along the outputs."""

    label = "awq"
    has_zero_points = True

    def pick(self, sources: SourcePicker, shape: Shape) -> None:
        (outputs, inputs), (_, groups) = shape, self.grouping.counts(shape)
        sources.pick("qweight", ["I32"], (inputs, words_for(outputs, 4)))
        sources.pick("scales", FLOAT_DTYPES, (groups, outputs))
        sources.pick("qzeros", ["I32"], (groups, words_for(outputs, 4)))

    def decode(self, values: Mapping[str, Tensor], shape: Shape) -> QuantizedMatrix:
        codes, zeros = (unpack_awq(values[suffix])[: shape[0]] for suffix in ("qweight", "qzeros"))
        return _integer_matrix(self, codes, values["scales"].T.copy(), zeros)


def _integer_matrix(
    scheme: Scheme, codes: NDArray[np.uint8], scales: Tensor, zeros: NDArray[np.uint8] | None
) -> QuantizedMatrix:
    """Levels count from the middle code, so a symmetric matrix needs no offsets.

    Offsets are in float32, which holds a zero point times a 16-bit scale exactly.
    """
    middle, offsets = 1 << scheme.bits - 1, None
    if zeros is not None and (zeros != middle).any():
        with np.errstate(over="ignore", invalid="ignore"):  # EncodedTensor refuses what is not finite.
            offsets = GroupValues((middle - zeros.astype(np.float32, order="C")) * widen(scales))
    return QuantizedMatrix(
        codes=codes,
        coding=Coding(scheme.bits, zero=middle),
        group_size=scheme.grouping.inputs,
        scales=GroupValues(scales),
        offsets=offsets,
    )


def _with_input_groups(matrix: QuantizedMatrix, groups: Tensor, suffix: str) -> QuantizedMatrix:
    last = matrix.scales.values.shape[1] - 1
    if (strays := groups[(groups < 0) | (groups > last)]).size:
        raise ValueError(f"has a {suffix} that names the group {strays[0]}, but its groups are 0 to {last}")
    if np.array_equal(groups, np.arange(len(groups)) // matrix.group_size):
        return matrix
    return replace(matrix, input_groups=groups.astype(np.int32))
