"""Finds a model's parameters among a GGUF file's tensors, and undoes what llama.cpp's converter did."""

import math
import re
from dataclasses import dataclass, replace

from shoal.checkpoint.encoded_tensor import EncodedTensor
from shoal.checkpoint.gguf.block_types import BLOCK_TYPES
from shoal.checkpoint.gguf.header import GgufTensor
from shoal.checkpoint.quantized_matrix import Weight, as_tensor
from shoal.checkpoint.safetensors_file import StoredTensor
from shoal.checkpoint.tensors import Tensor, widen
from shoal.models.parameters import Parameter, Shape, list_parameters
from shoal.models.spec import Mixture, ModelSpec
from shoal.models.tensor_names import TensorNames

# GGUF gives a tensor the same name in every family. `_stored_name` finishes the names of the MLPs' tensors.
_NAMES = TensorNames(
    embedding="token_embd",
    positions="position_embd",
    final_norm="output_norm",
    head="output",
    layers="blk",
    mixer_norm="attn_norm",
    qkv=("attn_q", "attn_k", "attn_v"),
    qk_norms=("attn_q_norm", "attn_k_norm"),
    attention_output="attn_output",
    feed_forward_norm="ffn_norm",
    output_norms=("post_attention_norm", "post_ffw_norm"),
    mlp="dense",
    router="ffn_gate_inp",
    experts="exps",
    shared_experts="shexp",
    gate_up=("ffn_gate", "ffn_up"),
    down="ffn_down",
)
_IN_MLP = re.compile(r"(?P<layer>blk\.\d+)\.(?P<mlp>dense|exps|shexp)\.((?P<expert>\d+)\.)?(?P<matrix>\w+)")


def find_parameters(
    tensors: dict[str, GgufTensor], spec: ModelSpec, interleaved_rope: bool
) -> dict[str, StoredTensor | EncodedTensor]:
    """By the names that the spec gives them. Every tensor must be used. A fault is a ValueError."""
    names = replace(
        _NAMES,
        qkv=_NAMES.qkv if len(spec.names.qkv) > 1 else ("attn_qkv",),
        gate_up=_NAMES.gate_up[-len(spec.names.gate_up) :],
    )
    in_gguf = list_parameters(replace(spec, names=names)).values()
    found, unused = {}, dict(tensors)
    for parameter, own_name in zip(in_gguf, list_parameters(spec), strict=True):
        name, expert = _stored_name(parameter.name)
        if not (tensor := tensors.get(name)):
            raise ValueError(f"the weights are missing the tensor {name}")
        unused.pop(name, None)
        if expert is None:
            _require_shape(tensor, parameter.shape)
        else:
            _require_shape(tensor, (_expert_count(spec), *parameter.shape))
            tensor = _one_expert(tensor, expert)
        is_reordered = interleaved_rope and name.split(".")[-2] in _NAMES.qkv[:2]
        found[own_name] = _decoded(tensor, parameter, spec.layers[0].mixer.head_size if is_reordered else 0)
    if unused:
        raise ValueError(
            f"the tensor {min(unused)} is not supported: the model's architecture has no use for it"
        )
    return found


def _stored_name(name: str) -> tuple[str, int | None]:
    """With an expert's number, since one tensor holds the same matrix of all a layer's experts."""
    if not (match := _IN_MLP.match(name)):
        return name.replace(f"{_NAMES.router}.expert_bias", "exp_probs_b.bias"), None
    suffix = "" if match["mlp"] == _NAMES.mlp else f"_{match['mlp']}"
    stored = f"{match['layer']}.{match['matrix']}{suffix}{name[match.end() :]}"
    return stored, int(match["expert"]) if match["expert"] else None


def _expert_count(spec: ModelSpec) -> int:
    """GGUF gives every mixture of a model the same number, and puts the dense layers first."""
    mixture = spec.layers[-1].feed_forward
    assert isinstance(mixture, Mixture)
    return mixture.count


def _require_shape(tensor: GgufTensor, shape: Shape) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"the tensor {tensor.stored.name} has the shape {list(tensor.shape)}, but the metadata needs"
            f" {list(shape)}"
        )


def _one_expert(stack: GgufTensor, expert: int) -> GgufTensor:
    whole = stack.stored
    size = whole.size // whole.shape[0]
    stored = replace(whole, shape=whole.shape[1:], start=whole.start + expert * size, size=size)
    return GgufTensor(stack.type, stack.shape[1:], stored)


def _decoded(tensor: GgufTensor, parameter: Parameter, interleaved_head: int) -> StoredTensor | EncodedTensor:
    added = 0 if parameter.neutral is None else 1 - parameter.neutral
    is_quantized = tensor.type in BLOCK_TYPES
    if not (is_quantized or interleaved_head or added):
        return tensor.stored
    return EncodedTensor(
        name=tensor.stored.name,
        dtype=f"GGUF {tensor.type}",
        format=tensor.type,
        shape=tensor.shape,
        sources=(tensor.stored,),
        decode=_Decode(tensor.type, interleaved_head, added),
        loaded_size=BLOCK_TYPES[tensor.type].loaded_size(math.prod(tensor.shape))
        if is_quantized
        else tensor.stored.size,
        is_quantized=is_quantized and len(tensor.shape) == 2,
    )


@dataclass(frozen=True)
class _Decode:
    type: str
    # The size of a head whose rows are interleaved, or 0. For some families llama.cpp's rope turns rows 2i
    # and 2i + 1 of Q and K together, where Shoal's turns row i with row i + half, as transformers' does.
    interleaved_head: int
    added: float  # GGUF stores a norm's whole scale, such as Gemma's 1 + w, and the decoder wants w.

    def __call__(self, stored: Tensor) -> Weight:
        if stored.ndim == 2:
            rows = self._in_halves(stored)
            return BLOCK_TYPES[self.type].decode(rows) if self.type in BLOCK_TYPES else rows
        if self.type in BLOCK_TYPES:
            stored = as_tensor(BLOCK_TYPES[self.type].decode(stored[None]))[0]
        return widen(stored) - self.added if self.added else self._in_halves(stored)

    def _in_halves(self, rows: Tensor) -> Tensor:
        if not self.interleaved_head:
            return rows
        pairs = rows.reshape(-1, self.interleaved_head // 2, 2, *rows.shape[1:])
        return pairs.swapaxes(1, 2).reshape(rows.shape)
