"""Lets the token that ends a chat's turn end a constrained answer, where the model's stop tokens may."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shoal.worker.engine.step import Ints


class TurnEnd(NamedTuple):
    token: int
    stop_ids: Sequence[int]  # the request's

    def applied_to(self, mask: Ints) -> Ints:
        bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
        bits[self.token] = any(bits[each] for each in self.stop_ids if each != self.token)
        return np.packbits(bits, bitorder="little").view(np.int32)
