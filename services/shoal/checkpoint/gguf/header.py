"""Parses the header of one GGUF file: its metadata, and where its tensors are.

The `gguf` package's reader (0.19) will not do. It takes seconds over a vocabulary, since it makes arrays for
each string, and it maps the file, so a file that is truncated meanwhile kills the process with SIGBUS.

All numbers are little-endian. A string is a 64-bit length and UTF-8.

    "GGUF", version, number of tensors, number of keys
    for each key:    its name, the type of its value, the value
    for each tensor: its name, number of dimensions, the dimensions (innermost first), type, offset
    padding up to the alignment, and then the tensors' bytes
"""

import math
import os
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.checkpoint.files import faults_in, open_regular
from shoal.checkpoint.gguf.block_types import BLOCK_TYPES, FLOAT_TYPES, TYPE_NAMES
from shoal.checkpoint.safetensors_file import FLOAT_DTYPES, StoredTensor
from shoal.models.parameters import Shape

if TYPE_CHECKING:
    from _typeshed import SupportsRead

_LARGEST_HEADER = 100_000_000  # bytes. One with a large vocabulary has about ten million.
_MOST_ENTRIES = 100_000  # of keys, and of tensors
_LONGEST_ARRAY = 4_000_000
_LONGEST_NAME = 1000
_READ_AHEAD = 1 << 20
_USUAL_ALIGNMENT = 32

_NUMBERS = {0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 7: "?"}
_NUMBERS |= {10: "<u8", 11: "<i8", 12: "<f8"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Strings:
    """An array of strings. It is decoded on demand, since most readers need neither tokens nor merges."""

    count: int
    encoded: bytes = field(repr=False)

    def decode(self) -> list[str]:
        strings, encoded, read_length, end = [], self.encoded, _LENGTH.unpack_from, 0
        for _ in range(self.count):
            start = end + 8
            end = start + read_length(encoded, end)[0]
            strings.append(encoded[start:end].decode())
        return strings


@dataclass(frozen=True)
class GgufTensor:
    type: str
    shape: Shape  # outermost first, as numpy has it
    stored: StoredTensor  # its values, or for a quantized type the bytes of each row


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]  # An array is a `Strings`, or a numpy array.
    tensors: dict[str, GgufTensor]


def read_header(path: Path) -> GgufHeader:
    with open_regular(path) as file:
        return parse_header(path, file, os.fstat(file.fileno()).st_size)


def parse_header(path: Path, file: "SupportsRead[bytes]", file_size: int) -> GgufHeader:
    with faults_in(path):
        return _Parser(path, file, file_size).header()


