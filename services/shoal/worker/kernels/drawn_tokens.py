"""Feeds one step's draws to the next, for back ends whose draws are on the host."""

from collections.abc import Sequence

import numpy as np

from shoal.worker.engine.step import Ints


def fill_drawn_tokens(tokens: Ints, drawn: Sequence[int]) -> Ints:
    """Replaces each negative t by drawn[-1 - t]. A failed draw feeds token 0: nobody reads that row."""
    waiting = tokens < 0
    if not waiting.any():
        return tokens
    filled = tokens.copy()
    filled[waiting] = np.maximum(drawn, 0)[-1 - tokens[waiting]]
    return filled
