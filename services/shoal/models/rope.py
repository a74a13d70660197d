"""Rotary position embeddings (rope): how fast each pair of a head's dimensions turns with the position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.models.config import ModelConfig

_TYPES = ("default", "linear", "llama3", "longrope", "proportional", "yarn")


@dataclass(frozen=True)
class Llama3Bands:
    """Llama 3 slows only the pairs that turn less than a few times over the context it was trained on."""

    original_context: float
    low_turns: float
    high_turns: float


@dataclass(frozen=True)
class YarnBands(Llama3Bands):
    """YaRN has the same two bounds, but blends between them by a pair's index, and not by its turns."""

    truncate: bool = True  # whether the bounds are rounded outwards to whole pairs


@dataclass(frozen=True)
class ShortContext:
    """LongRoPE has a second set of slowdowns, for sequences that fit the context it was first trained on."""

    length: float
    pair_slowdowns: tuple[float, ...]


@dataclass(frozen=True)
class Rope:
    theta: float
    slowdown: float = 1.0
    bands: Llama3Bands | None = None  # None slows every pair
    share: float = 1.0  # of a head's dimensions, from its start; the rest do not turn
    magnitude: float = 1.0  # multiplies the dimensions that turn
    pair_slowdowns: tuple[float, ...] = ()  # LongRoPE slows each pair by a factor of its own
    short_context: ShortContext | None = None
    moving_share: float = 1.0  # of the pairs, from the fastest. Gemma 4 gives the rest a frequency of zero.

    def limited_to(self, context_length: int) -> "Rope":
        """The rope of a server with this context.

        transformers changes LongRoPE's slowdowns when a sequence outgrows the short context, which makes its
        cached keys stale. Choosing once, for every sequence, keeps answers independent of the cache.
        """
        if self.short_context and context_length <= self.short_context.length:
            return replace(self, pair_slowdowns=self.short_context.pair_slowdowns, short_context=None)
        return self

    def frequencies(self, head_size: int) -> NDArray[np.float32]:
        """[pairs], in radians per position. Dimension i pairs with i + pairs."""
        turning = int(head_size * self.share)
        plain = self.theta ** -(np.arange(0, turning, 2) / turning)
        if self.pair_slowdowns:
            plain /= self.pair_slowdowns
        plain[int(len(plain) * self.moving_share) :] = 0
        unslowed = np.zeros_like(plain)
        if isinstance(bands := self.bands, YarnBands):
            first, last = (
                turning * math.log(bands.original_context / (2 * math.pi * turns), self.theta) / 2
                for turns in (bands.high_turns, bands.low_turns)
            )
            if bands.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, turning - 1)
            unslowed = 1 - np.clip((np.arange(len(plain)) - first) / (last - first or 0.001), 0, 1)
        elif bands:
            turns = bands.original_context * plain / (2 * np.pi)
            unslowed = np.clip((turns - bands.low_turns) / (bands.high_turns - bands.low_turns), 0, 1)
        return np.asarray(unslowed * plain + (1 - unslowed) * plain / self.slowdown, np.float32)


