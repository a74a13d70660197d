"""Chooses the type that a model computes in, and shares out the device's memory."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch

from shoal.models.spec import ModelConfig
from shoal.worker.kernels.interface import PAGE_SIZE
from shoal.worker.kernels.triton.devices import Device
from shoal.worker.kernels.triton.executor import PADDED_ROWS, Decoder, TritonExecutor
from shoal.worker.kernels.triton.layers import Equipment
from shoal.worker.kernels.triton.sampler import ROWS_AT_ONCE
from shoal.worker.kernels.triton.weights import DeviceStore, room_for

_LIBRARY_BYTES = 512 << 20  # for loaded kernels, graphs and cuBLAS's workspaces


class TritonBackend:
    overlaps = True

    def __init__(self, config: ModelConfig, device: Device, most_rows: int) -> None:
        self._config, self._device, self._most_rows = config, device, most_rows
        self.on_gpu = device.place.type != "cpu"
        # The interpreter's arithmetic in bfloat16 is wrong, and says nothing.
        usual = torch.bfloat16 if self.on_gpu else torch.float32
        self._dtype = {"float32": torch.float32, "float16": torch.float16}.get(config.dtype, usual)
        self.weight_itemsize = self._dtype.itemsize
        self._page_shape = (2, config.kv_heads, PAGE_SIZE, config.head_size)
        self.page_bytes = config.layers * math.prod(self._page_shape) * self._dtype.itemsize
        self.description = (
            f"triton ({device.place}, {device.name}, {str(self._dtype).removeprefix('torch.')})"
        )
        self._launches = 0

    def free_memory(self) -> int:
        """Less what the largest step needs beside the weights and the cache."""
        config, recorded = self._config, min(self._most_rows, PADDED_ROWS[-1])
        experts = (
            config.experts.chosen * (config.experts.mlp_size + config.hidden_size) if config.experts else 0
        )
        layer = 4 * config.hidden_size + 5 * config.heads * config.head_size + 3 * config.mlp_size + experts
        # Recorded steps have scratch memory of their own, and leave their logits in a second place.
        values = (self._most_rows + recorded) * (layer + config.vocab_size) + recorded * config.vocab_size
        edits = 2 * min(self._most_rows, ROWS_AT_ONCE) * config.vocab_size * torch.float32.itemsize
        return max(0, self._device.free_memory() - values * self._dtype.itemsize - edits - _LIBRARY_BYTES)

    def store(self) -> DeviceStore:
        return DeviceStore(self._device.place, self._dtype)

    def executor(self, model: Decoder, page_count: int) -> TritonExecutor:
        place, shape = self._device.place, (self._config.layers, page_count, *self._page_shape)
        cache_size = f"{page_count * self.page_bytes / 1e6:,.0f} MB"
        with room_for(f"a KV cache of {cache_size} and steps of {self._most_rows:,} tokens", place):
            cache = torch.empty(shape, dtype=self._dtype, device=place)
            equipment = Equipment(self._config, cache, self._device.generation, self._tick)
            return TritonExecutor(self._device, model, equipment, self._most_rows)

    def progress(self) -> object:
        return self._launches, self._device.progress()

    def _tick(self) -> None:
        self._launches += 1

    def trim(self) -> None:
        self._device.trim()

    def named_ranges(self) -> AbstractContextManager[None]:
        return nullcontext()  # CUDA reports each kernel by name, those in graphs too.
