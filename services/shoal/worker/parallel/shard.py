"""One rank's device."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import distributed

from shoal.checkpoint.lora_factors import LoraAdapter
from shoal.checkpoint.progress import ReadProgress
from shoal.checkpoint.weights import WeightSizes, WeightSource
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.models.spec import ModelSpec
from shoal.worker.engine.step import Step
from shoal.worker.parallel.sharding import AdapterCutter, RankShare, ShardReader
from shoal.worker.runner.decoder import Decoder
from shoal.worker.runner.device import Device, GraphExecutor
from shoal.worker.runner.out_of_memory import out_of_memory_refused


class Shard(Device):
    """`start`, `share_drawn` and `forward` may wait until every other rank makes the same call."""

    def __init__(self, whole: ModelSpec, rank: int, settings: WorkerSettings) -> None:
        self._share = RankShare(whole, rank, settings.tensor_parallel)
        self._place, self._profiling = settings.device, ExitStack()
        super().__init__(self._share.spec, settings)
        every_token = np.arange(whole.vocab_size, dtype=np.int32)
        self._table_rows = torch.from_numpy(self._share.table_rows(every_token)).to(self._place)

    def free_memory(self) -> int:
        """A rank has a GPU to itself, or an equal share of the host."""
        free = super().free_memory()
        return free if self.on_gpu else free // self._share.ranks

    def weight_bytes(self, weights: WeightSizes) -> int:
        return int(super().weight_bytes(weights) * replace(self._share, whole=weights.spec).fraction)

    def backend_name(self) -> str:
        return self._backend.description.split()[0]

    def share_progress(self, file: Path) -> None:
        """Every rank counts in one mapped file, so rank 0 sees the others read while it waits for them."""
        self.reading = ReadProgress(np.memmap(file, np.int64, "r+"), self._share.rank)

    def read_slices(self, weights: WeightSource) -> None:
        weights.progress = self.reading  # Another rank's `weights` is a copy of rank 0's.
        share = replace(self._share, whole=weights.spec)
        with out_of_memory_refused():
            reader, store = ShardReader(weights, share), self._backend.store()
            self._model = Decoder(share.spec, reader, store, sharded=True, quantize=self._quantize)

    def digests(self, weights: WeightSource) -> dict[str, bytes]:
        weights.progress = self.reading
        with out_of_memory_refused():
            return weights.digests(self._share.rank, self._share.ranks)

    def try_cache(self, page_counts: Sequence[int], state_count: int) -> None:
        """Takes the cache's memory and gives it back to torch, which keeps a GPU's for `start`."""
        size = int(np.dot(page_counts, self.page_bytes)) + state_count * self.state_bytes
        try:
            torch.empty(size + self.adapter_bytes, dtype=torch.uint8, device=self._place)
        except RuntimeError:
            raise SetupError(f"{self._place} has no room for a KV cache of {size / 1e6:,.0f} MB") from None

    def fill_slot(self, slot: int, adapter: LoraAdapter) -> None:
        super().fill_slot(slot, self._adapter_cutter.own_part(adapter))

    def share_drawn(self, count: int) -> None:
        """Queues a broadcast of rank 0's `count` drawn tokens, from device to device. No host reads them."""

        def shared(drawn: torch.Tensor) -> torch.Tensor:
            # A failed draw is negative, and feeds token 0 as it does on one device.
            tokens = drawn.new_empty(count) if self._share.rank else drawn.clamp(min=0).contiguous()
            distributed.broadcast(tokens, 0)
            return self._table_rows.index_select(0, tokens)

        executor = self._running_executor()
        assert isinstance(executor, GraphExecutor)
        executor.replace_drawn(shared)

    def forward(self, step: Step) -> None:
        tokens = np.where(step.tokens < 0, step.tokens, self._share.table_rows(step.tokens))
        super().forward(replace(step, tokens=tokens))

    def start_profile(self, path: Path) -> Path:
        own = path.with_suffix(f".rank{self._share.rank}{path.suffix}")
        self._profiling.enter_context(Device.profile(self, own))
        return own

    def stop_profile(self) -> None:
        self._profiling.close()

    @cached_property
    def _adapter_cutter(self) -> AdapterCutter:
        return AdapterCutter(self._share)

    def _held_spec(self, spec: ModelSpec) -> ModelSpec:
        return self._share.held
