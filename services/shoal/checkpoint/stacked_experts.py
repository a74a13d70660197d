"""Finds each expert's matrices in checkpoints that stack all the experts of a layer in one tensor.

Such a layer has `experts.gate_up_proj` [experts, gates and ups, hidden] and `experts.down_proj` [experts,
hidden, inner]. Biases and quantization scales are stacked alike, under those names and a suffix. Each slice
is given the name that it has in a checkpoint of separate experts, so nothing else needs to know of stacks.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from shoal.checkpoint.files import faults_in
from shoal.checkpoint.quantization.config import find_schemes
from shoal.checkpoint.quantization.scheme import ALL, Scheme
from shoal.checkpoint.safetensors_file import DTYPES, RearrangedTensor, StoredTensor
from shoal.models.spec import Mixture, ModelSpec

_STACK = re.compile(r"(?P<experts>.+\.experts)\.(?P<matrix>gate_up_proj|down_proj)(?P<suffix>.*)")
# From a stack's suffix to the last part of an expert's name. "_blocks" and "_scales" are gpt-oss's MXFP4.
_SUFFIXES = {
    "": "weight",
    "_bias": "bias",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_activation_scale": "activation_scale",
}
_Stacks = dict[tuple[str, str], StoredTensor]  # one layer's, by matrix and suffix


def unstack_experts(
    folder: Path, stored: dict[str, StoredTensor], spec: ModelSpec
) -> dict[str, StoredTensor]:
    """The same tensors, and every expert's slices of them. Only headers are read."""
    layers: dict[str, _Stacks] = defaultdict(dict)
    for name, tensor in stored.items():
        if match := _STACK.fullmatch(name):
            layers[match["experts"]][match["matrix"], match["suffix"]] = tensor
    mixtures = {
        f"{spec.names.layers}.{at}.{spec.names.experts}": layer.feed_forward
        for at, layer in enumerate(spec.layers)
        if isinstance(layer.feed_forward, Mixture)
    }
    unstacked = dict(stored)
    schemes = cache(partial(find_schemes, folder))  # Only stacks with scales in blocks need the config.
    with faults_in(folder):
        for prefix, stacks in layers.items():
            if mixture := mixtures.get(spec.names.canonical(prefix)):  # not so in a layer that is unused
                _refuse_shared_scales(stacks, mixture, schemes)
                unstacked |= {f"{prefix}.{name}": each for name, each in _slices(stacks, mixture, spec)}
    return unstacked


def _slices(stacks: _Stacks, mixture: Mixture, spec: ModelSpec) -> Iterator[tuple[str, StoredTensor]]:
    names, transposed = spec.names, _are_transposed(stacks, mixture, spec.hidden_size)
    for (matrix, suffix), stack in stacks.items():
        if suffix not in _SUFFIXES or stack.dtype not in DTYPES:
            raise ValueError(
                f"the tensor {stack.name} ({stack.dtype}) is not supported in a stack of experts"
            )
        if stack.shape[:1] != (mixture.count,) or not stack.size:
            raise ValueError(
                f"{stack.name} has the shape {list(stack.shape)}, but the config has {mixture.count} experts"
            )
        # MXFP4's last two axes are the groups of a row, and the bytes of a group.
        shape = (*stack.shape[1:2], math.prod(stack.shape[2:])) if suffix == "_blocks" else stack.shape[1:]
        parts = names.gate_up if matrix == "gate_up_proj" else (names.down,)
        for number in range(mixture.count):
            expert = replace(stack.rows(number, number + 1), shape=shape)
            pieces = _divide(expert, len(parts), transposed and len(shape) == 2, names.interleaved_experts)
            for part, piece in zip(parts, pieces, strict=True):
                yield f"{number}.{part}.{_SUFFIXES[suffix]}", piece


def _are_transposed(stacks: _Stacks, mixture: Mixture, hidden: int) -> bool:
    """gpt-oss and Qwen3-VL publish [experts, inputs, outputs]. transformers may save Qwen3-VL either way.

    One of the two matrices may be square, but never both, so their shapes together always tell.
    """
    shapes = [stacks[key].shape[1:] for key in (("gate_up_proj", ""), ("down_proj", "")) if key in stacks]
    return shapes == [(hidden, 2 * mixture.mlp_size), (mixture.mlp_size, hidden)]


def _divide(expert: StoredTensor, parts: int, transposed: bool, interleaved: bool) -> list[StoredTensor]:
    """Divides the outputs of one expert's tensor among so many matrices."""
    if math.prod(expert.shape) == 1:  # one scale for all the outputs
        return [expert] * parts
    outputs, *rest = expert.shape[::-1] if transposed else expert.shape
    size, left_over = divmod(outputs, parts)
    if left_over:
        raise ValueError(f"{expert.name} has {outputs} rows for each expert, which are not gates and ups")
    if interleaved and parts > 1:
        runs = [range(part, outputs, parts) for part in range(parts)]
    else:
        runs = [range(part * size, (part + 1) * size) for part in range(parts)]
        if not transposed:
            return [expert.rows(run.start, run.stop) for run in runs]
    place = (expert.path, expert.name, expert.dtype, (size, *rest), expert.start, expert.size // parts)
    return [RearrangedTensor(*place, expert, transposed, run) for run in runs]


def _refuse_shared_scales(
    stacks: _Stacks, mixture: Mixture, schemes: Callable[[], tuple[Scheme, ...]]
) -> None:
    """A block of FP8 weights has one scale, so the edge between the gates and the ups must not cut one."""
    scales = stacks.get(("gate_up_proj", "_scale_inv"))
    if not scales or math.prod(scales.shape) in (mixture.count, mixture.count * 2 * mixture.mlp_size):
        return
    for height in {scheme.grouping.outputs for scheme in schemes()} - {ALL}:
        if mixture.mlp_size % height:
            raise ValueError(
                f"{scales.name} is not supported: its blocks of {height} rows do not divide an expert's"
                f" {mixture.mlp_size} gates"
            )
