"""Where weights come from: a checkpoint's files, or a seeded generator."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash

from shoal.runtime.checkpoint_files import weight_files
from shoal.runtime.errors import SetupError
from shoal.worker.models.config import ModelConfig
from shoal.worker.models.identity import identity_text
from shoal.worker.models.safetensors_file import DTYPES, StoredTensor, list_tensors
from shoal.worker.models.tensors import BFLOAT16, FLOAT16, FLOAT32, Cut, Shape, Tensor

_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")
_RANDOM_PERIOD = 1_000_003  # Larger tensors repeat their values. It is prime, so that no two rows are alike.


class Tensors(Protocol):
    def read(self, name: str) -> Tensor:
        """A copy, which no later change to a file can reach."""


class Weights(Tensors, Protocol):
    @property
    def size(self) -> int:
        """In bytes."""

    def read_cut(self, name: str, cut: Cut) -> Tensor: ...

    def digests(self, part: int, parts: int) -> dict[str, bytes]:
        """One process's part of the work behind a fingerprint."""

    def fingerprint(self, digests: Mapping[str, bytes] | None = None) -> str:
        """Of the config and the tensors. One that has been read whole counts as it was read."""


class Checkpoint:
    """The safetensors files of a folder, checked to hold every tensor that the model needs."""

    def __init__(self, folder: Path, config: ModelConfig, shapes: Mapping[str, Shape]) -> None:
        self._stamps = {path: _stamp(path) for path in _files(folder)}
        found = {name: tensor for path in self._stamps for name, tensor in list_tensors(path).items()}
        if missing := [name for name in shapes if name not in found]:
            others = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
            raise SetupError(f"{folder}: the weights are missing the tensor {missing[0]}{others}")
        for name, shape in shapes.items():
            _check_tensor(name, found[name], shape)
        self._config = config
        self._tensors = {name: found[name] for name in sorted(shapes)}
        self._digests: dict[str, bytes] = {}
        self.size = sum(tensor.size for tensor in self._tensors.values())

    def read(self, name: str) -> Tensor:
        tensor = self._tensors[name].read()
        self._digests[name] = xxhash.xxh3_128_digest(tensor.data)
        return tensor

    def read_cut(self, name: str, cut: Cut) -> Tensor:
        return self._tensors[name].read(cut)

    def digests(self, part: int, parts: int) -> dict[str, bytes]:
        names = sorted(self._tensors, key=lambda name: self._tensors[name].size)[part::parts]
        return {name: _digest(self._tensors[name].blocks()) for name in names}

    def fingerprint(self, digests: Mapping[str, bytes] | None = None) -> str:
        # Digests that were made apart from the reading speak for what was read only if no file has changed.
        if digests and (changed := [path for path, was in self._stamps.items() if _stamp(path) != was]):
            raise SetupError(f"{changed[0]} has changed while it was being read")
        whole, known = xxhash.xxh3_128(identity_text(self._config).encode()), digests or self._digests
        for name, tensor in self._tensors.items():
            whole.update(tensor.dtype.encode() + (known.get(name) or _digest(tensor.blocks())))
        return whole.hexdigest()


class RandomWeights:
    """The same on every worker, and scaled so that activations stay in a normal range."""

    def __init__(self, config: ModelConfig, shapes: Mapping[str, Shape]) -> None:
        self._config, self._shapes = config, shapes
        self._dtype = {"float32": FLOAT32, "float16": FLOAT16}.get(config.dtype, BFLOAT16)
        self.size = sum(map(math.prod, shapes.values())) * self._dtype.itemsize

    def read(self, name: str) -> Tensor:
        shape = self._shapes[name]
        if name.endswith("norm.weight"):
            return np.ones(shape, np.float32)
        # Picking among 256 levels by random bytes is many times quicker than drawing floats.
        levels = (np.linspace(-1, 1, 256) * math.sqrt(3 / shape[-1])).astype(np.float32)
        stored = levels.view(np.uint32) >> 16 if self._dtype == BFLOAT16 else levels
        generator = np.random.default_rng(xxhash.xxh3_64_intdigest(name.encode()))
        picks = np.frombuffer(generator.bytes(min(math.prod(shape), _RANDOM_PERIOD)), np.uint8)
        return np.resize(stored.astype(self._dtype)[picks], shape)

    def read_cut(self, name: str, cut: Cut) -> Tensor:
        return cut.of(self.read(name))

    def digests(self, part: int, parts: int) -> dict[str, bytes]:
        return {}

    def fingerprint(self, digests: Mapping[str, bytes] | None = None) -> str:
        return xxhash.xxh3_128_hexdigest(f"random {self._dtype.name} {identity_text(self._config)}".encode())


def _files(folder: Path) -> list[Path]:
    if files := weight_files(folder):
        return files
    if pickles := [path.name for pattern in _PICKLES for path in sorted(folder.glob(pattern))]:
        raise SetupError(
            f"{folder} has only pickled weights ({pickles[0]}), which can run code; save them as safetensors"
        )
    raise SetupError(f"{folder}: the weights are missing; there is no .safetensors file")


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _check_tensor(name: str, tensor: StoredTensor, shape: Shape) -> None:
    if tensor.dtype not in DTYPES:
        raise SetupError(
            f"{tensor.path}: {name} is {tensor.dtype}; quantized and other types are not supported,"
            f" only {', '.join(DTYPES)}"
        )
    if tensor.shape != shape:
        raise SetupError(
            f"{tensor.path}: {name} has the shape {list(tensor.shape)}, but the config needs {list(shape)}"
        )


def _digest(blocks: Iterable[bytearray]) -> bytes:
    digest = xxhash.xxh3_128()
    for block in blocks:
        digest.update(block)
    return digest.digest()
