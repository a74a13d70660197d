import numpy as np
import pytest

from shoal.checkpoint.quantization.bit_packing import unpack_awq, unpack_rows, words_for


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("shape", [(1, 1), (5, 37), (300, 2050)])  # The last takes several chunks.
def test_rows_unpack_as_a_stream_of_bits(bits, shape):
    rows, count = shape
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (rows, words_for(count, bits)), np.int32)
    stream = np.unpackbits(words.view(np.uint8), axis=1, count=count * bits, bitorder="little")
    expected = stream.reshape(rows, count, bits) @ (1 << np.arange(bits, dtype=np.uint8))
    assert np.array_equal(unpack_rows(words, bits, count), expected)
    assert np.array_equal(unpack_rows(np.asfortranarray(words), bits, count), expected)


def test_an_awq_word_holds_its_even_outputs_and_then_its_odd_ones():
    codes = np.random.default_rng(0).integers(0, 16, (400, 2050), np.uint32)
    words = sum(codes[output::8] << 4 * place for place, output in enumerate([0, 2, 4, 6, 1, 3, 5, 7]))
    assert np.array_equal(unpack_awq(words.T.copy().view(np.int32)), codes)
