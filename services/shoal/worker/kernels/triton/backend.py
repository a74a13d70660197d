"""Chooses the type that a model computes in, and shares out the device's memory."""

import logging
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from shoal.common.errors import SetupError
from shoal.models.spec import ModelSpec
from shoal.worker.kernels.adapters import AdapterRoom
from shoal.worker.kernels.cache_types import CacheType
from shoal.worker.kernels.reference.cache import TorchCache, page_bytes, state_bytes
from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton.adapters.matrix_slots import DeviceMatrixSlots
from shoal.worker.kernels.triton.adapters.stack_slots import DeviceStackSlots
from shoal.worker.kernels.triton.devices import Cuda, KernelDevice
from shoal.worker.kernels.triton.executor import TorchModel, TritonExecutor
from shoal.worker.kernels.triton.operations import KernelState
from shoal.worker.kernels.triton.options import KernelOptions
from shoal.worker.kernels.triton.products.tuning import Tuner
from shoal.worker.kernels.triton.progress import Progress
from shoal.worker.kernels.triton.scratch import Scratch, plan_adapter_scratch, plan_scratch
from shoal.worker.kernels.triton.weights import DeviceStore, room_for

log = logging.getLogger(__name__)

# A draft model and its target each have a back end, and share torch's allocator. Emptying the allocator for
# one of them also frees the memory that was set aside for the other's steps, so each must know the other.
_OPEN_BACKENDS: "weakref.WeakSet[TritonBackend]" = weakref.WeakSet()


class TritonBackend:
    overlaps = True

    def __init__(
        self,
        spec: ModelSpec,
        device: KernelDevice,
        most_rows: int,
        options: KernelOptions,
        cache_type: CacheType | None = None,
        ranks: int = 1,
    ) -> None:
        self._spec, self._device, self._most_rows, self._options = spec, device, most_rows, options
        self._tuner = Tuner(device.name, device.time) if options.tuned and isinstance(device, Cuda) else None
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
        self._cache_type = own if cache_type is None else cache_type
        self.page_bytes: Sequence[int] = page_bytes(spec, self._cache_type)
        self.state_bytes = state_bytes(spec)
        remarks = self._cache_type.remark(own) + options.remark
        self.description = f"triton ({device.place}, {device.name}, {own.label}{remarks})"
        self._progress = Progress(device.place)
        self._scratch = plan_scratch(
            spec, most_rows, self._dtype.itemsize, options.graphs, ranks, device.programs
        )
        self._step_bytes = self._scratch.step  # with what the live executor's adapters add
        self._live_executor: Callable[[], TritonExecutor | None] = lambda: None
        _OPEN_BACKENDS.add(self)

    def compile(self) -> None:
        """Triton compiles each kernel for the model's shapes, as an executor first runs it."""

    def free_memory(self) -> int:
        """Less what the largest step needs beside the weights and the cache, and any other model's steps."""
        return max(0, self._device.free_memory() - sum(self._scratch) - self._step_bytes_of_other_models())

    def adapter_bytes(self, room: AdapterRoom[Any]) -> int:
        """The slots, and what steps and graphs need for them. Only the matrices' sizes are read."""
        return sum(self._adapter_scratch(room))

    def store(self) -> DeviceStore:
        return DeviceStore(self._device.place, self._dtype)

    def executor(
        self,
        model: TorchModel,
        page_counts: Sequence[int],
        state_count: int = 0,
        adapters: AdapterRoom[Linear] | None = None,
    ) -> TritonExecutor:
        place, size = (
            self._device.place,
            np.dot(page_counts, self.page_bytes) + state_count * self.state_bytes,
        )
        more = self._adapter_scratch(adapters)
        slots = f", --adapter-slots of {more.kept / 1e6:,.0f} MB" if more.kept else ""
        what = f"a KV cache of {size / 1e6:,.0f} MB{slots} and steps of {self._most_rows:,} tokens"
        with room_for(what, place):
            cache = TorchCache(self._spec, page_counts, self._cache_type, self._dtype, place, state_count)
            held = (
                DeviceMatrixSlots(adapters, self._device, self._dtype)
                if adapters and adapters.slots
                else None
            )
            stacks = DeviceStackSlots(adapters, self._device, self._dtype) if adapters and held else None
            state = KernelState(cache, self._device, self._options, self._progress, self._tuner, held, stacks)
            self._device.graph_pool_bytes = self._scratch.graphs + more.graphs
            executor = TritonExecutor(self._device, model, state, self._most_rows)
        self._live_executor, self._step_bytes = weakref.ref(executor), self._scratch.step + more.step
        return executor

    def progress(self) -> object:
        return self._progress.value(), self._device.progress()

    def trim(self) -> None:
        """An executor keeps the memory of its largest step, so that no step has to ask CUDA for any."""
        self._device.trim()
        if self._live_executor():
            try:
                self._device.set_aside(self._step_bytes + self._step_bytes_of_other_models())
            except torch.OutOfMemoryError:
                log.warning(
                    "%s has less memory left than was planned, so a large step may run out of it;"
                    " lower --kv-cache-tokens or --max-step-tokens",
                    self._device.place,
                )

    def named_ranges(self) -> AbstractContextManager[None]:
        return nullcontext()  # CUDA reports each kernel by name, those in graphs too.

    def _step_bytes_of_other_models(self) -> int:
        return sum(
            other._step_bytes
            for other in _OPEN_BACKENDS
            if other is not self and other._device.place == self._device.place and other._live_executor()
        )

    def _adapter_scratch(self, room: AdapterRoom[Any] | None) -> Scratch:
        graphs = self._options.graphs
        return plan_adapter_scratch(self._spec, room, self._most_rows, self._dtype.itemsize, graphs)
