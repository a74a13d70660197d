"""Reads and decodes the next few matrices on other threads, while a back end stores the present one."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from shoal.models.parameters import LinearParameters

T = TypeVar("T")

_THREADS = 2
# Of the matrices that are being read or stored. It bounds the extra memory: a larger matrix is read alone.
_MOST_WEIGHTS = 64 << 20


def read_ahead(
    matrices: Sequence[LinearParameters], read: Callable[[LinearParameters], T]
) -> Generator[T, None, None]:
    """Gives each result in order."""
    begun: deque[tuple[Future[T], int]] = deque()
    with ThreadPoolExecutor(_THREADS, "shoal-reader") as threads:
        for matrix in matrices:
            size = matrix.weight_count
            while len(begun) > _THREADS or (begun and size + sum(each for _, each in begun) > _MOST_WEIGHTS):
                yield begun.popleft()[0].result()
            begun.append((threads.submit(read, matrix), size))
        while begun:
            yield begun.popleft()[0].result()
