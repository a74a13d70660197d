"""Reads and decodes the next few matrices on other threads, while a back end stores the present one."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from shoal.models.parameters import LinearParameters
from shoal.process.threads import start_thread

T = TypeVar("T")

# Of the matrices that are being read or stored. This bounds the extra memory: a larger matrix is read alone.
_MOST_MATRICES, _MOST_WEIGHTS = 2, 64 << 20


def read_ahead(matrices: Sequence[LinearParameters], read: Callable[[LinearParameters], T]) -> Iterator[T]:
    """Gives each result in order."""
    begun: deque[tuple[Future[T], int]] = deque()
    for matrix in matrices:
        size = matrix.weight_count
        while len(begun) == _MOST_MATRICES or (
            begun and size + sum(each for _, each in begun) > _MOST_WEIGHTS
        ):
            yield begun.popleft()[0].result()
        try:
            begun.append((start_thread(partial(read, matrix)), size))
        except RuntimeError as error:  # There is no room for the thread's stack.
            raise MemoryError(str(error)) from None
    while begun:
        yield begun.popleft()[0].result()
