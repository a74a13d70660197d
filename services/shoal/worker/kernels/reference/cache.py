"""The KV cache as torch tensors. kernels/cache_types.py has the rules of rounding."""

from collections.abc import Sequence

import torch

from shoal.common.page_hashes import PAGE_SIZE
from shoal.models.spec import ModelSpec
from shoal.worker.kernels.cache_types import FLOAT16_MAX, INT8_STEP, LEAST_SCALE, CacheType


class TorchCache:
    """Each layer's K and V, as [pages, 2, kv_heads, PAGE_SIZE, head_size], and what else attention needs.

    `compute_dtype` is the type of the model's activations, which the cache's own type need not be.
    """

    def __init__(
        self,
        spec: ModelSpec,
        page_counts: Sequence[int],
        cache_type: CacheType,
        compute_dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.spec, self.cache_type, self.compute_dtype, self.device = spec, cache_type, compute_dtype, device
        self.attentions = [layer.mixer for layer in spec.layers]
        self.groups = [spec.cache_group(number) for number in range(len(spec.layers))]
        self.layers = [
            torch.empty(
                (page_counts[group], 2, attention.kv_heads, PAGE_SIZE, attention.head_size),
                dtype=getattr(torch, cache_type.label),
                device=device,
            )
            for group, attention in zip(self.groups, self.attentions, strict=True)
        ]
        self.scales = [
            layer.new_empty(layer.shape[:-1], dtype=torch.float32) if cache_type == CacheType.INT8 else None
            for layer in self.layers
        ]
        self.frequencies = {
            (each.rope, each.head_size): torch.from_numpy(each.rope.frequencies(each.head_size)).to(device)
            for each in set(self.attentions)
            if each.rope
        }

    def write(self, layer: int, pages: torch.Tensor, offsets: torch.Tensor, heads: torch.Tensor) -> None:
        """`heads` is float32 [tokens, 2, kv_heads, head_size]. Each token has a page, and an offset in it."""
        if (scales := self.scales[layer]) is not None:
            scale = (heads.abs().amax(-1) * INT8_STEP).clamp(min=LEAST_SCALE)
            scales[pages, :, :, offsets] = scale
            heads = (heads / scale[..., None]).round()
        elif self.cache_type == CacheType.FLOAT16:
            heads = heads.clamp(-FLOAT16_MAX, FLOAT16_MAX)
        self.layers[layer][pages, :, :, offsets] = heads.to(self.layers[layer].dtype)

    def read(self, layer: int, pages: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """The tokens' heads, in the form that `write` takes."""
        heads, scales = self.layers[layer][pages, :, :, offsets].float(), self.scales[layer]
        return heads if scales is None else heads * scales[pages, :, :, offsets][..., None]


def page_bytes(spec: ModelSpec, cache_type: CacheType) -> list[int]:
    """For each cache group."""
    return [
        sum(
            2 * layer.mixer.kv_heads * PAGE_SIZE * cache_type.head_bytes(layer.mixer.head_size)
            for layer in spec.layers
            if layer.mixer.window == window
        )
        for window in spec.windows
    ]
