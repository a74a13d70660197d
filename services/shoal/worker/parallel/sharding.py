"""Which part of each parameter a rank holds. It all follows from the declarations in models/parameters.py."""

import math
from dataclasses import dataclass, replace

import numpy as np

from shoal.checkpoint.lora_factors import LoraAdapter, StackedFactors
from shoal.checkpoint.quantized_matrix import Weight, as_tensor, join_rows, pad_rows
from shoal.checkpoint.tensors import Cut, join
from shoal.checkpoint.weights import WeightSource
from shoal.common.errors import SetupError
from shoal.models.adaptable import AdaptableLayers, layer_name
from shoal.models.declarations import list_parameters
from shoal.models.parameters import Parameter, Shape, Sharding
from shoal.models.spec import Attention, DeltaNet, Layer, Mixer, Mixture, Mlp, ModelSpec
from shoal.worker.engine.step import Ints

_ROW_ALIGNMENT = 8  # cuBLAS has its quickest kernels for such widths.


@dataclass(frozen=True)
class RankShare:
    """One rank's part of a model. It is a narrower model of the same depth, whose outputs the ranks sum."""

    whole: ModelSpec
    rank: int
    ranks: int

    @property
    def spec(self) -> ModelSpec:
        """The vocabulary stays whole here, since logits are gathered before anything reads them."""
        return replace(self.whole, layers=tuple(map(self._narrow, self.whole.layers)))

    @property
    def tokens(self) -> int:
        """Of the vocabulary, in each rank's tables. The last ranks' tables may run past its end."""
        return -(-self.whole.vocab_size // self.ranks)

    @property
    def held(self) -> ModelSpec:
        """The model whose parameters this rank holds. Its tables end in at least one row of zeros."""
        return replace(self.spec, vocab_size=(self.tokens // _ROW_ALIGNMENT + 1) * _ROW_ALIGNMENT)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: parameter.shape for name, parameter in list_parameters(self.held).items()}

    @property
    def fraction(self) -> float:
        """Of the whole model's weights."""
        whole = sum(math.prod(parameter.shape) for parameter in list_parameters(self.whole).values())
        return sum(map(math.prod, self.shapes.values())) / whole

    def table_rows(self, tokens: Ints) -> Ints:
        """Another rank's token gets a row of zeros."""
        rows = tokens - self.rank * self.tokens
        return np.where((rows >= 0) & (rows < self.tokens), rows, self.tokens).astype(np.int32)

    def own_units(self, units: int) -> int:
        """Where there are fewer units than ranks, as of KV heads, neighbouring ranks hold the same one."""
        return max(1, units // self.ranks)

    def cuts(self, parameter: Parameter) -> list[Cut]:
        """This rank's runs of one of the whole model's parameters."""
        if parameter.sharding is Sharding.VOCABULARY:
            start, stop = (min((self.rank + end) * self.tokens, parameter.shape[0]) for end in (0, 1))
            return [Cut(0, start, stop)]
        cuts, offset = [], 0
        for units, unit_size in parameter.sections:
            start = offset + self.rank * units // self.ranks * unit_size
            cuts.append(Cut(parameter.axis, start, start + self.own_units(units) * unit_size))
            offset += units * unit_size
        return cuts or [Cut(0, 0, parameter.shape[0])]

    def _narrow(self, layer: Layer) -> Layer:
        mixer, feed_forward = self._narrow_mixer(layer.mixer), self._narrow_feed_forward(layer.feed_forward)
        return replace(layer, mixer=mixer, feed_forward=feed_forward)

    def _narrow_mixer(self, mixer: Mixer) -> Mixer:
        own = self.own_units
        if isinstance(mixer, Attention):  # Latent attention has one KV head, so each rank caches all of it.
            return replace(mixer, heads=own(mixer.heads), kv_heads=own(mixer.kv_heads))
        if isinstance(mixer, DeltaNet):
            return replace(mixer, key_heads=own(mixer.key_heads), value_heads=own(mixer.value_heads))
        return replace(mixer, channels=own(mixer.channels))

    def _narrow_feed_forward(self, part: Mlp | Mixture) -> Mlp | Mixture:
        if isinstance(part, Mlp):
            return replace(part, size=part.size // self.ranks)
        return replace(part, mlp_size=part.mlp_size // self.ranks, shared_size=part.shared_size // self.ranks)


class ShardReader:
    """Reads the tensors of `share.shapes` out of a whole model's weights, and no more of them."""

    def __init__(self, weights: WeightSource, share: RankShare) -> None:
        self._weights, self._share = weights, share
        self._own_shapes, self._parameters = share.shapes, list_parameters(share.whole)

    def read(self, name: str) -> Weight:
        parameter, share = self._parameters[name], self._share
        if parameter.sharding is Sharding.SPLIT:
            cuts = [self._weights.read_cut(name, cut) for cut in share.cuts(parameter)]
            if len(cuts) == 1:
                return cuts[0]
            # Only a transposed matrix has several cuts of columns, and the decoder widens it anyway.
            return join([as_tensor(cut) for cut in cuts], 1) if parameter.axis else join_rows(cuts)
        own = self._weights.read_cut(name, *share.cuts(parameter))
        if parameter.sharding is Sharding.VOCABULARY:
            return pad_rows(own, self._own_shapes[name][0])
        if parameter.sharding is Sharding.FIRST_RANK and share.rank:
            return np.zeros_like(as_tensor(own))
        return own


class AdapterCutter:
    """Where ranks divide a layer's outputs, they divide `up`. Where they divide its inputs, `down`.

    In the second case each rank's update is a partial sum, like its product, and the same all-reduce adds it.
    """

    def __init__(self, share: RankShare) -> None:
        layers = AdaptableLayers(share.whole)
        self._share, self._expert_stacks = share, layers.expert_stacks
        self._cuts = {
            layer_name(weight): [
                cut._replace(axis=cut.axis ^ (matrix.transposed and not matrix.heads))
                for cut in share.cuts(weight)
            ]
            for matrix in layers.matrices + layers.head_stacks
            for weight, _ in matrix.parts
            if weight.sharding is not Sharding.WHOLE
        }

    def own_part(self, adapter: LoraAdapter) -> LoraAdapter:
        own = dict(adapter.factors)
        for name in own.keys() & self._cuts.keys():
            factors, cuts = own[name], self._cuts[name]
            if cuts[0].axis:
                own[name] = replace(factors, down=join([cut.of(factors.down) for cut in cuts], 1))
            elif cuts[0].start < cuts[0].stop:
                own[name] = replace(factors, up=join([cut.of(factors.up) for cut in cuts]))
            else:  # The vocabulary ends before this rank's share of it begins.
                del own[name]
        experts = {name: self._own_experts(name, each) for name, each in adapter.experts.items()}
        return replace(adapter, factors=own, experts=experts)

    def _own_experts(self, name: str, factors: StackedFactors) -> StackedFactors:
        """A rank has the same run of every expert's gates, of its ups, and of the inputs of its down."""
        stack = self._expert_stacks[name]
        ((axis, start, stop),) = self._share.cuts(stack.parts[0])
        if axis:
            return replace(factors, down=factors.down[..., start:stop])
        rank = factors.up.shape[2]
        by_part = factors.up.reshape(stack.count, len(stack.parts), -1, rank)
        return replace(factors, up=by_part[:, :, start:stop].reshape(stack.count, -1, rank))


def require_divisible(spec: ModelSpec, ranks: int) -> None:
    if reason := _obstacle(spec, ranks):
        most = min(attention.heads for attention in spec.attentions.values())
        sizes = [str(each) for each in range(1, most + 1) if not _obstacle(spec, each)]
        raise SetupError(f"--tensor-parallel {ranks} {reason}; use one of {', '.join(sizes)}")


def _obstacle(spec: ModelSpec, ranks: int) -> str | None:
    for layer in spec.layers:
        if reason := _mixer_obstacle(layer.mixer, ranks) or _feed_forward_obstacle(layer.feed_forward, ranks):
            return reason
    return None


def _mixer_obstacle(mixer: Mixer, ranks: int) -> str | None:
    if isinstance(mixer, Attention):
        if mixer.heads % ranks:
            return f"does not divide the model's {mixer.heads} attention heads"
        if mixer.kv_heads % ranks and ranks % mixer.kv_heads:
            return f"is neither a divisor nor a multiple of the model's {mixer.kv_heads} KV heads"
    elif isinstance(mixer, DeltaNet):
        if mixer.key_heads % ranks:
            return f"does not divide the {mixer.key_heads} key heads of the model's DeltaNet layers"
    elif mixer.channels % ranks:
        return f"does not divide the {mixer.channels:,} channels of the model's convolutions"
    return None


def _feed_forward_obstacle(part: Mlp | Mixture, ranks: int) -> str | None:
    if isinstance(part, Mlp):
        widths = {"MLPs": part.size}
    else:
        widths = {"experts": part.mlp_size, "shared MLPs": part.shared_size}
    for name, width in widths.items():
        if width % ranks:
            return f"does not divide the width of the model's {name} ({width:,})"
    return None
