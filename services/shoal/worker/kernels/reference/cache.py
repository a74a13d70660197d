"""The KV cache and the state slots as torch tensors. kernels/cache_types.py has the rules of rounding."""

import math
from collections.abc import Sequence

import torch

from shoal.common.page_hashes import PAGE_SIZE
from shoal.models.parameters import Shape
from shoal.models.spec import Attention, DeltaNet, ModelSpec
from shoal.worker.kernels.cache_types import FLOAT16_MAX, LEAST_SCALE, CacheType


class TorchCache:
    """Each layer's K and V, as [pages, 2, kv_heads, PAGE_SIZE, head_size], and what else attention needs.

    Latent attention has only K, so 1 in the place of that 2.
    `compute_dtype` is the type of the model's activations, which the cache's own type need not be.
    """

    def __init__(
        self,
        spec: ModelSpec,
        page_counts: Sequence[int],
        cache_type: CacheType,
        compute_dtype: torch.dtype,
        device: torch.device,
        state_count: int = 0,
    ) -> None:
        self.spec, self.cache_type, self.compute_dtype, self.device = spec, cache_type, compute_dtype, device
        self.attentions, self.recurrent = spec.attentions, spec.recurrent
        self.groups = {number: spec.cache_group(number) for number in self.attentions}
        self.layers: dict[int, torch.Tensor] = {}
        self.scales: dict[int, torch.Tensor | None] = {}
        for number, attention in self.attentions.items():
            if (source := attention.kv_from) is not None:
                self.layers[number], self.scales[number] = self.layers[source], self.scales[source]
                continue
            heads = page_counts[self.groups[number]], _kinds(attention), attention.kv_heads, PAGE_SIZE
            dtype = getattr(torch, cache_type.torch_name)
            self.layers[number] = torch.empty((*heads, attention.head_size), dtype=dtype, device=device)
            self.scales[number] = torch.empty(heads, device=device) if cache_type.has_scales else None
        self.frequencies = {
            (each.rope, each.rope_size): torch.from_numpy(each.rope.frequencies(each.rope_size)).to(device)
            for each in set(self.attentions.values())
            if each.rope
        }
        # A layer's parts of the state slots, each [slots, ...] in float32.
        self.histories, self.memories = (
            {number: torch.empty((state_count, *shape), device=device) for number, shape in shapes.items()}
            for shapes in (_history_shapes(spec), _memory_shapes(spec))
        )

    def write(self, layer: int, pages: torch.Tensor, offsets: torch.Tensor, heads: torch.Tensor) -> None:
        """`heads` is float32 [tokens, 2, kv_heads, head_size]. Each token has a page, and an offset in it."""
        if (scales := self.scales[layer]) is not None:
            scale = (heads.abs().amax(-1) * self.cache_type.step).clamp(min=LEAST_SCALE)
            scales[pages, :, :, offsets] = scale
            heads = heads / scale[..., None]
            is_fp8 = self.cache_type == CacheType.FP8
            heads = heads.to(torch.float8_e4m3fn).view(torch.uint8) if is_fp8 else heads.round()
        elif self.cache_type == CacheType.FLOAT16:
            heads = heads.clamp(-FLOAT16_MAX, FLOAT16_MAX)
        self.layers[layer][pages, :, :, offsets] = heads.to(self.layers[layer].dtype)

    def read(self, layer: int, pages: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """The tokens' heads, in the form that `write` takes."""
        stored, scales = self.layers[layer][pages, :, :, offsets], self.scales[layer]
        heads = (stored.view(torch.float8_e4m3fn) if self.cache_type == CacheType.FP8 else stored).float()
        return heads if scales is None else heads * scales[pages, :, :, offsets][..., None]


def page_bytes(spec: ModelSpec, cache_type: CacheType) -> list[int]:
    """For each cache group."""
    return [
        sum(
            _kinds(each) * each.kv_heads * PAGE_SIZE * cache_type.head_bytes(each.head_size)
            for each in spec.attentions.values()
            if each.window == window and each.has_cache
        )
        for window in spec.windows
    ]


def state_bytes(spec: ModelSpec) -> int:
    shapes = [*_history_shapes(spec).values(), *_memory_shapes(spec).values()]
    return sum(map(math.prod, shapes)) * torch.float32.itemsize


def _kinds(attention: Attention) -> int:
    """K and V, or the one key of latent attention."""
    return 1 if attention.latent else 2


def _history_shapes(spec: ModelSpec) -> dict[int, Shape]:
    return {at: (each.convolution_width - 1, each.channels) for at, each in spec.recurrent.items()}


def _memory_shapes(spec: ModelSpec) -> dict[int, Shape]:
    return {
        at: (each.value_heads, each.key_size, each.value_size)
        for at, each in spec.recurrent.items()
        if isinstance(each, DeltaNet)
    }
