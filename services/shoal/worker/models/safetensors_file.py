"""Finds and reads the tensors of a safetensors file.

The safetensors library maps a file, and a mapped file that someone truncates kills its reader with SIGBUS.
A serving worker checks files that a trainer may be rewriting, so this uses plain reads.
"""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from shoal.runtime.checkpoint_files import open_regular
from shoal.runtime.errors import SetupError
from shoal.worker.models.tensors import BFLOAT16, FLOAT16, FLOAT32, Cut, Shape, Tensor

DTYPES = {"BF16": BFLOAT16, "F16": FLOAT16, "F32": FLOAT32}
_LARGEST_HEADER = 100_000_000  # the format's own limit
_BLOCK = 1 << 20
_DISK_PAGE = 4096


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: Shape
    start: int
    size: int  # in bytes

    def read(self, cut: Cut | None = None) -> Tensor:
        axis, start, stop = cut or (0, 0, self.shape[0])
        row = self.size // self.shape[0]
        if cut and axis and row <= _DISK_PAGE:  # A disk gives no less, so a call per row would save nothing.
            return cut.of(self.read())
        tensor = np.empty((*self.shape[:axis], stop - start, *self.shape[axis + 1 :]), DTYPES[self.dtype])
        if not tensor.size:
            return tensor
        runs = tensor.reshape(self.shape[0] if axis else 1, -1).view(np.uint8)
        first = self.start + start * (tensor.itemsize if axis else row)
        with open_regular(self.path) as file:
            for number, run in enumerate(runs):
                self._fill(run.data, file, first + number * row)
        return tensor

    def blocks(self) -> Iterator[bytearray]:
        with open_regular(self.path) as file:
            for at in range(0, self.size, _BLOCK):
                block = bytearray(min(_BLOCK, self.size - at))
                self._fill(memoryview(block), file, self.start + at)
                yield block

    def _fill(self, target: memoryview, file: BinaryIO, at: int) -> None:
        while target:
            if not (count := os.preadv(file.fileno(), [target[:_BLOCK]], at)):
                raise SetupError(f"{self.path} was truncated while it was being read")
            target, at = target[count:], at + count


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """A file is 8 bytes that give the header's length, the header in JSON, and the tensors' bytes."""
    with open_regular(path) as file:
        file_size, lead = os.fstat(file.fileno()).st_size, file.read(9)
        if lead.startswith(b"version h"):
            raise SetupError(f"{path} is a Git LFS pointer, not a safetensors file; run `git lfs pull`")
        header_size = int.from_bytes(lead[:8], "little")
        if lead[8:] != b"{" or not 2 <= header_size <= _LARGEST_HEADER:
            raise SetupError(f"{path} is not a safetensors file")
        header = lead[8:] + file.read(header_size - 1)
    if len(header) < header_size:
        raise SetupError(f"{path} is truncated: it ends inside its header")
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        tensors = {name: _locate(path, 8 + header_size, entry) for name, entry in entries.items()}
    except (ValueError, TypeError, KeyError, RecursionError):
        raise SetupError(f"{path} is not a safetensors file: its header is damaged") from None
    needed = max((tensor.start + tensor.size for tensor in tensors.values()), default=0)
    if file_size < needed:
        raise SetupError(f"{path} is truncated: it has {file_size:,} of {needed:,} bytes")
    return tensors


def _locate(path: Path, data_start: int, entry: dict[str, Any]) -> StoredTensor:
    dtype, shape, (start, end) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
    if not all(isinstance(number, int) and number >= 0 for number in (*shape, start, end)):
        raise ValueError
    if dtype in DTYPES and end - start != math.prod(shape) * DTYPES[dtype].itemsize:
        raise ValueError
    return StoredTensor(path, dtype, shape, data_start + start, end - start)
