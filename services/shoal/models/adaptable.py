"""Which of a model's matrices a LoRA adapter can change, and what an adapter's files call them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from shoal.models.declarations import build_weights
from shoal.models.parameters import LinearParameters, Parameter
from shoal.models.spec import ModelSpec
from shoal.models.tensor_names import MULTIMODAL_PREFIXES
from shoal.models.weights import (
    AttentionWeights,
    DeltaNetWeights,
    LatentWeights,
    LayerWeights,
    Matrix,
    ModelWeights,
    Vector,
)

# The parts of multimodal models that no text passes through.
_OTHER_TOWERS = {"vision_tower", "vision_model", "visual", "audio_tower", "multi_modal_projector"}
_OTHER_TOWERS |= {"mm_projector", "embed_vision", "embed_audio"}
# In memory, transformers 5 gives Mixtral's mixture the usual name, and adapters are saved with that.
_USUAL_MIXTURE, _MIXTRAL_MIXTURE = "mlp.", "block_sparse_moe."
_GATES_AND_UPS, _DOWNS = "gate_up_proj", "down_proj"
_EXPERT_LAYER = re.compile(r"(?P<experts>.+)\.(?P<number>0|[1-9][0-9]{0,8})(?P<part>\.\w+)")


def adaptable_matrices(weights: ModelWeights[Matrix, Vector]) -> list[Matrix]:
    """The routers, and the matrices that `project` or `project_up` gets, in one order for every format."""
    found = [weights.head, *(matrix for layer in weights.layers for matrix in _of_layer(layer))]
    return [*found, weights.layer_inputs.projection] if weights.layer_inputs else found


def _of_layer(layer: LayerWeights[Matrix, Vector]) -> Iterator[Matrix]:
    mixer, feed_forward = layer.mixer, layer.feed_forward
    if isinstance(mixer, AttentionWeights):
        yield mixer.qkv
    elif isinstance(mixer, LatentWeights):
        yield from (mixer.down, mixer.queries_up[1]) if mixer.queries_up else (mixer.down,)
    else:
        yield from (mixer.inputs, mixer.controls) if isinstance(mixer, DeltaNetWeights) else (mixer.inputs,)
    yield mixer.output
    if feed_forward.mlp:
        yield from (feed_forward.mlp.up, feed_forward.mlp.down)
    if feed_forward.mlp_gate is not None:
        yield feed_forward.mlp_gate
    if feed_forward.mixture:
        yield feed_forward.mixture.router
    if layer.own_input:
        yield from (layer.own_input.gates, layer.own_input.output)


def expert_stacks(weights: ModelWeights[Matrix, Vector]) -> Iterator[list[Matrix]]:
    """For each mixture, all its experts' gates and ups, and then all their downs."""
    for layer in weights.layers:
        if mixture := layer.feed_forward.mixture:
            yield [expert.up for expert in mixture.experts]
            yield [expert.down for expert in mixture.experts]


def head_stacks(weights: ModelWeights[Matrix, Vector]) -> Iterator[Matrix]:
    """The matrices that `project_heads` gets: the two halves of each latent attention's kv_b_proj."""
    for layer in weights.layers:
        if isinstance(layer.mixer, LatentWeights):
            yield from (layer.mixer.queries_to_latent, layer.mixer.latent_to_values)


def layer_name(weight: Parameter) -> str:
    return weight.name.removesuffix(".weight")


@dataclass(frozen=True)
class ExpertStack:
    """The same matrix of each of a layer's routed experts. In transformers 5, that is one parameter."""

    name: str  # of that parameter
    count: int
    parts: tuple[Parameter, ...]  # of the first expert: its gates and its ups, or its down
    interleaved: bool  # whether that parameter has each gate's row beside its up's

    @property
    def outputs(self) -> int:
        return sum(part.shape[0] for part in self.parts)

    @property
    def inputs(self) -> int:
        return self.parts[0].shape[1]


class ExpertLayer(NamedTuple):
    """Before transformers 5, each part of each expert was a linear layer."""

    stack: ExpertStack
    expert: int
    part: int


class AdaptableLayers:
    """The linear layers as transformers has them. The decoder joins several of them into one matrix."""

    def __init__(self, spec: ModelSpec) -> None:
        # A tied head is adapted by itself, under its own name. The embeddings stay as they are.
        spec = replace(spec, tied_embeddings=False)
        self._names = names = replace(spec.names, aliases=(*spec.names.aliases, *MULTIMODAL_PREFIXES))
        self.head, self.transposed = names.head, names.transposed
        weights = build_weights(spec, lambda matrix: matrix, lambda *_: None)
        self.matrices: list[LinearParameters] = adaptable_matrices(weights)
        self.head_stacks: list[LinearParameters] = list(head_stacks(weights))
        self.shapes = {  # [outputs, inputs] of all but the routed experts
            layer_name(weight): weight.shape[::-1] if matrix.transposed and not matrix.heads else weight.shape
            for matrix in self.matrices + self.head_stacks
            for weight, _ in matrix.parts
        }
        self.expert_stacks: dict[str, ExpertStack] = {}
        for experts in expert_stacks(weights):
            parts, is_gated = tuple(weight for weight, _ in experts[0].parts), experts[0].gated
            module = layer_name(parts[0]).rsplit(".", 2)[0]
            name = f"{module}.{_GATES_AND_UPS if is_gated else _DOWNS}"
            self.expert_stacks[name] = ExpertStack(name, len(experts), parts, names.interleaved_experts)
        # Gemma 4 has been saved with K and V for the layers that read another layer's cache too.
        self._unread = tuple(
            f"{names.layers}.{at}.{name}."
            for at, attention in spec.attentions.items()
            for name in names.qkv[1:]
            if not attention.has_cache
        )

    def canonical(self, name: str) -> str:
        if self._names.experts.startswith(_MIXTRAL_MIXTURE):
            name = name.replace(f".{_USUAL_MIXTURE}", f".{_MIXTRAL_MIXTURE}")
        return self._names.canonical(name)

    def is_unused(self, tensor_name: str) -> bool:
        """Whether an adapter's tensor belongs to a part that cannot affect the text."""
        is_other_tower = not _OTHER_TOWERS.isdisjoint(tensor_name.split(".")[:2])
        return is_other_tower or self.canonical(tensor_name).startswith(self._unread)

    def stacks_of(self, module: str) -> list[ExpertStack]:
        """The parameters of a module that holds a layer's routed experts. Any other module has none."""
        names = (f"{self.canonical(module)}.{each}" for each in (_GATES_AND_UPS, _DOWNS))
        return [self.expert_stacks[name] for name in names if name in self.expert_stacks]

    def expert_layer(self, module: str) -> ExpertLayer | None:
        if not (match := _EXPERT_LAYER.fullmatch(module)):
            return None
        for stack in self.stacks_of(match["experts"]):
            for part, weight in enumerate(stack.parts):
                if layer_name(weight).endswith(match["part"]) and int(match["number"]) < stack.count:
                    return ExpertLayer(stack, int(match["number"]), part)
        return None

    def shape(self, module: str) -> tuple[int, int]:
        """[outputs, inputs]. A ValueError says why the module cannot be adapted."""
        if shape := self.shapes.get(self.canonical(module)):
            return shape[0], shape[1]
        if layer := self.expert_layer(module):
            return layer.stack.parts[layer.part].shape[0], layer.stack.inputs
        raise ValueError(f"{module} is not a linear layer of this model; the adapter may be for another")
