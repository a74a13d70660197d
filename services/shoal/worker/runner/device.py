"""A model's weights and KV cache, on one device."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from shoal.checkpoint.lora_factors import LoraAdapter
from shoal.checkpoint.progress import ReadProgress
from shoal.checkpoint.tensors import Tensor
from shoal.checkpoint.weights import WeightSizes, WeightSource
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.models.declarations import list_matrices, list_parameters
from shoal.models.spec import ModelSpec
from shoal.worker.engine.step import Draw, Drawn, Step
from shoal.worker.host.card_memory import limit_card_memory
from shoal.worker.kernels.adapters import StackUpdates
from shoal.worker.kernels.backend import Executor
from shoal.worker.runner.adapter_layout import AdapterLayout
from shoal.worker.runner.backends import choose_device, open_backend
from shoal.worker.runner.decoder import Decoder
from shoal.worker.runner.limits import adapter_limits
from shoal.worker.runner.out_of_memory import out_of_memory_refused
from shoal.worker.runner.quantizing import quantized_size


@runtime_checkable
class GraphExecutor(Protocol):
    """What the triton back end's executor adds to `Executor`: it replays graphs, and draws on its device."""

    replayed_steps: int
    launched_steps: int

    def replace_drawn(self, change: Callable[[Any], Any]) -> None:
        """Changes the tensor of tokens that the next step's negative tokens stand for."""


class Device:
    """Runs steps after `read` and `start`, until `release`. A page here is always PAGE_SIZE tokens."""

    def __init__(self, spec: ModelSpec, settings: WorkerSettings) -> None:
        if settings.memory_share:
            _limit_to_memory_share(settings.memory_share, settings)
        self._backend = backend = open_backend(spec, settings)
        self.description, self.on_gpu = backend.description, backend.on_gpu
        self.page_bytes, self.state_bytes = backend.page_bytes, backend.state_bytes
        self.overlaps = backend.overlaps
        self._quantize = settings.quantize
        self.reading = ReadProgress()
        self.adapter_slots, self.adapter_ranks = adapter_limits(spec, settings, backend.on_gpu)
        self.adapter_bytes, self._adapter_layout = 0, None
        if self.adapter_slots:
            self._adapter_layout = AdapterLayout(
                self._held_spec(spec), self.adapter_slots, self.adapter_ranks
            )
            self.adapter_bytes = backend.adapter_bytes(self._adapter_layout.planned_room())
        self._model: Decoder[Any, Any] | None = None
        self._executor: Executor | None = None

    def compile(self) -> None:
        self._backend.compile()

    def free_memory(self) -> int:
        return self._backend.free_memory()

    def weight_bytes(self, weights: WeightSizes) -> int:
        """The memory that the weights take once they are loaded."""
        if self._quantize and weights.is_quantized:
            raise SetupError(f"--quantize {self._quantize}: these weights are quantized already")
        itemsize = self._backend.weight_itemsize
        if self._quantize:
            count = sum(math.prod(each.shape) for each in list_parameters(weights.spec).values())
            return quantized_size(weights.spec, self._quantize, itemsize or weights.size / count)
        return _converted_size(weights, itemsize) if itemsize else weights.size

    def fingerprint(self, weights: WeightSource) -> str:
        """Hashes the weights without loading them. Any thread may ask."""
        return weights.fingerprint()

    def read(self, weights: WeightSource) -> str:
        """Returns the fingerprint of what was read."""
        self._model = Decoder(weights.spec, weights, self._backend.store(), quantize=self._quantize)
        return self.fingerprint(weights)

    def start(self, page_counts: Sequence[int], state_count: int = 0) -> None:
        model, self._model = self._model, None  # From here on the executor owns the weights.
        assert model is not None
        room = self._adapter_layout.room(model.weights) if self._adapter_layout else None
        self._executor = self._backend.executor(model, page_counts, state_count, room)

    def fill_slot(self, slot: int, adapter: LoraAdapter) -> None:
        layout = self._adapter_layout
        assert layout

        def stacked() -> StackUpdates:  # Experts' updates may be gigabytes, so the watchdog hears of each.
            for each in layout.stack_updates(adapter):
                yield each
                self.reading.advance()

        with out_of_memory_refused():
            self._running_executor().load_adapter(slot, layout.updates(adapter), stacked())

    def release(self) -> None:
        self._model = self._executor = None
        self._backend.trim()

    def trim(self) -> None:
        self._backend.trim()

    def forward(self, step: Step) -> None:
        self._running_executor().forward(step)

    def sample(self, draws: Sequence[Draw]) -> Callable[[], Drawn]:
        return self._running_executor().sample(draws)

    def logits(self) -> Tensor:
        return self._running_executor().logits()

    def progress(self) -> object:
        return self._backend.progress(), self.reading.value()

    def steps_by_launch(self) -> dict[str, int]:
        """Since the weights were loaded. Empty for a back end that has no graphs. Any thread may ask."""
        if not isinstance(executor := self._executor, GraphExecutor):
            return {}
        return {"graph": executor.replayed_steps, "kernels": executor.launched_steps}

    @contextmanager
    def profile(self, path: Path) -> Iterator[list[Path]]:
        from torch import profiler  # The cpu back end has no other use for torch.

        try:  # torch only logs a file that it cannot write.
            path.write_bytes(b"")
        except OSError as error:
            raise SetupError(f"cannot write the trace {path}: {error.strerror}") from None
        with profiler.profile() as trace, self._backend.named_ranges():
            yield [path]
        trace.export_chrome_trace(str(path))

    def _held_spec(self, spec: ModelSpec) -> ModelSpec:
        """The model whose parameters have the shapes that this device holds."""
        return spec

    def _running_executor(self) -> Executor:
        if self._executor is None:
            raise RuntimeError("the model's weights are not loaded")
        return self._executor


def _limit_to_memory_share(share: float, settings: WorkerSettings) -> None:
    if (place := choose_device(settings)) == "cpu":
        raise SetupError(
            f"--memory-share {share:g} is a share of a GPU, and this worker runs on the CPU;"
            " there, use --kv-cache-tokens"
        )
    limit_card_memory(place, share, with_nccl=settings.tensor_parallel > 1)


def _converted_size(weights: WeightSizes, itemsize: int) -> int:
    """In bytes, where every float has this size, whatever its size in the files."""
    quantized = dict(weights.quantized_sizes)
    for matrix in list_matrices(weights.spec):
        if matrix.heads or matrix.transposed:  # These are rearranged as floats.
            for weight, _ in matrix.parts:
                quantized.pop(weight.name, None)
    parameters = list_parameters(weights.spec).items()
    return sum(quantized.get(name) or itemsize * math.prod(each.shape) for name, each in parameters)
