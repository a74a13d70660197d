"""Finds a model's parameters among a GGUF file's tensors, and says what llama.cpp's converter did to each."""

import math
import re
from dataclasses import replace

from shoal.checkpoint.encoded_tensor import EncodedTensor
from shoal.checkpoint.gguf.block_types import BLOCK_TYPES
from shoal.checkpoint.gguf.conversions import Conversion, Transposition, converted_back, joined_latent_up
from shoal.checkpoint.gguf.header import GgufTensor
from shoal.checkpoint.safetensors_file import StoredTensor
from shoal.models.declarations import list_parameters
from shoal.models.gguf_architecture import GGUF_NAMES, GgufArchitecture
from shoal.models.parameters import Parameter, Shape
from shoal.models.spec import Attention, DeltaNet, Mixture, ModelSpec
from shoal.models.tensor_names import TensorNames

# A declared name within a layer. GGUF has "ffn_up_exps" where a declaration has "exps.7.ffn_up".
_IN_LAYER = re.compile(r"blk\.(\d+)\.(?:(dense|exps|shexp)\.(?:(\d+)\.)?)?(\w+)(.*)")
# A file may have one tensor in place of several that read the same input, with their rows in this order.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
_FUSED_INTO = {part: whole for whole, parts in _FUSED.items() for part in parts}
_BY_KEY_HEAD = ("ssm_in",), ("ssm_ba",)  # DeltaNet's inputs and controls, fused as Qwen3-Next has them


def as_stored(spec: ModelSpec, tensors: dict[str, GgufTensor]) -> ModelSpec:
    """GGUF has every matrix as [outputs, inputs], and only early Qwen3-Next files fuse DeltaNet's inputs."""
    names = replace(spec.names, transposed=False)
    if len(names.delta_inputs) == 1 and not any(f".{_BY_KEY_HEAD[0][0]}." in name for name in tensors):
        names = replace(names, delta_inputs=TensorNames().delta_inputs)
    return replace(spec, names=names)


def find_parameters(
    tensors: dict[str, GgufTensor], spec: ModelSpec, architecture: GgufArchitecture
) -> dict[str, StoredTensor | EncodedTensor]:
    """The model's parameters, by their names in the spec. A missing or unused tensor is a ValueError."""
    finder = _Finder(tensors, spec, architecture)
    found = dict(zip(list_parameters(spec), map(finder.find, finder.declared.values()), strict=True))
    # Gemma 4's publisher saves K and V for the layers that read another layer's cache too.
    unread = tuple(
        f"blk.{at}.{stem}."
        for at, attention in spec.attentions.items()
        for stem in ("attn_k", "attn_v", "attn_k_norm")
        if not attention.has_cache
    )
    if unused := [name for name in tensors if name not in finder.used and not name.startswith(unread)]:
        raise ValueError(
            f"the tensor {min(unused)} is not supported: the model's architecture has no use for it"
        )
    return found


