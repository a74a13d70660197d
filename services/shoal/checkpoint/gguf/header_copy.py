"""Copies the header of a GGUF file that is far away, and leaves its weights there.

The copy has the original's length, with a hole where the weights would be, so it takes no room on the disk
and every check of a whole file applies to it. Its tensors read as zeros, except the few short ones that
hold the rope's scaling, which is part of the config.
"""

from pathlib import Path
from typing import BinaryIO

from shoal.checkpoint.gguf.header import parse_header
from shoal.models.gguf_metadata import ROPE_TENSORS

_LARGEST_ROPE_TENSOR = 1 << 16  # bytes. The config's reader refuses a longer one without reading it.


class _CopyingReader:
    def __init__(self, original: BinaryIO, copy: BinaryIO) -> None:
        self._original, self._copy = original, copy

    def read(self, size: int = -1, /) -> bytes:
        self._copy.seek(self._original.tell())
        self._copy.write(data := self._original.read(size))
        return data


def copy_header(original: BinaryIO, size: int, path: Path) -> None:
    """`size` is the original's length, and `path` is where the copy goes."""
    with path.open("wb") as copy:
        reader = _CopyingReader(original, copy)
        for name, tensor in parse_header(path, reader, size).tensors.items():
            if name in ROPE_TENSORS and tensor.stored.size <= _LARGEST_ROPE_TENSOR:
                original.seek(tensor.stored.start)
                reader.read(tensor.stored.size)
        copy.truncate(size)
