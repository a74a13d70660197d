"""Reads a LoRA adapter in PEFT's format, and checks it against the model that it is for."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from shoal.checkpoint.files import faults_in
from shoal.checkpoint.lora_factors import (
    LoraAdapter,
    LoraFactors,
    StackedFactors,
    join_experts,
    unflatten_stack,
)
from shoal.checkpoint.peft.config import LoraConfig, Scaling
from shoal.checkpoint.safetensors_file import FLOAT_DTYPES, StoredTensor, list_tensors
from shoal.checkpoint.tensors import Tensor, is_finite, widen
from shoal.common.errors import SetupError
from shoal.models.adaptable import AdaptableLayers, ExpertLayer, ExpertStack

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


class RankLimits(NamedTuple):
    usual: int
    experts: int  # on a routed expert's layers


class _Target(NamedTuple):
    """A linear layer or a stack of experts that the file has factors for."""

    name: str  # in training, which the config's patterns refer to
    tensors: Mapping[str, StoredTensor]  # lora_A and lora_B, by their letters
    shape: tuple[int, int]  # [outputs, inputs]
    layer: str | ExpertLayer | ExpertStack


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


def read_lora(folder: Path, layers: AdaptableLayers, limits: RankLimits) -> LoraAdapter:
    """No values are read until every name and shape has passed, so the model bounds what is read."""
    require_adapter_folder(folder)
    config, path = LoraConfig(folder / CONFIG_FILE), folder / WEIGHTS_FILE
    with faults_in(path):
        pairs = _find_pairs(list_tensors(path), layers)
        targets = [_find_target(module, pair, layers, config) for module, pair in pairs.items()]
        scalings = config.scalings(target.name for target in targets)
        for target in targets:
            _check_rank(target, scalings[target.name].rank, limits)
            _check_tensors(target, scalings[target.name].rank)
        factors, experts = _read_targets(targets, scalings)
    return LoraAdapter(_fingerprint(factors, experts), factors, experts)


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
            if not layers.stacks_of(_unwrapped(match["module"])):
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


def _unwrapped(module: str) -> str:
    """PEFT wraps a module once for each of its parameters, and a wrapper calls what it holds base_layer."""
    return module.replace(".base_layer", "")


def _find_target(
    module: str, pair: Mapping[str, StoredTensor], layers: AdaptableLayers, config: LoraConfig
) -> _Target:
    if missing := {"A", "B"} - pair.keys():
        raise ValueError(f"{module} has no lora_{missing.pop()}")
    if stacks := layers.stacks_of(_unwrapped(module)):
        # The names do not say which parameter a wrapper is for, but the two never have the same shape.
        for stack in stacks:
            if pair["B"].shape[:1] + pair["A"].shape[1:] == (shape := (stack.outputs, stack.inputs)):
                return _Target(f"{_unwrapped(module)}.{stack.name.rpartition('.')[2]}", pair, shape, stack)
        needed = " or ".join(f"from {stack.inputs} inputs to {stack.outputs} outputs" for stack in stacks)
        raise ValueError(
            f"{module} has factors of the shapes {list(pair['A'].shape)} and {list(pair['B'].shape)}, but"
            f" this model's experts go {needed}; the adapter was trained for another"
        )
    is_parameter = config.targets_parameter(weight := f"{module}.weight")
    if is_parameter and layers.transposed:
        raise ValueError(f"{weight} in target_parameters is not supported; name {module} in target_modules")
    layer = layers.expert_layer(module) or layers.canonical(module)
    return _Target(weight if is_parameter else module, pair, layers.shape(module), layer)


def _check_rank(target: _Target, rank: int, limits: RankLimits) -> None:
    if isinstance(target.layer, str):
        if rank > limits.usual:
            raise ValueError(f"{target.name} has rank {rank}, and --max-adapter-rank is {limits.usual}")
        return
    # Gates and ups each have room for the limit. Where they are one matrix, PEFT doubles its rank too.
    needed = -(-rank // len(target.layer.parts)) if isinstance(target.layer, ExpertStack) else rank
    if needed > limits.experts:
        raise ValueError(
            f"{target.name} adapts routed experts with rank {rank}, which needs --max-expert-rank {needed};"
            f" this worker's is {limits.experts}"
        )


def _check_tensors(target: _Target, rank: int) -> None:
    (outputs, inputs), down, up = target.shape, target.tensors["A"], target.tensors["B"]
    experts = target.layer.count if isinstance(target.layer, ExpertStack) else 1
    if down.shape[:1] != (experts * rank,):
        each = f" for each of {experts} experts" if experts > 1 else ""
        raise ValueError(
            f"{down.name} has the shape {list(down.shape)}, but the config has rank {rank}{each}"
        )
    for tensor, needed in ((down, (experts * rank, inputs)), (up, (outputs, experts * rank))):
        _require_shape(tensor, needed)
        if tensor.dtype not in FLOAT_DTYPES:
            raise ValueError(f"{tensor.name} is {tensor.dtype}; only {', '.join(FLOAT_DTYPES)} are supported")


def _read_targets(
    targets: Sequence[_Target], scalings: Mapping[str, Scaling]
) -> tuple[dict[str, LoraFactors], dict[str, StackedFactors]]:
    is_mixed = len({tensor.dtype for target in targets for tensor in target.tensors.values()}) > 1
    factors: dict[str, LoraFactors] = {}
    stacks: dict[str, StackedFactors] = {}
    separate: dict[ExpertStack, dict[tuple[int, int], LoraFactors]] = {}
    for name, tensors, _, layer in targets:
        down, up = (widen(_read(tensors[each])) if is_mixed else _read(tensors[each]) for each in "AB")
        read = LoraFactors(down, up, scalings[name].scale)
        if isinstance(layer, ExpertStack):
            stacks[layer.name] = unflatten_stack(layer, read)
        elif isinstance(layer, ExpertLayer):
            separate.setdefault(layer.stack, {})[layer.expert, layer.part] = read
        else:
            factors[layer] = read
    distinct = len(factors) + len(stacks) + sum(map(len, separate.values()))
    if distinct < len(targets) or any(stack.name in stacks for stack in separate):
        raise ValueError("it adapts one layer under two names")
    # Each stack's separate factors are dropped once they are joined, so that the adapter is never held twice.
    for stack in list(separate):
        stacks[stack.name] = join_experts(stack, separate.pop(stack))
    return factors, stacks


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


def _fingerprint(factors: Mapping[str, LoraFactors], experts: Mapping[str, StackedFactors]) -> str:
    digest = xxhash.xxh3_128()
    for name, each in sorted(factors.items()):
        digest.update(f"{name} {each.scale.hex()} {each.down.dtype.name} {len(each.down)}\n".encode())
        digest.update(each.down.data)
        digest.update(each.up.data)
    for name, stack in sorted(experts.items()):
        digest.update(f"{name} {stack.down.dtype.name} {stack.down.shape[1]}\n".encode())
        for values in (stack.scales, stack.down, stack.up):
            digest.update(values.data)
    return digest.hexdigest()
