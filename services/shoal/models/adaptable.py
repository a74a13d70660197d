"""Which of a model's matrices a LoRA adapter can change, and what an adapter's files call them."""

from collections.abc import Iterator
from dataclasses import replace

from shoal.models.declarations import build_weights, list_matrices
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


def adaptable_matrices(weights: ModelWeights[Matrix, Vector]) -> list[Matrix]:
    """Those that the decoder gives to `project` or `project_up`. Their order is the same in every format."""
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
    if layer.own_input:
        yield from (layer.own_input.gates, layer.own_input.output)


def layer_name(weight: Parameter) -> str:
    return weight.name.removesuffix(".weight")


class AdaptableLayers:
    """The linear layers as transformers has them. The decoder joins several of them into one matrix."""

    def __init__(self, spec: ModelSpec) -> None:
        # A tied head is adapted by itself, under its own name. The embeddings stay as they are.
        self._spec = spec = replace(spec, tied_embeddings=False)
        self._names = names = replace(spec.names, aliases=(*spec.names.aliases, *MULTIMODAL_PREFIXES))
        self.head = names.head
        self.matrices: list[LinearParameters] = adaptable_matrices(
            build_weights(spec, lambda matrix: matrix, lambda *_: None)
        )
        self.shapes = {  # [outputs, inputs]
            layer_name(weight): weight.shape[::-1] if matrix.transposed else weight.shape
            for matrix in self.matrices
            for weight, _ in matrix.parts
        }
        # Gemma 4 has been saved with K and V for the layers that read another layer's cache too.
        self._idle = tuple(
            f"{names.layers}.{at}.{name}."
            for at, attention in spec.attentions.items()
            for name in names.qkv[1:]
            if not attention.has_cache
        )

    def canonical(self, name: str) -> str:
        return self._names.canonical(name)

    def is_unused(self, tensor_name: str) -> bool:
        """Whether an adapter's tensor belongs to a part that cannot affect the text."""
        is_other_tower = not _OTHER_TOWERS.isdisjoint(tensor_name.split(".")[:2])
        return is_other_tower or self.canonical(tensor_name).startswith(self._idle)

    def shape(self, module: str) -> tuple[int, int]:
        """[outputs, inputs]. A ValueError says why the module cannot be adapted."""
        if shape := self.shapes.get(name := self.canonical(module)):
            return shape[0], shape[1]
        if name.endswith(f".{self._names.latent_up}"):
            raise ValueError(f"{module} cannot be adapted, since latent attention never expands its keys")
        declared = {layer_name(weight) for matrix in list_matrices(self._spec) for weight, _ in matrix.parts}
        if ".experts" in name or (name in declared and name.endswith(f".{self._names.router}")):
            raise ValueError(f"{module} cannot be adapted: routed experts and routers are not supported")
        raise ValueError(f"{module} is not a linear layer of this model; the adapter may be for another")