class _Finder:
    def __init__(
        self, tensors: dict[str, GgufTensor], spec: ModelSpec, architecture: GgufArchitecture
    ) -> None:
        self._tensors, self._spec, self._architecture = tensors, spec, architecture
        self.declared = list_parameters(replace(spec, names=_fused_alike(architecture.names, spec.names)))
        self.used: set[str] = set()
        self._shapes = {_stored_name(name): each.shape for name, each in self.declared.items()}

    def find(self, parameter: Parameter) -> StoredTensor | EncodedTensor:
        added = 0 if parameter.neutral is None else 1 - parameter.neutral
        if not (match := _IN_LAYER.fullmatch(parameter.name)):
            return converted_back(self._whole(parameter.name, parameter.shape), Conversion(added=added))
        number, _, expert, stem, _ = match.groups()
        layer, name = self._spec.layers[int(number)], _stored_name(parameter.name)
        conversion = Conversion(added=added)
        if isinstance(mixer := layer.mixer, DeltaNet):
            conversion = replace(self._of_delta_net(stem, mixer), added=added)
        elif isinstance(mixer, Attention):
            if stem == GGUF_NAMES.latent_up and name not in self._tensors:
                return self._split_latent_up(f"blk.{number}", mixer)
            if self._architecture.interleaved_rope and stem in GGUF_NAMES.qkv[:2]:
                # llama.cpp's rope then turns rows 2i and 2i + 1 together. Shoal's turns i with i + half.
                conversion = Conversion(rows=Transposition(mixer.head_size // 2, 2))
        stack = layer.feed_forward.count if expert and isinstance(layer.feed_forward, Mixture) else 1
        return converted_back(self._part(name, parameter.shape, int(expert or 0), stack), conversion)

    def _of_delta_net(self, stem: str, mixer: DeltaNet) -> Conversion:
        """A tiled file has every key head's first value head, then every one's second, and so on."""
        conversion = Conversion(exponentiated=stem == "ssm_a")
        if not self._architecture.tiled_value_heads or mixer.group_size == 1:
            return conversion
        heads = Transposition(mixer.group_size, mixer.key_heads)
        values = heads._replace(unit=mixer.value_size)
        after_keys = values._replace(start=2 * mixer.key_heads * mixer.key_size)
        rows = dict.fromkeys(("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"), heads)
        rows |= {"attn_gate": values, "attn_qkv": after_keys, "ssm_conv1d": after_keys}
        return replace(conversion, rows=rows.get(stem), columns=values if stem == "ssm_out" else None)

    def _split_latent_up(self, layer: str, attention: Attention) -> EncodedTensor:
        latent = attention.latent
        assert latent
        return joined_latent_up(
            self._whole(f"{layer}.attn_k_b.weight", (attention.heads, latent.rank, latent.key_size)),
            self._whole(f"{layer}.attn_v_b.weight", (attention.heads, latent.value_size, latent.rank)),
        )

    def _part(self, name: str, shape: Shape, expert: int, experts: int) -> GgufTensor:
        """One tensor holds the same matrix of all a layer's experts, and may hold other matrices too."""
        stem, before, rows = name.split(".")[2], 0, shape[0]
        fused_name = name.replace(stem, _FUSED_INTO.get(stem, stem))
        if name not in self._tensors and fused_name in self._tensors:
            parts = _FUSED[_FUSED_INTO[stem]]
            sizes = [self._shapes.get(name.replace(stem, part), (0,))[0] for part in parts]
            name, before, rows = fused_name, sum(sizes[: parts.index(stem)]), sum(sizes)
        whole = self._checked(name, (experts, rows, *shape[1:]) if experts > 1 else (rows, *shape[1:]))
        return _view(whole, (expert * rows + before) * math.prod(shape[1:]), shape)

    def _whole(self, name: str, shape: Shape) -> GgufTensor:
        return _view(self._checked(name, shape), 0, shape)

    def _checked(self, name: str, shape: Shape) -> GgufTensor:
        """Axes of length 1 do not count, since the converter and llama-quantize drop some."""
        if not (tensor := self._tensors.get(name)):
            raise ValueError(f"the weights are missing the tensor {name}")
        if [size for size in tensor.shape if size > 1] != [size for size in shape if size > 1]:
            raise ValueError(
                f"the tensor {name} has the shape {list(tensor.shape)}, but the metadata needs {list(shape)}"
            )
        self.used.add(name)
        return tensor


def _fused_alike(names: TensorNames, own: TensorNames) -> TensorNames:
    """GGUF's names, with one name for the matrices that the model's own names fuse."""
    return replace(
        names,
        qkv=names.qkv if len(own.qkv) > 1 else ("attn_qkv",),
        gate_up=names.gate_up[-len(own.gate_up) :],
        delta_inputs=names.delta_inputs if len(own.delta_inputs) > 1 else _BY_KEY_HEAD[0],
        delta_controls=names.delta_controls if len(own.delta_controls) > 1 else _BY_KEY_HEAD[1],
    )


def _stored_name(declared: str) -> str:
    if not (match := _IN_LAYER.fullmatch(declared)):
        return declared
    layer, mlp, _, stem, rest = match.groups()
    return f"blk.{layer}.{stem}{'' if mlp in (None, GGUF_NAMES.mlp) else f'_{mlp}'}{rest}"


def _view(tensor: GgufTensor, first: int, shape: Shape) -> GgufTensor:
    """A run of a tensor's values, from the one numbered `first`, as a tensor of this shape."""
    whole, count, stored_shape = tensor.stored, math.prod(tensor.shape), shape
    size = whole.size * math.prod(shape) // count
    if block := BLOCK_TYPES.get(tensor.type):
        if shape[-1] % block.weights or first % block.weights:
            raise ValueError(f"the tensor {whole.name} cannot be {tensor.type}: its blocks would be cut")
        stored_shape = (*shape[:-1], size // math.prod(shape[:-1]))
    start = whole.start + whole.size * first // count
    return GgufTensor(tensor.type, shape, replace(whole, shape=stored_shape, start=start, size=size))