class _Parser:
    """Every length is checked against the file's size before anything of that length is read or made."""

    def __init__(self, path: Path, file: "SupportsRead[bytes]", file_size: int) -> None:
        self._path, self._file, self._file_size = path, file, file_size
        self._data, self._at = bytearray(file.read(_READ_AHEAD)), 0
        self._place = "its first bytes"  # what is being read, for messages

    def header(self) -> GgufHeader:
        self._check_format()
        tensor_count, key_count = self._integer(8), self._integer(8)
        if max(tensor_count, key_count) > _MOST_ENTRIES:
            raise ValueError(
                f"its header is damaged: it claims {tensor_count:,} tensors and {key_count:,} keys"
            )
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._name("key", metadata)
            metadata[key] = self._value(self._integer(4))
        entries: dict[str, tuple[Shape, int, int]] = {}
        for _ in range(tensor_count):
            name = self._name("tensor", entries)
            entries[name] = self._shape(), self._integer(4), self._integer(8)

        alignment = metadata.get("general.alignment", _USUAL_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise ValueError("general.alignment must be a power of two")
        data_start = self._at + -self._at % alignment
        tensors = {
            name: self._locate(name, shape, number, data_start + offset)
            for name, (shape, number, offset) in entries.items()
        }
        self._check_places([each.stored for each in tensors.values()], alignment)
        return GgufHeader(metadata, tensors)

    def _check_format(self) -> None:
        if self._data.startswith(b"version h"):
            raise ValueError("it is a Git LFS pointer, not a GGUF file; run `git lfs pull`")
        if not self._data.startswith(b"GGUF"):
            raise ValueError("it is not a GGUF file")
        self._at = 4
        if (version := self._integer(4)) not in (2, 3):
            found = "a big-endian GGUF file" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            raise ValueError(f"{found} is not supported, only little-endian versions 2 and 3")

    def _name(self, kind: str, earlier: dict[str, Any]) -> str:
        self._place = f"the name of {kind} {len(earlier) + 1}"
        size = self._integer(8)
        if size > _LONGEST_NAME or not (name := self._text(size)).isprintable():
            raise self._damaged()
        if name in earlier:
            raise ValueError(f"it has the {kind} {name} twice")
        self._place = f"the {kind} {name}"
        return name

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._text(self._integer(8))
        if kind != _ARRAY:
            [number] = self._numbers(kind, 1)
            # The shortest decimal that gives a float32 is the one that the config had, such as 1e-05.
            return float(str(number)) if number.dtype == np.float32 else number.item()
        kind, count = self._integer(4), self._integer(8)
        if count > _LONGEST_ARRAY:
            raise self._damaged()
        return self._strings(count) if kind == _STRING else self._numbers(kind, count)

    def _numbers(self, kind: int, count: int) -> np.ndarray[Any, Any]:
        if kind not in _NUMBERS:  # llama.cpp reads no arrays of arrays either.
            raise self._damaged()
        dtype = np.dtype(_NUMBERS[kind])
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _strings(self, count: int) -> Strings:
        data, end, read_length = self._data, self._at, _LENGTH.unpack_from
        available = len(data) - 8
        for _ in range(count):
            if end > available:
                self._read_up_to(end + 8)
                available = len(data) - 8
            end += 8 + read_length(data, end)[0]
        return Strings(count, self._take(end - self._at))

    def _shape(self) -> Shape:
        if not 1 <= (dimensions := self._integer(4)) <= 4:
            raise self._damaged()
        shape = tuple(self._integer(8) for _ in range(dimensions))[::-1]
        if 0 in shape:
            raise ValueError(f"{self._place} is empty")
        return shape

    def _locate(self, name: str, shape: Shape, number: int, start: int) -> GgufTensor:
        kind = TYPE_NAMES.get(number, f"number {number}")
        if kind in FLOAT_TYPES:
            size = math.prod(shape) * FLOAT_DTYPES[kind].itemsize
            return GgufTensor(kind, shape, StoredTensor(self._path, name, kind, shape, start, size))
        if not (block := BLOCK_TYPES.get(kind)):
            known = ", ".join((*FLOAT_TYPES, *BLOCK_TYPES))
            raise ValueError(
                f"the tensor {name} has the type {kind}, which is not supported; these are: {known}"
            )
        if shape[-1] % block.weights:
            raise ValueError(
                f"the tensor {name} has rows of {shape[-1]:,}, and {kind} needs a multiple of {block.weights}"
            )
        in_bytes = (*shape[:-1], shape[-1] // block.weights * block.layout.itemsize)
        return GgufTensor(
            kind, shape, StoredTensor(self._path, name, "U8", in_bytes, start, math.prod(in_bytes))
        )

    def _check_places(self, tensors: list[StoredTensor], alignment: int) -> None:
        end = 0
        for tensor in sorted(tensors, key=lambda each: each.start):
            if tensor.start < end or tensor.start % alignment:
                raise ValueError(f"the tensor {tensor.name} overlaps another, or is not aligned")
            if (end := tensor.start + tensor.size) > self._file_size:
                raise ValueError(
                    f"it is truncated: it has {self._file_size:,} bytes, and the tensor {tensor.name} ends"
                    f" at {end:,}"
                )

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _text(self, size: int) -> str:
        try:
            return self._take(size).decode()
        except UnicodeDecodeError:
            raise self._damaged() from None

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        self._read_up_to(self._at)
        return bytes(self._data[start : self._at])

    def _read_up_to(self, end: int) -> None:
        if len(self._data) < end <= min(self._file_size, _LARGEST_HEADER):
            self._data += self._file.read(end - len(self._data) + _READ_AHEAD)
        if len(self._data) < end:
            raise ValueError(f"its header is truncated or damaged: {self._place} does not fit in it")

    def _damaged(self) -> ValueError:
        return ValueError(f"its header is damaged at {self._place}")
