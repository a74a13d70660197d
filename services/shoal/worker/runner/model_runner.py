"""The engine's Runner: a model with its limits, the size of its cache, and the replacement of its weights."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from shoal.checkpoint.lora_factors import LoraAdapter
from shoal.checkpoint.model_card import PoolingCard, pooling_card
from shoal.checkpoint.model_config import describe_difference, read_config_and_spec
from shoal.checkpoint.model_files import open_model
from shoal.checkpoint.peft.adapter import read_lora
from shoal.checkpoint.progress import ReadProgress
from shoal.checkpoint.tensors import Tensor
from shoal.checkpoint.weights import Checkpoint, RandomWeights, WeightSource
from shoal.common.errors import SetupError
from shoal.common.fingerprints import is_known_as
from shoal.common.page_hashes import PAGE_SIZE, page_size_for
from shoal.common.settings import WorkerSettings
from shoal.models.adaptable import AdaptableLayers
from shoal.models.spec import ModelSpec
from shoal.worker.engine.kv_cache import capacity_tokens
from shoal.worker.engine.step import Draw, Drawn, Sampling, Scoring, Step
from shoal.worker.engine.step_times import StepTimes
from shoal.worker.runner.backends import with_cache_type
from shoal.worker.runner.device import Device
from shoal.worker.runner.limits import (
    cache_groups,
    most_step_tokens,
    served_spec,
    step_limits,
    with_cache_size,
)
from shoal.worker.runner.memory_plan import MemoryPlan
from shoal.worker.runner.out_of_memory import out_of_memory_refused
from shoal.worker.runner.step_timing import RUN_ROWS, idle_step, time_cpu_steps, time_steps

log = logging.getLogger(__name__)


class ModelRunner:
    """Ready to serve once constructed. `check`, `verify` and `progress` may be called from a second thread.

    `fingerprint` is that of the weights in memory, and None while there are none. A runner that starts
    `released` only hashes its checkpoint. Its first `load` sizes the cache, from the memory free by then.
    With `cache_share`, the cache takes that share of the free memory, and leaves the rest to another model.
    """

    page_size = PAGE_SIZE  # With larger blocks, an engine's page is several of the kernels'.

    def __init__(
        self,
        folder: Path,
        settings: WorkerSettings,
        open_device: Callable[[ModelSpec, WorkerSettings], Device] = Device,
        released: bool = False,
        cache_share: float | None = None,
    ) -> None:
        self._spec, self._pooling_card = _describe(folder, settings)
        self._settings, self._cache_share = settings, cache_share
        self.page_size = page_size_for(self._spec.block_size)
        self._parts = self.page_size // PAGE_SIZE
        self.vocab_size = self._spec.vocab_size
        self.pooling = self._spec.pooling.mode if self._spec.pooling else None
        self.feeds_whole_sequences = self._spec.feeds_whole_sequences
        served = served_spec(self._spec, settings)
        self.context_length, self.cache_groups = served.context_length, cache_groups(served)
        weights = self._open(folder, ReadProgress())  # First, since a device takes long to open.
        # The start-up weights decide the cache's type for good, since its size is planned only once.
        self._device = device = open_device(served, with_cache_type(served, settings, weights.is_quantized))
        device.compile()
        self._settings = with_cache_size(served, settings, device.on_gpu)
        self.description, self.overlaps = device.description, device.overlaps
        self.adapter_slots = device.adapter_slots
        self.state_bytes = device.state_bytes  # of one slot; 0 for a model without recurrent layers
        self.state_count = 0  # Like the cache's pages, the slots are counted at the first load.
        self.max_running, self.max_step_tokens = step_limits(self._spec, settings, device.on_gpu)
        self.most_step_tokens = most_step_tokens(served, settings, device.on_gpu)  # for Configure
        self.cheap_rows = 128 if device.on_gpu else 8
        self.step_times, self._timed_format = StepTimes.linear(self.cheap_rows), ""  # until they are measured
        self.fingerprint: str | None = None
        self.weight_format, self.weight_bytes = "", 0  # of the weights in memory
        self._memory: MemoryPlan | None = None
        self._last_hashed: tuple[object, str] | None = None  # a stamp, and its weights' fingerprint
        with out_of_memory_refused():
            if released:
                self.first_fingerprint = self._hash(weights)
            else:
                memory = self._plan_memory(weights)
                self.fingerprint = self.first_fingerprint = device.read(weights)
                self._start(memory, weights)

    @property
    def cache_tokens(self) -> int:
        return capacity_tokens(self.cache_groups)

    def forward(self, step: Step) -> None:
        if len(step.token_types) and self._spec.token_types < 2:  # Such a model has one type for both texts.
            step = replace(step, token_types=step.token_types[:0])
        self._device.forward(self._in_kernel_pages(step))

    def sample(self, draws: Sequence[Draw]) -> Callable[[], Drawn]:
        return self._device.sample(draws)

    def progress(self) -> object:
        """Keeps changing while a pass, a check or a load gets anywhere, and stays equal when it is stuck."""
        return self._device.progress()

    def steps_by_launch(self) -> dict[str, int]:
        return self._device.steps_by_launch()

    def logits(self) -> Tensor:
        """A copy of the last pass's: [logit rows, vocabulary], or a vector for each if the model pools."""
        return self._device.logits()

    def check(self, folder: Path) -> str:
        """The fingerprint of a checkpoint that `load` would accept. It reads every tensor."""
        with out_of_memory_refused():
            return self._hash(self._open_update(folder))

    def verify(self, folder: Path, fingerprint: str) -> None:
        """Refuses what `load` would refuse at once. It hashes only if files changed since the last check."""
        with out_of_memory_refused():
            self._verify(folder, self._open_update(folder), fingerprint)

    def load(self, folder: Path, fingerprint: str) -> None:
        """Swaps the weights and empties the KV cache. The old weights are freed first, as both may not fit.

        So everything that can be checked is checked while the old weights still work. After a failure,
        `self.fingerprint` says whether they still do.
        """
        with out_of_memory_refused():
            weights = self._open_update(folder)
            # Files that are known to be wrong are not read again, however often the scheduler asks.
            if self.fingerprint is not None or self._known_fingerprint(weights):
                self._verify(folder, weights, fingerprint)
        self.release()
        try:
            with out_of_memory_refused():
                memory = self._memory or self._plan_memory(weights)
                memory.reserve(self._device.weight_bytes(weights))
                found = self._device.read(weights)
                self._last_hashed = weights.stamp, found
                _require_same(folder, found, fingerprint)
                self._start(memory, weights)
        except SetupError as error:
            reason = str(error)  # Not the error itself: its traceback holds all the tensors read so far.
        except Exception as error:
            log.exception("a load failed")
            reason = f"internal error: {error!r}"
        else:
            self.fingerprint = found
            return
        self.release()
        raise SetupError(reason)

    def release(self) -> None:
        self.fingerprint, self.weight_format, self.weight_bytes = None, "", 0
        self._device.release()

    def open_adapter(self, folder: Path) -> LoraAdapter:
        """Reads an adapter that `load_adapter` will accept. It needs no weights, and any thread may ask."""
        if self.pooling:
            raise SetupError(
                "adapters are not supported on an embedder or a reranker; merge it into the model"
            )
        if not self.adapter_slots:
            raise SetupError("this worker has no slots for adapters; start it with --adapter-slots N")
        with out_of_memory_refused():
            return read_lora(folder, self._adaptable_layers, self._device.adapter_ranks)

    def load_adapter(self, slot: int, adapter: LoraAdapter) -> None:
        """Replaces what the slot held. After `load` or `release`, every slot is empty."""
        self._device.fill_slot(slot, adapter)

    def profile(self, path: Path) -> AbstractContextManager[list[Path]]:
        """Writes Chrome traces of the calls made inside, one for each device. Gives their paths."""
        return self._device.profile(path)

    @cached_property
    def _adaptable_layers(self) -> AdaptableLayers:
        return AdaptableLayers(self._spec)

    def _in_kernel_pages(self, step: Step) -> Step:
        if self._parts == 1:
            return step
        changes = np.repeat(step.page_tables.changes, self._parts, axis=0)
        changes[:, 2:] = changes[:, 2:] * self._parts + np.arange(len(changes))[:, None] % self._parts
        return replace(step, page_tables=step.page_tables._replace(changes=changes))

    def _open_update(self, folder: Path) -> WeightSource:
        weights = self._open(folder, self._device.reading)
        if self._memory:
            self._memory.require_room_once_empty(
                self._device.weight_bytes(weights), self.fingerprint is not None
            )
        return weights

    def _plan_memory(self, weights: WeightSource) -> MemoryPlan:
        size = self._device.weight_bytes(weights)
        limits = self.max_running, self.max_step_tokens
        return MemoryPlan(self._device, self._settings, self.cache_groups, size, *limits, self._cache_share)

    def _verify(self, folder: Path, weights: WeightSource, fingerprint: str) -> None:
        _require_same(folder, self._known_fingerprint(weights) or self._hash(weights), fingerprint)

    def _known_fingerprint(self, weights: WeightSource) -> str | None:
        stamp, found = self._last_hashed or (None, None)
        return found if stamp == weights.stamp else None

    def _hash(self, weights: WeightSource) -> str:
        """The result is kept, so that a load need not read the files twice after their check."""
        found = self._device.fingerprint(weights)
        self._last_hashed = weights.stamp, found
        return found

    def _open(self, folder: Path, progress: ReadProgress) -> WeightSource:
        spec, card = _describe(folder, self._settings)
        difference = describe_difference(spec, self._spec)
        if difference := difference or describe_difference(card, self._pooling_card, "pooling"):
            raise SetupError(f"{folder} is another model: its config has {difference}")
        if self._settings.random_weights:
            return RandomWeights(spec, progress)
        return Checkpoint(folder, spec, progress)

    def _start(self, memory: MemoryPlan, weights: WeightSource) -> None:
        memory.settle()
        self._device.start([group.page_count * self._parts for group in memory.groups], memory.state_count)
        # One step, so that no request pays for what a back end does on first use.
        block_size, weight_format = self._spec.block_size, self._settings.quantize or weights.format
        self.forward(self._idle_step(memory, block_size, block_size))
        if self.pooling:
            self.logits()
        else:
            self.sample([Draw(Sampling(temperature=1), scoring=Scoring())] * block_size)()
        if weight_format != self._timed_format and not self.pooling:
            self._time_steps(memory)
        self._device.trim()
        self._memory, self.cache_groups, self.state_count = memory, memory.groups, memory.state_count
        self.weight_format = self._timed_format = weight_format
        self.weight_bytes = self._device.weight_bytes(weights)

    def _time_steps(self, memory: MemoryPlan) -> None:
        """Only speculation needs the times, and those of Triton's interpreter would mean nothing."""
        is_interpreted = self._settings.backend == "triton" and not self._device.on_gpu
        run_rows = min(RUN_ROWS, self.context_length)
        most_rows = min(self.max_step_tokens, run_rows * min(group.page_count for group in memory.groups))
        if self._spec.blocks or self._settings.speculative_tokens == 0 or is_interpreted or most_rows < 2:
            return
        timer = time_steps if self._device.on_gpu else time_cpu_steps
        # With a draft, nearly every step has a few guesses, so the price of each further one must be exact.
        every_size_to = RUN_ROWS if self._settings.draft_model else 0
        self.step_times = timer(
            partial(self._idle_step, memory, run_rows), self._run, most_rows, every_size_to
        )
        log.info("milliseconds for a step of %s, by its rows: %s", self._settings.model, self.step_times)

    def _idle_step(self, memory: MemoryPlan, run_rows: int, rows: int) -> Step:
        return idle_step(rows, run_rows, memory.groups, self.vocab_size, bool(memory.state_count))

    def _run(self, step: Step, draws: list[Draw]) -> Drawn:
        self.forward(step)
        return self.sample(draws)()


def _describe(folder: Path, settings: WorkerSettings) -> tuple[ModelSpec, PoolingCard | None]:
    files = open_model(folder)
    config, spec = read_config_and_spec(files, settings)
    return spec, pooling_card(files, config, spec)


def _require_same(folder: Path, found: str, expected: str) -> None:
    if not is_known_as(found, expected):
        raise SetupError(f"{folder} has changed: its fingerprint is {found}, not {expected}")
