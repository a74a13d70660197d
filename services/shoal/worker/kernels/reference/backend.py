"""Runs a model on any torch device, one operation at a time."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shoal.common.errors import SetupError
from shoal.models.spec import ModelSpec
from shoal.process.heap import trim_heap
from shoal.worker.engine.step import Draw, Drawn, Step
from shoal.worker.host.card_memory import free_card_memory
from shoal.worker.host.free_memory import free_host_memory
from shoal.worker.kernels.adapters import AdapterRoom, AdapterUpdates, StackUpdates
from shoal.worker.kernels.backend import ForwardPass
from shoal.worker.kernels.cache_types import CacheType
from shoal.worker.kernels.drawn_tokens import fill_drawn_tokens
from shoal.worker.kernels.page_tables import HostPageTables
from shoal.worker.kernels.reference.adapters import TorchAdapters
from shoal.worker.kernels.reference.cache import TorchCache, page_bytes, state_bytes
from shoal.worker.kernels.reference.operations import ReferenceOperations
from shoal.worker.kernels.reference.sampler import confidence, sample_row
from shoal.worker.kernels.reference.weights import Linear, TorchStore


class ReferenceExecutor:
    def __init__(
        self,
        model: ForwardPass[Linear, torch.Tensor],
        cache: TorchCache,
        tick: Callable[[], None],
        adapters: TorchAdapters | None,
    ) -> None:
        self._model, self._cache, self._tick, self._adapters = model, cache, tick, adapters
        self._page_tables = HostPageTables(len(cache.spec.windows))
        self._logits = torch.empty(0)
        self._drawn: list[int] = []

    def forward(self, step: Step) -> None:
        step = replace(step, tokens=fill_drawn_tokens(step.tokens, self._drawn))
        tables = self._page_tables.update(step)
        operations = ReferenceOperations(self._cache, step, tables, self._tick, self._adapters)
        self._logits = self._model.forward(operations)

    def sample(self, draws: Sequence[Draw]) -> Callable[[], Drawn]:
        self._drawn, scores, confidences = [], {}, []
        for row, (logits, draw) in enumerate(zip(self._logits, draws, strict=True)):
            self._tick()
            token, score = sample_row(logits, draw)
            self._drawn.append(token)
            confidences.append(confidence(logits, draw.sampling, token) if draw.wants_confidence else 0.0)
            if score:
                scores[row] = score
        drawn = Drawn(list(self._drawn), scores, tuple(confidences))
        return lambda: drawn

    def logits(self) -> NDArray[np.float32]:
        return self._logits.cpu().numpy()

    def load_adapter(self, slot: int, updates: AdapterUpdates, stacked: StackUpdates = ()) -> None:
        assert self._adapters
        self._adapters.load(slot, updates, stacked)


class ReferenceBackend:
    overlaps = False
    weight_itemsize: int | None = None

    def __init__(
        self, spec: ModelSpec, device: str, threads: int, cache_type: CacheType | None = None
    ) -> None:
        self._spec, self._device = spec, torch.device(device)
        self._cache_type = CacheType.FLOAT32 if cache_type is None else cache_type
        self.page_bytes: Sequence[int] = page_bytes(spec, self._cache_type)
        self.state_bytes = state_bytes(spec)
        self.on_gpu = self._device.type == "cuda"
        self._operations = 0
        torch.set_num_threads(threads)
        detail = torch.cuda.get_device_name(self._device) if self.on_gpu else f"threads: {threads}"
        self.description = f"reference ({device}, {detail}{self._cache_type.remark(CacheType.FLOAT32)})"

    def compile(self) -> None:
        """torch's kernels are compiled already."""

    def free_memory(self) -> int:
        if not self.on_gpu:
            return free_host_memory()
        steps = torch.cuda.mem_get_info(self._device)[1] // 8  # for a step's float32 tensors
        return max(0, free_card_memory(str(self._device)) - steps)

    def adapter_bytes(self, room: AdapterRoom[Any]) -> int:
        """A slot takes memory only once it is filled, but a GPU's KV cache would leave it none."""
        per_rank = sum(each.most_updates * each.inputs + each.outputs for each in room.matrices)
        stacked = sum(
            each.members * each.most_rank * (each.inputs + each.outputs + 1) for each in room.stacks
        )
        return room.slots * (room.most_rank * per_rank + stacked) * torch.float32.itemsize * self.on_gpu

    def store(self) -> TorchStore:
        return TorchStore(self._device)

    def executor(
        self,
        model: ForwardPass[Linear, torch.Tensor],
        page_counts: Sequence[int],
        state_count: int = 0,
        adapters: AdapterRoom[Linear] | None = None,
    ) -> ReferenceExecutor:
        try:
            cache = TorchCache(
                self._spec, page_counts, self._cache_type, torch.float32, self._device, state_count
            )
        except RuntimeError:  # Another process took the memory after it was measured.
            size = np.dot(page_counts, self.page_bytes) + state_count * self.state_bytes
            raise SetupError(f"{self._device} has no room for a KV cache of {size / 1e6:,.0f} MB") from None
        return ReferenceExecutor(
            model, cache, self._tick, TorchAdapters(adapters, self._device) if adapters else None
        )

    def progress(self) -> int:
        return self._operations

    def _tick(self) -> None:
        self._operations += 1

    def trim(self) -> None:
        trim_heap()
        if self.on_gpu:
            torch.cuda.empty_cache()

    def named_ranges(self) -> AbstractContextManager[None]:
        return nullcontext()  # torch names its own operations.
