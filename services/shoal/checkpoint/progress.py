"""How far the reading of weights has got, so that a slow load can be told from a stuck one."""

import numpy as np
from numpy.typing import NDArray


class ReadProgress:
    """A count of blocks for each process that reads. Any thread may ask for them."""

    def __init__(self, counts: NDArray[np.int64] | None = None, own: int = 0) -> None:
        """`counts` may be memory that the processes share, and `own` is this one's place in it."""
        self._counts, self._own = np.zeros(1, np.int64) if counts is None else counts, own

    def advance(self) -> None:
        self._counts[self._own] += 1

    def value(self) -> bytes:
        return self._counts.tobytes()
