"""One rank's device."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from shoal.runtime.settings import WorkerSettings
from shoal.worker.device import Device
from shoal.worker.engine.step import Step
from shoal.worker.models.config import ModelConfig
from shoal.worker.models.decoder import Decoder
from shoal.worker.models.weights import Weights
from shoal.worker.parallel.collectives import JoinedModel
from shoal.worker.parallel.slices import Share, Slices


class Shard(Device):
    """`start` and `forward` may wait until every other rank makes the same call."""

    def __init__(self, whole: ModelConfig, rank: int, settings: WorkerSettings) -> None:
        self._share = Share(whole, rank, settings.tensor_parallel)
        self._recording = ExitStack()
        super().__init__(self._share.config, settings)

    def backend_name(self) -> str:
        return self._backend.description.split()[0]

    def read_slices(self, weights: Weights) -> None:
        decoder = Decoder(self._config, Slices(weights, self._share), self._backend.store())
        self._model = JoinedModel(decoder, self._share)

    def digests(self, weights: Weights) -> dict[str, bytes]:
        return weights.digests(self._share.rank, self._share.ranks)

    def forward(self, step: Step) -> None:
        super().forward(replace(step, tokens=self._share.table_rows(step.tokens)))

    def start_profile(self, path: Path) -> Path:
        own = path.with_suffix(f".rank{self._share.rank}{path.suffix}")
        self._recording.enter_context(Device.profile(self, own))
        return own

    def stop_profile(self) -> None:
        self._recording.close()
