"""Rotary position embeddings: how fast each pair of a head's dimensions turns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Llama3Bands:
    """Llama 3 slows only the pairs that turn less than a few times over the context it was trained on."""

    original_context: float
    low_turns: float
    high_turns: float


@dataclass(frozen=True)
class Rope:
    theta: float
    slowdown: float = 1.0
    bands: Llama3Bands | None = None
    share: float = 1.0  # of a head's dimensions, from its start; the rest do not turn

    def frequencies(self, head_size: int) -> NDArray[np.float32]:
        """[pairs], in radians per position. Dimension i pairs with i + pairs."""
        turning = int(head_size * self.share)
        plain = self.theta ** -(np.arange(0, turning, 2) / turning)
        kept = np.zeros_like(plain)
        if bands := self.bands:
            turns = bands.original_context * plain / (2 * np.pi)
            kept = np.clip((turns - bands.low_turns) / (bands.high_turns - bands.low_turns), 0, 1)
        return np.asarray(kept * plain + (1 - kept) * plain / self.slowdown, np.float32)
