"""Which part of each parameter a rank holds. It all follows from the declarations in models/parameters.py."""

import math
from dataclasses import dataclass, replace

import numpy as np

from shoal.checkpoint.quantized_matrix import Weight, as_tensor, join_rows, pad_rows
from shoal.checkpoint.tensors import Cut, join
from shoal.checkpoint.weights import WeightSource
from shoal.common.errors import SetupError
from shoal.models.parameters import Parameter, Shape, Sharding, list_parameters
from shoal.models.spec import Layer, Mlp, ModelSpec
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
    def shapes(self) -> dict[str, Shape]:
        """Of what this rank holds. Its tables end in at least one row of zeros."""
        rows = (self.tokens // _ROW_ALIGNMENT + 1) * _ROW_ALIGNMENT
        own = list_parameters(replace(self.spec, vocab_size=rows))
        return {name: parameter.shape for name, parameter in own.items()}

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

    def _narrow(self, layer: Layer) -> Layer:
        mixer, feed_forward = layer.mixer, layer.feed_forward
        mixer = replace(mixer, heads=self.own_units(mixer.heads), kv_heads=self.own_units(mixer.kv_heads))
        if isinstance(feed_forward, Mlp):
            feed_forward = replace(feed_forward, size=self.own_units(feed_forward.size))
        else:
            feed_forward = replace(feed_forward, mlp_size=self.own_units(feed_forward.mlp_size))
        return replace(layer, mixer=mixer, feed_forward=feed_forward)


class ShardReader:
    """Reads the tensors of `share.shapes` out of a whole model's weights, and no more of them."""

    def __init__(self, weights: WeightSource, share: RankShare) -> None:
        self._weights, self._share = weights, share
        self._own_shapes, self._parameters = share.shapes, list_parameters(share.whole)

    def read(self, name: str) -> Weight:
        parameter, share = self._parameters[name], self._share
        if parameter.sharding is Sharding.SPLIT:
            cuts = [self._weights.read_cut(name, cut) for cut in self._cuts(parameter)]
            if len(cuts) == 1:
                return cuts[0]
            # Only a transposed matrix has several cuts of columns, and the decoder widens it anyway.
            return join([as_tensor(cut) for cut in cuts], 1) if parameter.axis else join_rows(cuts)
        if parameter.sharding is Sharding.VOCABULARY:
            start, stop = (min((share.rank + end) * share.tokens, parameter.shape[0]) for end in (0, 1))
            return pad_rows(self._weights.read_cut(name, Cut(0, start, stop)), self._own_shapes[name][0])
        whole = self._weights.read_cut(name, Cut(0, 0, parameter.shape[0]))
        if parameter.sharding is Sharding.FIRST_RANK and share.rank:
            return np.zeros_like(as_tensor(whole))
        return whole

    def _cuts(self, parameter: Parameter) -> list[Cut]:
        cuts, offset = [], 0
        for units, unit_size in parameter.sections:
            start = offset + self._share.rank * units // self._share.ranks * unit_size
            cuts.append(Cut(parameter.axis, start, start + self._share.own_units(units) * unit_size))
            offset += units * unit_size
        return cuts


def require_divisible(spec: ModelSpec, ranks: int) -> None:
    if reason := _obstacle(spec, ranks):
        sizes = [str(each) for each in range(1, spec.layers[0].mixer.heads + 1) if not _obstacle(spec, each)]
        raise SetupError(f"--tensor-parallel {ranks} {reason}; use one of {', '.join(sizes)}")


def _obstacle(spec: ModelSpec, ranks: int) -> str | None:
    for layer in spec.layers:
        attention, feed_forward = layer.mixer, layer.feed_forward
        if attention.heads % ranks:
            return f"does not divide the model's {attention.heads} attention heads"
        if attention.kv_heads % ranks and ranks % attention.kv_heads:
            return f"is neither a divisor nor a multiple of the model's {attention.kv_heads} KV heads"
        if isinstance(feed_forward, Mlp):
            if feed_forward.size % ranks:
                return f"does not divide the width of the model's MLPs ({feed_forward.size:,})"
        elif feed_forward.mlp_size % ranks:
            return f"does not divide the width of the model's experts ({feed_forward.mlp_size:,})"
    return None
