"""Chooses the type that a model computes in, and shares out the device's memory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from shoal.common.errors import SetupError
from shoal.models.spec import ModelSpec
from shoal.worker.kernels.cache_types import CacheType
from shoal.worker.kernels.reference.cache import TorchCache, page_bytes, state_bytes
from shoal.worker.kernels.reference.weights import DECODING_BYTES
from shoal.worker.kernels.triton.attention_merge import partial_bytes
from shoal.worker.kernels.triton.devices import KernelDevice
from shoal.worker.kernels.triton.executor import TorchModel, TritonExecutor
from shoal.worker.kernels.triton.operations import KernelState
from shoal.worker.kernels.triton.options import KernelOptions
from shoal.worker.kernels.triton.recordings import list_recordings
from shoal.worker.kernels.triton.sampler import ROWS_AT_ONCE
from shoal.worker.kernels.triton.scratch import values_per_row
from shoal.worker.kernels.triton.weights import DeviceStore, room_for

_LIBRARY_BYTES = 512 << 20  # for loaded kernels, graphs and cuBLAS's workspaces


class TritonBackend:
    overlaps = True

    def __init__(
        self,
        spec: ModelSpec,
        device: KernelDevice,
        most_rows: int,
        options: KernelOptions,
        cache_type: CacheType | None = None,
    ) -> None:
        self._spec, self._device, self._most_rows, self._options = spec, device, most_rows, options
        self.on_gpu = device.place.type != "cpu"
        if options.dtype == "bfloat16" and not device.has_bfloat16:
            raise SetupError(
                "--dtype bfloat16: Triton's interpreter computes it wrongly; use float16 or float32"
            )
        usual = torch.bfloat16 if self.on_gpu or options.dtype == "bfloat16" else torch.float32
        self._dtype = {"float32": torch.float32, "float16": torch.float16}.get(
            options.dtype or spec.dtype, usual
        )
        self.weight_itemsize: int | None = self._dtype.itemsize
        own = CacheType.named(str(self._dtype).removeprefix("torch."))
        if cache_type == CacheType.FP8:
            raise SetupError("--kv-cache-dtype fp8: the triton back end cannot read it; use int8")
        self._cache_type = own if cache_type is None else cache_type
        self.page_bytes: Sequence[int] = page_bytes(spec, self._cache_type)
        self.state_bytes = state_bytes(spec)
        remarks = self._cache_type.remark(own) + options.remark
        self.description = f"triton ({device.place}, {device.name}, {own.label}{remarks})"
        self._launches = 0

    def compile(self) -> None:
        """Triton compiles each kernel for the model's shapes, as an executor first runs it."""

    def free_memory(self) -> int:
        """Less what the largest step needs beside the weights and the cache."""
        spec, recorded = self._spec, list_recordings(self._most_rows)[-1].rows
        layer = values_per_row(spec)
        # Recorded steps have scratch memory of their own, and leave their logits in a second place.
        values = (self._most_rows + recorded) * (layer + spec.vocab_size) + recorded * spec.vocab_size
        edits = 2 * min(self._most_rows, ROWS_AT_ONCE) * spec.vocab_size * torch.float32.itemsize
        # Any update may bring quantized weights. Recorded steps decode those in memory of their own.
        reserved = _LIBRARY_BYTES + partial_bytes(self._device.programs) + 2 * DECODING_BYTES * self.on_gpu
        return max(0, self._device.free_memory() - values * self._dtype.itemsize - edits - reserved)

    def store(self) -> DeviceStore:
        return DeviceStore(self._device.place, self._dtype)

    def executor(self, model: TorchModel, page_counts: Sequence[int], state_count: int = 0) -> TritonExecutor:
        place, size = (
            self._device.place,
            np.dot(page_counts, self.page_bytes) + state_count * self.state_bytes,
        )
        with room_for(f"a KV cache of {size / 1e6:,.0f} MB and steps of {self._most_rows:,} tokens", place):
            cache = TorchCache(self._spec, page_counts, self._cache_type, self._dtype, place, state_count)
            state = KernelState(cache, self._device, self._options, self._tick)
            return TritonExecutor(self._device, model, state, self._most_rows)

    def progress(self) -> object:
        return self._launches, self._device.progress()

    def _tick(self) -> None:
        self._launches += 1

    def trim(self) -> None:
        self._device.trim()

    def named_ranges(self) -> AbstractContextManager[None]:
        return nullcontext()  # CUDA reports each kernel by name, those in graphs too.
