"""Which part of each tensor a rank holds."""

import math
from dataclasses import dataclass, replace

import numpy as np

from shoal.checkpoint.tensors import Cut, Shape, Tensor, join
from shoal.checkpoint.weights import Weights
from shoal.common.errors import SetupError
from shoal.models.legacy_families import FAMILIES
from shoal.models.spec import ModelConfig
from shoal.worker.engine.step import Ints
from shoal.worker.runner.decoder import tensor_shapes

_ROW_ALIGNMENT = 8  # cuBLAS has its quickest kernels for such widths.


@dataclass(frozen=True)
class Share:
    """One rank's part of a model. It is a narrower model of the same depth, whose outputs the ranks sum."""

    whole: ModelConfig
    rank: int
    ranks: int

    @property
    def config(self) -> ModelConfig:
        """The vocabulary stays whole here, since logits are gathered before anything reads them."""
        whole, ranks, experts = self.whole, self.ranks, self.whole.experts
        return replace(
            whole,
            heads=whole.heads // ranks,
            kv_heads=max(1, whole.kv_heads // ranks),
            mlp_size=-(-whole.mlp_size // ranks),
            experts=experts and replace(experts, mlp_size=experts.mlp_size // ranks),
        )

    @property
    def tokens(self) -> int:
        """Of the vocabulary, in each rank's tables. The last ranks' may run past its end."""
        return -(-self.whole.vocab_size // self.ranks)

    @property
    def shapes(self) -> dict[str, Shape]:
        """The tables go on with at least one row of zeros."""
        rows = (self.tokens // _ROW_ALIGNMENT + 1) * _ROW_ALIGNMENT
        return tensor_shapes(replace(self.config, vocab_size=rows))

    @property
    def fraction(self) -> float:
        """Of the whole model's weights."""
        own, whole = self.shapes.values(), tensor_shapes(self.whole).values()
        return sum(map(math.prod, own)) / sum(map(math.prod, whole))

    def table_rows(self, tokens: Ints) -> Ints:
        """Another rank's token gets a row of zeros."""
        rows = tokens - self.rank * self.tokens
        return np.where((rows >= 0) & (rows < self.tokens), rows, self.tokens).astype(np.int32)


class Slices:
    """Reads the tensors of `share.shapes` out of a whole model's weights."""

    def __init__(self, weights: Weights, share: Share) -> None:
        self._weights, self._share = weights, share
        self._own, self._whole = share.shapes, tensor_shapes(share.whole)
        self._names = FAMILIES[share.whole.family].names

    def read(self, name: str) -> Tensor:
        owner, _, kind = name.rpartition(".")
        own, whole = self._own[name], self._whole[name]
        if owner in (self._names.embedding, "lm_head"):
            return self._table(name)
        if len(self._names.qkv) == 1 and owner.endswith(self._names.qkv[0]):
            return self._fused_heads(name)
        axis = int(own[0] == whole[0] and own != whole)
        tensor = self._weights.read_cut(name, self._cut(axis, own[axis], whole[axis]))
        summed = owner.endswith((self._names.output, ".down_proj"))
        return np.zeros_like(tensor) if summed and kind == "bias" and self._share.rank else tensor

    def _cut(self, axis: int, own: int, whole: int, offset: int = 0) -> Cut:
        """Where there are fewer pieces than ranks, neighbouring ranks hold the same one."""
        start = offset + self._share.rank * (whole // own) // self._share.ranks * own
        return Cut(axis, start, start + own)

    def _table(self, name: str) -> Tensor:
        share = self._share
        start, stop = (min((share.rank + end) * share.tokens, share.whole.vocab_size) for end in (0, 1))
        rows = self._weights.read_cut(name, Cut(0, start, stop))
        return np.pad(rows, ((0, self._own[name][0] - len(rows)), (0, 0)))

    def _fused_heads(self, name: str) -> Tensor:
        own, whole = self._share.config, self._share.whole
        size, parts, offset = whole.head_size, [], 0
        for held, heads in ((own.heads, whole.heads), *2 * [(own.kv_heads, whole.kv_heads)]):
            parts.append(self._weights.read_cut(name, self._cut(0, held * size, heads * size, offset)))
            offset += heads * size
        return join(parts)


def require_divisible(config: ModelConfig, ranks: int) -> None:
    if reason := _obstacle(config, ranks):
        sizes = [str(each) for each in range(1, config.heads + 1) if not _obstacle(config, each)]
        raise SetupError(f"--tensor-parallel {ranks} {reason}; use one of {', '.join(sizes)}")


def _obstacle(config: ModelConfig, ranks: int) -> str | None:
    experts = config.experts
    if config.heads % ranks:
        return f"does not divide the model's {config.heads} attention heads"
    if config.kv_heads % ranks and ranks % config.kv_heads:
        return f"is neither a divisor nor a multiple of the model's {config.kv_heads} KV heads"
    if config.mlp_size % ranks and not (experts and len(experts.layers) == config.layers):
        return f"does not divide the width of the model's MLPs ({config.mlp_size:,})"
    if experts and experts.mlp_size % ranks:
        return f"does not divide the width of the model's experts ({experts.mlp_size:,})"
    return None
