"""The KV cache as torch tensors."""

import math
from collections.abc import Sequence

import torch

from shoal.common.page_hashes import PAGE_SIZE
from shoal.models.spec import Attention, ModelSpec


class TorchCache:
    """Each layer's K and V, as [pages, 2, kv_heads, PAGE_SIZE, head_size], and what else attention needs."""

    def __init__(
        self, spec: ModelSpec, page_counts: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.spec, self.device = spec, device
        self.attentions = [layer.mixer for layer in spec.layers]
        self.groups = [spec.cache_group(number) for number in range(len(spec.layers))]
        self.layers = [
            torch.empty((page_counts[group], *_page_shape(attention)), dtype=dtype, device=device)
            for group, attention in zip(self.groups, self.attentions, strict=True)
        ]
        self.frequencies = {
            (each.rope, each.head_size): torch.from_numpy(each.rope.frequencies(each.head_size)).to(device)
            for each in set(self.attentions)
            if each.rope
        }


def page_bytes(spec: ModelSpec, dtype: torch.dtype) -> list[int]:
    return [
        sum(math.prod(_page_shape(layer.mixer)) for layer in spec.layers if layer.mixer.window == window)
        * dtype.itemsize
        for window in spec.windows
    ]


def _page_shape(attention: Attention) -> tuple[int, ...]:
    return 2, attention.kv_heads, PAGE_SIZE, attention.head_size
