"""Each quantized type, against the `gguf` package's decoding of the same bytes."""

import gguf
import numpy as np
import pytest

from shoal.checkpoint.gguf.block_types import BLOCK_TYPES, TYPE_NAMES
from shoal.checkpoint.tensors import BFLOAT16

TYPES = (
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("shape", [(1, 256), (345, 768)], ids=["one block", "more than a slab"])
def test_random_bytes_decode_exactly_and_the_scales_stay_small(kind, shape):
    number = gguf.GGMLQuantizationType[kind]
    rows = np.random.default_rng(0).integers(
        255, size=gguf.quant_shape_to_byte_shape(shape, number), dtype="u1"
    )
    matrix = BLOCK_TYPES[kind].decode(rows)
    with np.errstate(all="ignore"):  # Some of the random scales are infinite or NaN.
        found, expected = matrix.dequantize(), gguf.dequantize(rows, number)
    np.testing.assert_array_equal(found, expected, strict=True)
    assert np.isfinite(expected).mean() > 0.8
    assert matrix.codes.max() < 2**matrix.coding.bits
    smallest = BFLOAT16 if kind == "MXFP4" else np.int8 if kind.endswith(("_K", "_XS")) else np.float16
    assert all(each.values.dtype == smallest for each in (matrix.scales, matrix.offsets) if each)


def test_mxfp4s_nan_is_refused():
    with pytest.raises(ValueError, match="NaN"):
        BLOCK_TYPES["MXFP4"].decode(np.full((1, 17), 255, np.uint8))


def test_the_types_have_their_own_numbers():
    assert all(gguf.GGMLQuantizationType(number).name == name for number, name in TYPE_NAMES.items())
