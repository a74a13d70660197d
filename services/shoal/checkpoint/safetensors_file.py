"""Finds and reads the tensors of a safetensors file.

A worker checks files while it serves, and a trainer may be rewriting them. Neither reader of the safetensors
library (0.8) can do that. With `mmap`, a truncated file kills the process with SIGBUS. With `pread`, the
library holds the GIL while it reads a whole tensor, even for a slice, and every stream waits meanwhile.
"""

import json
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from shoal.checkpoint.files import open_regular
from shoal.checkpoint.tensors import BFLOAT16, FLOAT16, FLOAT32, Cut, Tensor
from shoal.common.errors import SetupError
from shoal.models.parameters import Shape

FLOAT_DTYPES = {"BF16": BFLOAT16, "F16": FLOAT16, "F32": FLOAT32}
# Quantized matrices are made of these too. numpy has no 8-bit floats, so those are held as their bytes.
_CODE_DTYPES = {"U8": "u1", "I8": "i1", "I32": "i4", "I64": "i8", "F8_E4M3": "u1", "F8_E8M0": "u1"}
DTYPES = FLOAT_DTYPES | {name: np.dtype(code) for name, code in _CODE_DTYPES.items()}
_LARGEST_HEADER = 100_000_000  # the format's own limit
# In values. A block of this size is still in the processor's cache when it is hashed and checked.
_BLOCK = 1 << 18
_DISK_PAGE = 4096


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    dtype: str
    shape: Shape
    start: int
    size: int  # in bytes

    def read(self, on_block: Callable[[Tensor], None], cut: Cut | None = None) -> Tensor:
        """`on_block` sees each run of values as it arrives, in the file's order."""
        axis, start, stop = cut or (0, 0, self.shape[0])
        row = self.size // self.shape[0]
        if cut and axis and row <= _DISK_PAGE:  # A disk gives no less, so a call per row would save nothing.
            return cut.of(self.read(on_block))
        tensor = np.empty((*self.shape[:axis], stop - start, *self.shape[axis + 1 :]), DTYPES[self.dtype])
        if not tensor.size:
            return tensor
        runs = tensor.reshape(self.shape[0] if axis else 1, -1)
        first = self.start + start * (tensor.itemsize if axis else row)
        with open_regular(self.path) as file:
            for number, run in enumerate(runs):
                for at in range(0, len(run), _BLOCK):
                    block = run[at : at + _BLOCK]
                    self._fill(block, file, first + number * row + at * tensor.itemsize)
                    on_block(block)
        return tensor

    def blocks(self) -> Iterator[Tensor]:
        """The values in runs, whose lengths do not depend on the type."""
        dtype, count = DTYPES[self.dtype], math.prod(self.shape)
        with open_regular(self.path) as file:
            for at in range(0, count, _BLOCK):
                block = np.empty(min(_BLOCK, count - at), dtype)
                self._fill(block, file, self.start + at * dtype.itemsize)
                yield block

    def rows(self, start: int, stop: int) -> "StoredTensor":
        """A run of the first axis, which is a run of the file's bytes."""
        row = self.size // self.shape[0]
        shape = (stop - start, *self.shape[1:])
        return replace(self, shape=shape, start=self.start + start * row, size=shape[0] * row)

    def _fill(self, block: Tensor, file: BinaryIO, at: int) -> None:
        target = block.view(np.uint8).data
        while target:
            if not (count := os.preadv(file.fileno(), [target], at)):
                raise SetupError(f"{self.path} was truncated while it was being read")
            target, at = target[count:], at + count


@dataclass(frozen=True)
class RearrangedTensor(StoredTensor):
    """Some rows of a stored tensor or of its transpose, which are not one run of the file's bytes.

    Its readers see the values in their new order, so a fingerprint does not depend on the files' layout.
    """

    source: StoredTensor
    transposed: bool
    taken: range  # the rows, after any transposing

    def read(self, on_block: Callable[[Tensor], None], cut: Cut | None = None) -> Tensor:
        values, taken = self.source.read(lambda _: None), self.taken
        rows = (values.T if self.transposed else values)[taken.start : taken.stop : taken.step]
        tensor = np.ascontiguousarray(rows).reshape(self.shape)
        for block in _in_blocks(tensor):
            on_block(block)
        return cut.of(tensor) if cut else tensor

    def blocks(self) -> Iterator[Tensor]:
        return _in_blocks(self.read(lambda _: None))


def _in_blocks(tensor: Tensor) -> Iterator[Tensor]:
    values = tensor.reshape(-1)
    return (values[at : at + _BLOCK] for at in range(0, len(values), _BLOCK))


def float_type(config_dtype: str) -> str:
    """The key of FLOAT_DTYPES for a config's `dtype`. Any other name counts as bfloat16."""
    return {"float32": "F32", "float16": "F16"}.get(config_dtype, "BF16")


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
        tensors = {name: _locate(path, name, 8 + header_size, entry) for name, entry in entries.items()}
    except (ValueError, TypeError, KeyError, RecursionError):
        raise SetupError(f"{path} is not a safetensors file: its header is damaged") from None
    needed = max((tensor.start + tensor.size for tensor in tensors.values()), default=0)
    if file_size < needed:
        raise SetupError(f"{path} is truncated: it has {file_size:,} of {needed:,} bytes")
    return tensors


def _locate(path: Path, name: str, data_start: int, entry: dict[str, Any]) -> StoredTensor:
    dtype, shape, (start, end) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
    if not all(isinstance(number, int) and number >= 0 for number in (*shape, start, end)):
        raise ValueError
    if dtype in DTYPES and end - start != math.prod(shape) * DTYPES[dtype].itemsize:
        raise ValueError
    return StoredTensor(path, name, dtype, shape, data_start + start, end - start)
