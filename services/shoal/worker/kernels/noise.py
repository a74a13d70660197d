"""Sampling noise, which every back end computes alike.

A draw has a key of two 32-bit words, made on the host. With mix() as below, token t's noise is

    bits = mix(mix(t ^ key[0]) + key[1])                  in 32-bit arithmetic
    uniform = ((bits >> 1) + 0.5) / 2**31
    gumbel = -log(-log1p(-uniform))

Winners have a uniform near 0, where float32 is finest, so even a very unlikely token gets its fair chance.
"""

import struct

import numpy as np
import xxhash
from numpy.typing import NDArray

from shoal.worker.engine.draw_columns import DrawColumns
from shoal.worker.engine.step import Draw

# mix() is MurmurHash3's finaliser: x ^= x >> 16; x *= FIRST; x ^= x >> 13; x *= SECOND; x ^= x >> 16.
FIRST_MULTIPLIER = 0x85EBCA6B
SECOND_MULTIPLIER = 0xC2B2AE35
WORD = 0xFFFFFFFF

LARGEST = 3.4028234663852886e38  # of float32
_LEAST_INVERSE = 1e-37


def noise_key(draw: Draw) -> tuple[int, int]:
    parts = struct.pack("<qqii", draw.sampling.seed, draw.completion, draw.position, draw.block_pass)
    key = xxhash.xxh3_64_intdigest(parts)
    return key & WORD, key >> 32


def noise_keys(draws: DrawColumns) -> list[int]:
    """The same for many draws, each with its first word in the low bits."""
    parts = draws[["seed", "completion", "position", "block_pass"]].astype("<i8,<i8,<i4,<i4")
    return list(map(xxhash.xxh3_64_intdigest, parts.view(f"V{parts.itemsize}").tolist()))


def inverse_temperature(temperature: float) -> float:
    """1 / temperature, kept finite and above 0 in float32 so that no product with it is NaN."""
    return min(max(1 / temperature, _LEAST_INVERSE), LARGEST)


@np.errstate(over="ignore")
def inverse_temperatures(temperatures: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.minimum(np.maximum(1 / temperatures, _LEAST_INVERSE), LARGEST)
