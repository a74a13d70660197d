"""Where weights come from: a checkpoint's files, or a seeded generator."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash

from shoal.checkpoint.encoded_tensor import EncodedTensor
from shoal.checkpoint.model_files import open_model
from shoal.checkpoint.progress import ReadProgress
from shoal.checkpoint.quantized_matrix import Weight
from shoal.checkpoint.safetensors_file import FLOAT_DTYPES, StoredTensor, float_type
from shoal.checkpoint.tensors import BFLOAT16, Cut, Tensor, is_finite, widen
from shoal.common.errors import SetupError
from shoal.models.declarations import list_parameters
from shoal.models.parameters import Shape
from shoal.models.spec import ModelSpec

_RANDOM_PERIOD = 1_000_003  # Larger tensors repeat their values. It is prime, so that no two rows are alike.


class TensorReader(Protocol):
    def read(self, name: str) -> Weight:
        """A copy, which no later change to a file can reach."""


class WeightSizes(Protocol):
    is_quantized: bool  # whether any of its matrices is
    format: str  # the type that most of its bytes have, such as BF16 or Q4_K

    @property
    def spec(self) -> ModelSpec:
        """The model that these tensors make. Its embeddings are not tied if they have a separate head."""

    @property
    def size(self) -> int:
        """The bytes that the weights take once they are loaded."""

    @property
    def quantized_sizes(self) -> Mapping[str, int]:
        """The bytes that each quantized parameter takes once it is loaded, by name."""


class WeightSource(TensorReader, WeightSizes, Protocol):
    progress: ReadProgress

    @property
    def stamp(self) -> object:
        """A cheap sign of change: weights of one model whose stamps are equal have the same fingerprint."""

    def read_cut(self, name: str, cut: Cut) -> Weight: ...

    def digests(self, part: int, parts: int) -> dict[str, bytes]:
        """One process's part of the work behind a fingerprint."""

    def fingerprint(self, digests: Mapping[str, bytes] | None = None) -> str:
        """A hash of the config and the tensors. Refuses a NaN or an infinity.

        A tensor that has been read whole counts as it was read.
        """


class Checkpoint:
    """The tensors of a folder or a GGUF file, checked to hold every tensor that the model needs.

    Where the config ties the embedding and the head, it does as transformers does: either tensor stands for
    both, but if the files have both and their values differ, each is used.
    """

    def __init__(self, path: Path, spec: ModelSpec, progress: ReadProgress | None = None) -> None:
        files = open_model(path)
        spec = files.stored_spec(spec)
        shapes = {name: each.shape for name, each in list_parameters(spec).items()}
        self.progress = progress or ReadProgress()
        self.stamp = {file: _stamp(file) for file in files.weight_files()}
        found = files.tensors(spec, self.progress)
        embedding, head_name = f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"
        head = found.get(head_name) if spec.tied_embeddings and not spec.pooling else None
        if head:
            found.setdefault(embedding, head)
            _check_tensor(head, shapes[embedding])
        if missing := [name for name in shapes if name not in found]:
            others = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
            raise SetupError(f"{path}: the weights are missing the tensor {missing[0]}{others}")
        for name, shape in shapes.items():
            _check_tensor(found[name], shape)

        self.spec = spec
        self._tensors = {name: found[name] for name in shapes}
        # Each list of tensors gives 32 digits of the fingerprint; see common/fingerprints.py.
        self._hashed = [sorted(shapes)]
        if head and not self._equal(head, found[embedding]):
            self.spec, self._tensors[head_name] = replace(spec, tied_embeddings=False), head
            self._hashed.insert(0, sorted(self._tensors))
        self._digests: dict[str, bytes] = {}
        sizes: Counter[str] = Counter()
        for each in self._tensors.values():
            if isinstance(each, EncodedTensor):
                sizes[each.format] += each.loaded_size
            else:
                sizes[each.dtype] += each.size
        self.sizes_by_format = sizes
        self.size, self.format = sizes.total(), max(sizes, key=sizes.__getitem__)
        self.quantized_sizes = {
            name: each.loaded_size
            for name, each in self._tensors.items()
            if isinstance(each, EncodedTensor) and each.is_quantized
        }
        self.is_quantized = bool(self.quantized_sizes)

    def read(self, name: str) -> Weight:
        digest = _Digest(self._tensors[name], self.progress)
        tensor = self._tensors[name].read(digest.add)
        self._digests[name] = digest.value()
        return tensor

    def read_cut(self, name: str, cut: Cut) -> Weight:
        """One rank's part of a tensor. The process that digests the whole tensor checks the values later."""
        return self._tensors[name].read(lambda _: self.progress.advance(), cut)

    def digests(self, part: int, parts: int) -> dict[str, bytes]:
        names = sorted(self._tensors, key=lambda name: (self._tensors[name].size, name))[part::parts]
        return {name: self._digest(name) for name in names}

    def fingerprint(self, digests: Mapping[str, bytes] | None = None) -> str:
        # Digests that were made apart from the reading speak for what was read only if no file has changed.
        if digests and (changed := [path for path, was in self.stamp.items() if _stamp(path) != was]):
            raise SetupError(f"{changed[0]} has changed while it was being read")
        known = digests or self._digests
        entries = {
            name: tensor.dtype.encode() + (known.get(name) or self._digest(name))
            for name, tensor in self._tensors.items()
        }
        return "".join(
            xxhash.xxh3_128_hexdigest(self.spec.identity.encode() + b"".join(entries[name] for name in names))
            for names in self._hashed
        )

    def _digest(self, name: str) -> bytes:
        tensor = self._tensors[name]
        digest = _Digest(tensor, self.progress)
        if isinstance(tensor, EncodedTensor):  # Only decoding it shows whether it is sound.
            tensor.read(digest.add)
        else:
            for block in tensor.blocks():
                digest.add(block)
        return digest.value()

    def _equal(self, first: StoredTensor | EncodedTensor, second: StoredTensor | EncodedTensor) -> bool:
        """Whether two tensors have equal values, whatever their types.

        Reading stops at the first difference.
        """
        if first is second:
            return True
        if isinstance(first, EncodedTensor) or isinstance(second, EncodedTensor):
            return False
        for one, other in zip(first.blocks(), second.blocks(), strict=True):
            self.progress.advance()
            same_bits = one.dtype == other.dtype and one.tobytes() == other.tobytes()
            if not same_bits and not np.array_equal(widen(one), widen(other)):
                return False
        return True


