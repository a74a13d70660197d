"""Rank 0's device. To the runner, it stands for all the ranks' devices."""

import atexit
import tempfile
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from shoal.checkpoint.lora_factors import LoraAdapter
from shoal.checkpoint.weights import WeightSource
from shoal.common.errors import SetupError
from shoal.models.spec import ModelSpec
from shoal.worker.engine.step import Draw, Drawn, Step
from shoal.worker.kernels.drawn_tokens import fill_drawn_tokens
from shoal.worker.parallel.ranks import Ranks
from shoal.worker.parallel.shard import Shard

T = TypeVar("T")


class Leader(Shard):
    """Only the leader samples. The other ranks are given its tokens, so they cannot disagree."""

    def __init__(self, whole: ModelSpec, ranks: Ranks) -> None:
        self._ranks = ranks
        self._drawn: Sequence[int] = ()  # the last step's tokens, if the back end draws on the host
        self._unshared_draws = 0  # If it draws on its device: how many tokens the other ranks lack.
        ranks.steps.ask(partial(super().__init__, whole, 0, ranks.rank_settings[0]), Shard, whole)
        if len(set(names := self._ask(Shard.backend_name))) > 1:  # Their rows' types would differ.
            raise SetupError(f"the ranks' GPUs need different back ends ({', '.join(names)}); set --backend")
        self.description = f"{len(ranks.rank_settings)} ranks of {self.description}"
        with tempfile.NamedTemporaryFile() as counts:
            np.zeros(len(ranks.rank_settings), np.int64).tofile(counts.name)
            self._ask(Shard.share_progress, Path(counts.name))
        atexit.register(self._drop_graphs)

    def free_memory(self) -> int:
        """For each rank."""
        return min(self._ask(Shard.free_memory)) if self.on_gpu else super().free_memory()

    def fingerprint(self, weights: WeightSource) -> str:
        digests = self._ranks.checks.ask(partial(self.digests, weights), Shard.digests, weights)
        return weights.fingerprint(ChainMap(*digests))

    def read(self, weights: WeightSource) -> str:
        self._ask(Shard.read_slices, weights)
        return self.fingerprint(weights)

    def start(self, page_counts: Sequence[int], state_count: int = 0) -> None:
        # A rank that fails in `start` ends the worker, since the others may be waiting in a collective.
        self._ask(Shard.try_cache, page_counts, state_count)
        self._run_on_all(Shard.start, page_counts, state_count)

    def fill_slot(self, slot: int, adapter: LoraAdapter) -> None:
        self._ask(Shard.fill_slot, slot, adapter)

    def release(self) -> None:
        self._drawn, self._unshared_draws = (), 0
        self._ask(Shard.release)

    def trim(self) -> None:
        self._ask(Shard.trim)

    def forward(self, step: Step) -> None:
        """Where the back end overlaps, every rank launches this step while the last one still runs."""
        self._running_executor()  # Raises if no weights are loaded, before the other ranks are told.
        if not self.overlaps:
            step = replace(step, tokens=fill_drawn_tokens(step.tokens, self._drawn))
        elif self._unshared_draws and step.tokens.min() < 0:
            self._run_on_all(Shard.share_drawn, self._unshared_draws)
            self._unshared_draws = 0
        self._run_on_all(Shard.forward, step)

    def sample(self, draws: Sequence[Draw]) -> Callable[[], Drawn]:
        wait = super().sample(draws)
        if self.overlaps:
            self._unshared_draws = len(draws)
        else:
            self._drawn = wait().tokens
        return wait

    @contextmanager
    def profile(self, path: Path) -> Iterator[list[Path]]:
        try:
            yield self._ask(Shard.start_profile, path)
        finally:
            self._ask(Shard.stop_profile)

    def _drop_graphs(self) -> None:
        """As Python exits, torch closes NCCL, which waits until no CUDA graph of its collectives is left."""
        self._executor = None

    def _ask(self, method: Callable[..., T], *arguments: object) -> list[T]:
        return self._ranks.steps.ask(partial(method, self, *arguments), method, *arguments)

    def _run_on_all(self, method: Callable[..., None], *arguments: object) -> None:
        with self._ranks.together():
            self._ranks.steps.tell(method, *arguments)
            method(self, *arguments)
