"""Sampling noise, which every back end computes alike.

A draw has a key of two 32-bit words, made on the host. With mix() as below, token t's noise is

    bits = mix(mix(t ^ key[0]) + key[1])                  in 32-bit arithmetic
    uniform = ((bits >> 1) + 0.5) / 2**31
    gumbel = -log(-log1p(-uniform))

Winners have a uniform near 0, where float32 is finest, so even a very unlikely token gets its fair chance.
"""

import struct

import xxhash

from shoal.worker.engine.step import Draw

# mix() is MurmurHash3's finaliser: x ^= x >> 16; x *= FIRST; x ^= x >> 13; x *= SECOND; x ^= x >> 16.
FIRST_MULTIPLIER = 0x85EBCA6B
SECOND_MULTIPLIER = 0xC2B2AE35
WORD = 0xFFFFFFFF

LARGEST = 3.4028234663852886e38  # of float32


def noise_key_bits(draw: Draw) -> int:
    """The key's first word is in the low bits."""
    parts = struct.pack("<qqii", draw.sampling.seed, draw.completion, draw.position, draw.block_pass)
    return xxhash.xxh3_64_intdigest(parts)


def noise_key(draw: Draw) -> tuple[int, int]:
    key = noise_key_bits(draw)
    return key & WORD, key >> 32


def inverse_temperature(temperature: float) -> float:
    """1 / temperature, kept finite and above 0 in float32 so that no product with it is NaN."""
    return min(max(1 / temperature, 1e-37), LARGEST)
