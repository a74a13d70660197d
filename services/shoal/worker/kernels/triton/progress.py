"""What tells the watchdog that the back end is slow, and not stuck.

The host may launch a whole step in milliseconds, and then wait many seconds for the card. So the card itself
writes the number of each layer that it reaches into the host's memory, where reading it needs no CUDA call.
"""

import torch
import triton
import triton.language as tl

from shoal.worker.kernels.triton.jit import kernel

# A step with fewer rows is bound by reading the weights and the cache once, so it never takes seconds.
_MARKED_ROWS = 256


class Progress:
    # Tuning, or weights of a new form, may compile for minutes between two operations. Triton has one
    # listener for the whole process, so the count is shared by all the models in it.
    _compilations = 0

    def __init__(self, place: torch.device) -> None:
        self._ticks = 0
        self._reached = torch.zeros(1, dtype=torch.int32, pin_memory=place.type != "cpu")
        self._reached_on_host = self._reached.numpy()
        triton.knobs.compilation.listener = self._count_compilation

    def tick(self) -> None:
        """The host has got further."""
        self._ticks += 1

    def mark_layer(self, layer: int, rows: int) -> None:
        """Queues the card's own report that it has got to this layer. A graph can capture that."""
        if rows >= _MARKED_ROWS:
            _mark[(1,)](self._reached, layer, num_warps=1)

    def value(self) -> object:
        """Any thread may ask."""
        return self._ticks, self._compilations, int(self._reached_on_host[0])

    @classmethod
    def _count_compilation(cls, **_: object) -> None:
        cls._compilations += 1


@kernel
def _mark(reached: tl.tensor, layer: int) -> None:
    tl.store(reached, layer)
