"""Unpacks codes of fewer than 8 bits to a byte each.

The work is done with whole-array shifts, on a few rows at a time so that they stay in the processor's cache.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.tensors import Tensor

_CHUNK_BYTES = 1 << 18
# Which 4 bits of an AWQ word, counted from the lowest, hold each of its 8 outputs.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def words_for(count: int, bits: int) -> int:
    """The number of 32-bit words that hold `count` codes."""
    return -(-count * bits // 32)


def unpack_rows(packed: Tensor, bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` codes of each row. A row is a little-endian stream of bits, lowest code first.

    `packed` may be a transposed view.
    """
    codes = np.empty((len(packed), count), np.uint8)
    for rows in _chunks(len(packed), count):
        stream = _contiguous(packed[rows]).view(np.uint8)
        codes[rows] = (stream if bits == 8 else _spread(stream, bits))[:, :count]
    return codes


def unpack_awq(packed: Tensor) -> NDArray[np.uint8]:
    """From 32-bit words of shape [columns, outputs / 8] to 4-bit codes of shape [outputs, columns]."""
    columns, words = packed.shape
    codes = np.empty((words, 8, columns), np.uint8)
    for rows in _chunks(words, 4 * columns):
        chunk = _contiguous(packed.T[rows])
        for output, place in enumerate(_AWQ_PLACES):
            np.bitwise_and((chunk >> 4 * place).astype(np.uint8), 15, out=codes[rows, output])
    return codes.reshape(-1, columns)


def _chunks(rows: int, row_bytes: int) -> Iterator[slice]:
    step = max(16, _CHUNK_BYTES // row_bytes)  # In a transposed view, 16 rows of words share a cache line.
    return (slice(start, start + step) for start in range(0, rows, step))


def _contiguous(view: Tensor) -> Tensor:
    """numpy transposes with no regard for the cache, so a transposed view is first gathered as it lies."""
    return view if view.flags.c_contiguous else np.ascontiguousarray(np.ascontiguousarray(view.T).T)


def _spread(stream: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Widens each unit, the fewest bytes that hold whole codes, to an integer that has a byte for each code.

    Each step moves the upper half of every run of codes up to its place, until the runs are single codes.
    """
    unit_codes = 8 // math.gcd(bits, 8)
    unit_bytes, wide = unit_codes * bits // 8, f"<u{unit_codes}"
    if missing := -stream.shape[1] % unit_bytes:
        stream = np.pad(stream, ((0, 0), (0, missing)))
    units = stream[:, ::unit_bytes].astype(wide)
    for byte in range(1, unit_bytes):
        units |= stream[:, byte::unit_bytes].astype(wide) << 8 * byte
    run = unit_codes
    while run := run // 2:
        units |= units << run * (8 - bits)
        units &= sum(((1 << run * bits) - 1) << 8 * start for start in range(0, unit_codes, run))
    return units.view(np.uint8)
