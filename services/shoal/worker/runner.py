"""The engine's Runner: a model with its limits, the size of its cache, and the replacement of its weights."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from shoal.runtime.errors import SetupError
from shoal.runtime.page_hashes import page_size_for
from shoal.runtime.settings import WorkerSettings
from shoal.worker.device import Device
from shoal.worker.engine.step import Draw, Drawn, Sampling, Scoring, Step
from shoal.worker.kernels.interface import PAGE_SIZE
from shoal.worker.limits import most_step_tokens, step_limits
from shoal.worker.models.config import ModelConfig, read_config
from shoal.worker.models.decoder import tensor_shapes
from shoal.worker.models.tensors import Tensor
from shoal.worker.models.weights import Checkpoint, RandomWeights, Weights

# A GPU is the worker's own. A host's memory is shared, often with other workers that saw it free too.
_GPU_CACHE_SHARE = 0.95
_CPU_CACHE_SHARE = 0.25
_CPU_CACHE_BYTES = 4 << 30
_ONE_CONTEXT_SHARE = 0.5  # how far the CPU's share stretches to hold one full context


class ModelRunner:
    """Ready to serve once constructed. Only `check` and `progress` may be called from a second thread."""

    page_size = PAGE_SIZE  # With larger blocks, an engine's page is several of the kernels'.

    def __init__(
        self,
        folder: Path,
        settings: WorkerSettings,
        open_device: Callable[[ModelConfig, WorkerSettings], Device] = Device,
    ) -> None:
        self._config = read_config(folder, settings)
        self._settings = settings
        self.page_size = page_size_for(self._config.block_size)
        self._parts = self.page_size // PAGE_SIZE
        self.vocab_size = self._config.vocab_size
        self.context_length = _context_length(self._config, settings.context_length)
        weights = self._open(folder)
        self._device = device = open_device(self._config, settings)
        self.description, self.overlaps = device.description, device.overlaps
        self.max_running, self.max_step_tokens = step_limits(self._config, settings, device.on_gpu)
        # The highest values that Configure may set. None means that no memory was set aside for the limit.
        self.most_step_tokens = most_step_tokens(self._config, settings, device.on_gpu)
        self.most_running: int | None = None  # A sequence takes only cache pages, and rows of a step.
        self.cheap_rows = 128 if device.on_gpu else 8
        self.page_count = self._size_cache(device.weight_bytes(weights), settings.kv_cache_tokens)
        self.fingerprint = device.read(weights)
        self._start()

    def forward(self, step: Step) -> None:
        self._device.forward(self._in_kernel_pages(step))

    def sample(self, draws: Sequence[Draw]) -> Callable[[], Drawn]:
        return self._device.sample(draws)

    def progress(self) -> object:
        """Keeps changing while a pass gets anywhere, and stays equal when it is stuck."""
        return self._device.progress()

    def logits(self) -> Tensor:
        """A copy of the last pass's: [logit rows, vocabulary]."""
        return self._device.logits()

    def check(self, folder: Path) -> str:
        """The fingerprint of a checkpoint that `load` would accept."""
        return self._device.fingerprint(self._open(folder))

    def load(self, folder: Path, fingerprint: str) -> None:
        """Swaps the weights and empties the KV cache. The old ones go first, as both may not fit."""
        weights = self._open(folder)
        self.release()
        self._require_room(self._device.weight_bytes(weights), pages=1)
        if (found := self._device.read(weights)) != fingerprint:
            self.release()
            raise SetupError(f"{folder} has changed: its fingerprint is {found}, not {fingerprint}")
        self._start()
        self.fingerprint = fingerprint

    def release(self) -> None:
        self._device.release()

    def profile(self, path: Path) -> AbstractContextManager[list[Path]]:
        """Writes Chrome traces of the calls made inside, one for each device. Gives their paths."""
        return self._device.profile(path)

    def _in_kernel_pages(self, step: Step) -> Step:
        if self._parts == 1:
            return step
        table = step.page_table[..., None] * self._parts + np.arange(self._parts)
        return replace(step, page_table=table.reshape(len(table), -1).astype(np.int32))

    def _open(self, folder: Path) -> Weights:
        config = read_config(folder, self._settings)
        for each in fields(config):
            new, old = getattr(config, each.name), getattr(self._config, each.name)
            if each.compare and new != old:
                raise SetupError(f"{folder} is another model: its config has {each.name} {new}, not {old}")
        shapes = tensor_shapes(config)
        return (
            RandomWeights(config, shapes)
            if self._settings.random_weights
            else Checkpoint(folder, config, shapes)
        )

    def _start(self) -> None:
        self._device.start(self.page_count * self._parts)
        # One step, so that no request pays for what a back end does on first use.
        zero, block = np.zeros(1, np.int32), np.arange(self._config.block_size, dtype=np.int32)
        step = Step(0 * block, block, block, np.array([0, len(block)], np.int32), zero[None], zero)
        self._device.forward(self._in_kernel_pages(step))
        self._device.sample([Draw(Sampling(temperature=1), scoring=Scoring())])()
        self._device.trim()

    def _size_cache(self, weight_bytes: int, tokens: int | None) -> int:
        if tokens is not None:
            if tokens < self.page_size:
                raise SetupError(f"--kv-cache-tokens {tokens}: one page of this model is {self.page_size}")
            self._require_room(weight_bytes, tokens // self.page_size)
            return tokens // self.page_size
        page_bytes = self._device.page_bytes * self._parts
        room = self._require_room(weight_bytes, pages=1) / page_bytes
        context = -(-self.context_length // self.page_size)
        if self._device.on_gpu:
            pages = room * _GPU_CACHE_SHARE
        else:
            modest = min(room * _CPU_CACHE_SHARE, _CPU_CACHE_BYTES / page_bytes)
            pages = max(modest, min(context, room * _ONE_CONTEXT_SHARE))
        return max(1, min(int(pages), context * self.max_running))

    def _require_room(self, weight_bytes: int, pages: int) -> int:
        """Returns the bytes that the weights leave free."""
        free, cache_bytes = self._device.free_memory(), pages * self._parts * self._device.page_bytes
        if weight_bytes + cache_bytes > free:
            smaller = "use a smaller model" + ", or raise --tensor-parallel" * self._device.on_gpu
            advice = "lower --kv-cache-tokens" if pages > 1 and weight_bytes < free else smaller
            where = " each rank" * (self._settings.tensor_parallel > 1)
            raise SetupError(
                f"the model does not fit{where}: its weights ({weight_bytes / 1e6:,.0f} MB) and a KV cache of"
                f" {pages * self.page_size:,} tokens ({cache_bytes / 1e6:,.0f} MB) exceed the"
                f" {free / 1e6:,.0f} MB that are free; {advice}"
            )
        return free - weight_bytes


def _context_length(config: ModelConfig, asked: int | None) -> int:
    length = asked or config.context_length
    if length > config.context_length:
        raise SetupError(f"--context-length {length}: the model's context is only {config.context_length:,}")
    if config.sliding_window is not None and config.sliding_window < length:
        raise SetupError(
            f"a sliding window ({config.sliding_window:,} tokens) shorter than the context ({length:,}) is"
            f" not supported; use --context-length {config.sliding_window}"
        )
    if length < config.block_size:
        raise SetupError(f"a context of {length} tokens is shorter than a block of {config.block_size}")
    return length - length % config.block_size