class CheckpointHeaders(Checkpoint):
    """Makes every check that needs no tensor's values."""

    has_second_table = False  # whether a tied model's files have a head too, which is taken for a copy

    def _equal(self, first: StoredTensor | EncodedTensor, second: StoredTensor | EncodedTensor) -> bool:
        if isinstance(first, EncodedTensor) or isinstance(second, EncodedTensor) or first is second:
            return super()._equal(first, second)
        self.has_second_table = True
        return True


class _Digest:
    """Hashes a tensor block by block, and refuses a NaN or an infinity on the way."""

    def __init__(self, tensor: StoredTensor | EncodedTensor, progress: ReadProgress) -> None:
        self._tensor, self._progress, self._hash = tensor, progress, xxhash.xxh3_128()

    def add(self, block: Tensor) -> None:
        if block.dtype in FLOAT_DTYPES.values() and not is_finite(block):
            fault = "a NaN" if np.isnan(widen(block)).any() else "an infinity"
            raise SetupError(f"{self._tensor.path}: the tensor {self._tensor.name} holds {fault}")
        self._hash.update(block.data)
        self._progress.advance()

    def value(self) -> bytes:
        return self._hash.digest()


class RandomWeights:
    """Seeded weights: the same on every worker, and scaled to keep activations in a normal range."""

    is_quantized, format = False, "random"

    def __init__(self, spec: ModelSpec, progress: ReadProgress | None = None) -> None:
        self.spec, self._parameters, self.progress = spec, list_parameters(spec), progress or ReadProgress()
        self._dtype = FLOAT_DTYPES[float_type(spec.dtype)]
        self.size = sum(math.prod(each.shape) for each in self._parameters.values()) * self._dtype.itemsize
        self.stamp = self._dtype.name
        self.quantized_sizes: dict[str, int] = {}

    def read(self, name: str) -> Tensor:
        self.progress.advance()
        shape, neutral = self._parameters[name].shape, self._parameters[name].neutral
        if neutral is not None:
            return np.full(shape, neutral, np.float32)
        # Picking among 256 levels by random bytes, two at a time, is many times quicker than drawing floats.
        count = min(math.prod(shape), _RANDOM_PERIOD)
        words = np.random.PCG64(xxhash.xxh3_64_intdigest(name.encode())).random_raw(count // 8 + 1)
        pairs = _level_pairs(shape[-1], self._dtype).take(words.view(np.uint16))
        return np.resize(pairs.view(self._dtype)[:count], shape)

    def read_cut(self, name: str, cut: Cut) -> Tensor:
        return cut.of(self.read(name))

    def digests(self, part: int, parts: int) -> dict[str, bytes]:
        return {}

    def fingerprint(self, digests: Mapping[str, bytes] | None = None) -> str:
        return xxhash.xxh3_128_hexdigest(f"random {self._dtype.name} {self.spec.identity}".encode())


@lru_cache(16)
def _level_pairs(inputs: int, dtype: np.dtype[Any]) -> Tensor:
    """A table from two random bytes to their two weights, which are packed in one integer."""
    levels = (np.linspace(-1, 1, 256) * math.sqrt(3 / inputs)).astype(np.float32)
    stored = (levels.view(np.uint32) >> 16 if dtype == BFLOAT16 else levels).astype(dtype)
    return stored[np.arange(1 << 16, dtype=np.uint16).view(np.uint8)].view(f"u{2 * dtype.itemsize}")


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _check_tensor(tensor: StoredTensor | EncodedTensor, shape: Shape) -> None:
    if isinstance(tensor, StoredTensor) and tensor.dtype not in FLOAT_DTYPES:
        raise SetupError(
            f"{tensor.path}: {tensor.name} is {tensor.dtype}, and no quantization_config describes it;"
            f" other types are not supported, only {', '.join(FLOAT_DTYPES)}"
        )
    if tensor.shape != shape:
        raise SetupError(
            f"{tensor.path}: {tensor.name} has the shape {list(tensor.shape)}, but the config needs"
            f" {list(shape)}"
        )
