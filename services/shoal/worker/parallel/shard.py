"""One rank's device."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from shoal.checkpoint.progress import ReadProgress
from shoal.checkpoint.weights import Weights
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.models.spec import ModelConfig
from shoal.worker.engine.step import Step
from shoal.worker.parallel.collectives import JoinedModel
from shoal.worker.parallel.slices import Share, Slices
from shoal.worker.runner.decoder import Decoder
from shoal.worker.runner.device import Device
from shoal.worker.runner.out_of_memory import out_of_memory_refused


class Shard(Device):
    """`start` and `forward` may wait until every other rank makes the same call."""

    def __init__(self, whole: ModelConfig, rank: int, settings: WorkerSettings) -> None:
        self._share = Share(whole, rank, settings.tensor_parallel)
        self._place, self._recording = settings.device, ExitStack()
        super().__init__(self._share.config, settings)

    def backend_name(self) -> str:
        return self._backend.description.split()[0]

    def share_progress(self, file: Path) -> None:
        """Every rank counts in one mapped file, so rank 0 sees the others read while it waits for them."""
        self.reading = ReadProgress(np.memmap(file, np.int64, "r+"), self._share.rank)

    def read_slices(self, weights: Weights) -> None:
        weights.progress = self.reading  # Another rank's `weights` is a copy of rank 0's.
        share = replace(self._share, whole=weights.config)
        with out_of_memory_refused():
            decoder = Decoder(share.config, Slices(weights, share), self._backend.store())
        self._model = JoinedModel(decoder, share)

    def digests(self, weights: Weights) -> dict[str, bytes]:
        weights.progress = self.reading
        with out_of_memory_refused():
            return weights.digests(self._share.rank, self._share.ranks)

    def try_cache(self, page_count: int) -> None:
        """Takes the cache's memory and gives it back to torch, which keeps a GPU's for `start`."""
        size = page_count * self.page_bytes
        try:
            torch.empty(size, dtype=torch.uint8, device=self._place)
        except RuntimeError:
            raise SetupError(f"{self._place} has no room for a KV cache of {size / 1e6:,.0f} MB") from None

    def forward(self, step: Step) -> None:
        super().forward(replace(step, tokens=self._share.table_rows(step.tokens)))

    def start_profile(self, path: Path) -> Path:
        own = path.with_suffix(f".rank{self._share.rank}{path.suffix}")
        self._recording.enter_context(Device.profile(self, own))
        return own

    def stop_profile(self) -> None:
        self._recording.close()
