"""The one way to open a checkpoint's files and to read its JSON, so that every service accepts the same."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from shoal.common.errors import SetupError

Json = dict[str, Any]

_LARGEST_TEXT = 500_000_000  # bytes. A large tokenizer.json has tens of millions.


@contextmanager
def open_regular(path: Path) -> Iterator[BinaryIO]:
    """Refuses a FIFO or a device, which could block or go on for ever. A failed read is a SetupError."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise SetupError(f"cannot read {path}: it is not a regular file")
        # O_NONBLOCK is for a FIFO that takes the file's place after the test. A regular file ignores it.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            yield file
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def faults_in(path: Path) -> Iterator[None]:
    """Turns a ValueError about the contents of a file or a folder into a SetupError that names the place."""
    try:
        yield
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None


def in_one_line(error: Exception) -> str:
    """A library's message, cut down to fit in a SetupError."""
    return " ".join(str(error).split())[:300]


def read_bytes(path: Path) -> bytes:
    with open_regular(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > _LARGEST_TEXT:
            raise SetupError(f"cannot read {path}: it has {size:,} bytes, and the limit is {_LARGEST_TEXT:,}")
        return file.read(size)


def read_text(path: Path) -> str:
    """The text of a JSON file. It may be UTF-16 or have a byte order mark, as editors on Windows save it."""
    contents = read_bytes(path)
    try:
        return contents.decode(json.detect_encoding(contents))
    except UnicodeDecodeError as error:
        raise SetupError(f"cannot read {path}: it is not valid JSON: {error}") from None


def read_json(path: Path, optional: bool = False) -> Json:
    """An optional file that is missing reads as an empty object."""
    if optional and not os.path.lexists(path):
        return {}
    if not isinstance(content := read_json_value(path), dict):
        raise SetupError(f"cannot read {path}: it must hold a JSON object")
    return content


def read_json_value(path: Path) -> object:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"cannot read {path}: it is not valid JSON: {error}") from None


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that make up the model. Those that an index names may be missing."""
    # As in transformers, a whole file wins over an index that an earlier save left behind.
    if (whole := folder / "model.safetensors").exists():
        return [whole]
    if (index := folder / "model.safetensors.index.json").exists():
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict) or not all(map(is_file_name, places.values())):
            raise SetupError(f"{index}: weight_map must give each tensor a file in the same folder")
        return [folder / name for name in sorted(set(places.values()))]
    return sorted(folder.glob("*.safetensors"))


def is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and Path(name).name == name
