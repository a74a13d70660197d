"""Reads a LoRA adapter in PEFT's format, and checks it against the model that it is for."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from shoal.checkpoint.lora_config import LoraConfig, Scaling
from shoal.checkpoint.safetensors_file import FLOAT_DTYPES, StoredTensor, list_tensors
from shoal.checkpoint.tensors import Tensor, is_finite, widen
from shoal.common.errors import SetupError
from shoal.models.adaptable import AdaptableLayers

CONFIG_FILE, WEIGHTS_FILE = ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_PICKLE = "adapter_model.bin"

_PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<letter>[AB])\.weight")
# What the tensors of other features have in their names.
_OTHER_FEATURES = {
    "lora_embedding_": "LoRA on embeddings is not supported",
    "embed_tokens": "LoRA on embeddings is not supported, nor are changed embeddings",
    "lora_magnitude_vector": "DoRA is not supported",
    ".bias": "trained biases are not supported",
}


@dataclass(frozen=True)
class LoraFactors:
    """One linear layer's output gains scale * up(down(x))."""

    down: Tensor  # [rank, inputs]; PEFT's lora_A
    up: Tensor  # [outputs, rank]; lora_B
    scale: float


@dataclass(frozen=True)
class LoraAdapter:
    fingerprint: str  # of what it computes. It is stored in state.json, so no release changes it.
    factors: Mapping[str, LoraFactors]  # by the name that the model's spec gives a layer; all of one type


def require_adapter_files(place: str, files: Collection[str]) -> None:
    """`files` are the names in a folder or a repository."""
    if CONFIG_FILE not in files:
        raise SetupError(f"{place} is not an adapter in PEFT's format: it has no {CONFIG_FILE}")
    if WEIGHTS_FILE not in files and _PICKLE in files:
        raise SetupError(
            f"{place} has only pickled weights ({_PICKLE}), which can run code; save {WEIGHTS_FILE}"
        )
    if WEIGHTS_FILE not in files:
        raise SetupError(f"{place}: the adapter's weights are missing; there is no {WEIGHTS_FILE}")


def require_adapter_folder(folder: Path) -> None:
    require_adapter_files(
        str(folder), [name for name in (*ADAPTER_FILES, _PICKLE) if os.path.lexists(folder / name)]
    )


def read_lora(folder: Path, layers: AdaptableLayers, most_rank: int) -> LoraAdapter:
    """No values are read until every name and shape has passed, so the model bounds what is read."""
    require_adapter_folder(folder)
    config, path = LoraConfig(folder / CONFIG_FILE), folder / WEIGHTS_FILE
    try:
        pairs = _find_pairs(list_tensors(path), layers)
        scalings = config.scalings(pairs)
        for module, pair in pairs.items():
            _check_pair(module, pair, scalings[module], layers, most_rank)
        factors = {
            layers.canonical(module): LoraFactors(_read(pair["A"]), _read(pair["B"]), scalings[module].scale)
            for module, pair in pairs.items()
        }
        if len(factors) < len(pairs):
            raise ValueError("it adapts one layer under two names")
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None
    if len({tensor.dtype for pair in pairs.values() for tensor in pair.values()}) > 1:
        factors = {
            name: replace(each, down=widen(each.down), up=widen(each.up)) for name, each in factors.items()
        }
    return LoraAdapter(_fingerprint(factors), factors)


def _find_pairs(
    tensors: Mapping[str, StoredTensor], layers: AdaptableLayers
) -> dict[str, dict[str, StoredTensor]]:
    """Each adapted module's lora_A and lora_B, by their letters."""
    pairs: dict[str, dict[str, StoredTensor]] = {}
    for stored_name, tensor in sorted(tensors.items()):
        name = stored_name.removeprefix(_PEFT_PREFIX)
        if layers.is_unused(name):
            continue
        if match := _FACTOR.fullmatch(name):
            layers.shape(match["module"])
            pairs.setdefault(match["module"], {})[match["letter"]] = tensor
        elif layers.canonical(name) == f"{layers.head}.base_layer.weight":
            # PEFT saves the frozen head beside its factors, in case the vocabulary was resized.
            _require_shape(tensor, layers.shape(layers.head))
        else:
            reasons = (reason for part, reason in _OTHER_FEATURES.items() if part in name)
            raise ValueError(
                f"{stored_name}: {next(reasons, 'only lora_A and lora_B weights are supported')}"
            )
    if not pairs:
        raise ValueError("it adapts none of the layers that generate text")
    return pairs


def _check_pair(
    module: str, pair: Mapping[str, StoredTensor], scaling: Scaling, layers: AdaptableLayers, most_rank: int
) -> None:
    if missing := {"A", "B"} - pair.keys():
        raise ValueError(f"{module} has no lora_{missing.pop()}")
    if scaling.rank > most_rank:
        raise ValueError(f"{module} has rank {scaling.rank}, and --max-adapter-rank is {most_rank}")
    if (shape := list(pair["A"].shape))[:1] != [scaling.rank]:
        raise ValueError(f"{pair['A'].name} has the shape {shape}, but the config has rank {scaling.rank}")
    outputs, inputs = layers.shape(module)
    for tensor, needed in ((pair["A"], (scaling.rank, inputs)), (pair["B"], (outputs, scaling.rank))):
        _require_shape(tensor, needed)
        if tensor.dtype not in FLOAT_DTYPES:
            raise ValueError(f"{tensor.name} is {tensor.dtype}; only {', '.join(FLOAT_DTYPES)} are supported")


def _require_shape(tensor: StoredTensor, shape: tuple[int, int]) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"{tensor.name} has the shape {list(tensor.shape)}, but this model needs {list(shape)};"
            " the adapter was trained for another"
        )


def _read(tensor: StoredTensor) -> Tensor:
    if not is_finite(values := tensor.read(lambda _: None)):
        raise ValueError(f"{tensor.name} holds a NaN or an infinity")
    return values


def _fingerprint(factors: Mapping[str, LoraFactors]) -> str:
    digest = xxhash.xxh3_128()
    for name, each in sorted(factors.items()):
        digest.update(f"{name} {each.scale.hex()} {each.down.dtype.name} {len(each.down)}\n".encode())
        digest.update(each.down.data)
        digest.update(each.up.data)
    return digest.hexdigest()
