"""Runs a recorded program for each step."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

from shoal.checkpoint.tensors import FLOAT32, Tensor
from shoal.models.spec import ModelConfig
from shoal.process.heap import trim_heap
from shoal.worker.engine.step import Draw, Drawn, Step
from shoal.worker.host.free_memory import free_host_memory
from shoal.worker.kernels.cpu import attention, experts, layout, linear, sampler
from shoal.worker.kernels.cpu.draws import DrawRecords
from shoal.worker.kernels.cpu.host import LANES, VECTOR_UNIT, round_up
from shoal.worker.kernels.cpu.mapping import mapped
from shoal.worker.kernels.cpu.packing import Packed, Packer
from shoal.worker.kernels.cpu.program import Capacity, Program
from shoal.worker.kernels.cpu.thread_pool import ThreadPool
from shoal.worker.kernels.drawn_tokens import fill_drawn_tokens
from shoal.worker.kernels.interface import PAGE_SIZE, Model

_FIRST_CAPACITY = Capacity(rows=256, inbox=1 << 16)


class CpuExecutor:
    def __init__(
        self, config: ModelConfig, crew: ThreadPool, model: Model[Packed, Tensor], cache: Tensor
    ) -> None:
        self._config, self._crew = config, crew
        scratch_floats = max(
            linear.SCRATCH_FLOATS,
            attention.scratch_floats(config.heads // config.kv_heads, round_up(config.head_size, LANES)),
            experts.scratch_floats(config.experts.count) if config.experts else 0,
            sampler.scratch_floats(config.vocab_size),
        )
        crew.reserve_scratch(scratch_floats)
        self._record = partial(Program, config, model, cache)
        self._program = self._record(_FIRST_CAPACITY)
        self._logit_count = 0
        self._drawn: list[int] = []

    def forward(self, step: Step) -> None:
        rows, inbox = self._program.capacity
        if len(step.tokens) > rows or layout.inbox_size(step) > inbox:
            wanted = Capacity(max(rows, 2 * len(step.tokens)), max(inbox, 2 * layout.inbox_size(step)))
            self._program = self._record(wanted)
        self._logit_count, program = 0, self._program
        layout.post(step, fill_drawn_tokens(step.tokens, self._drawn), program.inbox)
        self._crew.run(program.forward)
        layout.raise_any_fault(program.inbox)
        self._logit_count = len(step.logit_rows)

    def sample(self, draws: Sequence[Draw]) -> Callable[[], Drawn]:
        if len(draws) != self._logit_count:
            raise ValueError(f"{len(draws)} draws for {self._logit_count} rows of logits")
        written = DrawRecords(draws, self._program.draws, self._config.vocab_size)
        self._crew.run(self._program.sample)
        drawn = written.results()
        self._drawn = list(drawn.tokens)
        return lambda: drawn

    def logits(self) -> Tensor:
        return self._program.logits.array[: self._logit_count, : self._config.vocab_size].copy()


class CpuBackend:
    on_gpu = overlaps = False

    def __init__(self, config: ModelConfig, threads: int) -> None:
        self._config, self._crew = config, ThreadPool(threads)
        self._page_shape = (config.layers, config.kv_heads, 2, PAGE_SIZE * round_up(config.head_size, LANES))
        self.page_bytes = math.prod(self._page_shape) * FLOAT32.itemsize
        self.description = f"cpu ({VECTOR_UNIT}, {threads} thread{'s' if threads > 1 else ''})"

    def free_memory(self) -> int:
        return free_host_memory()

    def store(self) -> Packer:
        return Packer()

    def executor(self, model: Model[Packed, Tensor], page_count: int) -> CpuExecutor:
        return CpuExecutor(self._config, self._crew, model, mapped((page_count, *self._page_shape)))

    def progress(self) -> bytes:
        return self._crew.progress()

    def trim(self) -> None:
        trim_heap()

    def named_ranges(self) -> AbstractContextManager[None]:
        from torch.profiler import record_function

        return self._crew.watched(lambda kind: record_function(f"shoal::{kind.name.lower()}"))
