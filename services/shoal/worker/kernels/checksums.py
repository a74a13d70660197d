"""Checksums beside the files of the kernel cache.

A crash or a full disk can leave a file empty, cut short, or with zeros inside. Numba and Triton would load it
as it is, and loading damaged machine code can end the process.
"""

from pathlib import Path

import xxhash


def record_checksum(file: Path) -> None:
    _checksum_file(file).write_bytes(xxhash.xxh3_64_digest(file.read_bytes()))


def is_intact(file: Path) -> bool:
    try:
        return _checksum_file(file).read_bytes() == xxhash.xxh3_64_digest(file.read_bytes())
    except OSError:
        return False


def _checksum_file(file: Path) -> Path:
    return file.with_name(f"{file.name}.xxh3")