def rope_fields(config: ModelConfig) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling, and transformers 5 writes rope_parameters."""
    return config.nested("rope_scaling") or config.nested("rope_parameters")


def rope_type(config: ModelConfig) -> object:
    written = rope_fields(config)
    return written.get("rope_type") or written.get("type") or "default"


def read_rope(config: ModelConfig) -> Rope:
    rope = config.with_values(**{key: each for key, each in rope_fields(config).items() if each is not None})
    theta = rope.number("rope_theta", config.nested("rope_parameters").get("rope_theta", 10_000))
    if (kind := rope_type(config)) not in _TYPES:
        raise ValueError(f"the rope type {kind!r} is not supported; these are: {', '.join(_TYPES)}")
    if kind == "default":
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, rope.number("factor"))
    if kind == "proportional":
        if (moving_share := rope.number("partial_rotary_factor", 1)) > 1:
            raise ValueError(f"partial_rotary_factor ({moving_share:g}) must be at most 1")
        return Rope(theta, rope.number("factor", 1), moving_share=moving_share)
    original_context = rope.number("original_max_position_embeddings", config.get("max_position_embeddings"))
    if kind != "llama3":
        # In transformers, a value outside the rope's own fields wins.
        read = _read_yarn if kind == "yarn" else _read_longrope
        return read(rope, theta, config.number("original_max_position_embeddings", original_context))
    bands = Llama3Bands(original_context, rope.number("low_freq_factor"), rope.number("high_freq_factor"))
    if bands.high_turns <= bands.low_turns:
        raise ValueError("high_freq_factor must be greater than low_freq_factor")
    return Rope(theta, rope.number("factor"), bands)


def _read_yarn(rope: ModelConfig, theta: float, original_context: float) -> Rope:
    if theta <= 1:
        raise ValueError(f"rope_theta ({theta:g}) must be greater than 1 for yarn")
    factor = rope.number("factor", rope.count("max_position_embeddings") / original_context)
    usual_magnitude = yarn_growth(factor, 1)
    if rope.flag("mscale") and rope.flag("mscale_all_dim"):
        turning, every = (yarn_growth(factor, rope.number(key)) for key in ("mscale", "mscale_all_dim"))
        usual_magnitude = turning / every
    turns = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
    bands = YarnBands(original_context, *turns, bool(rope.get("truncate", True)))
    return Rope(theta, factor, bands, magnitude=rope.number("attention_factor", usual_magnitude))


def yarn_growth(slowdown: float, weight: float) -> float:
    """YaRN multiplies queries and keys by this, so that attention stays sharp over a longer context."""
    return 1 + 0.1 * weight * math.log(max(slowdown, 1))


def _read_longrope(rope: ModelConfig, theta: float, original_context: float) -> Rope:
    rope.refuse("short_mscale", "long_mscale")
    if original_context <= 1:
        raise ValueError("original_max_position_embeddings must be greater than 1 for longrope")
    short, long = (  # transformers and GGUF both hold them as float32.
        tuple(np.array(rope.numbers(key), np.float32).tolist()) for key in ("short_factor", "long_factor")
    )
    if len(short) != len(long):
        raise ValueError("short_factor and long_factor must have the same length")
    factor = rope.number("factor", rope.count("max_position_embeddings") / original_context)
    usual_magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original_context))
    return Rope(
        theta,
        magnitude=rope.number("attention_factor", usual_magnitude),
        pair_slowdowns=long,
        short_context=ShortContext(original_context, short),
    )


def llama3_scaling(theta: float, slowdowns: Sequence[float]) -> dict[str, object] | None:
    """The `rope_scaling` that slows each pair by so much, as GGUF stores it. None if there is none."""
    if not all(1 <= each < 1e30 for each in slowdowns) or theta <= 1:
        return None
    head_size, factor = 2 * len(slowdowns), max(slowdowns)
    if factor == 1:
        return {"rope_type": "default"}
    plain = Rope(theta).frequencies(head_size).astype(np.float64)
    # Published models have these bounds. Only their ratios to the context matter, so any context will do.
    context, candidates = 8192, [(1.0, 4.0)]
    turns = context * plain / (2 * np.pi)
    unslowed = (factor / np.array(slowdowns) - 1) / (factor - 1)  # rises linearly with the turns, from 0 to 1
    between = np.flatnonzero((unslowed > 0) & (unslowed < 1))
    last = int(np.argmin(unslowed))
    # Two pairs between the bounds give that line. With fewer, try the pairs before the first that is slowest.
    for first, second in [between[[0, -1]]] if len(between) > 1 else [(last - 1, last), (last - 2, last - 1)]:
        if first >= 0 and unslowed[first] > unslowed[second]:
            width = (turns[first] - turns[second]) / (unslowed[first] - unslowed[second])
            low = turns[second] - unslowed[second] * width
            candidates.append((float(low), float(low + width)))
    for low, high in candidates:
        rope = Rope(theta, factor, Llama3Bands(context, low, high))
        if 0 < low < high and np.allclose(rope.frequencies(head_size) * slowdowns, plain, rtol=1e-4, atol=0):
            bounds = {"low_freq_factor": low, "high_freq_factor": high}
            return {
                "rope_type": "llama3",
                "factor": factor,
                "original_max_position_embeddings": context,
                **bounds,
            }
    return None
